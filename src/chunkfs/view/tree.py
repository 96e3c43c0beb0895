"""The Tree interface: look up, list, read."""

import errno
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator

from chunkfs.cache import Cache
from chunkfs.errors import ChunkfsError, OptionError, SourceError, UnlistableError, printable
from chunkfs.formats.nodes import Blob
from chunkfs.formats.source import Source
from chunkfs.options import TreeSpec, ViewOptions
from chunkfs.storage import Child, Store
from chunkfs.view.attributes import N5_VERSION
from chunkfs.view.broken import BrokenFolder, VisitedDatasets
from chunkfs.view.builder import Builder
from chunkfs.view.calibration import length_unit
from chunkfs.view.chunks import DatasetFolder
from chunkfs.view.components import parse_dtype
from chunkfs.view.cpus import usable_cpus
from chunkfs.view.decoder import Decoder
from chunkfs.view.entries import ATTRIBUTES, Entry, FileEntry, FolderEntry, PlainFile, UnopenedEntry
from chunkfs.view.prefetch import SweepWatcher
from chunkfs.view.strict_json import to_json

log = logging.getLogger(__name__)

# Open folders have a cache of their own, so that a small --cache-size does not mean parsing metadata for each chunk.
_FOLDER_BYTES = 16 << 20
_FOLDERS_TO_SURVEY = 64
_DEEPEST_RECURSION = 32
_shared_trees = Cache(3000)  # four entries


class Tree:
    """A source as N5. Thread-safe. Paths are relative, with single slashes; the root is "".

    `lookup` takes them so. The other methods also tidy up what a person would type.
    """

    def __init__(self, spec: TreeSpec) -> None:
        if spec.view.unit is not None:  # refused here, or each container of a folder would refuse it
            length_unit(spec.view.unit)
        if spec.view.dtype is not None:
            parse_dtype(spec.view.dtype)
        self.spec = spec
        self.errors = 0
        # Half the time to live is ours. The kernel, or an HTTP client, may keep our answer for the other half.
        self.cache = Cache(spec.access.cache_size, spec.access.ttl / 2)
        self._opened = Source(spec.source, self.cache, spec.access)
        self._source = self._opened.place
        self.decoder = Decoder(self._source.store, spec.access.threads or usable_cpus())
        self._watcher = SweepWatcher(self.decoder, spec.access.prefetch)
        self._builder = Builder(spec.view, self.decoder, self._watcher)
        self._folders = Cache(_FOLDER_BYTES)
        self._visited = VisitedDatasets()
        self._said = Cache(4 << 20)
        self._counting = threading.Lock()
        # Idle threads would keep the cache alive after a tree that nobody closed is dropped.
        self.close = weakref.finalize(self, _release, self._watcher, self._source.store)
        try:
            self._survey()
        except BaseException:
            self.close()
            raise

    def lookup(self, path: str) -> Entry | None:
        """None only if provably absent. Never raises for a damaged source: the entry fails when it is read."""
        if not path:
            return self._folder("")
        parent_path, _, name = path.rpartition("/")
        parent = self._folder(parent_path)
        if parent is None or name in (".", ".."):
            return None
        if parent.rank:
            self._visited.add(parent_path, parent.rank)
        if name == ATTRIBUTES and _has_attributes(parent, parent_path):
            return self._folders.get((path, "file", self.cache.epoch()), _attributes_file, parent, parent_path)
        entry = parent.child(name)
        if self._visited.leads_to_one(path) and (entry is None or isinstance(entry, FileEntry)):
            return self._visited.stand_in(path, parent)
        return entry

    def folder(self, path: str) -> FolderEntry:
        folder = self._folder(tidy(path))
        if folder is None:
            raise _os_error(errno.ENOTDIR, path) if self.lookup(tidy(path)) else self._absence(path)
        return folder

    def nearest_folder(self, path: str) -> FolderEntry | None:
        """The last folder on the way to `path`, itself included."""
        ways = itertools.accumulate(tidy(path).split("/"), "{}/{}".format)
        return [self._folder(""), *itertools.takewhile(bool, map(self._folder, ways))][-1]

    def file(self, path: str) -> FileEntry:
        entry = self.lookup(tidy(path))
        if not isinstance(entry, FileEntry):
            raise _os_error(errno.EISDIR, path) if entry else self._absence(path)
        return entry

    def dataset(self, path: str) -> DatasetFolder:
        folder = self.folder(path)
        if isinstance(folder, BrokenFolder):
            raise folder.error
        if not isinstance(folder, DatasetFolder):
            inside = (at for at, found in itertools.islice(self.walk(path), 64) if isinstance(found, DatasetFolder))
            hint = "".join(f"; try {at!r}" for at in itertools.islice(inside, 1))
            raise OptionError(f"{tidy(path) or 'the root'} is not an array{hint}")
        return folder

    def children(self, path: str) -> Iterable[Child]:
        folder = self.folder(path)
        if not _has_attributes(folder, tidy(path)):
            return folder.children()
        return itertools.chain([Child(ATTRIBUTES, False)], (c for c in folder.children() if c.name != ATTRIBUTES))

    def read_bytes(self, path: str) -> bytes:
        entry = self.file(path)
        return b"".join(entry.open().read(0, entry.size))

    def walk(self, path: str = "") -> Iterator[tuple[str, FolderEntry]]:
        """`path` and the folders below it, parents first, without entering datasets or folders of plain files."""
        path = tidy(path)
        folder = self.folder(path)
        yield path, folder
        if folder.may_hold_datasets:
            try:
                names = [child.name for child in folder.children() if child.is_folder is not False]
            except SourceError as error:
                yield path, BrokenFolder(error, folder.mtime)
                return
            for name in names:
                if self._folder(inner := f"{path}/{name}".lstrip("/")) is not None:
                    yield from self.walk(inner)

    def report(self, error: ChunkfsError) -> None:
        """Count a failure that a reader met, and log it unless it has been logged before."""
        with self._counting:
            self.errors += 1
        self._say(logging.ERROR, str(error))

    def _say(self, level: int, message: str) -> None:
        self._said.get(hash((level, message)), log.log, level, "%s", printable(message))

    def _folder(self, path: str) -> FolderEntry | None:
        return self._folders.get((path, self.cache.epoch()), self._open_folder, path)

    def _open_folder(self, path: str) -> FolderEntry | None:
        for depth in range(_DEEPEST_RECURSION, path.count("/"), _DEEPEST_RECURSION):  # a long path, in stages
            if self._folder("/".join(path.split("/", depth)[:depth])) is None:
                return None
        entry = self.lookup(path) if path else self._builder.folder(self._opened.open, "", 0.0)
        folder = entry.open() if isinstance(entry, UnopenedEntry) else entry
        if not isinstance(folder, FolderEntry):
            return None
        if self._visited.is_one(path) and folder.format is None:
            folder = self._visited.stand_in(path, folder)
        for warning in folder.warnings:
            self._say(logging.WARNING, f"{path or self._source}: {warning}")
        if isinstance(folder, BrokenFolder) and path:  # for the root, opening or reading fails with it
            self._say(logging.WARNING, str(folder.error))
        return folder

    def _absence(self, path: str) -> Exception:
        """Why there is nothing at `path`."""
        folder = self.nearest_folder(path)
        return folder.error if isinstance(folder, BrokenFolder) else _os_error(errno.ENOENT, path)

    def _survey(self) -> None:
        """Refuse a source in which nothing can be read, and bring up the warnings of a small container now."""
        root = self.folder("")
        if isinstance(root, BrokenFolder):
            raise root.error if isinstance(root.error, SourceError) else OptionError(f"{self._source}: {root.error}")
        if root.format is None:
            for note in self._opened.check_folder():
                self._say(logging.WARNING, note)
        elif root.is_small or self.spec.view != ViewOptions():
            found = [folder for _, folder in itertools.islice(self.walk(), _FOLDERS_TO_SURVEY)]
            errors = [folder.error for folder in found if isinstance(folder, BrokenFolder)]
            errors = [error for error in errors if not isinstance(error, UnlistableError)]
            is_all = len(found) < _FOLDERS_TO_SURVEY
            if errors and is_all and not any(isinstance(folder, DatasetFolder) for folder in found):
                raise errors[0]


def shared_tree(spec: TreeSpec) -> Tree:
    """One tree for all the tasks that a worker process gets, so that they share indexes and the memory bound."""
    return _shared_trees.get((spec, os.getpid()), Tree, spec)


def tidy(path: str) -> str:
    return "/".join(step for step in os.fspath(path).split("/") if step not in ("", "."))


def _release(watcher: SweepWatcher, store: Store) -> None:
    watcher.close()
    store.close()
    store.cache.clear()


def _has_attributes(folder: FolderEntry, path: str) -> bool:
    return folder.attributes is not None or not path


def _attributes_file(folder: FolderEntry, path: str) -> FileEntry:
    attributes = dict(folder.attributes or {})
    if not path or "n5" in attributes:  # a container within a folder may be opened as a root, too
        attributes["n5"] = N5_VERSION
    return PlainFile(Blob.of_bytes(to_json(attributes), folder.mtime))


def _os_error(number: int, path: str) -> OSError:
    return OSError(number, os.strerror(number), path)
