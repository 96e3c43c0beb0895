"""Blosc2 frames, contiguous and sparse, and the stores built from them (.b2z, .b2d and .b2e).

The frame is parsed here; the C library sees only single chunks. `blosc2.open` is never called, since it may
evaluate a saved expression or go to the network.
"""

from chunkfs.errors import blame
from chunkfs.formats.blosc2.contents import PEEK_BYTES, read_contents
from chunkfs.formats.blosc2.header import is_frame
from chunkfs.formats.blosc2.members import EMBED_NAME, ZIP_MAGIC, open_archive
from chunkfs.formats.blosc2.stores import SPARSE_NAME, open_frame, open_store
from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import File, Place


def recognise(place: Place, opener: Opener) -> Node | None:
    if place.is_file() and (file := place.file()):
        return _recognise_file(file, opener)
    marks = [place / SPARSE_NAME, place / EMBED_NAME]
    index, embed = place.store.map(lambda mark: mark.file() if mark.is_file() else None, marks)
    if index is not None and read_contents(index).header.is_sparse:
        return open_frame(index, opener)
    return None if embed is None else open_store(place, embed, opener)


def _recognise_file(file: File, opener: Opener) -> Node | None:
    head = file.cached("blosc2 head", _read_head, file)
    if is_frame(head):
        return open_frame(file, opener, head)
    if head.startswith(ZIP_MAGIC):
        with blame(file):
            archive = file.cached("blosc2 archive", open_archive, file, head)
        if archive is not None and (embed := Place(archive, f"/{EMBED_NAME}").file()):
            return open_store(Place(archive, "/"), embed, opener)
    return None


def _read_head(file: File) -> bytes:
    """Empty for other files, so that remembering a folder full of them costs little."""
    head = file.read(0, min(file.size, PEEK_BYTES))
    return head if is_frame(head) or head.startswith(ZIP_MAGIC) else b""
