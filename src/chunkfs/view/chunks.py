"""A dataset as folders and chunk files."""

from collections.abc import Iterable, Sequence
from typing import Any

from chunkfs.codecs import Bytes
from chunkfs.errors import SourceError
from chunkfs.formats.nodes import Level
from chunkfs.grid import Cell, parse_index
from chunkfs.storage import Child
from chunkfs.view.calibration import Calibration
from chunkfs.view.dataset import Dataset
from chunkfs.view.decoder import Stored
from chunkfs.view.entries import Content, Entry, FailingFile, FileEntry, FolderEntry
from chunkfs.view.prefetch import SweepWatcher

# Above the leaves, folders are listed without asking what they hold, unless there would be more than this.
_MOST_FOLDERS = 100_000


class CellFolder(FolderEntry):
    """The cells whose first indices are `prefix`."""

    nbytes = 0
    may_hold_datasets = False

    def __init__(self, dataset: Dataset, watcher: SweepWatcher, prefix: Cell, mtime: float) -> None:
        self.dataset = dataset
        self.mtime = mtime
        self._watcher = watcher
        self._prefix = prefix
        self._count = dataset.grid.stop[len(prefix)]
        self._is_leaf = len(prefix) + 1 == len(dataset.grid.stop)

    def children(self) -> Iterable[Child]:
        is_exact = self._is_leaf or self._count > _MOST_FOLDERS
        indices = self.dataset.indices(self._prefix) if is_exact else range(self._count)
        return (Child(str(index), not self._is_leaf) for index in indices)

    def child(self, name: str) -> Entry | None:
        index = parse_index(name)
        if index is None or index >= self._count:
            return None
        dataset, cell = self.dataset, (*self._prefix, index)
        if not self._is_leaf:
            return CellFolder(dataset, self._watcher, cell, self.mtime)
        size = dataset.file_size(dataset.geometry.shape_of(cell))
        try:
            first = next(dataset.sources(cell), None)
        except SourceError as error:
            return FailingFile(error, size, self.mtime)
        if first is None and not dataset.is_filled(cell):
            return None
        return ChunkFile(dataset, self._watcher, cell, first, size, first[1].file.stat.mtime if first else self.mtime)


class DatasetFolder(CellFolder):
    """The top folder of a dataset, with what the tools want to know about it."""

    nbytes = 8192

    def __init__(
        self,
        dataset: Dataset,
        watcher: SweepWatcher,
        level: Level,
        calibration: Calibration,
        attributes: dict[str, Any],
        is_labels: bool,
    ) -> None:
        super().__init__(dataset, watcher, (), level.mtime)
        self.attributes = attributes
        self.format, self.rank = level.format, len(dataset.grid.stop)
        self.level = level
        self.calibration = calibration
        self.is_labels = is_labels


class ChunkFile(FileEntry):
    __slots__ = ("_first", "_watcher", "cell", "dataset", "mtime", "size")

    def __init__(
        self, dataset: Dataset, watcher: SweepWatcher, cell: Cell, first: Stored | None, size: int, mtime: float
    ) -> None:
        self.dataset, self.cell, self.size, self.mtime = dataset, cell, size, mtime
        self._watcher, self._first = watcher, first

    def open(self) -> Content:
        is_known = self.dataset.geometry.is_direct and self._first is not None
        sources = [self._first] if is_known else list(self.dataset.sources(self.cell))
        return ChunkContent(self.dataset, self._watcher, self.cell, sources)  # type: ignore[arg-type]


class ChunkContent(Content):
    """Decodes on the first read, not before: the kernel opens a file even to serve it from its own cache."""

    __slots__ = ("_cell", "_dataset", "_parts", "_sources", "_ticket", "_watcher", "stamp")

    def __init__(self, dataset: Dataset, watcher: SweepWatcher, cell: Cell, sources: Sequence[Stored]) -> None:
        self.stamp = dataset.key(cell, sources)
        self._dataset, self._cell, self._sources = dataset, cell, sources
        self._watcher: SweepWatcher | None = watcher
        self._ticket = watcher.count_open()
        # Held while it is being read, so that even a chunk larger than the cache is decoded once.
        self._parts: tuple[bytes, memoryview] | None = None

    def read(self, start: int, stop: int) -> list[Bytes]:
        header, body = self._parts or self._load()
        skip = len(header)
        if start >= skip:
            return [body[start - skip : stop - skip]]
        return [header[start:stop], body[: max(0, stop - skip)]]

    def rest(self) -> None:
        self._parts = None

    def forget(self) -> None:
        self._dataset.decoder.cache.discard(self.stamp)

    def _load(self) -> tuple[bytes, memoryview]:
        dataset, watcher, self._watcher = self._dataset, self._watcher, None
        try:
            if watcher is not None:
                watcher.begin_load(dataset, self._cell, self._ticket)
            voxels = dataset.decoder.cache.get(self.stamp, dataset.build, self._cell, self._sources)
        finally:
            if watcher is not None:
                watcher.end_load()
        parts = self._parts = dataset.header(voxels.shape), voxels.ravel("F").view("u1").data
        return parts
