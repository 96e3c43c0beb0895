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
