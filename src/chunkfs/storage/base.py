"""The Store interface, and the two handles through which formats use it.

A `Place` is a name in a store. A `File` is one version of the bytes under a name: reading it gives that version or
raises SourceChangedError, so an index is never applied to other bytes than those it came with.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from chunkfs.cache import Cache
from chunkfs.errors import SourceChangedError, SourceError
from chunkfs.limits import check_size

T = TypeVar("T")
U = TypeVar("U")


class Stat(NamedTuple):
    size: int
    mtime: float
    version: Hashable  # changes with a file's bytes; for a folder it is its identity, or None
    is_folder: bool = False


class Child(NamedTuple):
    name: str
    is_folder: bool | None  # None if it would take another request to know


class Store(ABC):
    """Ranged, version-stamped reads of named bytes. Keys are absolute, normalised POSIX paths. Thread-safe.

    Absence is a result. Whatever leaves it in doubt raises SourceError.
    """

    is_remote = False  # whether requests mostly wait, so that it pays to have many in flight

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    @abstractmethod
    def stat(self, key: str) -> Stat | None:
        """None only if provably absent. Remote stores, which have no real folders, also give None for those."""

    @abstractmethod
    def read(self, key: str, stat: Stat, start: int, stop: int | None) -> bytes:
        """Exactly that range of the version in `stat`; with `start` 0 and `stop` None, the whole file."""

    @abstractmethod
    def list(self, key: str) -> Iterator[Child]:
        """A folder's children, in any order; none if it is absent. May raise UnlistableError."""

    @abstractmethod
    def describe(self, key: str) -> str:
        """How messages name the key. Holds no secrets."""

    def follow(self, key: str, reference: str) -> "Place":
        """Where a path found in metadata leads from the folder `key`."""
        if "://" in reference:
            raise SourceError(f"refers to {reference}, which is outside this source", self.describe(key))
        return Place(self, posixpath.normpath(posixpath.join(key, reference)))

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Like the built-in, for a function that reads this store. Remote stores run the calls concurrently."""
        return map(function, items)

    def close(self) -> None:  # noqa: B027
        """Release connections and threads."""


class Place(NamedTuple):
    """A name in a store, which may be a file, a folder or nothing."""

    store: Store
    key: str

    def __truediv__(self, path: str) -> "Place":
        """A name below this one. For a path that came from metadata, use `follow`."""
        return Place(self.store, f"{self.key}/{path}" if self.key != "/" else f"/{path}")

    def __str__(self) -> str:
        return self.store.describe(self.key)

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "Place":
        return Place(self.store, posixpath.dirname(self.key))

    def follow(self, reference: str) -> "Place":
        if "\0" in reference:
            raise SourceError(f"the path {reference!r} holds a NUL character", self)
        return self.store.follow(self.key, reference)

    def stat(self) -> Stat | None:
        """Cached for the tree's time to live."""
        cache = self.store.cache
        return cache.get((self, cache.epoch()), self.store.stat, self.key)

    def file(self) -> "File | None":
        """The file here, or None if there is provably nothing. A folder is an error: it is not absence."""
        stat = self.stat()
        if stat is None:
            return None
        if stat.is_folder:
            raise SourceError("is a folder, but should be a file", self)
        return File(self, stat)

    def is_file(self) -> bool:
        stat = self.stat()
        return stat is not None and not stat.is_folder

    def list(self) -> Iterator[Child]:
        return self.store.list(self.key)

    def recent(self, tag: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """Cache something learnt about this place, such as a listing, for the tree's time to live."""
        cache = self.store.cache
        return cache.get((self, tag, cache.epoch()), load, *arguments)


class File(NamedTuple):
    """One version of a file."""

    place: Place
    stat: Stat

    def __str__(self) -> str:
        return str(self.place)

    @property
    def size(self) -> int:
        return self.stat.size

    def read(self, start: int, stop: int, what: str = "the data") -> bytes:
        """Exactly that range. `what` names it in the error if the file is too short."""
        if not 0 <= start <= stop:
            raise SourceError(f"{what} has the impossible byte range {start:,} to {stop:,}", self)
        if stop > self.size:
            raise SourceError(
                f"{what} ends at byte {stop:,} but the file has {self.size:,} bytes (incomplete copy?)", self
            )
        return self._read(start, stop) if start < stop else b""

    def read_all(self, limit: int, what: str = "the file") -> bytes:
        try:
            check_size(what, self.size, limit)
        except SourceError as error:
            raise SourceError(error.cause, self) from None
        return self._read(0, None)

    def cached(self, tag: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """Cache something parsed from this version, such as an index. `tag` holds all else that it depends on."""
        return self.place.store.cache.get((self, tag), load, *arguments)

    def _read(self, start: int, stop: int | None) -> bytes:
        store, key = self.place
        try:
            return store.read(key, self.stat, start, stop)
        except SourceChangedError:
            store.cache.expire()  # so that the next attempt sees the new version
            raise
