"""Reading any strided box of a dataset into a NumPy array."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.view.dataset import Dataset

_REMOTE_THREADS = 32

Piece = tuple[int, slice, slice]  # along one axis: a cell's index, the part of its chunk, and where that goes


def read_region(dataset: Dataset, ranges: Sequence[range]) -> NDArray[Any]:
    """The voxels at ascending `ranges`, one for each axis. Only chunks that hold one of them are read."""
    result = np.zeros([len(each) for each in ranges], dataset.dtype.newbyteorder("="), order="F")

    def paste(pieces: tuple[Piece, ...]) -> None:
        cell, source, target = zip(*pieces, strict=True)
        voxels = dataset.read(cell)
        if voxels is not None:
            result[target] = voxels[source]

    work = itertools.product(*map(_pieces, ranges, dataset.layout.block_size))
    decoder = dataset.decoder
    with ThreadPoolExecutor(_REMOTE_THREADS if decoder.store.is_remote else decoder.threads) as pool:
        while batch := list(itertools.islice(work, 1024)):
            list(pool.map(paste, batch) if len(batch) > 1 else map(paste, batch))
    return result


def _pieces(indices: range, block: int) -> list[Piece]:
    pieces, done = [], 0
    while done < len(indices):
        index, within = divmod(indices[done], block)
        count = min(len(range(within, block, indices.step)), len(indices) - done)
        source = slice(within, within + (count - 1) * indices.step + 1, indices.step)
        pieces.append((index, source, slice(done, done + count)))
        done += count
    return pieces
