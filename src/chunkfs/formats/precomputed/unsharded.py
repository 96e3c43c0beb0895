"""A scale with one file per chunk, named for its box in the scale's own coordinates.

`info` does not say how the names are spelt, so absence takes several looks, and the first names in the folder.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.errors import AccessDeniedError, SourceError, blame
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.formats.precomputed.encodings import Encoding
from chunkfs.formats.precomputed.files import (
    SUFFIXES,
    FirstNames,
    Suffix,
    compression_of,
    find_leftovers,
    real_data_name,
    sample_names,
    without_junk,
)
from chunkfs.formats.volume import Location, Volume
from chunkfs.loss.traces import unfinished
from chunkfs.storage import Child, Place, Presence
from chunkfs.storage.base import Span

_RANGE = r"(-?[0-9]{1,20})-(-?[0-9]{1,20})"
RANGE_NAME = re.compile(_RANGE)
CHUNK_NAME = re.compile(rf"{_RANGE}([_/]){_RANGE}[_/]{_RANGE}(.*)", re.DOTALL)

_MAX_NESTED_FOLDERS = 4  # each costs a listing


class Spelling(NamedTuple):
    """One way to name a chunk: the ranges are joined by "_", or by "/" into nested folders."""

    separator: str
    suffix: Suffix

    def path(self, ranges: list[str]) -> str:
        return self.separator.join(ranges) + self.suffix


SPELLINGS = tuple(Spelling(separator, suffix) for separator in "_/" for suffix in SUFFIXES)


class Naming(NamedTuple):
    """Vectors are (x, y, z)."""

    offset: Vector
    size: Vector
    chunk: Vector

    def ranges(self, cell: Cell) -> list[str]:
        """The three parts of a cell's name."""
        return [
            f"{offset + index * step}-{offset + min(index * step + step, size)}"
            for index, offset, size, step in zip(cell, *self, strict=False)
        ]

    def parse(self, path: str) -> tuple[Cell, Spelling] | None:
        """The cell that a path below the scale's folder names exactly."""
        match = CHUNK_NAME.fullmatch(path)
        if match is None or match[8] not in SUFFIXES:
            return None
        cell = []
        for start, offset, size, step in zip(match.group(1, 4, 6), *self, strict=True):
            if not 0 <= int(start) - offset < size:
                return None
            cell.append((int(start) - offset) // step)
        if match[3].join(self.ranges(tuple(cell))) + match[8] != path:
            return None
        return tuple(cell), Spelling(match[3], Suffix(match[8]))

    def touched(self, path: str) -> Box | None:
        """The cells that overlap the box in a path, on this grid or not. None if there are none."""
        match = CHUNK_NAME.fullmatch(path)
        if match is None:
            return None
        start, stop = (
            tuple([int(end) - offset for end, offset in zip(ends, self.offset, strict=True)])
            for ends in (match.group(1, 4, 6), match.group(2, 5, 7))
        )
        cells = Box(start, stop).intersect(Box.of(self.size)).cells(self.chunk)
        return cells if cells.size else None


@dataclass(frozen=True, kw_only=True)
class Listing:
    seen: tuple[Spelling, ...]  # in the order of SPELLINGS
    possible: tuple[Spelling, ...]  # those that the listing does not rule out
    own: int  # how many files are on this grid and no other
    strays: tuple[tuple[str, Box], ...]  # named like chunks but for no cell, with the cells that they overlap
    misfit: str | None  # one of the files, if none is a chunk
    leftovers: Mapping[Cell, str]  # the temporary files of a copy
    has_files: bool | None  # None if the folder cannot be listed

    @property
    def nbytes(self) -> int:
        return 500 * (len(self.strays) + len(self.leftovers))

    def stray_for(self, cell: Cell) -> str | None:
        """A file that suggests that the cell is stored under a name other than its own."""
        if len(self.strays) > self.own:  # most of the sample is misnamed, so the rest probably is too
            return self.strays[0][0]
        return self.misfit or next((name for name, cells in self.strays if cells.holds(cell)), None)


def list_scale(folder: Place, naming: Naming, copies: tuple[Naming, ...]) -> Listing:
    """`copies` are the other grids that `info` declares, whose files share the folder."""
    sample = _sample_paths(folder)
    seen, own, explained, strays = set(), 0, False, []
    for path in sample.names:
        real = real_data_name(path) or path
        parsed, is_copy = naming.parse(real), any(copy.parse(real) for copy in copies)
        if parsed or is_copy:
            explained = True
        if parsed and real == path:
            seen.add(parsed[1])
            if not is_copy:
                own += 1
        elif not parsed and not is_copy and (cells := naming.touched(real)):
            strays.append((path, cells))
    return Listing(
        seen=tuple(spelling for spelling in SPELLINGS if spelling in seen),
        possible=tuple(spelling for spelling in SPELLINGS if spelling in seen or not sample.is_complete),
        own=own,
        strays=tuple(strays),
        misfit=None if explained else min(sample.names, default=None),
        leftovers={at[0]: path for real, path in find_leftovers(folder, sample).items() if (at := naming.parse(real))},
        has_files=sample.has_files,
    )


def stray_error(folder: Place, path: str, naming: Naming, cell: Cell = (0, 0, 0)) -> SourceError:
    expected = "_".join(naming.ranges(cell))
    return SourceError(f"holds {path}, which fits no known layout: `info` calls for names such as {expected}", folder)


def walk_paths(list_folder: Callable[[str], Iterable[Child]], start: str = "") -> Iterator[str | SourceError]:
    """Paths of the files below a scale's folder, flat or nested. A nested folder that cannot be read is an error."""
    for name in without_junk(list_folder(start)):
        path = f"{start}/{name}" if start else name
        if path.count("/") < 2 and RANGE_NAME.fullmatch(name):
            try:
                yield from walk_paths(list_folder, path)
            except SourceError as error:
                yield error.detached()
        else:
            yield path


def _sample_paths(folder: Place) -> FirstNames:
    nested: set[str] = set()
    is_cut = False

    def paths() -> Iterator[str]:
        nonlocal is_cut
        for path in walk_paths(lambda inner: (folder / inner if inner else folder).list()):
            if isinstance(path, str) and "/" in path:
                nested.add(path.rpartition("/")[0])
            if isinstance(path, SourceError) or len(nested) > _MAX_NESTED_FOLDERS:
                is_cut = True
                return
            yield path

    sample = sample_names(folder, paths())
    return FirstNames(sample.names, sample.is_complete and not is_cut)


_BATCH = 256
_PLAIN, _GZIP = SPELLINGS[:2]


@dataclass(frozen=True, kw_only=True)
class UnshardedVolume(Volume):
    """Of several files for one cell, which one counts depends on the source alone, never on what was read before."""

    folder: Place
    naming: Naming
    copies: tuple[Naming, ...]  # the scale's other chunk sizes
    encoding: Encoding

    @property
    def scans_everything(self) -> bool:
        return True

    def listing(self) -> Listing:
        arguments = (self.folder, self.naming, self.copies)
        return self.folder.recent(arguments, list_scale, *arguments)

    def key_parts(self) -> tuple[object, ...]:
        return "precomputed", self.encoding.name, self.encoding.block_xyz

    def locate(self, cell: Cell) -> Location | None:
        if location := self._find(cell):
            return location
        listing = self.listing()
        if leftover := listing.leftovers.get(cell[:3]):
            raise unfinished(self.folder, leftover)
        if stray := listing.stray_for(cell[:3]):
            raise stray_error(self.folder, stray, self.naming, cell)
        return None

    def unfinished(self) -> SourceError | None:
        """One of the chunks of which a copy has left only a temporary file."""
        lost = (path for cell, path in sorted(self.listing().leftovers.items()) if not self._locate_quietly(cell))
        return next((unfinished(self.folder, path) for path in lost), None)

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        compression = compression_of(location.file, _suffix(location), data)
        with blame(location.file):
            return self.encoding.decode(data, compression, self.shape_of(cell), self.dtype, self.preferred_order)

    @property
    def part_shape(self) -> Vector | None:
        return (1, 1, 1, 1) if self.encoding.name == "raw" else None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        if _suffix(location).compression:
            return None
        file = location.file
        return self.encoding.read_part(Span(file, 0, file.size), self.shape_of(cell), self.dtype, part)

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        batch: list[Cell] = []
        first_spelling = None
        for path in walk_paths(self.folder.stored_children):
            if isinstance(path, SourceError):
                yield path
            elif parsed := self.naming.parse(path):
                cell, spelling = (*parsed[0], 0), parsed[1]
                first_spelling = first_spelling or spelling
                if cells.holds(cell) and not self._is_repeat(cell, spelling, first_spelling):
                    batch.append(cell)
            elif error := self._stray_error(path):
                yield error
            if len(batch) == _BATCH:
                yield batch
                batch = []
        if batch:
            yield batch
        if first_spelling is None and (misfit := self.listing().misfit) and not self.naming.touched(misfit):
            yield stray_error(self.folder, misfit, self.naming)

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        suffixes = []
        with suppress(SourceError):  # `locate` reports it
            if cell is None:
                suffixes = [spelling.suffix for spelling in self.listing().seen]
            elif location := self.locate(cell):
                suffixes = [_suffix(location)]
        compressions = " or ".join(sorted({name for suffix in suffixes if (name := suffix.compression)}))
        return {"encoding": f"{self.encoding.name} + {compressions}" if compressions else self.encoding.name}

    def _find(self, cell: Cell, usual: Spelling | None = None) -> Location | None:
        ranges, refusal = self.naming.ranges(cell), None
        for spellings in self._rounds(ranges, usual):
            each = self.folder.store.map if len(spellings) > 1 else map
            for found in each(lambda spelling: self._probe(ranges, spelling), spellings):
                if isinstance(found, Location):
                    return found
                refusal = refusal or found
        if refusal:
            raise refusal.detached()
        return None

    def _rounds(self, ranges: list[str], usual: Spelling | None) -> Iterator[Sequence[Spelling]]:
        """The spellings in order of precedence, grouped by which to ask for together. Plain comes before compressed."""
        yield [_PLAIN]
        usual = usual or self.folder.recent((self.naming, "usual"), self._usual_spelling)
        tried = list(dict.fromkeys([_PLAIN, Spelling(usual.separator, _PLAIN.suffix), usual]))
        yield tried[1:]
        others = [spelling for spelling in self.listing().possible if spelling not in tried]
        if others and not _may_be_folder(self.folder / ranges[0]):
            others = [spelling for spelling in others if spelling.separator != "/"]
        yield others

    def _usual_spelling(self) -> Spelling:
        """The spelling of the first cell's file."""
        with suppress(SourceError):
            if location := self._find((0, 0, 0), _GZIP):
                is_flat = location.file.place.parent == self.folder
                return Spelling("_" if is_flat else "/", _suffix(location))
        return _GZIP

    def _probe(self, ranges: list[str], spelling: Spelling) -> Location | AccessDeniedError | None:
        """A refusal is returned, since a bucket without listing refuses every name that it does not have."""
        try:
            file = self.folder.stored_file(spelling.path(ranges))
        except AccessDeniedError as refusal:
            return refusal.detached()
        return None if file is None else Location(file, detail=spelling.suffix)

    def _is_repeat(self, cell: Cell, spelling: Spelling, first: Spelling) -> bool:
        """Whether another file for this cell takes precedence. Works without remembering millions of cells."""
        if spelling == first:
            return False
        ranges = self.naming.ranges(cell)
        try:
            return any(self._probe(ranges, other) for other in (first, *SPELLINGS[: SPELLINGS.index(spelling)]))
        except SourceError:
            return True  # something is there under the other name, so the walk meets it

    def _stray_error(self, path: str) -> SourceError | None:
        """A file that is named for no cell matters if it overlaps one that has no file of its own."""
        real = real_data_name(path) or path
        if parsed := self.naming.parse(real):
            return None if self._locate_quietly(parsed[0]) else unfinished(self.folder, path)
        cells = None if any(copy.parse(real) for copy in self.copies) else self.naming.touched(real)
        for cell in cells.points() if cells else ():
            if self._locate_quietly(cell) is None:
                return stray_error(self.folder, path, self.naming, cell)
        return None

    def _locate_quietly(self, cell: Cell) -> Location | None:
        try:
            return self.locate(cell)
        except SourceError:
            return None


def _suffix(location: Location) -> Suffix:
    assert isinstance(location.detail, Suffix)
    return location.detail


def _may_be_folder(place: Place) -> bool:
    try:
        return place.presence() is not Presence.ABSENT
    except AccessDeniedError:
        return True
