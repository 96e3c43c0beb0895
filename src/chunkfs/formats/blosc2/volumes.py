"""A frame as a volume: of its own chunks, or of slabs if those form no grid.

Frames are in C order, so reversing the axes keeps the bytes in order.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes, blosc2
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Box, Cell, Vector, first_axis_fastest, grid_shape
from chunkfs.formats.blosc2.chunk import Blocks
from chunkfs.formats.blosc2.frame import PIECE_BYTES, Frame, Mark, Stream
from chunkfs.formats.contiguous import read_raw, slab_bytes
from chunkfs.formats.volume import Location, Volume, numbered_cells
from chunkfs.storage.zip import Archive

_BATCH = 1024
_SLAB_BYTES = 2 << 20


@dataclass(frozen=True, kw_only=True)
class ChunkedVolume(Volume):
    """Each cell is one chunk of the frame: a b2nd array, or a plain frame with chunks of one length."""

    frame: Frame
    block_shape: Vector | None = None  # None for a plain frame, whose chunks are neither blocked nor padded

    def key_parts(self) -> tuple[object, ...]:
        return "blosc2 chunks", self.block_shape, self.frame.header.typesize

    def locate(self, cell: Cell) -> Location | None:
        return self.frame.locate(self._number(cell))

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        shape = self.shape_of(cell)
        block_shape = self.block_shape or shape
        blocks = self._block_grid
        size = math.prod(blocks) * math.prod(block_shape) * self.dtype.itemsize
        decoded = self.frame.decode(self._number(cell), location, data, size, self.block_shape and block_shape[::-1])
        if decoded is None:
            return np.broadcast_to(_nan(self.dtype), shape)
        items = np.frombuffer(decoded, self.dtype)
        if math.prod(blocks[:-1]) == 1:  # blocks that are stacked along the slowest axis are in order already
            return items.reshape((*block_shape[:-1], -1), order="F")
        return _unblock(items.reshape(block_shape + blocks, order="F"), shape, self.preferred_order)

    @property
    def part_shape(self) -> Vector | None:
        header = self.frame.header
        if self.block_shape is None:
            shape: Vector = (max(1, PIECE_BYTES // self.dtype.itemsize),)
        elif not header.is_compressed and math.prod(self._block_grid) == 1:
            shape = (self.chunk_shape[0] if len(self.shape) > 1 else 1, *[1] * (len(self.shape) - 1))  # a row
        else:
            shape = self.block_shape
        shape = tuple(map(min, shape, self.chunk_shape))
        return shape if header.is_divisible and shape != self.chunk_shape else None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        number, itemsize = self._number(cell), self.dtype.itemsize
        if location.detail is Mark.NAN_RUN:
            return np.broadcast_to(_nan(self.dtype), part.shape)
        if self.block_shape is None:
            size = self.box(cell).size * itemsize
            data = self.frame.read(number, size, part.start[0] * itemsize, part.stop[0] * itemsize)
            is_nan = self.frame.stored(number, location).header().run == blosc2.NANS
            return np.broadcast_to(_nan(self.dtype), part.shape) if is_nan else np.frombuffer(data, self.dtype)
        block_bytes = math.prod(self.block_shape) * itemsize
        blocks = self.frame.blocks(number, location, math.prod(self._block_grid) * block_bytes, block_bytes)
        try:
            voxels = self._run(blocks, part) if blocks.header.run else self._read_blocks(blocks, self.block_shape, part)
        except blosc2.ChunkError as error:
            raise blocks.chunk.failure(error) from error
        self.frame.check_index()
        return voxels

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        cells = cells.intersect(self.grid)
        if not cells.size:
            return
        last = tuple(stop - 1 for stop in cells.stop)
        for numbers in self.frame.stored_numbers(self._number(cells.start), self._number(last) + 1):
            if isinstance(numbers, SourceError):
                yield numbers
            else:
                yield from numbered_cells(numbers, self.grid.stop, cells)

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts = _describe_frame(self.frame)
        if cell is not None:
            facts["chunk number"] = number = self._number(cell)
            facts |= _describe_chunk(self.frame, number)
        return facts

    @cached_property
    def _strides(self) -> Vector:
        return first_axis_fastest(self.grid.stop, 1)

    @cached_property
    def _block_grid(self) -> Vector:
        return grid_shape(self.chunk_shape, self.block_shape or self.chunk_shape)

    def _number(self, cell: Cell) -> int:
        return sum(map(operator.mul, self._strides, cell))

    def _run(self, blocks: Blocks, part: Box) -> NDArray[Any] | None:
        header = blocks.header
        if header.run == blosc2.NANS:
            return np.broadcast_to(_nan(self.dtype), part.shape)
        item = blosc2.run_item(header.run, self.frame.header.typesize, blocks.head[header.length :], header.typesize)
        repeats, rest = divmod(self.dtype.itemsize, len(item))
        return None if rest else np.broadcast_to(np.frombuffer(item * repeats, self.dtype), part.shape)

    def _read_blocks(self, blocks: Blocks, block_shape: Vector, part: Box) -> NDArray[Any] | None:
        numbers, counts, inside = _blocks_under(part, block_shape, self._block_grid)
        dtype, chunk = self.dtype, blocks.chunk
        if blocks.header.is_copy and len(numbers) == 1:
            offset = chunk.start + blocks.header.length + numbers[0] * math.prod(block_shape) * dtype.itemsize
            box = Box(tuple([side.start for side in inside]), tuple([side.stop for side in inside]))
            return read_raw(chunk.file, offset, dtype, first_axis_fastest(block_shape, dtype.itemsize), box)
        decoded = blocks.read(numbers, block_shape[::-1], dtype.itemsize, self.frame.header.typesize)
        if decoded is None:
            return None
        voxels = np.frombuffer(decoded, dtype)
        if len(numbers) > 1:
            voxels = _interleaved(voxels.reshape((*block_shape, *counts), order="F"))
        return voxels.reshape(tuple(map(operator.mul, block_shape, counts)), order="F")[inside]


@lru_cache(8)  # a cell often takes the same part from each of its chunks
def _blocks_under(part: Box, block_shape: Vector, block_grid: Vector) -> tuple[list[int], Vector, tuple[slice, ...]]:
    """The blocks' numbers, how many they are along each axis, and where `part` lies in the box that they fill."""
    numbers, counts, inside, stride = [0], [], [], 1
    for start, stop, side, total in zip(*part, block_shape, block_grid, strict=True):
        first, last = start // side, -(-stop // side)
        numbers = [index * stride + number for index in range(first, last) for number in numbers]
        counts.append(last - first)
        inside.append(slice(start - first * side, stop - first * side))
        stride *= total
    return numbers, tuple(counts), tuple(inside)


def _unblock(blocks: NDArray[Any], shape: Vector, order: Literal["<", ">"]) -> NDArray[Any]:
    """`blocks` is indexed by voxel in a block, then by block. One pass gives `shape` voxels, first axis fastest."""
    dtype = blocks.dtype
    if dtype.kind in "iuf" and dtype.itemsize <= 8:
        result = target = np.empty(shape, dtype.newbyteorder(order), order="F")
    else:  # as opaque items, which is quicker than field by field
        result = np.empty(shape, dtype, order="F")
        target, blocks = result.view(f"V{dtype.itemsize}"), blocks.view(f"V{dtype.itemsize}")
    source = _interleaved(blocks)
    for stretches in itertools.product(*map(_stretches, shape, blocks.shape)):
        part = source[tuple(itertools.chain.from_iterable(inside for inside, _ in stretches))]
        # Splitting axes never makes a copy, so this writes into the result.
        target[tuple(outside for _, outside in stretches)].reshape(part.shape, order="F")[...] = part
    return result


def _interleaved(blocks: NDArray[Any]) -> NDArray[Any]:
    """Puts the index of the block after that of the voxel in it, for each axis in turn."""
    rank = blocks.ndim // 2
    return blocks.transpose([axis + half for axis in range(rank) for half in (0, rank)])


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


@dataclass(frozen=True, kw_only=True)
class StreamVolume(Volume):
    """The frame's chunks form no grid: a saved tensor, or chunks of varying length. Cells come from `slab_shape`."""

    stream: Stream

    def key_parts(self) -> tuple[object, ...]:
        return "blosc2 slabs", self.stream.used

    def locate(self, cell: Cell) -> Location | None:
        return Location(self.stream.frame.file, 0, 0) if self.stream.is_stored(*self._range(cell)) else None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        items = np.frombuffer(self.stream.read(*self._range(cell)), self.dtype)
        return items.reshape(self.shape_of(cell), order="F")

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        for numbers in self._stored_cell_numbers():
            if isinstance(numbers, SourceError):
                yield numbers
            else:
                yield from numbered_cells(np.array(numbers), self.grid.stop, cells)

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts = _describe_frame(self.stream.frame)
        if cell is not None:
            start, stop = self._range(cell)
            facts["decoded bytes"] = f"{start} to {stop}"
            facts["first chunk number"] = number = self.stream.chunk_at(start)
            facts["last chunk number"] = self.stream.chunk_at(stop - 1)
            facts |= _describe_chunk(self.stream.frame, number)
        return facts

    def _range(self, cell: Cell) -> tuple[int, int]:
        start, size = slab_bytes(self, cell)
        return start, start + size

    def _cell_number_at(self, position: int) -> int:
        voxel = np.unravel_index(position // self.dtype.itemsize, self.shape, order="F")
        steps = zip(voxel, self.chunk_shape, first_axis_fastest(self.grid.stop, 1), strict=True)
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
    """A chunk shape of about `_SLAB_BYTES` whose cells are unbroken stretches of the array's bytes."""
    sides, room = [], _SLAB_BYTES // itemsize
    for size in shape:
        sides.append(max(1, min(size, room)))
        room //= max(1, size)
    return tuple(sides)


def _batches(start: int, stop: int) -> Iterator[range]:
    return (range(first, min(first + _BATCH, stop)) for first in range(start, stop, _BATCH))


def _describe_frame(frame: Frame) -> dict[str, str | int]:
    return {"encoding": frame.header.encoding, "sharding": "sparse frame" if frame.header.is_sparse else "frame"}


def _describe_chunk(frame: Frame, number: int) -> dict[str, str | int]:
    """A location is only an upper bound, so add what the chunk's own header says."""
    try:
        location = frame.locate(number)
        if location is None or location.detail is Mark.NAN_RUN:
            return {"encoding": "only in the index, as a run of " + ("NaN" if location else "zeros")}
        header = frame.stored(number, location).header()
    except SourceError as error:  # someone with a damaged chunk still wants its address
        return {"damage": error.cause}
    steps = "+".join([*dict(header.filters), header.codec])
    facts: dict[str, str | int] = {
        "encoding": "a run of one value" if header.run else "uncompressed" if header.is_copy else steps,
        "stored bytes": f"{location.start} to {location.start + header.stored}",
    }
    store, key = location.file.place
    if isinstance(store, Archive) and (offset := store.offset(key)) is not None:
        facts["offset of the member in the zip"] = offset
    return facts
