"""The source is never written: the check that commands make before they write anything."""

import os
from collections.abc import Iterable
from pathlib import Path

from chunkfs.addresses import is_url
from chunkfs.errors import OptionError
from chunkfs.tree import Tree

_STAND_FOR_THEIR_FOLDER = ("info", "attributes.json", "datasource-properties.json", "header.wkw")


def output_path(tree: Tree, target: str, folders: Iterable[str] = ()) -> str:
    """The real path of `target`, unless that is in the source, or where a link on the way to `folders` leads."""
    if not target or is_url(target):
        raise OptionError("the output must be a local path")
    target = os.path.expanduser(target)
    real = Path(os.path.realpath(target))
    # By identity, since a bind mount changes the name. Also as typed, since a folder of the source may be a link.
    above = set(map(_identity, (real, *real.parents, *Path(os.path.abspath(target)).parents))) - {None}
    inner = {Path(), *(step for folder in folders for step in (Path(folder), *Path(folder).parents))}
    for name, source in tree.spec.sources.items():
        if os.path.basename(source) in _STAND_FOR_THEIR_FOLDER and os.path.isfile(source):
            source = os.path.dirname(os.path.realpath(source))
        places = [source / path.relative_to(name) for path in {Path(name), *inner} if path.is_relative_to(name)]
        is_inside = any(_identity(place) in above for place in places) or Path(os.path.abspath(target)).match(source)
        if is_inside and not is_url(source):
            raise OptionError(f"{target} lies inside the source, which chunkfs never writes; choose another place")
    return str(real)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino
