"""Finding the data files of a mag folder. Each is named z<k>/y<j>/x<i>.wkw, for its position in whole files."""

import itertools
from collections.abc import Iterator
from functools import partial

from chunkfs.errors import SourceError, UnlistableError
from chunkfs.formats.wkw.cube import read_header
from chunkfs.formats.wkw.header import Header
from chunkfs.grid import Box, Vector, parse_index
from chunkfs.storage import Place

HEADER_FILE = "header.wkw"
EVERYWHERE = Box.of((1 << 62,) * 3)

_NAMES = (("x", ".wkw"), ("y", ""), ("z", ""))
_SAMPLE_SIZE = 4
# Folders of any size and format are looked into. A layer has few children, and a mag shows itself in the first few.
_NAMES_TO_CONSIDER = 200


def index_in(name: str, axis: int) -> int | None:
    prefix, suffix = _NAMES[axis]
    if name.startswith(prefix) and name.endswith(suffix):
        return parse_index(name.removeprefix(prefix).removesuffix(suffix))
    return None


def file_at(folder: Place, x: int, y: int, z: int) -> Place:
    return folder / f"z{z}/y{y}/x{x}.wkw"


def position_of(file: Place) -> Vector | None:
    """None unless the path follows the naming scheme."""
    steps = (file.name, file.parent.name, file.parent.parent.name)
    found = tuple([index for axis, name in enumerate(steps) if (index := index_in(name, axis)) is not None])
    return found if len(found) == 3 else None


def first_subfolders(folder: Place) -> list[str]:
    children = itertools.islice(folder.list(), _NAMES_TO_CONSIDER)
    return [name for name, is_folder in children if is_folder is not False]


def has_rows(folder: Place, subfolders: list[str]) -> bool:
    """A quick look for z<k>/y<j>, which tells whether a walk is worth its cost."""
    planes = [folder / name for name in subfolders if index_in(name, 2) is not None][:_SAMPLE_SIZE]
    rows = (name for plane in planes for name in first_subfolders(plane))
    return any(index_in(name, 1) is not None for name in rows)


def walk(folder: Place, within: Box = EVERYWHERE) -> Iterator[Vector | SourceError]:
    """The position, x first, of each file. A folder that cannot be listed yields its error."""
    planes = _indices(folder, 2, within)
    if isinstance(planes, SourceError):
        yield planes
        return
    for z, rows in zip(planes, _each(folder, [f"z{z}" for z in planes], 1, within), strict=True):
        if isinstance(rows, SourceError):
            yield rows
            continue
        for y, row in zip(rows, _each(folder, [f"z{z}/y{y}" for y in rows], 0, within), strict=True):
            yield from [row] if isinstance(row, SourceError) else [(x, y, z) for x in row]


def hull(folder: Place) -> Box:
    """The smallest box, in whole files, around all that exist."""
    low, high = EVERYWHERE.stop, EVERYWHERE.start
    for position in walk(folder):
        if isinstance(position, SourceError):
            raise position
        low, high = tuple(map(min, low, position)), tuple(map(max, high, position))
    return Box.of((0, 0, 0)) if low == EVERYWHERE.stop else Box(low, tuple([index + 1 for index in high]))


def sample_headers(folder: Place) -> list[Header | SourceError]:
    """Those of the first few data files."""
    headers: list[Header | SourceError] = []
    for position in itertools.islice(walk(folder), _SAMPLE_SIZE):
        try:
            if isinstance(position, SourceError):
                headers.append(position)
            elif file := file_at(folder, *position).file():
                headers.append(read_header(file))
        except SourceError as error:
            headers.append(error)
    return headers


def _each(folder: Place, paths: list[str], axis: int, within: Box) -> Iterator[list[int] | SourceError]:
    return folder.store.map(partial(_indices, axis=axis, within=within), [folder / path for path in paths])


def _indices(folder: Place, axis: int, within: Box) -> list[int] | SourceError:
    start, stop = within.start[axis], within.stop[axis]
    if axis and stop - start == 1:
        return [start]  # listing what lies below tells as much
    try:
        found = [index_in(child.name, axis) for child in folder.list()]
    except UnlistableError:
        raise
    except SourceError as error:
        return error
    return sorted(index for index in found if index is not None and start <= index < stop)
