"""NumPy's indices, as boxes to read. No I/O."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Reader = Callable[[Sequence[range]], NDArray[Any]]


def parse_key(key: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """Ascending ranges to read, and the index that turns what was read into what was asked for."""
    items = list(key) if isinstance(key, tuple) else [key]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"too many indices for an array with {len(shape)} axes")

    ranges: list[range] = []
    finish: list[Any] = []
    for item in items:
        if item is ...:
            ranges += map(range, shape[len(ranges) : len(ranges) + missing])
        elif item is not None:
            wanted, item = _along(len(ranges), shape[len(ranges)], item)
            ranges.append(wanted)
        finish.append(item)
    return ranges + list(map(range, shape[len(ranges) :])), tuple(finish)


def _along(axis: int, size: int, item: Any) -> tuple[range, Any]:
    if isinstance(item, slice):
        direction = 1 if range(size)[item].step > 0 else -1
        return range(size)[item][::direction], slice(None, None, direction)
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        index = _within(axis, size, operator.index(item))
        return range(index, index + 1), 0
    if isinstance(item, np.ndarray) and item.dtype.kind in "ui":  # how xarray picks several positions
        if not item.size:
            return range(0), item
        for extreme in (item.min(), item.max()):
            _within(axis, size, int(extreme))
        indices = item.astype(np.int64) % size
        return range(indices.min(), indices.max() + 1), indices - indices.min()
    raise IndexError(f"only integers, slices, ..., None and integer arrays can index a chunkfs array, not {item!r}")


def _within(axis: int, size: int, index: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {size}")
    return index % size


def is_napari_tile(key: Any, ndim: int) -> bool:
    """Whether this is how napari cuts the visible rectangle out of a level, before it picks the slice to show.

    Reading at that point would decode the rectangle through the whole depth, for every frame. No one types such a key:
    two axes have NumPy integers as bounds and a stated step of 1, and the others are whole.
    """
    if not (isinstance(key, tuple) and len(key) == ndim > 2 and all(isinstance(item, slice) for item in key)):
        return False
    cut = [item for item in key if item != slice(None)]
    return len(cut) == 2 and all(isinstance(item.start, np.integer) and item.step == 1 for item in cut)


class Tile:
    """A box of an array that has not been read yet."""

    def __init__(self, read: Reader, box: Sequence[range], dtype: np.dtype[Any]) -> None:
        self.shape, self.ndim, self.dtype = tuple(map(len, box)), len(box), dtype
        self._read, self._box = read, box

    def __getitem__(self, key: Any) -> Any:
        ranges, finish = parse_key(key, self.shape)
        within = zip(self._box, ranges, strict=True)
        return self._read([whole[part.start : part.stop : part.step] for whole, part in within])[finish]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)
