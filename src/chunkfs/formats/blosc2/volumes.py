"""The two ways in which a frame is a volume. Frames are in C order, so reversing the axes keeps the bytes in order."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes, blosc2
from chunkfs.errors import SourceError
from chunkfs.formats.blosc2.frame import NAN_RUN, Frame
from chunkfs.formats.blosc2.members import Archive
from chunkfs.formats.blosc2.stream import Stream
from chunkfs.formats.volume import Location, Volume
from chunkfs.grid import Box, Cell, Vector, grid_shape

_BATCH = 1024
_SLAB_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class ChunkedVolume(Volume):
    """Each cell is one chunk of the frame: a b2nd array, or a plain frame with chunks of one length."""

    frame: Frame
    block_shape: Vector | None = None  # None for a plain frame, whose chunks are neither blocked nor padded

    def locate(self, cell: Cell) -> Location | None:
        return self.frame.locate(self._number(cell))

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        shape = self.box(cell).shape
        block_shape = self.block_shape or shape
        blocks = grid_shape(self.chunk_shape, block_shape) if self.block_shape else (1,)
        size = math.prod(blocks) * math.prod(block_shape) * self.dtype.itemsize
        decoded = self.frame.decode(self._number(cell), location, data, size, self.block_shape and block_shape[::-1])
        if decoded is None:
            return np.broadcast_to(_nan(self.dtype), shape)
        items = np.frombuffer(decoded, self.dtype)
        if math.prod(blocks[:-1]) == 1:  # blocks that are stacked along the slowest axis are in order already
            return items.reshape((*block_shape[:-1], -1), order="F")
        return _unblock(items.reshape(block_shape + blocks, order="F"), shape)

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        cells = cells.intersect(self.grid)
        if not cells.size:
            return
        last = tuple(stop - 1 for stop in cells.stop)
        for numbers in self.frame.stored_numbers(self._number(cells.start), self._number(last) + 1):
            if isinstance(numbers, SourceError):
                yield numbers
                continue
            found = np.stack(np.unravel_index(numbers, self.grid.stop, order="F"), axis=1)
            found = found[((found >= cells.start) & (found < cells.stop)).all(axis=1)]
            for first in range(0, len(found), _BATCH):
                yield list(map(tuple, found[first : first + _BATCH].tolist()))

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts = _describe(self.frame)
        if cell is not None:
            facts["chunk number"] = number = self._number(cell)
            facts |= _describe_chunk(self.frame, number)
        return facts

    @cached_property
    def _strides(self) -> Vector:
        return _strides(self.grid.stop)

    def _number(self, cell: Cell) -> int:
        return sum(map(operator.mul, self._strides, cell))


@dataclass(frozen=True, kw_only=True)
class StreamVolume(Volume):
    """The frame's chunks form no grid: a saved tensor, or chunks of varying length. Cells come from `slab_shape`."""

    stream: Stream

    def locate(self, cell: Cell) -> Location | None:
        return Location(self.stream.frame.file, 0, 0) if self.stream.is_stored(*self._range(cell)) else None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        items = np.frombuffer(self.stream.read(*self._range(cell)), self.dtype)
        return items.reshape(self.box(cell).shape, order="F")

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        grid = self.grid.stop
        for numbers in self._stored_cell_numbers():
            if isinstance(numbers, SourceError):
                yield numbers
                continue
            found = np.stack(np.unravel_index(np.array(numbers), grid, order="F"), axis=1).tolist()
            if batch := list(filter(cells.holds, map(tuple, found))):
                yield batch

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts = _describe(self.stream.frame)
        if cell is not None:
            start, stop = self._range(cell)
            facts["decoded bytes"] = f"{start} to {stop}"
            facts["first chunk number"] = number = self.stream.chunk_at(start)
            facts["last chunk number"] = self.stream.chunk_at(stop - 1)
            facts |= _describe_chunk(self.stream.frame, number)
        return facts

    def _range(self, cell: Cell) -> tuple[int, int]:
        box = self.box(cell)
        start = sum(map(operator.mul, _strides(self.shape), box.start)) * self.dtype.itemsize
        return start, start + box.size * self.dtype.itemsize

    def _cell_number_at(self, position: int) -> int:
        voxel = np.unravel_index(position // self.dtype.itemsize, self.shape, order="F")
        steps = zip(voxel, self.chunk_shape, _strides(self.grid.stop), strict=True)
        return sum(int(index) // side * stride for index, side, stride in steps)

    def _stored_cell_numbers(self) -> Iterator[range | SourceError]:
        frame, done = self.stream.frame, 0
        step = frame.header.chunk_size
        if step is None:  # no chunk can be absent
            yield from _batches(0, self.grid.size)
            return
        for numbers in frame.stored_numbers(0, frame.count()):
            if isinstance(numbers, SourceError):
                yield numbers
                continue
            for number in numbers.tolist():
                start = max(done, self._cell_number_at(number * step))
                done = self._cell_number_at(min((number + 1) * step, frame.header.size) - 1) + 1
                yield from _batches(start, done)


def slab_shape(shape: Vector, itemsize: int) -> Vector:
    """A chunk shape of a handy size whose cells are unbroken stretches of the array's bytes."""
    sides, room = [], _SLAB_BYTES // itemsize
    for size in shape:
        sides.append(max(1, min(size, room)))
        room //= max(1, size)
    return tuple(sides)


def _unblock(blocks: NDArray[Any], shape: Vector) -> NDArray[Any]:
    """`blocks` is indexed by voxel in a block, then by block. One pass gives `shape` voxels as N5 stores them."""
    rank, dtype = len(shape), blocks.dtype
    if dtype.kind in "iuf" and dtype.itemsize <= 8:
        result = target = np.empty(shape, dtype.newbyteorder(">"), order="F")
    else:  # as opaque items, which is quicker than field by field
        result = np.empty(shape, dtype, order="F")
        target, blocks = result.view(f"V{dtype.itemsize}"), blocks.view(f"V{dtype.itemsize}")
    source = blocks.transpose([axis + half for axis in range(rank) for half in (0, rank)])
    for stretches in itertools.product(*map(_stretches, shape, blocks.shape)):
        part = source[tuple(itertools.chain.from_iterable(inside for inside, _ in stretches))]
        # Splitting axes never makes a copy, so this writes into the result.
        target[tuple(outside for _, outside in stretches)].reshape(part.shape, order="F")[...] = part
    return result


def _stretches(size: int, side: int) -> list[tuple[tuple[slice, slice], slice]]:
    """One axis as its whole blocks and its partial one: which voxels of which blocks, and where they go."""
    whole, rest = divmod(size, side)
    stretches = [((slice(side), slice(whole)), slice(whole * side))] if whole else []
    if rest:
        stretches.append(((slice(rest), slice(whole, whole + 1)), slice(whole * side, size)))
    return stretches


def _nan(dtype: np.dtype[Any]) -> NDArray[Any]:
    # Blosc2 fills in little-endian NaN whatever the type, which for big-endian floats is not what was meant.
    if dtype.kind == "f" and dtype.itemsize in (4, 8):
        return np.full(1, np.nan, dtype)
    return np.frombuffer(blosc2.run_item(blosc2.NANS, dtype.itemsize), dtype)


def _batches(start: int, stop: int) -> Iterator[range]:
    return (range(first, min(first + _BATCH, stop)) for first in range(start, stop, _BATCH))


def _strides(shape: Vector) -> Vector:
    return tuple([math.prod(shape[:axis]) for axis in range(len(shape))])


def _describe(frame: Frame) -> dict[str, str | int]:
    return {"encoding": frame.header.encoding, "sharding": "sparse frame" if frame.header.is_sparse else "frame"}


def _describe_chunk(frame: Frame, number: int) -> dict[str, str | int]:
    """A location is only an upper bound, so add what the chunk's own header says."""
    try:
        location = frame.locate(number)
        if location is None or location.detail == NAN_RUN:
            return {"encoding": "only in the index, as " + (NAN_RUN if location else "a run of zeros")}
        header = frame.stored(number, location).header()
    except SourceError as error:  # someone with a damaged chunk still wants its address
        return {"damage": error.cause}
    steps = "+".join([*dict(header.filters), header.codec])
    facts: dict[str, str | int] = {
        "encoding": "a run of one value" if header.run else "uncompressed" if header.is_copy else steps,
        "stored bytes": f"{location.start} to {location.start + header.stored}",
    }
    store, key = location.file.place
    if isinstance(store, Archive):
        facts["offset of the member in the zip"] = store.offset(key)
    return facts
