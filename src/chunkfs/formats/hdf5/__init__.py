"""HDF5, BigDataViewer and Imaris. h5py reads their structure in other processes; see `library.py`."""

import re

from chunkfs.formats.extras import require
from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import File, Place
from chunkfs.storage.seekable import Seekable

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HEAD_BYTES = 4096 + len(_SIGNATURE)
_SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".h5ad", ".ims", ".mat", ".nc", ".nc4", ".nxs", ".nwb")
_SPIM_DATA = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!].*)?<SpimData[\s>]", re.DOTALL)


def recognise(place: Place, opener: Opener) -> Node | None:
    file = place.file() if place.is_file() else None
    if file is None:
        return None
    head = Seekable(file).read(_HEAD_BYTES)
    if _has_signature(file, head):
        return _open_hdf5(file)
    if _SPIM_DATA.match(head):
        from chunkfs.formats.hdf5 import bigdataviewer

        require("BigDataViewer", "defusedxml", "h5py", "hdf5plugin")
        return bigdataviewer.open_xml(file)
    return None


def _has_signature(file: File, head: bytes) -> bool:
    """It may follow a user block of 512 bytes, 1024, 2048, ... We read further only if the name suggests HDF5."""
    starts = [start for start in (0, *(512 << power for power in range(54))) if start + 8 <= file.size]
    if any(head.startswith(_SIGNATURE, start) for start in starts):
        return True
    further = (file.read(start, start + 8) for start in starts if start > len(head))
    return file.place.name.lower().endswith(_SUFFIXES) and _SIGNATURE in further


def _open_hdf5(file: File) -> Node:
    from chunkfs.formats.hdf5 import bigdataviewer, groups, imaris, objects

    require("HDF5", "h5py", "hdf5plugin")
    root = objects.Object.root(file)
    if imaris.is_imaris(root):
        return imaris.open_imaris(root)
    return bigdataviewer.open_alone(root) or groups.HDF5Group(root)
