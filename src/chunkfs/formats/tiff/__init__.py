"""TIFF, BigTIFF, ImageJ stacks and OME-TIFF."""

from chunkfs.formats.nodes import Node, Opener
from chunkfs.storage import Place


def recognise(place: Place, opener: Opener) -> Node | None:
    return None
