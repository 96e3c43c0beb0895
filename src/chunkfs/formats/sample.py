"""The first names in a folder, which is all that can be afforded of one with millions."""

import itertools
from typing import NamedTuple

from chunkfs.storage import Child, Place

_SIZE = 200


class _Sample(NamedTuple):
    children: tuple[Child, ...]

    @property
    def nbytes(self) -> int:
        return sum(len(child.name) + 120 for child in self.children)


def first_children(folder: Place) -> tuple[Child, ...]:
    """One listing serves every format that looks into the folder. May raise UnlistableError."""
    return folder.recent("first children", lambda: _Sample(tuple(itertools.islice(folder.list(), _SIZE)))).children
