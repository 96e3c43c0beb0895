"""Integer boxes and the chunk grids laid over them. Axes are in N5 order: the first varies fastest in memory."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

Vector = tuple[int, ...]
Cell = tuple[int, ...]


class Box(NamedTuple):
    """From `start` up to but not including `stop`, in voxels or in cells."""

    start: Vector
    stop: Vector

    @classmethod
    def of(cls, shape: Vector) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def at(cls, point: Vector) -> "Box":
        return cls(point, tuple([index + 1 for index in point]))

    @property
    def shape(self) -> Vector:
        shape = tuple(map(operator.sub, self.stop, self.start))
        return shape if not shape or min(shape) >= 0 else tuple([max(0, side) for side in shape])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def holds(self, point: Vector) -> bool:
        return all(start <= at < stop for start, at, stop in zip(self.start, point, self.stop, strict=True))

    def intersect(self, other: "Box") -> "Box":
        return Box(tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop)))

    def shift(self, by: Vector) -> "Box":
        return Box(add(self.start, by), add(self.stop, by))

    def cells(self, chunk_shape: Vector) -> "Box":
        """The box of grid cells that this box of voxels touches."""
        if any(map(operator.ge, self.start, self.stop)):
            return Box.of((0,) * len(chunk_shape))
        return Box(tuple(map(operator.floordiv, self.start, chunk_shape)), grid_shape(self.stop, chunk_shape))

    def points(self) -> Iterator[Vector]:
        """Every point, last axis fastest."""
        return itertools.product(*map(range, self.start, self.stop))

    def slices(self, origin: Vector) -> tuple[slice, ...]:
        """Where this box lies in an array whose first element is at `origin`."""
        return tuple([slice(a - zero, b - zero) for a, b, zero in zip(self.start, self.stop, origin, strict=True)])


def add(a: Vector, b: Vector) -> Vector:
    return tuple(itertools.starmap(operator.add, zip(a, b, strict=True)))


def negate(vector: Vector) -> Vector:
    return tuple([-x for x in vector])


def grid_shape(shape: Vector, chunk_shape: Vector) -> Vector:
    return tuple([-(-size // step) for size, step in zip(shape, chunk_shape, strict=True)])


def cell_box(cell: Cell, chunk_shape: Vector, shape: Vector) -> Box:
    """The voxels of one cell, clipped to the array."""
    start = tuple(map(operator.mul, cell, chunk_shape))
    return Box(start, tuple(map(min, map(operator.add, start, chunk_shape), shape)))


def first_axis_fastest(shape: Vector, itemsize: int) -> Vector:
    """The strides of an array that is stored item after item."""
    return tuple(itertools.accumulate(shape[:-1], operator.mul, initial=itemsize))


@functools.lru_cache(4096)
def parse_index(name: str) -> int | None:
    """The number that `name` spells canonically: `1`, but not `01`, `+1` or other scripts' digits."""
    if name.isascii() and name.isdigit() and len(name) <= 20 and (name[0] != "0" or name == "0"):
        return int(name)
    return None
