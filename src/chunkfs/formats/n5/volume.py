"""An N5 dataset of numbers: one file per cell, which holds a header and the compressed values."""

import math
import operator
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes, lz4_stream
from chunkfs.codecs.compression import decompress
from chunkfs.core.errors import SourceError, UnlistableError, blame
from chunkfs.core.grid import Box, Cell, Vector, first_axis_fastest, parse_index
from chunkfs.core.limits import MAX_RANK
from chunkfs.formats.contiguous import read_raw
from chunkfs.formats.metadata import keyword, required
from chunkfs.formats.volume import Location, Volume
from chunkfs.loss.traces import check_not_unfinished, leftovers_among, unfinished
from chunkfs.storage import File, Place

DEFAULT, VARLENGTH, OBJECT = range(3)
MAX_HEADER_BYTES = 8 + 4 * MAX_RANK

# In order of precedence: since N5 2, in N5 1, and in the codec lists that Java N5 4 reads.
COMPRESSION_MEMBERS = ("compression", "compressionType", "codecs")

_NAMES = frozenset({"raw", "gzip", "zlib", "bzip2", "xz", "lz4", "blosc", "zstd"})
_ALIASES = {"bz2": "bzip2", "lzma": "xz", "zstandard": "zstd"}
_BLOCK_CODEC = "n5bytes"  # in a codec list, this stands for the block layout itself
_LZ4_FRAME_MAGIC = b"\x04\x22\x4d\x18"


@dataclass(frozen=True, slots=True)
class BlockHeader:
    mode: int
    shape: Vector  # empty for an object
    count: int  # of values, or of an object's bytes
    size: int  # where the payload starts


def parse_header(data: Bytes) -> BlockHeader:
    if not len(data):
        raise SourceError("is empty, but should hold an N5 block (incomplete copy?)")
    try:
        mode, rank = struct.unpack_from(">HH", data)
        if mode == OBJECT:
            return BlockHeader(mode, (), struct.unpack_from(">I", data, 2)[0], 6)
        if mode not in (DEFAULT, VARLENGTH) or not 1 <= rank <= MAX_RANK:
            raise SourceError(f"is not an N5 block: its header has mode {mode} and {rank} dimensions")
        shape = struct.unpack_from(f">{rank}I", data, 4)
        size = 4 + 4 * rank
        if mode == VARLENGTH:
            return BlockHeader(mode, shape, struct.unpack_from(">I", data, size)[0], size + 4)
        return BlockHeader(mode, shape, math.prod(shape), size)
    except struct.error:
        raise SourceError(f"ends inside its block header, at byte {len(data)} (incomplete copy?)") from None


def parse_compression(attributes: Mapping[str, Any]) -> str:
    """Only its name: no parameter is needed to decode."""
    member = next((name for name in COMPRESSION_MEMBERS if attributes.get(name) is not None), "compression")
    steps = required(attributes, member, lambda value: value if isinstance(value, list) else [value])
    names = [name for name in map(_step_name, steps) if name != _BLOCK_CODEC] or ["raw"]
    if len(names) > 1 or names[0] not in _NAMES:
        raise SourceError(f'the compression "{" + ".join(names)}" is not supported, only {", ".join(sorted(_NAMES))}')
    return names[0]


def _step_name(step: Any) -> str:
    described = {"type": step.get("name"), **step} if isinstance(step, dict) else {"type": step}
    try:
        name = required(described, "type", keyword)
    except SourceError as error:
        raise SourceError(f"the compression's {error.cause}") from None
    return _ALIASES.get(name, name)


def unpack(compression: str, payload: memoryview, size: int) -> Bytes:
    """Exactly `size` bytes."""
    values: Bytes
    if compression == "raw":
        values = payload
    elif compression == "lz4":
        values = _lz4(payload, size)
    else:
        values = decompress(compression, payload, size)
    check_length(compression, len(values), size)
    return values


def check_length(compression: str, found: int, size: int) -> None:
    if found != size:
        hint = " (incomplete copy?)" if compression == "raw" and found < size else ""
        raise SourceError(f"holds {found:,} bytes of values, but its header calls for {size:,}{hint}")


def _lz4(payload: memoryview, size: int) -> Bytes:
    """Four writers give this name to four formats, and only the payload tells them apart."""
    if payload[:8] == lz4_stream.MAGIC:  # Java
        return lz4_stream.decode(payload, size)
    if payload[:4] == _LZ4_FRAME_MAGIC:  # rust-n5
        return decompress("lz4-frame", payload, size)
    if int.from_bytes(payload[:4], "little") == size:  # zarr 2, unless a bare block happens to start that way
        with suppress(SourceError):
            return decompress("lz4-sized", payload, size)
    return decompress("lz4-block", payload, size)  # z5


def read_header(block: File) -> BlockHeader:
    return block.cached("header", lambda: parse_header(block.read(0, min(block.size, MAX_HEADER_BYTES))))


def _path(indices: Cell) -> str:
    return "/".join(map(str, indices))


@dataclass(frozen=True, kw_only=True)
class N5Volume(Volume):
    folder: Place
    compression: str

    def key_parts(self) -> tuple[object, ...]:
        return "n5", self.compression

    def locate(self, cell: Cell) -> Location | None:
        path = _path(cell)
        if file := self.folder.stored_file(path):
            return Location(file)
        check_not_unfinished(self.folder / path)
        return None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        header = parse_header(data)
        self._check(header)
        values = unpack(self.compression, memoryview(data)[header.size :], header.count * self.dtype.itemsize)
        block: NDArray[Any] = np.ndarray(header.shape, self.dtype, values, order="F")
        if header.shape == self.chunk_shape:
            return block
        # End blocks come cropped or padded, and one written before the dataset grew is smaller than its cell.
        missing = [max(0, wanted - size) for wanted, size in zip(self.shape_of(cell), header.shape, strict=True)]
        if not any(missing):
            return block
        if any(size and self._has_block_beyond(cell, axis) for axis, size in enumerate(missing)):
            raise SourceError(
                f"has the shape {list(header.shape)} and there are blocks beyond the grid, "
                f"so blockSize {list(self.chunk_shape)} is not what the dataset was written with"
            )
        return np.pad(block, [(0, size) for size in missing])

    @property
    def part_shape(self) -> Vector | None:
        return (1,) * len(self.shape) if self.compression == "raw" else None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        if self.compression != "raw":
            return None
        file, itemsize = location.file, self.dtype.itemsize
        with blame(file):
            header = read_header(file)
            self._check(header)
            check_length("raw", file.size - header.size, header.count * itemsize)
        if any(map(operator.lt, header.shape, self.shape_of(cell))):
            return None  # `decode` knows when such a block may be padded
        return read_raw(file, header.size, self.dtype, first_axis_fastest(header.shape, itemsize), part)

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        if cells.size:
            yield from self._walk(cells, [()])

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": self.compression}

    def _has_block_beyond(self, cell: Cell, axis: int) -> bool:
        return (self.folder / _path((*cell[:axis], self.grid.stop[axis], *cell[axis + 1 :]))).is_file()

    def _check(self, header: BlockHeader) -> None:
        if header.mode == OBJECT or (header.mode == VARLENGTH and header.count != math.prod(header.shape)):
            kind = "an object" if header.mode == OBJECT else "a varlength"
            raise SourceError(f"is marked as {kind} block, but the dataset holds one value per voxel")
        same_rank = len(header.shape) == len(self.chunk_shape)
        if not (same_rank and header.count and all(map(operator.le, header.shape, self.chunk_shape))):
            raise SourceError(f"has the shape {list(header.shape)}, but blockSize is {list(self.chunk_shape)}")

    def _walk(self, cells: Box, folders: list[Cell]) -> Iterator[list[Cell] | SourceError]:
        """The cells below sibling folders, each given by its leading indices."""
        for found, errors in self.folder.store.map(partial(self._list, cells), folders):
            yield from errors
            if found and len(found[0]) == len(self.shape):
                yield found
            elif found:
                yield from self._walk(cells, found)

    def _list(self, cells: Box, folder: Cell) -> tuple[list[Cell], list[SourceError]]:
        wanted = range(cells.start[len(folder)], cells.stop[len(folder)])
        holds_blocks = len(folder) + 1 == len(self.shape)
        if len(wanted) == 1 and not holds_blocks:
            return [(*folder, wanted[0])], []  # listing what lies below tells as much

        def is_wanted(name: str) -> bool:
            return (index := parse_index(name)) is not None and index in wanted

        try:
            names = {child.name for child in self.folder.stored_children(_path(folder))}
        except UnlistableError:
            raise
        except SourceError as error:
            return [], [error.detached()]
        lost = [name for real, name in leftovers_among(names).items() if holds_blocks and is_wanted(real)]
        place = self.folder / _path(folder) if folder else self.folder
        found = sorted((*folder, int(name)) for name in filter(is_wanted, names))
        return found, [unfinished(place, name) for name in sorted(lost)]
