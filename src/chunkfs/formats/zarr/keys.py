"""The names of an array's chunk or shard files, and finding the ones that exist."""

import itertools
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

from chunkfs.errors import SourceError, UnlistableError, printable
from chunkfs.grid import Box, Cell, parse_index
from chunkfs.storage import File, Place

log = logging.getLogger(__name__)

_LEFTOVER = re.compile(r"\.((?:c\.)?[0-9]+(?:\.[0-9]+)*)\.[A-Za-z0-9]{6}")  # rsync's name for a file in transit
_FEW = 32  # asking for this many names is cheaper than a listing, which may hold millions
_BATCH = 1024

Found = Iterator[list[Cell] | SourceError]


@dataclass(frozen=True)
class Keys:
    """Names such as c/5/0/2 or 5.0.2, for the cell (2, 0, 5)."""

    rank: int
    separator: str
    prefix: tuple[str, ...] = ()
    # Zarr 2 stores were nested before their metadata could say so, and some writers state the wrong separator.
    either_separator: bool = False

    @property
    def is_flat(self) -> bool:
        """Whether all files lie in one folder."""
        return self.separator == "." or self.rank <= 1

    @cached_property
    def _templates(self) -> tuple[str, ...]:
        parts = [*self.prefix, *(f"{{{axis}}}" for axis in reversed(range(self.rank)))] or ["0"]
        return tuple(separator.join(parts) for separator in self._separators)

    @property
    def _separators(self) -> str:
        if self.either_separator and self.rank > 1:
            return "./" if self.separator == "." else "/."
        return self.separator

    def find(self, folder: Place, cell: Cell) -> File | None:
        for template in self._templates:
            if file := folder.stored_file(template.format(*cell)):
                return file
        return None

    def scan(self, folder: Place, cells: Box) -> Found:
        """The cells in the box that have a file, each once."""
        if cells.size <= _FEW:
            few = list(cells.points()) if cells.size else []
            exist = folder.store.map(partial(_may_exist, folder, self._templates), few)
            if stored := list(itertools.compress(few, exist)):
                yield stored
            return
        seen_any = False
        for found in self._walk(folder, cells, self.separator):
            seen_any = True
            yield found
        for separator in self._separators[1:]:
            for found in self._walk(folder, cells, separator):
                if seen_any and isinstance(found, list):
                    found = [cell for cell in found if not _may_exist(folder, self._templates[:1], cell)]
                yield found

    def _walk(self, folder: Place, cells: Box, separator: str) -> Found:
        if separator == ".":
            return _batches(self._flat(folder, cells))
        return _nested(folder / self.prefix[0] if self.prefix else folder, cells, ())

    def _flat(self, folder: Place, cells: Box) -> Iterator[Cell]:
        skip = len(self.prefix)
        for name in _names(folder):
            parts = name.split(".")
            if len(parts) == skip + self.rank and tuple(parts[:skip]) == self.prefix:
                cell = tuple([index for part in reversed(parts[skip:]) if (index := parse_index(part)) is not None])
                if len(cell) == self.rank and cells.holds(cell):
                    yield cell


def _may_exist(folder: Place, templates: tuple[str, ...], cell: Cell) -> bool:
    try:
        return any(folder.stored_file(template.format(*cell)) for template in templates)
    except SourceError:
        return True  # as in a listing; whoever reads it gets the error


def _nested(folder: Place, cells: Box, tail: Cell) -> Found:
    """Walk the folder that holds the cells which end in `tail`."""
    axis = len(cells.start) - len(tail) - 1
    wanted = range(cells.start[axis], cells.stop[axis])
    if axis and wanted.stop - wanted.start == 1:
        yield from _nested(folder / str(wanted.start), cells, (wanted.start, *tail))
        return
    indexes = (parse_index(name) for name in _names(folder))
    for found in _batches((index, *tail) for index in indexes if index is not None and index in wanted):
        if not axis or isinstance(found, SourceError):
            yield found
            continue
        for longer in found:
            yield from _nested(folder / str(longer[0]), cells, longer)


def _names(folder: Place) -> Iterator[str]:
    """Any error comes while iterating."""
    for name, _ in folder.list():
        if match := _LEFTOVER.fullmatch(name):
            folder.store.cache.get((folder, "leftover", name), _warn_of_leftover, folder / name, folder / match[1])
        else:
            yield name


def _warn_of_leftover(leftover: Place, real: Place) -> None:
    if real.stat() is None:
        log.warning("%s is left from a copy that did not finish, and %s is missing", printable(leftover), real.name)


def _batches(cells: Iterator[Cell]) -> Found:
    try:
        while batch := sorted(itertools.islice(cells, _BATCH)):
            yield batch
    except UnlistableError:
        raise
    except SourceError as error:
        yield error.detached()
