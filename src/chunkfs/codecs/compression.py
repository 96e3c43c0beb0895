"""General-purpose decompression that refuses damaged input and never produces more than it is allowed to."""

import struct
import zlib
from collections.abc import Callable
from typing import Any

from chunkfs.codecs import Bytes
from chunkfs.errors import SourceError

GZIP_MAGIC = b"\x1f\x8b"
_DEFLATE_MAX_RATIO = 1032


def decompress(name: str, data: Bytes, limit: int) -> Bytes:
    """Undo the compression `name`, one of `NAMES`. The result has at most `limit` bytes: check it for too few."""
    if not len(data):
        raise SourceError(f"is empty, but should hold {name} data")
    try:
        result = _DECODERS[name](data, limit)
    except (SourceError, MemoryError):
        raise
    except Exception as error:  # each library has error types of its own
        raise SourceError(f"damaged {name} data ({error})") from error
    if len(result) > limit:
        raise _too_large(name, limit)
    return result


def _too_large(name: str, limit: int) -> SourceError:
    return SourceError(f"{name} data expands to more than the {limit:,} bytes expected")


def _streams(new_decoder: Callable[[], Any], data: Bytes, limit: int) -> Bytes:
    """Decode streams that follow one another, with a decoder in the style of the standard library."""
    output = bytearray()
    while len(data) and len(output) <= limit:
        decoder = new_decoder()
        output += decoder.decompress(data, limit + 1 - len(output))
        if not decoder.eof and len(output) <= limit:
            raise ValueError("the stream is cut short")
        data = (decoder.unused_data or b"").lstrip(b"\0")  # gzip and xz allow zeros after a stream
    return output


def _deflate(data: Bytes, limit: int) -> Bytes:
    """gzip or zlib, told apart by content, since writers mislabel them."""
    import deflate

    # libdeflate is twice as fast as zlib, but needs the size and silently stops after one stream.
    try:
        if data[:2] == GZIP_MAGIC:
            size = int.from_bytes(data[-4:], "little")
            if 0 < size <= min(limit, len(data) * _DEFLATE_MAX_RATIO):
                output: Bytes = deflate.gzip_decompress(data, size)
                trailer = None if len(output) == limit else struct.pack("<II", deflate.crc32(output), len(output))
                if trailer is None or bytes(data).find(trailer) == len(data) - 8:
                    return output
        elif 0 < limit <= len(data) * _DEFLATE_MAX_RATIO:
            output = deflate.zlib_decompress(data, limit)
            if len(output) == limit:
                return output
    except deflate.DeflateError:
        pass  # zlib either copes or says what is wrong
    return _streams(lambda: zlib.decompressobj(wbits=32 + zlib.MAX_WBITS), data, limit)


def _bzip2(data: Bytes, limit: int) -> Bytes:
    import bz2

    return _streams(bz2.BZ2Decompressor, data, limit)


def _xz(data: Bytes, limit: int) -> Bytes:
    """Also the older .lzma container."""
    import lzma

    return _streams(lambda: lzma.LZMADecompressor(memlimit=256 << 20), data, limit)  # preset 9 needs 65 MiB


def _zstd(data: Bytes, limit: int) -> Bytes:
    import imagecodecs

    # Given a buffer, zstd's one-shot call takes several frames, needs no content size, and rejects a cut-off frame.
    return _decode_into(imagecodecs.zstd_decode, data, limit)


def _brotli(data: Bytes, limit: int) -> Bytes:
    import imagecodecs

    return _decode_into(imagecodecs.brotli_decode, data, limit + 1)


def _decode_into(decode: Callable[..., Any], data: Bytes, size: int) -> Bytes:
    import numpy as np

    result = memoryview(decode(data, out=np.empty(size, np.uint8)))
    return result if 2 * len(result) > size else bytes(result)  # do not keep a large buffer alive for a small result


def _blosc(data: Bytes, limit: int) -> Bytes:
    """One Blosc1 chunk. imagecodecs has snappy, which the blosc2 package lacks."""
    import imagecodecs

    size, _, stored = struct.unpack_from("<III", data, 4)
    if not 16 <= stored <= len(data):  # the C library would trust this length
        raise ValueError(f"its header claims {stored:,} bytes but there are {len(data):,}")
    if size > limit:
        raise _too_large("blosc", limit)
    return _decode_into(lambda data, out: imagecodecs.blosc_decode(data, numthreads=1, out=out), data[:stored], size)


def _lz4_block(data: Bytes, limit: int) -> Bytes:
    """A bare block, with no frame and no size."""
    import lz4.block

    return lz4.block.decompress(data, uncompressed_size=limit)  # type: ignore[no-any-return]


def _lz4_frame(data: Bytes, limit: int) -> Bytes:
    import lz4.frame

    return _streams(lz4.frame.LZ4FrameDecompressor, data, limit)


_DECODERS: dict[str, Callable[[Bytes, int], Bytes]] = {
    "gzip": _deflate,
    "zlib": _deflate,
    "bzip2": _bzip2,
    "xz": _xz,
    "zstd": _zstd,
    "brotli": _brotli,
    "blosc": _blosc,
    "lz4-block": _lz4_block,
    "lz4-frame": _lz4_frame,
}
NAMES = frozenset(_DECODERS)
