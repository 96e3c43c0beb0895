"""SOURCE as people type or paste it. No I/O, and light to import."""

import os
import re

from chunkfs.errors import OptionError


def normalise_source(source: str | bytes | os.PathLike[str]) -> str:
    """A URL or an absolute path, without Neuroglancer's format prefix: formats are recognised by content."""
    text = re.sub(r"^(precomputed|n5|zarr[23]?)://", "", os.fsdecode(source))
    text = re.sub(r"^file://(localhost(?=/))?", "", text)
    if not text:
        raise OptionError("SOURCE is empty")
    return text if is_url(text) or os.path.isabs(text) else os.path.join(os.getcwd(), text)


def is_url(source: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", source) is not None
