"""A scale with one file per chunk. `info` does not say how the files are named, so absence takes several looks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.errors import AccessDeniedError, SourceError, blame
from chunkfs.formats.folder import has_children
from chunkfs.formats.precomputed.encodings import Encoding
from chunkfs.formats.precomputed.files import SUFFIXES, compression_of
from chunkfs.formats.precomputed.names import LAYOUTS, Layout, Naming
from chunkfs.formats.precomputed.survey import Survey, stray_error, take_survey, walk_paths
from chunkfs.formats.volume import Location, Volume
from chunkfs.grid import Box, Cell
from chunkfs.storage import Place

_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class UnshardedVolume(Volume):
    folder: Place
    naming: Naming
    copies: tuple[Naming, ...]  # the scale's other chunk sizes
    encoding: Encoding

    # The layouts met so far, which are tried first. They decide what a look-up costs, not whether it finds a chunk.
    likely: list[Layout] = field(default_factory=list, compare=False)

    def survey(self) -> Survey:
        arguments = (self.folder, self.naming, self.copies)
        return self.folder.recent(arguments, take_survey, *arguments)

    def locate(self, cell: Cell) -> Location | None:
        ranges = self.naming.ranges(cell)
        tried = tuple(self.likely) or LAYOUTS[:1]
        refusal = None
        for layout in tried:
            found = self._probe(ranges, layout)
            if isinstance(found, Location):
                return found
            refusal = refusal or found

        survey = self.survey()
        others = [layout for layout in survey.possible if layout not in tried]
        if others and not self.folder.recent(ranges[0], _may_hold_files, self.folder / ranges[0]):
            others = [layout for layout in others if layout.separator != "/"]
        results = self.folder.store.map(lambda layout: self._probe(ranges, layout), others)
        for layout, found in zip(others, results, strict=True):
            if isinstance(found, Location):
                self.likely[:] = [known for known in LAYOUTS if known == layout or known in self.likely]
                return found
            refusal = refusal or found
        if refusal:
            raise refusal
        if stray := survey.stray_for(cell[:3]):
            raise stray_error(self.folder, stray, self.naming, cell)
        return None

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        compression = compression_of(location.file, str(location.detail), data)
        with blame(location.file):
            return self.encoding.decode(data, compression, self.box(cell).shape, self.dtype)

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        batch: list[Cell] = []
        first_layout = None
        for path in walk_paths(self.folder):
            if isinstance(path, SourceError):
                yield path
            elif parsed := self.naming.parse(path):
                cell, layout = (*parsed[0], 0), parsed[1]
                first_layout = first_layout or layout
                if cells.holds(cell) and not self._is_repeat(cell, layout, first_layout):
                    batch.append(cell)
            elif error := self._stray_error(path):
                yield error
            if len(batch) == _BATCH:
                yield batch
                batch = []
        if batch:
            yield batch
        if first_layout is None and (misfit := self.survey().misfit) and not self.naming.touched(misfit):
            yield stray_error(self.folder, misfit, self.naming)

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts: dict[str, str | int] = {"encoding": self.encoding.name}
        if cell is None:
            suffixes = [layout.suffix for layout in self.likely]
        else:
            suffixes = [str(location.detail)] if (location := self._locate_quietly(cell)) else []
        if compressions := sorted({name for suffix in suffixes if (name := SUFFIXES[suffix])}):
            facts["encoding"] = f"{self.encoding.name} + {' or '.join(compressions)}"
        return facts

    def _probe(self, ranges: list[str], layout: Layout) -> Location | AccessDeniedError | None:
        """A refusal is returned, since a bucket without listing refuses every name that it does not have."""
        try:
            file = (self.folder / (layout.separator.join(ranges) + layout.suffix)).file()
        except AccessDeniedError as refusal:
            return refusal
        return None if file is None else Location(file, detail=layout.suffix)

    def _is_repeat(self, cell: Cell, layout: Layout, first_layout: Layout) -> bool:
        """Of several files for one cell only one counts. This finds out without remembering millions of cells."""
        if layout == first_layout:
            return False
        ranges = self.naming.ranges(cell)
        try:
            return any(self._probe(ranges, other) for other in (first_layout, *LAYOUTS[: LAYOUTS.index(layout)]))
        except SourceError:
            return True  # something is there under the other name, so the walk meets it

    def _stray_error(self, path: str) -> SourceError | None:
        """A file that is named for no cell matters if it overlaps one that has no file of its own."""
        cells = None if any(copy.parse(path) for copy in self.copies) else self.naming.touched(path)
        for cell in cells.points() if cells else ():
            if self._locate_quietly(cell) is None:
                return stray_error(self.folder, path, self.naming, cell)
        return None

    def _locate_quietly(self, cell: Cell) -> Location | None:
        try:
            return self.locate(cell)
        except SourceError:
            return None


def _may_hold_files(folder: Place) -> bool:
    try:
        return has_children(folder) is not False
    except AccessDeniedError:
        return True
