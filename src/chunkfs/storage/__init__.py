"""Stores move bytes and know nothing of arrays. `open_source` picks one for what the user typed."""

import os

from chunkfs.cache import Cache
from chunkfs.errors import SourceError
from chunkfs.options import AccessOptions
from chunkfs.storage.base import Child, File, Place, Stat, Store
from chunkfs.storage.local import LocalStore

__all__ = ["Child", "File", "Place", "Stat", "Store", "open_source"]


def open_source(source: str, cache: Cache, access: AccessOptions) -> Place:
    """`source` is as `chunkfs.options.normalise_source` returns it."""
    root = os.path.realpath(source)
    try:
        os.stat(root)
    except OSError as error:
        raise SourceError(error.strerror or str(error), source) from None
    confined = access.shared and not access.allow_outside
    return Place(LocalStore(cache, root, confined=confined, mountpoint=access.mountpoint), root)
