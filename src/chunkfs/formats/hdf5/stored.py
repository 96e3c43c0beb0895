"""The volumes of datasets that store their own voxels. Axes are reversed here, from HDF5's order to N5's."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.codecs.workers import Failure
from chunkfs.core.errors import MissingError, SourceError, UnlistableError
from chunkfs.core.grid import Box, Cell, Vector, first_axis_fastest
from chunkfs.formats.contiguous import ContiguousVolume, read_raw, slab_bytes, slab_shape
from chunkfs.formats.hdf5 import filters, objects
from chunkfs.formats.hdf5.objects import Object, other_file
from chunkfs.formats.hdf5.records import (
    CELLS_PER_PAGE,
    Chunked,
    Contiguous,
    External,
    Filter,
    IndexWalk,
    Segment,
    Virtual,
)
from chunkfs.formats.volume import Location, Volume, every_cell, numbered_cells
from chunkfs.storage import File

# How long a walk may take before the first chunk is given, and before the first is called absent.
_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 5.0
_LARGEST_UNCHECKED, _LEAST_SHARE = 1 << 30, 1024  # if over 1 GiB is claimed, external files must hold 1/1024 of it
_NO_CELLS = np.empty(0, np.int64)


def open_stored(dataset: Object, dtype: np.dtype[Any], allow_missing: bool) -> Volume:
    header = dataset.dataset
    shape = header.shape[::-1]
    common: dict[str, Any] = {"shape": shape, "dtype": dtype, "file": dataset.file}
    slabs: dict[str, Any] = {"path": dataset.path, "chunk_shape": slab_shape(shape, dtype.itemsize), **common}
    match header.storage:
        case Chunked() as storage:
            slabs["chunk_shape"] = storage.chunk_shape[::-1]
            return ChunkedVolume(storage=storage, is_plain=header.is_plain, fill=header.fill, **slabs)
        case Contiguous(None) | Virtual(()):
            return LibraryVolume(is_written=False, fill=header.fill, **slabs)
        case Contiguous(int(offset)) if header.is_plain:
            return ContiguousVolume(offset=offset, **common)
        case External(segments):
            if not header.is_plain:
                raise SourceError("is stored in external files in a type that needs converting, which is not supported")
            _check_claim(dataset, segments)
            return ExternalVolume(segments=segments, allow_missing=allow_missing, **slabs)
    return LibraryVolume(**slabs)


def _check_claim(dataset: Object, segments: Sequence[Segment]) -> None:
    """Refuses a shape far beyond what the external files hold, whose failing chunks no one could list."""
    claimed, held = math.prod(dataset.dataset.shape) * dataset.dataset.dtype.itemsize, 0
    for name, _, size in segments:
        if claimed <= max(_LARGEST_UNCHECKED, held * _LEAST_SHARE):
            return
        with suppress(MissingError):
            held += min(size, other_file(dataset.file, dataset.path, name, is_raw=True).size)
    if claimed > max(_LARGEST_UNCHECKED, held * _LEAST_SHARE):
        kind = SourceError if held else MissingError
        raise kind(f"needs {claimed:,} bytes, but its external files, such as {segments[0].file}, have {held:,}")


@dataclass(frozen=True, kw_only=True)
class ChunkedVolume(Volume):
    """Chunks are looked up a page of neighbours at a time, so the first costs little even in a large index.

    The usual index has no checksums, and damage makes a search in it miss. So it is also walked from end to end, within
    a time limit, and a chunk that the search and the walk disagree on is an error.
    """

    file: File
    path: bytes
    storage: Chunked
    is_plain: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.grid.size >= 1 << 63:
            raise SourceError(f"the shape {list(self.shape)} has too many chunks")

    def key_parts(self) -> tuple[object, ...]:
        return "hdf5 chunked", self.path

    def locate(self, cell: Cell) -> Location | None:
        number = sum(map(mul, cell, self._strides))
        walk = self._walk_to_check(_QUICK_SECONDS)
        if walk is not None and walk.damage is None and not _holds(walk.cells, number):
            return None
        if walk is not None and walk.damage is not None and _holds(walk.suspects, number):
            raise self._damage(walk.damage)
        page, row = divmod(number, CELLS_PER_PAGE)
        start, stop, mask = objects.ask_cached(self.file, "page", self.path, page)[row].tolist()
        if stop:
            return Location(self.file, start, stop, mask)
        walk = walk or self._walk_to_check(_SLOW_SECONDS)
        if walk is not None and (walk.damage is not None or _holds(walk.cells, number)):
            raise self._damage(walk.damage or "a search misses a chunk that it lists")
        return None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        steps = self._filters(cell, location)
        if self.is_plain and filters.can_undo(steps):
            return np.ndarray(self.chunk_shape, self.dtype, filters.undo(steps, data, self.chunk_bytes), order="F")
        filters.check_length(steps, data, self.storage.chunk_bytes)
        return read_items(self.file, self.path, self.box(cell), self.dtype, location.start, bytes(data))

    @property
    def part_shape(self) -> Vector | None:
        return (1,) * len(self.shape) if self.is_plain and not self.storage.filters else None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        stop = location.start + self.chunk_bytes
        if self.part_shape is None or location.stop != stop or stop > self.file.size:
            return None  # reading it whole will say what is wrong
        strides = first_axis_fastest(self.chunk_shape, self.dtype.itemsize)
        return read_raw(self.file, location.start, self.dtype, strides, part)

    @property
    def scans_everything(self) -> bool:
        return True

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        try:
            walk = self._walk_to_check(_QUICK_SECONDS) or self._walk(math.inf)
        except SourceError as error:
            yield error
            return
        if walk is None:
            raise UnlistableError("its chunk index can be searched but not listed", self.file)
        if walk.damage is not None:
            yield self._damage(walk.damage)
        yield from numbered_cells(walk.cells, self.grid.stop, cells)

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": filters.describe(self.storage.filters)}

    @cached_property
    def _strides(self) -> Vector:
        return first_axis_fastest(self.grid.stop, 1)

    def _filters(self, cell: Cell, location: Location) -> Sequence[Filter]:
        if not self.storage.filters_edges and self.shape_of(cell) != self.chunk_shape:
            return ()
        return filters.applied(self.storage.filters, cast(int, location.detail))

    def _walk_to_check(self, seconds: float) -> IndexWalk | None:
        """None if the search must be trusted."""
        return None if self.storage.has_checksums else self._walk(seconds)

    def _walk(self, seconds: float) -> IndexWalk | None:
        outcome: IndexWalk | Failure | None = objects.outcome_cached(self.file, "walk", self.path, seconds)
        return IndexWalk(_NO_CELLS, _NO_CELLS, outcome.cause) if isinstance(outcome, Failure) else outcome

    def _damage(self, cause: str) -> SourceError:
        return objects.failure(self.file, self.path, f"its chunk index is damaged: {cause}")


def _holds(numbers: NDArray[np.int64], number: int) -> bool:
    at = numbers.searchsorted(number)
    return bool(at < len(numbers) and numbers[at] == number)


def read_items(
    file: File, path: bytes, box: Box, dtype: np.dtype[Any], start: int = 0, stored: bytes = b""
) -> NDArray[Any]:
    """Have the library decode `box`. Both are in N5 order. `stored` saves it from fetching the chunk at `start`."""
    items = objects.ask(file, "items", path, Box(box.start[::-1], box.stop[::-1]), start, stored)
    return np.frombuffer(items, dtype).reshape(box.shape, order="F")


@dataclass(frozen=True, kw_only=True)
class LibraryVolume(Volume):
    """Compact, or of a type that needs converting, or never written."""

    file: File
    path: bytes
    is_written: bool = True

    def key_parts(self) -> tuple[object, ...]:
        return "hdf5 library", self.path

    def locate(self, cell: Cell) -> Location | None:
        return Location(self.file, 0, 0) if self.is_written else None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        return read_items(self.file, self.path, self.box(cell), self.dtype)

    def scan(self, cells: Box) -> Iterator[list[Cell]]:
        return every_cell(cells.intersect(self.grid)) if self.is_written else iter(())

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": "raw"}


@dataclass(frozen=True, kw_only=True)
class ExternalVolume(Volume):
    """Stored item after item, in ranges of other files that follow one another."""

    file: File
    path: bytes
    segments: tuple[Segment, ...]
    allow_missing: bool  # a missing file then reads as zeros

    def key_parts(self) -> tuple[object, ...]:
        return "hdf5 external", self.path

    def locate(self, cell: Cell) -> Location | None:
        skip, left = slab_bytes(self, cell)
        pieces: list[Location | int] = []  # a number stands for so many zeros
        for name, offset, size in self.segments:
            if left and skip < size:
                length = min(left, size - skip)
                pieces.append(self._piece(name, offset + skip, length))
                left -= length
            skip = max(0, skip - size)
        if left:
            raise objects.failure(self.file, self.path, "its external files are too few for its shape")
        if len(pieces) > 1:
            return Location(self.file, 0, 0, tuple(pieces))
        return pieces[0] if isinstance(pieces[0], Location) else None

    def _piece(self, name: str, start: int, length: int) -> Location | int:
        try:
            return Location(other_file(self.file, self.path, name, is_raw=True), start, start + length)
        except MissingError:
            if self.allow_missing:
                return length
            raise

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        if location.detail is not None:
            data = b"".join(
                bytes(piece) if isinstance(piece, int) else piece.file.read(piece.start, piece.stop or 0, "the chunk")
                for piece in cast(tuple[Location | int, ...], location.detail)
            )
        return np.ndarray(self.shape_of(cell), self.dtype, data, order="F")

    def scan(self, cells: Box) -> Iterator[list[Cell]]:
        return every_cell(cells.intersect(self.grid))

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": "raw, in external files"}
