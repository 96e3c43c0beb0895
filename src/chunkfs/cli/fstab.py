"""`-o` lists, which is how an fstab line passes options."""

import re
from collections.abc import Iterable
from typing import Any

from chunkfs.cli.flags import TREE_OPTION_NAMES, TREE_OPTIONS
from chunkfs.errors import OptionError

_OURS = frozenset({*TREE_OPTION_NAMES, "libfuse", "log_file"})
_SWITCHES = frozenset(option.name for option in TREE_OPTIONS if option.is_flag)
# For mount(8) itself, or overruled: a mount is always ro, nosuid and nodev.
_IGNORED = re.compile(
    r"defaults|r[ow]|(no)?(auto|user|dev|suid|fail)|\w*[ay]time|users|owner|group|_netdev|(x-|comment=|user=).*|"
)


def split_options(lists: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """Our own options, as keywords, and those for FUSE."""
    ours: dict[str, Any] = {}
    others = []
    # A comma before a number continues a value: block_size=64,64,32.
    for item in re.split(r",(?![-\d:.])", ",".join(lists)):
        name, has_value, value = item.partition("=")
        name = name.replace("-", "_")
        if name == "no_prefetch":
            ours["prefetch"] = False
        elif name in _OURS:
            if not has_value and name not in _SWITCHES:
                raise OptionError(f"-o {name} needs a value, as in {name}=...")
            ours[name] = value if has_value else True
        elif not _IGNORED.fullmatch(item):
            others.append(item)
    return ours, others
