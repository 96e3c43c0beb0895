"""Zarr 2 and 3. Arrays and groups keep their paths, with the axes reversed; an OME-Zarr image is a pyramid."""

from chunkfs.formats.folder import Folder
from chunkfs.formats.nodes import Array, Node, Opener
from chunkfs.formats.zarr.documents import METADATA_FILES, open_level, read_document
from chunkfs.storage import Place


def recognise(place: Place, opener: Opener) -> Node | None:
    if place.is_file():
        return None
    document = read_document(place)
    if document is None:
        return None
    if document.is_array:
        return Array(level=open_level(document))
    attributes = {"chunkfs": {"format": document.format, "attributes": document.attributes}}
    return Folder(place, opener, format=document.format, attributes=attributes, hidden=METADATA_FILES)
