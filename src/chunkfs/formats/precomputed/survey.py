"""What a look into an unsharded scale's folder tells about its layout, and about whether absence can be believed."""

from collections.abc import Iterator
from dataclasses import dataclass

from chunkfs.errors import SourceError
from chunkfs.formats.precomputed.files import Sample, list_names, sample_names
from chunkfs.formats.precomputed.names import LAYOUTS, RANGE_NAME, Layout, Naming
from chunkfs.grid import Box, Cell
from chunkfs.storage import Place

_MAX_NESTED_FOLDERS = 4  # each costs a listing


@dataclass(frozen=True, kw_only=True)
class Survey:
    seen: tuple[Layout, ...]  # in the order of LAYOUTS
    possible: tuple[Layout, ...]  # those that the listing does not rule out
    own: int  # how many files are on this grid and no other
    strays: tuple[tuple[str, Box], ...]  # named like chunks but for no cell, with the cells that they overlap
    misfit: str | None  # one of the files, if none is a chunk

    @property
    def nbytes(self) -> int:
        return 500 * len(self.strays)

    def stray_for(self, cell: Cell) -> str | None:
        """A file that suggests that the cell is stored under a name other than its own."""
        if len(self.strays) > self.own:  # then the part of the folder that we have not seen is no better
            return self.strays[0][0]
        return self.misfit or next((name for name, cells in self.strays if cells.holds(cell)), None)


def take_survey(folder: Place, naming: Naming, copies: tuple[Naming, ...]) -> Survey:
    """`copies` are the other grids that `info` declares, whose files share the folder."""
    sample = _sample_paths(folder)
    seen, own, explained, strays = set(), 0, False, []
    for path in sample.names:
        parsed, is_copy = naming.parse(path), any(copy.parse(path) for copy in copies)
        explained |= bool(parsed) or is_copy
        if parsed:
            seen.add(parsed[1])
            own += not is_copy
        elif not is_copy and (cells := naming.touched(path)):
            strays.append((path, cells))
    return Survey(
        seen=tuple(layout for layout in LAYOUTS if layout in seen),
        possible=tuple(layout for layout in LAYOUTS if layout in seen or not sample.is_complete),
        own=own,
        strays=tuple(strays),
        misfit=None if explained else min(sample.names, default=None),
    )


def stray_error(folder: Place, path: str, naming: Naming, cell: Cell = (0, 0, 0)) -> SourceError:
    expected = "_".join(naming.ranges(cell))
    return SourceError(f"holds {path}, which fits no known layout: `info` calls for names such as {expected}", folder)


def walk_paths(folder: Place, depth: int = 0) -> Iterator[str | SourceError]:
    """Paths of the files below a scale's folder, flat or nested. A nested folder that cannot be read is an error."""
    for name in list_names(folder):
        if depth < 2 and RANGE_NAME.fullmatch(name):
            try:
                for path in walk_paths(folder / name, depth + 1):
                    yield path if isinstance(path, SourceError) else f"{name}/{path}"
            except SourceError as error:
                yield error
        else:
            yield name


def _sample_paths(folder: Place) -> Sample:
    nested: set[str] = set()
    is_cut = False

    def paths() -> Iterator[str]:
        nonlocal is_cut
        for path in walk_paths(folder):
            if isinstance(path, str) and "/" in path:
                nested.add(path.rpartition("/")[0])
            if isinstance(path, SourceError) or len(nested) > _MAX_NESTED_FOLDERS:
                is_cut = True
                return
            yield path

    sample = sample_names(folder, paths())
    return Sample(sample.names, sample.is_complete and not is_cut)
