"""The list of formats. Each is a package with `recognise(place, opener)`: a node, or None if it is not theirs."""

from contextlib import suppress
from functools import partial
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


# Single files that other programs read as they are. In a folder they pass through, unless all formats are asked for.
FILE_FORMATS = ("tiff", "hdf5", "mrc", "archive")


def open_node(place: Place, all_formats: bool = False) -> Node:
    """The container at `place`, or else the plain file or folder. Raises SourceError if it cannot be opened."""
    opener = partial(open_node, all_formats=all_formats)
    try:
        if place.store.is_remote and not place.is_file():
            list(place.store.map(_look_ahead, [place / name for names in FORMATS.values() for name in names]))
        for name in (*FORMATS, *(FILE_FORMATS if all_formats and place.is_file() else ())):
            node: Node | None = import_module(f"{__name__}.{name}").recognise(place, opener)
            if node is not None:
                return node
        if place.is_file() and (file := place.file()):
            return Blob.of_file(file)
        return Folder(place, opener)
    except Exception as error:
        raise as_source_error(error, place)  # noqa: B904


def _look_ahead(place: Place) -> None:
    with suppress(SourceError):  # a format that needs the answer will ask again
        place.stat()
