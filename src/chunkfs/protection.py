"""The source is never written: whether a place that chunkfs is asked to write to lies inside it."""

import os
from pathlib import Path

from chunkfs.addresses import is_url

_STAND_FOR_THEIR_FOLDER = ("info", "attributes.json", "datasource-properties.json", "header.wkw")


def is_inside_source(target: str, source: str) -> bool:
    if is_url(source):
        return False
    if os.path.basename(source) in _STAND_FOR_THEIR_FOLDER and os.path.isfile(source):
        source = os.path.dirname(os.path.realpath(source))
    return is_inside(target, source) or Path(os.path.abspath(target)).match(source)


def is_inside(target: str, folder: str) -> bool:
    """By identity, since a bind mount changes the name. Also as typed, since `folder` may hold a link."""
    real = Path(os.path.realpath(target))
    above = set(map(_identity, (real, *real.parents, *Path(os.path.abspath(target)).parents))) - {None}
    return _identity(Path(folder)) in above or real.is_relative_to(os.path.realpath(folder))


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino
