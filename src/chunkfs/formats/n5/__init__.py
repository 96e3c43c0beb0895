"""N5: folders are groups, and one whose attributes.json describes an array is a dataset."""

import itertools
from collections.abc import Mapping
from typing import Any

from chunkfs.errors import AccessDeniedError, UnlistableError, blame
from chunkfs.formats.metadata import read_attributes
from chunkfs.formats.n5.dataset import ATTRIBUTES, open_dataset
from chunkfs.formats.n5.group import N5Group
from chunkfs.formats.n5.payload import COMPRESSION_MEMBERS
from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import Place

_SEARCH_BREADTH = 16  # children to consider when looking for a subgroup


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
    return all(members) or (sum(members) >= 2 and not _holds_groups(place))


def _holds_groups(place: Place) -> bool:
    try:
        children = list(itertools.islice(place.list(), _SEARCH_BREADTH))
    except (UnlistableError, AccessDeniedError):
        return (place / "s0" / ATTRIBUTES).is_file()
    folders = [name for name, is_folder in children if is_folder is not False and not (place / name).is_file()]
    return any(not name.isdigit() or (place / name / ATTRIBUTES).is_file() for name in folders)
