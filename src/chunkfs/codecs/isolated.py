from chunkfs.codecs.sandbox.process import decode_isolated as decode_isolated
