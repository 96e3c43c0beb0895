"""Blosc2 files from python-blosc2's own writer. Arrays and shapes are given in N5 axis order, x first."""

import numpy as np


def write_b2nd(path, array_xyz, *, chunk, block=None, codec="ZSTD", sparse=False, meta=None, vlmeta=None, **cparams):
    """A b2nd array whose `s0` equals `array_xyz`. `block` is the chunk unless given. All-zero chunks may be stored."""
    import blosc2

    array = blosc2.asarray(
        np.asarray(np.transpose(array_xyz), order="C"),
        chunks=tuple(chunk)[::-1],
        blocks=tuple(block or chunk)[::-1],
        urlpath=str(path),
        mode="w",
        contiguous=not sparse,
        meta=meta,
        cparams={"codec": blosc2.Codec[codec], "nthreads": 1, **cparams},
    )
    for name, value in (vlmeta or {}).items():
        array.vlmeta[name] = value
    return path


def write_schunk(path, chunks, *, typesize=1, codec="ZSTD", sparse=False, meta=None, vlmeta=None, **cparams):
    """A plain frame with one chunk for each bytes object in `chunks`, whose lengths may differ."""
    import blosc2

    cparams = {"codec": blosc2.Codec[codec], "typesize": typesize, "nthreads": 1, **cparams}
    chunksize = len(chunks[0]) if chunks else None
    frame = blosc2.SChunk(chunksize, urlpath=str(path), mode="w", contiguous=not sparse, meta=meta, cparams=cparams)
    for data in chunks:
        frame.append_chunk(blosc2.compress2(data, **cparams))
    for name, value in (vlmeta or {}).items():
        frame.vlmeta[name] = value
    return path


def patch(path, at, data):
    """Overwrite some bytes of a file."""
    content = bytearray(path.read_bytes())
    content[at : at + len(data)] = data
    path.write_bytes(content)


def index_start(content):
    """Where the index chunk starts in the bytes of a contiguous frame."""
    return chunks_start(content) + int.from_bytes(content[0x27:0x2F], "big")


def chunks_start(content):
    return int.from_bytes(content[0x0B:0x0F], "big")


def replace_index(path, change, **cparams):
    """Rewrite a contiguous frame's index as `change(entries)` returns it, compressed by Blosc2 with `cparams`."""
    import blosc2

    content = path.read_bytes()
    start = index_start(content)
    stop = start + int.from_bytes(content[start + 12 : start + 16], "little")
    entries = np.frombuffer(blosc2.decompress2(content[start:stop]), "<i8").copy()
    index = blosc2.compress2(np.asarray(change(entries), "<i8"), **{"typesize": 8, "nthreads": 1, **cparams})
    path.write_bytes(content[:start] + index + content[stop:])
    patch(path, 0x10, path.stat().st_size.to_bytes(8, "big"))


def replace_layout(path, name, change):
    """Rewrite the header of a b2nd file so that its one metalayer is `name` and holds `change(its bytes)`."""
    content = path.read_bytes()
    length = chunks_start(content)
    value = change(content[0x70:length])
    names = bytes([0xA0 + len(name)]) + name.encode()
    offset = 0x57 + 7 + len(names) + 5 + 3
    layers = b"\x93\xcd\0\0\xde\0\1" + names + b"\xd2" + offset.to_bytes(4, "big") + b"\xdc\0\1"
    header = content[:0x57] + layers + b"\xc6" + len(value).to_bytes(4, "big") + value
    path.write_bytes(header + content[length:])
    patch(path, 0x0B, len(header).to_bytes(4, "big"))
    patch(path, 0x10, path.stat().st_size.to_bytes(8, "big"))
