"""An array that is stored item after item, cut into chunks that are each one range of bytes."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Box, Cell, Vector, first_axis_fastest
from chunkfs.formats.volume import Location, Volume, every_cell
from chunkfs.storage import File

# Large enough that a file's overhead in the mount, or a request's on a server, is small beside its bytes.
SLAB_BYTES = 2 << 20
_WORTH_SKIPPING = 32 << 10  # between two planes, or two rows; a shorter gap costs less than another read
_LEAST_SHARE = 1024  # a file must hold at least 1/1024 of the data that its header declares


@dataclass(frozen=True, kw_only=True)
class ContiguousVolume(Volume):
    """Stored from `offset` on. In a file that is cut short, only the chunks beyond its end fail.

    A `chunk_shape` that is given must be a slab: whole on the axes faster than one axis, and 1 on the slower ones.
    """

    file: File
    offset: int
    strides: Vector = ()  # in bytes. By default the first axis is fastest, and nothing is padded
    chunk_shape: Vector = ()
    encoding: str = "raw"  # for people; a compressed `file` is one that `storage.streams` has made

    def __post_init__(self) -> None:
        if not self.strides:
            object.__setattr__(self, "strides", first_axis_fastest(self.shape, self.dtype.itemsize))
        if not self.chunk_shape:
            order = sorted(range(len(self.shape)), key=self.strides.__getitem__)
            slab = slab_shape(tuple(self.shape[axis] for axis in order), self.dtype.itemsize)
            object.__setattr__(self, "chunk_shape", tuple(slab[order.index(axis)] for axis in range(len(order))))
        super().__post_init__()

    def locate(self, cell: Cell) -> Location | None:
        return self._within(self.file, self.offset, self.box(cell))

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        return np.ndarray(self.shape_of(cell), self.dtype, data, 0, self.strides)

    @property
    def part_shape(self) -> Vector | None:
        return (1,) * len(self.shape)

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        if location.stop is None or location.stop > location.file.size:
            return None  # reading it whole will say what is wrong
        return read_raw(location.file, location.start, self.dtype, self.strides, part)

    def plain_start(self, cell: Cell, location: Location) -> int | None:
        shape = self.shape_of(cell)
        plain = zip(shape, self.strides, first_axis_fastest(shape, self.dtype.itemsize), strict=True)
        return location.start if all(size == 1 or stride == own for size, stride, own in plain) else None

    def scan(self, cells: Box) -> Iterator[list[Cell]]:
        return every_cell(cells.intersect(self.grid))

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": self.encoding}

    def key_parts(self) -> tuple[object, ...]:
        return "contiguous", self.strides

    def _within(self, file: File, offset: int, box: Box) -> Location:
        start, end = (sum(map(operator.mul, corner, self.strides)) for corner in box)
        file.check_written(stop := offset + end - sum(self.strides) + self.dtype.itemsize)
        return Location(file, offset + start, stop)


def slab_shape(shape: Vector, itemsize: int) -> Vector:
    """The largest slab within SLAB_BYTES. It is cut at a power of two, so that --block-size seldom straddles it."""
    room, slab = SLAB_BYTES // max(1, itemsize), []
    for size in shape:
        slab.append(max(1, size) if size <= room else 1 << max(1, room).bit_length() - 1)
        room //= max(1, size)
    return tuple(slab)


def slab_bytes(volume: Volume, cell: Cell) -> tuple[int, int]:
    """The start and size of a cell that is a slab, were the volume stored item after item."""
    box, itemsize = volume.box(cell), volume.dtype.itemsize
    return sum(map(operator.mul, box.start, first_axis_fastest(volume.shape, itemsize))), box.size * itemsize


def read_raw(file: File, offset: int, dtype: np.dtype[Any], strides: Vector, part: Box) -> NDArray[Any]:
    """`part` of the array whose first item is at `offset`. The caller has checked the length of the chunk."""
    shape, start = part.shape, offset + sum(map(operator.mul, part.start, strides))
    apart: list[int] = []  # the axes along which to read piece by piece
    length = dtype.itemsize  # of one piece
    for axis in sorted(range(len(shape)), key=strides.__getitem__):
        if shape[axis] > 1 and (apart or strides[axis] - length > _WORTH_SKIPPING):
            apart.append(axis)
        else:
            length += (shape[axis] - 1) * strides[axis]

    voxels = np.empty(shape, dtype, order="F")
    piece = tuple(1 if axis in apart else size for axis, size in enumerate(shape))
    for corner in Box.of(tuple(map(operator.floordiv, shape, piece))).points():
        at = start + sum(map(operator.mul, corner, strides))
        values: NDArray[Any] = np.ndarray(piece, dtype, file.read(at, at + length, "the chunk"), 0, strides)
        voxels[Box.of(piece).shift(corner).slices((0,) * len(shape))] = values
    return voxels


def check_length(file: File, stop: int) -> tuple[str, ...]:
    """A warning if data that ends at `stop` is cut short. Refuses an absurd claim, whose chunks no one could list."""
    if stop <= file.size:
        return ()
    cause = f"the data ends at byte {stop:,} but the file has {file.size:,} bytes (incomplete copy?)"
    if stop > max(file.size * _LEAST_SHARE, 1 << 30):
        raise SourceError(cause, file)
    return (f"{cause}; the chunks beyond its end fail",)
