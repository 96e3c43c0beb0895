"""The Volume interface: a grid of chunks that can be found without decoding, and decoded one by one."""

import hashlib
import itertools
import json
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.errors import SourceError, blame
from chunkfs.core.grid import Box, Cell, Vector, cell_box, first_axis_fastest, grid_shape
from chunkfs.core.limits import MAX_CHUNK_BYTES, MAX_RANK, check_size
from chunkfs.storage import File, Store

_BATCH, _NUMBERED_BATCH = 256, 1024  # cells that `scan` yields at a time


class Location(NamedTuple):
    """Where a chunk is stored. Equal locations of one cell decode to equal voxels, so caches are keyed by them."""

    file: File
    start: int = 0
    stop: int | None = None  # None: the whole file
    detail: Hashable = None  # whatever else the format needs in `decode`


@dataclass(frozen=True, kw_only=True)
class Volume(ABC):
    """An array stored as a regular grid of chunks that starts at index 0. Thread-safe.

    Axes are in N5 order, x first, and channels are just another axis. `dtype` may be any NumPy type of fixed size:
    `images.window.components` turns it into plain numbers.

    Subclasses are frozen dataclasses of hashable values, and keep indexes in the cache (`File.cached`). Metadata is
    read again from time to time, and what was decoded stays valid exactly if the new volume equals the old. Between
    processes, `key` takes the place of equality.
    """

    shape: Vector
    chunk_shape: Vector
    dtype: np.dtype[Any]
    fill: bytes | None = None  # one item of `dtype` that stands for absent chunks, unless that is zero
    preferred_order: Literal["<", ">"] = ">"  # set by the reader: the byte order to decode to where that costs nothing

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= MAX_RANK or len(self.chunk_shape) != len(self.shape):
            raise SourceError(f"the shape {list(self.shape)} and chunk shape {list(self.chunk_shape)} do not fit")
        if not all(0 <= size < 1 << 63 for size in self.shape):
            raise SourceError(f"the shape {list(self.shape)} is out of range")
        if min(self.chunk_shape) < 1:
            raise SourceError(f"the chunk shape {list(self.chunk_shape)} must be at least 1 on every axis")
        check_size(f"a chunk of shape {list(self.chunk_shape)}", self.chunk_bytes, MAX_CHUNK_BYTES)

    @property
    def store(self) -> Store | None:
        """Where the chunks lie, which sets the pace of reading. By default, the store of the first Place or File."""
        return next(_stores(self), None)

    @property
    def scans_everything(self) -> bool:
        """Whether `scan` costs as much for a part of the grid as for all, as when all chunks lie in one folder."""
        return False

    @property
    def is_packed(self) -> bool:
        """Whether an aligned cube of cells shares one index and lies close together in one file."""
        return False

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def grid(self) -> Box:
        return Box.of(grid_shape(self.shape, self.chunk_shape))

    def box(self, cell: Cell) -> Box:
        """The voxels of a cell, clipped to the volume."""
        return cell_box(cell, self.chunk_shape, self.shape)

    def shape_of(self, cell: Cell) -> Vector:
        """The same as `box(cell).shape`, but quicker."""
        rest = map(operator.sub, self.shape, map(operator.mul, cell, self.chunk_shape))
        return tuple(map(min, self.chunk_shape, rest))

    @cached_property
    def key(self) -> str:
        """Equal in any process or release only if equal locations hold equal voxels. Caches and exports store it."""
        parts = self.shape, self.chunk_shape, self.dtype, self.fill, self.key_parts()
        return hashlib.blake2b(json.dumps(parts, default=_as_json).encode(), digest_size=16).hexdigest()

    @abstractmethod
    def key_parts(self) -> tuple[object, ...]:
        """A name for this kind of volume, and all that decides its voxels beside the base's fields and the locations.

        Written out as text, numbers, bytes, dtypes, and tuples and dicts of those. No Place or File: locations name
        those. To have stored results made again, as when a decoder is corrected, change the name.
        """

    @abstractmethod
    def locate(self, cell: Cell) -> Location | None:
        """Find a cell of the grid, reading at most indexes. None only if provably absent; in doubt, raise."""

    @abstractmethod
    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        """Turn the bytes at `location`, which the caller has fetched, into voxels.

        The result is indexed in N5 order and covers at least `box(cell)`; padding beyond that is ignored. Any strides
        and byte order will do. Big-endian with the first axis fastest is served without a further copy.
        """

    def read(self, cell: Cell) -> NDArray[Any] | None:
        """The voxels of `box(cell)`, or None if it is absent. For a format that needs a look at one of its chunks."""
        if (location := self.locate(cell)) is None:
            return None
        file, start, stop, _ = location
        data = file.read_all(MAX_CHUNK_BYTES) if stop is None else file.read(start, stop)
        with blame(file):
            return self.decode(cell, location, data)[tuple(map(slice, self.shape_of(cell)))]

    @property
    def part_shape(self) -> Vector | None:
        """The smallest part of a chunk that `read_part` can decode alone. None if chunks decode only as a whole."""
        return None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        """Fetch and decode only the voxels of `part`, which counts from the chunk's corner and lies in `box(cell)`.

        None if this chunk must be decoded whole after all. A chunk of the wrong length is damage here too.
        """
        return None

    def plain_start(self, cell: Cell, location: Location) -> int | None:
        """Where in its file the voxels of `box(cell)` start, if they lie there item after item, first axis fastest."""
        return None

    def regrouped(self, chunk_shape: Vector) -> "Volume | None":
        """The same voxels in larger chunks, if each of those is stored in one piece."""
        return None

    @abstractmethod
    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        """Walk the stored cells by listing files and reading indexes, so that the cost follows what is stored.

        Yields each cell once, in batches that follow the files. Cells outside `cells` may be left out. A file or
        index that cannot be read yields its error, and the walk goes on. May raise UnlistableError.
        """

    @abstractmethod
    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        """For people: "encoding", and "sharding" if any. With a cell, also its address, such as a block number."""


def every_cell(cells: Box) -> Iterator[list[Cell]]:
    """All cells of the box in batches, first axis fastest. Lazy, since a damaged header may claim any number."""
    steps = list(zip(cells.start, first_axis_fastest(cells.shape, 1), cells.shape, strict=False))
    points = (tuple([start + at // stride % size for start, stride, size in steps]) for at in range(cells.size))
    while batch := list(itertools.islice(points, _BATCH)):
        yield batch


def numbered_cells(numbers: NDArray[np.int64], grid_shape: Vector, within: Box) -> Iterator[list[Cell]]:
    """Turn cell numbers, counted first axis fastest, into batches of the cells that lie in the box."""
    for first in range(0, len(numbers), _NUMBERED_BATCH):
        found = np.transpose(np.unravel_index(numbers[first : first + _NUMBERED_BATCH], grid_shape, order="F"))
        if inside := found[((found >= within.start) & (found < within.stop)).all(axis=1)].tolist():
            yield list(map(tuple, inside))


def _as_json(value: object) -> object:
    if isinstance(value, np.dtype):
        return str(value)
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, np.integer):
        return int(value)
    raise TypeError(f"a {type(value).__name__} cannot be a part of a key")


def _stores(value: object) -> Iterator[Store]:
    if isinstance(value, Store):
        yield value
    elif is_dataclass(value):
        for field in fields(value):
            yield from _stores(getattr(value, field.name))
    elif isinstance(value, tuple):
        for item in value:
            yield from _stores(item)
