"""The source is never written: the check that commands make before they write anything."""

import os
from collections.abc import Iterable
from pathlib import Path

from chunkfs.addresses import is_url
from chunkfs.errors import OptionError
from chunkfs.view.tree import Tree


def output_path(tree: Tree, target: str, folders: Iterable[str] = ()) -> str:
    """The real path of `target`, unless that is in the source, or where a link on the way to `folders` leads."""
    if not target or is_url(target):
        raise OptionError("the output must be a local path")
    real = Path(os.path.realpath(target))
    source = tree.spec.source
    if is_url(source):
        return str(real)
    # A metadata file stands for its folder. Only a frame or a WKW cube is a container by itself.
    name = os.path.basename(source)
    stands_alone = tree.folder("").format == "blosc2" or (name.endswith(".wkw") and name != "header.wkw")
    if os.path.isfile(source) and not stands_alone:
        source = os.path.dirname(os.path.realpath(source))
    # By identity, since a bind mount changes the name. Also as typed, since a folder of the source may be a link.
    above = set(map(_identity, (real, *real.parents, *Path(os.path.abspath(target)).parents))) - {None}
    inner = {Path(), *(step for folder in folders for step in (Path(folder), *Path(folder).parents))}
    if any(_identity(source / folder) in above for folder in inner):
        raise OptionError(f"{target} lies inside the source, which chunkfs never writes; choose another place")
    return str(real)


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_dev, found.st_ino
