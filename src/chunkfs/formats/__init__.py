"""The list of formats. Each is a package with `recognise(place, opener)`: a node, or None if it is not theirs."""

from importlib import import_module

from chunkfs.errors import as_source_error
from chunkfs.formats.folder import Folder
from chunkfs.formats.nodes import Blob, Node
from chunkfs.storage import Place

# The first to recognise a place wins. A webKnossos dataset may also carry Zarr or N5 metadata, so it comes first.
# Each is imported when its turn comes, which keeps mounting quick.
FORMATS = (
    "wkw",
    "precomputed",
    "n5",
    "blosc2",
    "zarr",
)


def open_node(place: Place) -> Node:
    """The container at `place`, or else the plain file or folder. Raises SourceError if it cannot be opened."""
    try:
        for name in FORMATS:
            node: Node | None = import_module(f"{__name__}.{name}").recognise(place, open_node)
            if node is not None:
                return node
        if place.is_file() and (file := place.file()):
            return Blob.of_file(file)
        return Folder(place, open_node)
    except Exception as error:
        raise as_source_error(error, place)  # noqa: B904
