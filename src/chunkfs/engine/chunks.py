"""What a dataset reads from, be it a stored volume or a computed level, and how its chunks get into the cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from chunkfs.core.cache import Cache
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Box, Cell, Vector, cell_box, grid_shape

T = TypeVar("T")
U = TypeVar("U")
Version = TypeVar("Version", bound=Hashable)

Found = tuple[Cell, Any]  # a cell that exists, with its version


class ChunkSource(ABC, Generic[Version]):
    """A regular grid of chunks that starts at index 0. Thread-safe. Every failure is a SourceError that names a file.

    Equal versions of one cell hold equal voxels. `definition` holds all else that decides them, as plain values.
    """

    is_remote = False  # whether reads mostly wait, so that it pays to have many in flight
    is_packed = False  # see `Volume.is_packed`
    is_stored = True  # whether its chunks are the source's own

    def __init__(
        self,
        definition: Hashable,
        identity: int,
        shape: Vector,
        chunk_shape: Vector,
        dtype: np.dtype[Any],
        fill: bytes | None,
    ) -> None:
        self.definition, self.identity = definition, identity
        self.shape, self.chunk_shape, self.dtype = shape, chunk_shape, dtype
        self.fill = fill  # one item that stands for absent chunks, unless that is zero
        self.grid = Box.of(grid_shape(shape, chunk_shape))
        self.chunk_bytes = Box.of(chunk_shape).size * dtype.itemsize

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChunkSource) and other.identity == self.identity

    def __hash__(self) -> int:
        return self.identity

    def box(self, cell: Cell) -> Box:
        """The voxels of a cell, clipped to the shape."""
        return cell_box(cell, self.chunk_shape, self.shape)

    @abstractmethod
    def find(self, cell: Cell) -> Version | None:
        """None if the cell is provably absent. Decodes nothing."""

    @abstractmethod
    def mtime(self, version: Version) -> float: ...

    @abstractmethod
    def read(self, cell: Cell, version: Version) -> NDArray[Any]:
        """At least `box(cell)`, in any strides and byte order."""

    @abstractmethod
    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        """The cells in the box that exist, as `Volume.scan` gives them."""

    @abstractmethod
    def describe(self, chunk: Found | None = None) -> dict[str, Any]:
        """For people: how the chunks are stored, or where one is."""

    def find_all(self, cells: Box) -> list[Found]:
        versions = self.map(self.find, cells.points())
        return [(cell, found) for cell, found in zip(cells.points(), versions, strict=True) if found is not None]

    def read_many(self, chunks: Sequence[Found]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each chunk's position in `chunks`, with its voxels, in any order."""
        return ((position, self.read(*chunk)) for position, chunk in enumerate(chunks))

    def fetch_ahead(self, chunks: Sequence[Found]) -> None:
        """Do the part of `read` that waits for a server, for chunks that will soon be read one by one."""

    def read_part(self, cell: Cell, version: Version, part: Box) -> NDArray[Any] | None:
        """Read only the voxels of `part`, which counts from the chunk's corner. None if it should be read whole."""
        return None

    def read_into(self, cell: Cell, version: Version, out: NDArray[Any]) -> bool:
        """Fill `out`, which has the type and size of `box(cell)`, first axis fastest. False if that saves no copy."""
        return False

    def regrouped(self, chunk_shape: Vector) -> "ChunkSource[Any] | None":
        """The same voxels in larger chunks, if reading those is quicker than putting them together."""
        return None

    def neighbours(self, chunks: Sequence[Found]) -> list[list[int]]:
        """The positions in `chunks`, in groups that `read_many` fetches at one go."""
        return [[position] for position in range(len(chunks))]

    def working_bytes(self, count: int) -> int:
        """The most memory that `read_many` takes for that many chunks."""
        return 2 * self.chunk_bytes * min(count, 1)

    def stored_bytes(self, version: Version) -> int:
        return self.chunk_bytes

    def where(self, version: Version) -> object:
        """What an error about this chunk should name."""
        return None

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like the built-in, for a function that reads this source. Concurrent if the source is remote."""
        return map(function, items)


Decoded = Iterator[tuple[int, NDArray[Any]]]  # positions in a list, each with its voxels, in any order


def fill_cache(
    cache: Cache, keys: Sequence[Hashable], load: Callable[[list[int]], Iterator[tuple[int, T]]]
) -> Iterator[tuple[int, T]]:
    """Load and cache the values that are neither cached nor on their way. `load` is given their positions."""
    claimed = [position for position, key in enumerate(keys) if cache.reserve(key)]
    owed = set(claimed)
    try:
        for index, value in load(claimed):
            owed.remove(position := claimed[index])
            cache.fulfil(keys[position], value)
            yield position, value
    finally:
        for position in owed:
            cache.release(keys[position])


def shared_chunks(
    cache: Cache, source: ChunkSource[Any], chunks: Sequence[Found]
) -> Generator[tuple[int, NDArray[Any]], None, None]:
    """Like `source.read_many`, for chunks that other cells draw on too."""

    def load(positions: list[int]) -> Decoded:
        return ((index, compact(voxels)) for index, voxels in source.read_many([chunks[at] for at in positions]))

    keys = [(source.identity, *chunk) for chunk in chunks]
    others = set(range(len(chunks)))
    for position, voxels in fill_cache(cache, keys, load):
        others.remove(position)
        yield position, voxels
    for position in others:  # our own are done, so waiting for other threads' cannot deadlock.
        yield position, cache.get(keys[position], lambda chunk: compact(source.read(*chunk)), chunks[position])


def compact(array: NDArray[Any]) -> NDArray[Any]:
    """A copy if `array` keeps a much larger buffer alive, which the cache could not account for."""
    owner: Any = array
    while (inner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = inner
    size = len(owner) if isinstance(owner, (bytes, bytearray)) else getattr(owner, "nbytes", 0)
    return array.copy(order="K") if size > array.nbytes * 9 // 8 + 256 else array
