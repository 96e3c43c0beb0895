"""Folders for containers that cannot be opened, or no longer can."""

from collections.abc import Iterable

from chunkfs.errors import ChunkfsError, SourceChangedError, printable
from chunkfs.formats.nodes import Blob
from chunkfs.grid import parse_index
from chunkfs.storage import Child
from chunkfs.view.entries import Entry, FailingFile, FileEntry, FixedFolder, FolderEntry, PlainFile, UnopenedEntry

ERROR_FILE = "chunkfs-error.txt"


class BrokenFolder(FixedFolder):
    """Holds only a file that gives the cause."""

    may_hold_datasets = False

    def __init__(self, error: ChunkfsError, mtime: float) -> None:
        text = f"{printable(error)}\n".encode()
        super().__init__({ERROR_FILE: PlainFile(Blob.of_bytes(text, mtime))}, mtime)
        self.error = error


class LostFolder(FolderEntry):
    """What is there `now`, in the place of a container that worked earlier.

    A reader that is partway through the old container would take missing paths for zeros. So its paths are no
    longer listed, but they still resolve, to files that fail.
    """

    may_hold_datasets = False

    def __init__(self, former: FolderEntry, now: FolderEntry, where: object) -> None:
        self.mtime = now.mtime
        self.error = now.error if isinstance(now, BrokenFolder) else SourceChangedError("lost its metadata", where)
        self._former = former
        self._now = now

    def children(self) -> Iterable[Child]:
        return self._now.children()

    def child(self, name: str) -> Entry | None:
        if (present := self._now.child(name)) is not None:
            return present
        entry = self._former.child(name)
        if isinstance(entry, UnopenedEntry):
            entry = entry.open()
        if isinstance(entry, FolderEntry):
            return LostFolder(entry, BrokenFolder(self.error, self.mtime), name)
        if isinstance(entry, FileEntry):
            return FailingFile(self.error, entry.size, entry.mtime)
        return None if parse_index(name) is None else FailingFile(self.error, 1, self.mtime)
