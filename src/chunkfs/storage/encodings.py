"""Undoing Content-Encoding, within a bound. urllib3's own decoders accept a stream that was cut short."""

import zlib
from collections.abc import Sequence

from chunkfs.errors import StoreError


def decode(data: bytes, encodings: Sequence[str], limit: int) -> bytes:
    for name in reversed(encodings):
        if name not in ("gzip", "x-gzip", "deflate", "br", "zstd"):
            raise StoreError(f"has Content-Encoding: {name[:40]}, which is not supported")
        try:
            if not data:
                raise ValueError("it is empty")
            data = _decode_rare(name, data, limit) if name in ("br", "zstd") else _inflate(data, limit)
        except (zlib.error, ValueError, RuntimeError) as error:
            raise StoreError(f"has Content-Encoding: {name}, but is damaged ({error})") from None
        if len(data) > limit:
            raise StoreError(f"has Content-Encoding: {name} and expands to more than {limit:,} bytes")
    return data


def _inflate(data: bytes, limit: int) -> bytes:
    """gzip or zlib streams that follow one another. Stops just past the limit."""
    parts, room = [], limit + 1
    while data and room:
        decoder = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
        parts.append(decoder.decompress(data, room))
        room -= len(parts[-1])
        if room and not decoder.eof:
            raise ValueError("the stream is cut short")
        data = decoder.unused_data.lstrip(b"\0")
    return b"".join(parts)


def _decode_rare(name: str, data: bytes, limit: int) -> bytes:
    import imagecodecs
    import numpy as np

    decoder = imagecodecs.brotli_decode if name == "br" else imagecodecs.zstd_decode
    return bytes(decoder(data, out=np.empty(limit + 1, np.uint8).data))  # pages that stay untouched cost no memory
