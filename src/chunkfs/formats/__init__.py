"""The list of formats. Each is a package with `recognise(place, opener)`: a node, or None if it is not theirs."""

from contextlib import suppress
from importlib import import_module

from chunkfs.errors import SourceError, as_source_error
from chunkfs.formats.folder import Folder
from chunkfs.formats.nodes import Blob, Node
from chunkfs.storage import Place

# The first to recognise a place wins. A webKnossos dataset may also carry Zarr or N5 metadata, so it comes first.
# Each is imported when its turn comes, which keeps mounting quick. Beside it are the files that it looks for in a
# folder, which a server is asked for all at once. They save time, and decide nothing.
FORMATS = {
    "wkw": ("datasource-properties.json", "header.wkw", "1/header.wkw"),
    "precomputed": ("info",),
    "n5": ("attributes.json",),
    "blosc2": ("chunks.b2frame", "embed.b2e"),
    "zarr": ("zarr.json", ".zarray", ".zgroup", ".zattrs"),
}


def open_node(place: Place) -> Node:
    """The container at `place`, or else the plain file or folder. Raises SourceError if it cannot be opened."""
    try:
        if place.store.is_remote and not place.is_file():
            list(place.store.map(_look_ahead, [place / name for names in FORMATS.values() for name in names]))
        for name in FORMATS:
            node: Node | None = import_module(f"{__name__}.{name}").recognise(place, open_node)
            if node is not None:
                return node
        if place.is_file() and (file := place.file()):
            return Blob.of_file(file)
        return Folder(place, open_node)
    except Exception as error:
        raise as_source_error(error, place)  # noqa: B904


def _look_ahead(place: Place) -> None:
    with suppress(SourceError):  # a format that needs the answer will ask again
        place.stat()
