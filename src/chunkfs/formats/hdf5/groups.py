"""A plain HDF5 file as its own hierarchy."""

import hashlib
import os
from collections.abc import Iterable

from chunkfs.formats.folder import natural_order
from chunkfs.formats.hdf5.conventions import open_array
from chunkfs.formats.hdf5.objects import Object
from chunkfs.formats.hdf5.records import DatasetHeader
from chunkfs.formats.nodes import Group, Node, is_valid_name
from chunkfs.storage import Child

_RESERVED = ("attributes.json", "chunkfs-error.txt", "zarr.json", ".zarray", ".zgroup", ".zattrs")


class HDF5Group(Group):
    format = "hdf5"

    def __init__(self, group: Object, above: tuple[Object, ...] = ()) -> None:
        self.mtime = group.file.stat.mtime
        self.metadata = group.metadata
        self._group = group
        self._lineage = (*above, group)

    def children(self) -> Iterable[Child]:
        return [Child(name, True) for name in sorted(map(_folder_name, self._group.names()), key=natural_order)]

    def child(self, name: str) -> Node | None:
        stored = self._stored_name(name)
        member = None if stored is None else self._group.find(stored)
        if member is None:
            return None
        if isinstance(member.header, DatasetHeader):
            return open_array(member, name)
        for group in self._lineage:
            if (group.file.place, group.header.address) == (member.file.place, member.header.address):
                target = os.fsdecode(group.path)
                raise self._group.error(f"{name} is a link back to {target}, which would make the tree endless")
        return HDF5Group(member, self._lineage)

    def _stored_name(self, name: str) -> bytes | None:
        if _can_be_folder(name) and "%" not in name:
            return os.fsencode(name)
        if "%" not in name:
            return None
        return next((stored for stored in self._group.names() if _folder_name(stored) == name), None)


def _can_be_folder(name: str) -> bool:
    return is_valid_name(name) and name not in _RESERVED


def _folder_name(stored: bytes) -> str:
    """A member may be called anything; a folder may not."""
    name = os.fsdecode(stored)
    return name if _can_be_folder(name) else f"{name[:50]}%{hashlib.sha256(stored).hexdigest()[:8]}"
