"""The Store interface, and the two handles through which formats use it.

A `Place` is a name in a store. A `File` is one version of the bytes under a name: reading it gives that version or
raises SourceChangedError, so an index is never applied to other bytes than those it came with.
"""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol, TypeVar

from chunkfs.core.cache import Cache
from chunkfs.core.errors import SourceChangedError, SourceError, StoreError
from chunkfs.core.limits import check_size
from chunkfs.loss.watch import Watch

T = TypeVar("T")
U = TypeVar("U")


class Presence(Enum):
    """What is under a name. A failure to find out is none of these: it raises StoreError."""

    FILE = auto()
    FOLDER = auto()
    ABSENT = auto()
    UNKNOWN = auto()  # no file, but perhaps a folder: plain HTTP cannot tell, nor can a bucket that denies listing


class Stat(NamedTuple):
    size: int
    mtime: float
    version: Hashable  # changes with a file's bytes; for a folder it is its identity, or None
    is_folder: bool = False


class Child(NamedTuple):
    name: str
    is_folder: bool | None  # None if it would take another request to know


class Boundary(Protocol):
    """Raises AccessDeniedError for a place outside SOURCE. `boundary.py` has the rules."""

    def check_reference(self, folder: "Place", target: "Place") -> None: ...

    def check_links(self, place: "Place", container: "Place | None" = None) -> None: ...


class Store(ABC):
    """Ranged, version-stamped reads of named bytes. Keys are absolute, normalised POSIX paths. Thread-safe.

    Absence is a result. Whatever leaves it in doubt, and any other failure to fetch, raises StoreError.
    """

    is_remote = False  # whether requests mostly wait, so that it pays to have many in flight
    may_inflate = False  # whether a file named .gz may arrive inflated, as from a server that calls that its encoding
    not_a_file = "is a folder, but should be a file"
    is_thorough = False  # whether a checksum is checked even if that means reading more than was asked for
    watch = Watch()
    boundary: Boundary | None = None  # set while the source is exported without --allow-outside

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    @property
    def request_bytes(self) -> int:
        """About how many bytes it is worth reading on a guess, to save waiting for a second request."""
        return 1 << 20 if self.is_remote else 16 << 10

    @abstractmethod
    def stat(self, key: str) -> Stat | None:
        """None only if provably no file is here. A remote store may also give None for a folder: see `presence`."""

    @abstractmethod
    def read(self, key: str, stat: Stat, start: int, stop: int | None) -> bytes:
        """Exactly that range of the version in `stat`; with `start` 0 and `stop` None, the whole file."""

    @abstractmethod
    def list(self, key: str) -> Iterator[Child]:
        """A folder's children, in any order; none if it is absent. May raise UnlistableError."""

    @abstractmethod
    def describe(self, key: str) -> str:
        """How messages name the key. Holds no secrets."""

    def read_into(self, key: str, stat: Stat, start: int, out: memoryview) -> None:
        """Like `read`, for as many bytes as `out` has."""
        out[:] = self.read(key, stat, start, start + len(out))

    def stat_with_head(self, key: str, head_bytes: int) -> Stat | None:
        """`stat`, for a file whose first bytes are read next. A server is asked for both at once."""
        return self.stat(key)

    def scope(self, file: "File") -> str | None:
        """What decides a file's bytes, beside its name and its `Stat`. None if other bytes could have all of these."""
        return None

    def is_on_disk(self, key: str, stat: Stat, start: int, stop: int) -> bool:
        """Whether the disk cache seems to hold that range."""
        return False

    def written_size(self, file: "File") -> int:
        """Less than its size if the store knows that the file ends in space that was reserved and never written."""
        return file.size

    def presence_without_stat(self, key: str) -> Presence:
        """What a name is, for which `stat` gives None."""
        return Presence.ABSENT

    def follow(self, key: str, reference: str) -> "Place":
        """Where a path found in metadata leads from the folder `key`."""
        if "://" in reference:
            raise SourceError(f"refers to {reference}, which is outside this source", self.describe(key))
        return Place(self, posixpath.normpath(posixpath.join(key, reference)))

    def real_key(self, key: str) -> str:
        """Where the links on the way to `key` lead."""
        return key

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
        target = self.store.follow(self.key, reference)
        if self.store.boundary:
            self.store.boundary.check_reference(self, target)
        return target

    def follow_to_raw_bytes(self, reference: str) -> "Place":
        """Like `follow`, for a file whose bytes are taken as they are. That could be any file, so links count too."""
        target = self.follow(reference)
        if self.store.boundary:
            self.store.boundary.check_links(target)
        return target

    def stat(self) -> Stat | None:
        """Cached for the tree's time to live."""
        cache = self.store.cache
        return cache.get((self, cache.epoch()), self._stat)

    def presence(self) -> Presence:
        """Cached for the tree's time to live. It may cost a bucket one more request than `stat`."""
        stat = self.stat()
        if stat is None:
            return self.recent("presence", self.store.presence_without_stat, self.key)
        return Presence.FOLDER if stat.is_folder else Presence.FILE

    def look_ahead(self, names: Iterable[str]) -> None:
        """Say that these children are about to be looked up, so that a server is asked for them all at once."""
        if self.store.is_remote:
            list(self.store.map(_stat_quietly, [self / name for name in names]))

    def stored_file(self, path: str, head_bytes: int = 0) -> "File | None":
        """How a volume looks up a chunk or shard file below its own folder, which this is.

        None only if that one file is provably absent. Raises SourceChangedError if this folder, or one on the way,
        has gone or been emptied since it was opened. Give `head_bytes` if exactly that many will be read first.
        """
        cache, place = self.store.cache, self / path
        return place._file(cache.get((place, "stored", cache.epoch()), place._stored_stat, self.key, head_bytes))

    def stored_children(self, path: str = "") -> Iterator[Child]:
        """How a volume lists its own folder, which this is, or one below. Raises at the end as `stored_file` does."""
        place, folders, is_empty = self / path if path else self, set(), True
        for child in place.list():
            is_empty = False
            if child.is_folder:
                folders.add(child.name)
            yield child
        place._check(self.store.watch.check_listing, self.key, folders, is_empty)

    def file(self) -> "File | None":
        """The file here, or None if there is provably none. A folder is an error: it is not absence."""
        return self._file(self.stat())

    def is_file(self) -> bool:
        stat = self.stat()
        return stat is not None and not stat.is_folder

    def list(self) -> Iterator[Child]:
        return self.store.list(self.key)

    def recent(self, tag: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """Cache something learnt about this place, such as a listing, for the tree's time to live."""
        cache = self.store.cache
        return cache.get((self, tag, cache.epoch()), load, *arguments)

    def _file(self, stat: Stat | None) -> "File | None":
        if stat is not None and stat.is_folder:
            raise StoreError(self.store.not_a_file, self)
        return None if stat is None else File(self, stat)

    def _stat(self) -> Stat | None:
        stat = self.store.stat(self.key)
        if stat is not None and stat.is_folder:
            self.store.watch.saw_folder(self.key, stat.version)
        else:
            # Pass the known size and time. The version changes with chmod, and `size` may take a download.
            self.store.watch.saw_file(self.key, stat and stat[:2])
        return stat

    def _stored_stat(self, volume: str, head_bytes: int) -> Stat | None:
        """An absence is checked before it is cached, so that a folder which was briefly gone leaves no false ones."""
        store, key = self
        stat: Stat | None = store.cache.peek((self, store.cache.epoch())) or store.stat_with_head(key, head_bytes)
        if stat is None:
            self._check(store.watch.check_absent, volume)
        elif not stat.is_folder:
            store.watch.found(volume, key)
        return stat

    def _check(self, check: Callable[..., None], volume: str, *more: object) -> None:
        try:
            check(volume, self.key, *more)
        except SourceChangedError:
            self.store.cache.expire()  # so that the next attempt notices if the volume was written anew
            raise


class File(NamedTuple):
    """One version of a file."""

    place: Place
    stat: Stat

    def __str__(self) -> str:
        return str(self.place)

    @property
    def size(self) -> int:
        return self.stat.size

    @property
    def lasting_name(self) -> str | None:
        """Names these bytes in every process, and holds no secret. None if the next version could look the same."""
        scope = self.place.store.scope(self)
        return None if scope is None else ascii((str(self), *self.stat)) + scope

    def is_on_disk(self, start: int, stop: int) -> bool:
        return self.place.store.is_on_disk(self.place.key, self.stat, start, stop)

    def read(self, start: int, stop: int, what: str = "the data") -> bytes:
        """Exactly that range. `what` names it in the error if the file is too short."""
        if not 0 <= start <= stop <= self.stat.size:
            raise self._bad_range(start, stop, what)
        return self._read(self.place.store.read, start, stop) if start < stop else b""

    def read_into(self, start: int, out: memoryview, what: str = "the data") -> None:
        """Like `read`, for as many bytes as `out` has. From a local file, it saves a copy."""
        if not 0 <= start <= self.stat.size - len(out):
            raise self._bad_range(start, start + len(out), what)
        self._read(self.place.store.read_into, start, out)

    @property
    def written_size(self) -> int:
        return self.place.store.written_size(self)

    def check_written(self, stop: int) -> None:
        """Raise if the bytes up to `stop` reach space that was reserved and never written.

        For a format whose data has no checksum and may lie last in the file, so that nothing else would notice.
        """
        if (written := self.place.store.written_size(self)) < min(stop, self.stat.size):
            cause = f"was never written from about byte {written:,} on (incomplete copy?)"
            raise SourceError(f"{cause}; --allow-missing reads zeros there", self)

    def read_all(self, limit: int, what: str = "the file") -> bytes:
        try:
            check_size(what, self.size, limit)
        except SourceError as error:
            raise SourceError(error.cause, self) from None
        return self._read(self.place.store.read, 0, None)

    def cached(self, tag: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """Cache something parsed from this version, such as an index. `tag` holds all else that it depends on."""
        return self.place.store.cache.get((self, tag), load, *arguments)

    def _bad_range(self, start: int, stop: int, what: str) -> SourceError:
        if not 0 <= start <= stop:
            return SourceError(f"{what} has the impossible byte range {start:,} to {stop:,}", self)
        cause = f"{what} ends at byte {stop:,} but the file has {self.size:,} bytes (incomplete copy?)"
        return SourceError(cause, self)

    def _read(self, read: Callable[[str, Stat, int, U], T], start: int, extent: U) -> T:
        store, key = self.place
        try:
            return read(key, self.stat, start, extent)
        except SourceChangedError:
            store.cache.expire()  # so that the next attempt sees the new version
            raise


def _stat_quietly(place: Place) -> None:
    with suppress(SourceError):  # whoever needs the answer will meet the failure again
        place.stat()


# Skipping this much costs more than reading it: a system call locally, a round trip to a server.
_LOCAL_GAP = 16 << 10
_REMOTE_GAP = 128 << 10
_MAX_REQUEST = 4 << 20


class Span(NamedTuple):
    file: File
    start: int
    stop: int


def merge(spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """Join neighbours in a file. Gives each request with the positions in `spans` of the ranges it covers."""
    by_file: dict[File, list[tuple[int, int, int]]] = {}
    for position, (file, start, stop) in enumerate(spans):
        by_file.setdefault(file, []).append((start, stop, position))
    requests = []
    for file, ranges in by_file.items():
        gap = _REMOTE_GAP if file.place.store.is_remote else _LOCAL_GAP
        ranges.sort()
        first, end, _ = ranges[0]
        members: list[int] = []
        for start, stop, position in ranges:
            if members and (start > end + gap or stop - first > _MAX_REQUEST):
                requests.append((Span(file, first, end), members))
                first, end, members = start, stop, []
            end = max(end, stop)
            members.append(position)
        requests.append((Span(file, first, end), members))
    return [part for request in requests for part in _without_needless_gaps(*request, spans)]


def _without_needless_gaps(whole: Span, members: list[int], spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """If the disk cache has every range, the gaps between them must not be the cause of a request."""
    file = whole.file
    if all(file.is_on_disk(*spans[member][1:]) for member in members) and not file.is_on_disk(*whole[1:]):
        return [(spans[member], [member]) for member in members]
    return [(whole, members)]
