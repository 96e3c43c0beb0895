"""What a path in the tree resolves to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from chunkfs.codecs import Bytes
from chunkfs.errors import ChunkfsError
from chunkfs.formats.nodes import Blob
from chunkfs.grid import parse_index
from chunkfs.storage import Child

ATTRIBUTES = "attributes.json"


class Content(ABC):
    """One version of a file's bytes. Contents of one path with equal stamps hold equal bytes."""

    __slots__ = ()
    stamp: Hashable

    @abstractmethod
    def read(self, start: int, stop: int) -> list[Bytes]:
        """The pieces that make up a range within the file."""

    def rest(self) -> None:  # noqa: B027
        """Stop holding on to decoded data. It can still be read again."""

    def forget(self) -> None:  # noqa: B027
        """Drop it from the cache, because the reader now has a copy of its own."""


class FileEntry(ABC):
    __slots__ = ()
    size: int
    nbytes: int = 0  # of its bytes, how many it keeps in memory
    mtime: float

    @abstractmethod
    def open(self) -> Content:
        """Reads at most indexes."""


class FolderEntry(ABC):
    mtime: float
    nbytes: int = 4096  # what keeping it open is taken to cost
    attributes: Mapping[str, Any] | None = None  # the tree shows them as attributes.json
    format: str | None = None
    rank: int = 0  # of the dataset whose top folder this is
    is_small: bool = False  # metadata names all its children, so looking through them is cheap
    warnings: tuple[str, ...] = ()
    related: tuple[str, ...] = ()
    may_hold_datasets: bool = True

    @abstractmethod
    def children(self) -> Iterable[Child]: ...

    @abstractmethod
    def child(self, name: str) -> "Entry | None":
        """None only if provably absent."""


class UnopenedEntry:
    """Known to be a folder, which is all that `stat` asks."""

    def __init__(self, open: Callable[[], FolderEntry], mtime: float) -> None:
        self.open = open
        self.mtime = mtime


Entry = FileEntry | FolderEntry | UnopenedEntry


class PlainFile(FileEntry, Content):
    __slots__ = ("_read", "mtime", "nbytes", "size", "stamp")

    def __init__(self, blob: Blob) -> None:
        self.size, self.mtime, self.stamp, self._read = blob.size, blob.mtime, blob.version, blob.read
        self.nbytes = blob.nbytes

    def open(self) -> Content:
        return self

    def read(self, start: int, stop: int) -> list[Bytes]:
        return [self._read(start, stop)]


class FailingFile(FileEntry):
    """Exists, but cannot be opened. Several N5 readers take a failed stat for an empty chunk, so stat succeeds."""

    __slots__ = ("error", "mtime", "size")

    def __init__(self, error: ChunkfsError, size: int, mtime: float) -> None:
        self.error, self.size, self.mtime = error, size, mtime

    def open(self) -> Content:
        raise self.error.with_traceback(None)


class FixedFolder(FolderEntry):
    def __init__(self, entries: Mapping[str, Entry], mtime: float) -> None:
        self.mtime = mtime
        self._entries = entries

    def children(self) -> Iterable[Child]:
        return [Child(name, not isinstance(entry, FileEntry)) for name, entry in self._entries.items()]

    def child(self, name: str) -> Entry | None:
        return self._entries.get(name)


class ChannelsFolder(FolderEntry):
    """c0, c1, ..., each built when it is opened."""

    def __init__(self, count: int, open_channel: Callable[[int], FolderEntry], mtime: float) -> None:
        self.mtime = mtime
        self._count = count
        self._open_channel = open_channel

    def children(self) -> Iterable[Child]:
        return (Child(f"c{channel}", True) for channel in range(self._count))

    def child(self, name: str) -> Entry | None:
        channel = parse_index(name[1:]) if name.startswith("c") else None
        if channel is None or channel >= self._count:
            return None
        return UnopenedEntry(lambda: self._open_channel(channel), self.mtime)


class JoinedFolder(FolderEntry):
    """A folder with the children of another beside its own."""

    def __init__(self, main: FolderEntry, extra: FolderEntry) -> None:
        self.mtime, self.attributes, self.related = main.mtime, main.attributes, main.related
        self._main = main
        self._extra = extra

    def children(self) -> Iterable[Child]:
        return [*self._main.children(), *self._extra.children()]

    def child(self, name: str) -> Entry | None:
        return self._main.child(name) or self._extra.child(name)
