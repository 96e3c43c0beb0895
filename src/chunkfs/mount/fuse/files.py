"""Listing folders for the kernel, and keeping its caches to one version of each file. No binding is known here.

The kernel remembers a file's size from `stat` and its pages from `read`, and shares both among all who open it.
So we remember what it was told: `open` serves the entry that `stat` reported, and the pages are kept only while
they are of the version being opened.
"""

import itertools
import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from chunkfs.codecs import Bytes
from chunkfs.core.cache import Cache
from chunkfs.core.errors import SourceChangedError
from chunkfs.layouts.entries import Content, Entry, FailingFile, FileEntry
from chunkfs.storage import Child
from chunkfs.tree import PathTree

# Two generations of this many files are remembered, at under 1 KiB each. Forgetting one costs a second decode.
_GENERATION = 24_000
_ENCODING = sys.getfilesystemencoding()
_RECENT_SECONDS = 0.1

# What the kernel is to do with its cached pages when it opens a file, by the name of libfuse's flag.
DROP_PAGES, KEEP_PAGES, BYPASS_PAGES = "", "keep_cache", "direct_io"


class LookAgainError(Exception):
    """The kernel must look the path up again before it can be opened."""


class _Record:
    """What the kernel has been told about one path."""

    __slots__ = (
        "content", "delivered", "entry", "handles", "has_pages", "is_cached", "is_resized", "path", "size", "stamp",
    )  # fmt: skip

    def __init__(self, path: bytes, is_cached: bool = True) -> None:
        self.path, self.is_cached = path, is_cached
        self.entry: FileEntry | None = None  # from the last stat
        self.stamp: Hashable = None  # of the version that the kernel may have pages of
        self.has_pages = False
        self.is_resized = False  # since it was opened
        self.content: Content | None = None  # while it is open
        self.size = self.handles = self.delivered = 0


class OpenFiles:
    """Paths are as the kernel gives them."""

    def __init__(self, tree: PathTree) -> None:
        self._tree = tree
        self._lock = threading.Lock()
        self._young: dict[bytes, _Record] = {}
        self._old: dict[bytes, _Record] = {}
        self._weight = 0
        self._handles: dict[int, _Record] = {}
        self._last_handle = 0
        self._overlapped_at = -math.inf  # when there was last a sign of a second reader

    def has_one_reader(self) -> bool:
        """Whether files have lately been read one after another, with nothing else looked up meanwhile."""
        return len(self._handles) < 2 and time.monotonic() > self._overlapped_at + _RECENT_SECONDS

    def stat(self, path: bytes) -> Entry | None:
        if len(self._handles) == 1:
            self._note_look_up(path)
        entry = self._tree.lookup(path[1:].decode(_ENCODING, "surrogateescape"))
        if isinstance(entry, FileEntry):
            with self._lock:
                record = self._young.get(path) or self._remember(path, entry.nbytes)
                record.entry = entry
                if record.handles and entry.size != record.size:
                    record.is_resized = True  # the kernel will apply the new size to those who have the old one open
        return entry

    def open(self, path: bytes) -> tuple[int, str]:
        """The handle, and what to do with the pages."""
        record = self._young.get(path) or self._old.get(path)
        entry = record.entry if record else None
        if isinstance(entry, FailingFile):  # the trouble may have passed
            entry = self._same_size(path, entry.size)
        if entry is None:
            self.stat(path)
            raise LookAgainError
        content = entry.open()
        with self._lock:
            record = self._young.get(path) or self._remember(path, 0)
            if record.stamp != content.stamp or record.is_resized:
                if record.handles:  # someone is still reading another version through the kernel's cache
                    record = _Record(path, is_cached=False)
                record.stamp, record.has_pages, record.is_resized = content.stamp, False, False
            if not record.handles:
                record.content, record.size, record.delivered = content, entry.size, 0
            if self._handles:
                self._overlapped_at = time.monotonic()
            record.handles += 1
            handle = self._last_handle = self._last_handle + 1
            self._handles[handle] = record
            if not record.is_cached:
                return handle, BYPASS_PAGES
            return handle, KEEP_PAGES if record.has_pages else DROP_PAGES

    def read(self, handle: int, start: int, size: int) -> Sequence[Bytes]:
        record = self._handles[handle]
        if record.is_resized:
            raise SourceChangedError("changed while in use", os.fsdecode(record.path[1:]))
        stop = min(start + size, record.size)
        for attempts_left in (2, 1, 0):
            content = record.content
            if content is None or start >= stop:
                break
            try:
                pieces = content.read(start, stop)
            except SourceChangedError:
                if attempts_left and self._renew(record, content):
                    continue
                record.entry = None
                raise
            with self._lock:
                if record.content is not content:  # renewed by another read in the meantime
                    continue
                record.has_pages = True
                record.delivered += stop - start
                return pieces
        if start < stop:
            raise SourceChangedError("keeps changing", os.fsdecode(record.path[1:]))
        return []

    def release(self, handle: int) -> None:
        with self._lock:
            record = self._handles.pop(handle)
            record.handles -= 1
            if not record.handles and record.content is not None:
                record.content.close(is_copied=record.delivered >= record.size and record.is_cached)
                record.content = None

    def _note_look_up(self, path: bytes) -> None:
        """Count a look-up as a second reader, so that `ls -l` does not wait for another program's decodes.

        Not if the open file has been read to its end: its own reader's next look-up may arrive before its release.
        """
        if any(each.path != path and each.delivered < each.size for each in list(self._handles.values())):
            self._overlapped_at = time.monotonic()

    def _renew(self, record: _Record, outdated: Content) -> bool:
        """Move to the new version, if no byte of the old has been given out. Whether to try again."""
        entry = None if record.has_pages else self._same_size(record.path, record.size)
        content = entry.open() if entry else None
        with self._lock:
            if record.content is outdated and content is not None and not record.has_pages:
                outdated.close()
                record.entry, record.content, record.stamp = entry, content, content.stamp
            return record.content is not outdated

    def _same_size(self, path: bytes, size: int) -> FileEntry | None:
        entry = self._tree.lookup(os.fsdecode(path[1:]))
        return entry if isinstance(entry, FileEntry) and entry.size == size else None

    def _remember(self, path: bytes, nbytes: int) -> _Record:
        """Bring a path into the young generation."""
        record = self._old.pop(path, None) or _Record(path)
        if self._weight >= _GENERATION:
            self._old, self._weight = self._young, 0
            self._young = {each.path: each for each in self._handles.values() if each.is_cached}
        self._young[path] = record
        self._weight += 1 + nbytes // 1024
        return record


# Takes a name, whether it is a folder, and the position of the next name or else 0. False if there is no more room.
Add = Callable[[str, bool | None, int], bool]

_DOTS = (Child(".", True), Child("..", True))


class _Cursor:
    """A place in a listing. The kernel may use only the start of a page, and then asks again from there."""

    def __init__(self, children: Iterator[Child]) -> None:
        self.position = 0
        self._page: deque[Child] = deque()  # from `position` on
        self._rest = children

    def read_from(self, position: int) -> Iterator[Child]:
        for _ in range(position - self.position):
            self._page.popleft() if self._page else next(self._rest, None)
        self.position = position
        yield from list(self._page)
        for child in self._rest:
            self._page.append(child)
            yield child


class Listings:
    """libfuse keeps a whole listing in memory unless each name comes with its position.

    That costs more requests, so only vast folders are listed a page at a time.
    """

    def __init__(self, children: Callable[[str], Iterable[Child]], is_vast: Callable[[str], bool]) -> None:
        self._list, self._is_vast = children, is_vast
        self._paused = Cache(32 << 10)  # a few dozen cursors

    def fill(self, path: str, offset: int, add: Add) -> None:
        if not self._is_vast(path):
            if not all(add(name, is_folder, 0) for name, is_folder in self._children(path)):
                raise MemoryError
            return
        cursor = self._paused.pop(path)
        if cursor is None or not offset or offset < cursor.position:  # another reader may have taken it further
            cursor = _Cursor(self._children(path))
        for following, (name, is_folder) in enumerate(cursor.read_from(offset), offset + 1):
            if not add(name, is_folder, following):
                break
        self._paused.put(path, cursor)

    def _children(self, path: str) -> Iterator[Child]:
        return itertools.chain(_DOTS, self._list(path))
