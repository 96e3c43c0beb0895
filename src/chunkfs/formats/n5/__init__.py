"""N5: folders are groups, and one whose attributes.json describes an array is a dataset."""

import itertools
from collections.abc import Mapping
from typing import Any

from chunkfs.errors import AccessDeniedError, UnlistableError, blame
from chunkfs.formats.metadata import read_attributes
from chunkfs.formats.n5.calibration import FACTOR_TABLES
from chunkfs.formats.n5.dataset import ATTRIBUTES, open_dataset
from chunkfs.formats.n5.group import N5Group
from chunkfs.formats.n5.payload import COMPRESSION_MEMBERS
from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import Place

_SEARCH_BREADTH = 16  # children to consider when looking for a subgroup
_FIRST_CHILDREN = ("s0", "timepoint0", "timepoint0/s0")


def recognise(place: Place, opener: Opener) -> Node | None:
    if place.is_file():
        return opener(place.parent) if place.name == ATTRIBUTES else None
    file = (place / ATTRIBUTES).file()
    if file is None:
        return None
    attributes, mtime = read_attributes(file), file.stat.mtime
    if not _is_dataset(place, attributes):
        return N5Group(place, opener, attributes, mtime)
    with blame(file):
        return open_dataset(place, attributes, mtime)


def _is_dataset(place: Place, attributes: Mapping[str, Any]) -> bool:
    """Groups carry some of a dataset's members too. Several, with no group below, mean a damaged dataset."""
    members = [name in attributes for name in ("dimensions", "blockSize", "dataType")]
    members.append(any(name in attributes for name in COMPRESSION_MEMBERS))
    if all(members):
        return not _only_describes_levels(place, attributes)
    return sum(members) >= 2 and not any(
        not name.isdigit() or _has_attributes(place / name) for name in _folders(place)
    )


def _only_describes_levels(place: Place, attributes: Mapping[str, Any]) -> bool:
    """BigStitcher gives a setup every member of a dataset. Taken for one, it would be all zeros and hide its levels."""
    tables = (attributes.get(name) for name in FACTOR_TABLES)
    if not any(isinstance(table, list) and table and isinstance(table[0], list) for table in tables):
        return False
    # A dataset that has such a table too keeps its blocks in numbered folders.
    folders = _folders(place)
    return bool(folders) and not any(name.isdigit() and not _has_attributes(place / name) for name in folders)


def _folders(place: Place) -> list[str]:
    """The first few. Without a listing, only the conventional names can be tried."""
    try:
        children = list(itertools.islice(place.list(), _SEARCH_BREADTH))
    except (UnlistableError, AccessDeniedError):
        return [name for name in _FIRST_CHILDREN if _has_attributes(place / name)]
    return [name for name, is_folder in children if is_folder is not False and not (place / name).is_file()]


def _has_attributes(folder: Place) -> bool:
    return (folder / ATTRIBUTES).is_file()
