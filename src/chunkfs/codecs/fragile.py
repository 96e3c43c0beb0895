from chunkfs.codecs.sandbox.decoders import DECODERS as DECODERS
