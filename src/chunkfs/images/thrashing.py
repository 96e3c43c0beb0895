"""Telling the user when a view will decode the same source chunks again and again."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

from chunkfs.images.dataset import Dataset
from chunkfs.images.image import Image

if TYPE_CHECKING:
    from chunkfs.images.levels.computed import ComputedChunks

_SCREEN = 2048  # voxels: a viewer shows about so many along each side, however large the plane is
_MANY_TIMES = 8
_BOOKKEEPING_BYTES = 2000  # beside each cached chunk: its own entry, and those for its file


def cache_warnings(image: Image) -> Iterator[str]:
    need, times = max(_level_need(level.dataset, level.calibration.space) for level in image.levels)
    if need > image.finest.dataset.engine.cache.capacity:
        yield (
            f"a plane of chunks draws on more source chunks than the cache holds, so a viewer may decode each up to "
            f"{times:,} times; pass --cache-size {math.ceil(need / 2**20)}M or more"
        )


def _level_need(dataset: Dataset, space: tuple[int, ...]) -> tuple[int, int]:
    if dataset.source.is_stored:
        return _need(dataset, space)
    source = cast("ComputedChunks", dataset.source)
    if not source.halves_slabs:
        return _need(source.finer, space)
    factors = source.halving.factors
    need, times = _need(source.finer.with_chunks(tuple(map(operator.mul, source.chunk_shape, factors))), space)
    return need // math.prod(factors), times


def _need(dataset: Dataset, space: tuple[int, ...]) -> tuple[int, int]:
    """For the worst plane: the bytes of the source chunks below it, and how many of its chunks share each."""
    source, worst = dataset.source, (0, 0)
    if not dataset.geometry.shares_sources or getattr(source.definition, "part_shape", None):
        return worst
    shape, block, step = dataset.shape, dataset.chunk_shape, dataset.window.source_chunk_shape
    for plane in itertools.combinations(space, min(2, len(space))):
        seen = [min(size, max(block[axis], _SCREEN * (axis in plane))) for axis, size in enumerate(shape)]
        times = math.prod(math.ceil(min(step[axis], seen[axis]) / block[axis]) for axis in plane)
        count = math.prod(math.ceil(length / side) for length, side in zip(seen, step, strict=True))
        if times >= _MANY_TIMES and count > 1:  # the cache keeps one chunk of any size
            worst = max(worst, (count * (source.chunk_bytes + _BOOKKEEPING_BYTES) * 9 // 8, times))
    return worst
