"""A folder mirrored lazily: containers in it are opened on demand, and other files pass through."""

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from chunkfs.errors import SourceError, UnlistableError
from chunkfs.formats.nodes import Blob, Group, Node, Opener, Unopened
from chunkfs.storage import Child, Place


class Folder(Group):
    """Also serves as the group of a format whose groups are plain folders. `hidden` names its metadata files."""

    def __init__(
        self,
        place: Place,
        opener: Opener,
        *,
        format: str | None = None,
        attributes: Mapping[str, Any] | None = None,
        hidden: frozenset[str] = frozenset(),
        mtime: float | None = None,
    ) -> None:
        self.format = format
        self.attributes = attributes
        self.mtime = mtime if mtime is not None else stat.mtime if (stat := place.stat()) else 0.0
        self._place = place
        self._opener = opener
        self._hidden = hidden

    def children(self) -> Iterable[Child]:
        # A file may turn out to be a container, which shows as a folder; only opening it would tell.
        found = [Child(name, is_folder or None) for name, is_folder in self._place.list() if name not in self._hidden]
        return sorted(found, key=lambda child: natural_order(child.name))

    def child(self, name: str) -> Node | None:
        if name in self._hidden:
            return None
        place = self._place / name
        stat = place.stat()
        if stat is None:
            return self._remote_folder(place) if place.store.is_remote else None
        if stat.is_folder:
            return Unopened(partial(self._open_folder, place), stat.mtime)
        return self._opener(place)

    def _open_folder(self, place: Place) -> Node:
        stat, ancestor = place.stat(), place
        while stat is not None and stat.version is not None and ancestor.key != "/":
            ancestor = ancestor.parent
            try:
                above = ancestor.stat()
            except SourceError:  # we have climbed out of what we may see
                break
            if above is not None and above.version == stat.version:
                raise SourceError(f"is a link back to {ancestor}, which would make the tree endless", place)
        return self._opener(place)

    def _remote_folder(self, place: Place) -> Node | None:
        """A remote folder exists only in that something is found below it."""
        found = has_children(place)
        if found is None:
            node = self._opener(place)
            return None if isinstance(node, Group) and node.format is None else node
        return Unopened(partial(self._opener, place), self.mtime) if found else None


class PlainFolder(Group):
    """A folder shown byte for byte, in which nothing is taken for a container."""

    holds_only_files = True

    def __init__(self, place: Place, format: str, mtime: float, attributes: Mapping[str, Any] | None = None) -> None:
        self.format = format
        self.mtime = mtime
        self.attributes = attributes
        self._place = place

    def children(self) -> Iterable[Child]:
        return sorted(self._place.list(), key=lambda child: natural_order(child.name))

    def child(self, name: str) -> Node | None:
        place = self._place / name
        try:
            stat = place.stat()
            if stat is not None and not stat.is_folder and (file := place.file()):
                return Blob.of_file(file)
            if stat is None and not (place.store.is_remote and has_children(place)):
                return None
        except SourceError as error:
            return Blob.of_error(error, self.mtime)
        return PlainFolder(place, str(self.format), self.mtime)


def folders_above(place: Place, most: int) -> list[Place]:
    """Nearest first."""
    folders: list[Place] = []
    while len(folders) < most and place.key != "/":
        place = place.parent
        folders.append(place)
    return folders


def has_children(place: Place) -> bool | None:
    """None if the store has no listings."""
    try:
        return next(place.list(), None) is not None
    except UnlistableError:
        return None


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts s2 before s10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
