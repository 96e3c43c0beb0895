"""Folders for containers that cannot be opened, or no longer can."""

from chunkfs.cache import Cache
from chunkfs.errors import ChunkfsError, SourceChangedError, printable
from chunkfs.formats.nodes import Blob
from chunkfs.grid import parse_index
from chunkfs.view.entries import Entry, FailingFile, FixedFolder, FolderEntry, PlainFile

ERROR_FILE = "chunkfs-error.txt"


class BrokenFolder(FixedFolder):
    """Holds only a file that gives the cause. In the place of a dataset of `rank` axes, any chunk exists and fails."""

    may_hold_datasets = False

    def __init__(self, error: ChunkfsError, mtime: float, rank: int = 0) -> None:
        text = f"{printable(error)}\n".encode()
        super().__init__({ERROR_FILE: PlainFile(Blob.of_bytes(text, mtime))}, mtime)
        self.error = error
        self._rank = rank

    def child(self, name: str) -> Entry | None:
        if not self._rank or parse_index(name) is None:
            return super().child(name)
        if self._rank > 1:
            return BrokenFolder(self.error, self.mtime, self._rank - 1)
        return FailingFile(self.error, 1, self.mtime)


class VisitedDatasets:
    """The datasets that readers have entered.

    If one is lost, a reader that is partway through it would take its missing paths for zeros. So those paths keep
    resolving, though unlisted, to files that fail.
    """

    def __init__(self) -> None:
        self._ranks = Cache(32 << 20)  # by path; 0 for a folder on the way to a dataset

    def add(self, path: str, rank: int) -> None:
        self._ranks.put(path, rank)
        while path:
            path = path.rpartition("/")[0]
            self._ranks.get(path, int)

    def leads_to_one(self, path: str) -> bool:
        return self._ranks.peek(path) is not None

    def is_one(self, path: str) -> bool:
        return bool(self._ranks.peek(path))

    def stand_in(self, path: str, culprit: FolderEntry) -> BrokenFolder:
        """For a lost path. `culprit` is what is there now, or else the folder that no longer holds it."""
        cause = "was removed or lost its metadata while in use; restore it, or mount again"
        error = culprit.error if isinstance(culprit, BrokenFolder) else SourceChangedError(cause, path or "the source")
        return BrokenFolder(error, culprit.mtime, self._ranks.peek(path) or 0)
