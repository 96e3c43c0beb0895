"""Single Blosc2 chunks. Nothing reaches the C library until its header has been checked here."""

from chunkfs.codecs.blosc2.decoding import decompress, repeat, run_item, without_needless_shuffle
from chunkfs.codecs.blosc2.header import (
    CODECS,
    FILTERS,
    HEADER_BYTES,
    NANS,
    REPEAT,
    UNINITIALISED,
    ZEROS,
    ChunkError,
    ChunkHeader,
    parse_header,
)
from chunkfs.codecs.blosc2.parts import decompress_blocks, decompress_part

__all__ = [
    "CODECS",
    "FILTERS",
    "HEADER_BYTES",
    "NANS",
    "REPEAT",
    "UNINITIALISED",
    "ZEROS",
    "ChunkError",
    "ChunkHeader",
    "decompress",
    "decompress_blocks",
    "decompress_part",
    "parse_header",
    "repeat",
    "run_item",
    "without_needless_shuffle",
]
