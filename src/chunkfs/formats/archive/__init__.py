"""A zip archive, as the folder that it would unpack to."""

from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import Place


def recognise(place: Place, opener: Opener) -> Node | None:
    return None
