"""Write a tree, or a part of it, as real N5.

A reader takes a missing chunk for zeros. So the files that make a folder open as data are written last, once all else
is on the disk: until then there is no dataset to open.
"""

import json
import logging
import math
import os
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from chunkfs.codecs.writing import Compression
from chunkfs.errors import OptionError, SourceChangedError, SourceError, printable
from chunkfs.grid import Cell, parse_index
from chunkfs.options import ViewOptions
from chunkfs.storage import File
from chunkfs.storage.urls import redact
from chunkfs.tools.contents import join, pieces, plain_files, source_cells
from chunkfs.tools.destination import WORK_FOLDER, Destination, ExportError, claim, digest
from chunkfs.tools.progress import Progress
from chunkfs.tools.protection import output_path
from chunkfs.tools.tasks import open_workers, pack, run
from chunkfs.view.attributes import N5_VERSION
from chunkfs.view.broken import BrokenFolder
from chunkfs.view.chunks import CellFolder, DatasetFolder
from chunkfs.view.entries import ATTRIBUTES, FileEntry, FolderEntry
from chunkfs.view.strict_json import to_json
from chunkfs.view.tree import Tree, tidy

log = logging.getLogger(__name__)

_KEY_STORE_METADATA = "info"
_FETCH_BYTES = 8 << 20
_FILE_BYTES = 256 << 10  # what a plain file counts for, since asking for its size would cost a request


@dataclass
class Tally:
    chunks: int = 0
    files: int = 0
    kept: int = 0  # of those chunks and files, how many an earlier run had written


class _Job(NamedTuple):
    top: str  # the tree path that becomes the root
    destination: Destination
    compression: Compression


class _Chunks(NamedTuple):
    job: _Job
    datasets: dict[str, str]  # paths of datasets over the same source chunks, each with its signature
    cells: list[Cell]
    nbytes: int


class _Files(NamedTuple):
    job: _Job
    paths: list[str]
    nbytes: int


@dataclass
class _Survey:
    """The metadata, read once, so that what is written last describes what was written first. Keys are tree paths."""

    folders: dict[str, FolderEntry] = field(default_factory=dict)
    last_files: dict[str, bytes] = field(default_factory=dict)


def export(tree: Tree, target: str, top: str, compression: Compression, scheduler: str | None) -> Tally:
    top, tally = tidy(top), Tally()
    survey = _survey(tree, top, compression)
    root = output_path(tree, target, survey.folders)
    options = {name: value for name, value in vars(tree.spec.view).items() if value != getattr(ViewOptions, name)}
    source = tree.spec.source
    identity = {
        "source": os.path.realpath(source) if os.path.isabs(source) else redact(source),
        "path": top or "/",
        "options": json.dumps(options),
        "compression": json.dumps(compression.attributes),
        "metadata of the source": digest(sorted(survey.last_files.items())).hex(),
    }
    for path, folder in survey.folders.items():
        for warning in folder.warnings:
            log.warning("%s", printable(f"{path or redact(source)}: {warning}"))
    # In this order, a scheduler that does not answer leaves no trace in DEST.
    with open_workers(tree, scheduler) as workers, claim(root, identity) as destination:
        job = _Job(top, destination, compression)
        if destination.is_resumed:
            _clear_outdated(tree, job, survey)

        def plan() -> Iterator[_Chunks | _Files]:
            return _plan(tree, job, survey, workers.task_bytes)

        with Progress("export", lambda: (task.nbytes for task in plan())) as progress:
            for task, done in run(workers, _write, plan()):
                tally = Tally(tally.chunks + done.chunks, tally.files + done.files, tally.kept + done.kept)
                progress.advance(task.nbytes)

        for path in survey.folders:
            os.makedirs(f"{root}/{_relative(top, path)}", exist_ok=True)
        destination.flush()
        for path, data in reversed(survey.last_files.items()):  # children first, and the root last of all
            destination.write(_relative(top, path), [data])
        destination.flush()
    return tally


def _survey(tree: Tree, top: str, compression: Compression) -> _Survey:
    if isinstance(tree.lookup(top), FileEntry) or type(tree.folder(top)) is CellFolder:
        raise OptionError(f"--path must name a group or a dataset, which {top} is not")
    survey = _Survey()
    for path, folder in tree.walk(top):
        if isinstance(folder, BrokenFolder):
            raise folder.error
        if path.rpartition("/")[2] == WORK_FOLDER:
            raise SourceError("belongs to an unfinished export; finish that first", path)
        survey.folders[path] = folder
        if folder.attributes is not None or path == top:
            attributes = dict(folder.attributes or {})
            if path == top or "n5" in attributes:
                attributes = {"n5": N5_VERSION} | attributes | {"n5": N5_VERSION}
            if isinstance(folder, DatasetFolder):
                attributes["compression"] = compression.attributes
            survey.last_files[join(path, ATTRIBUTES)] = to_json(attributes)
        if folder.format == "precomputed" and isinstance(tree.lookup(join(path, _KEY_STORE_METADATA)), FileEntry):
            survey.last_files[join(path, _KEY_STORE_METADATA)] = tree.read_bytes(join(path, _KEY_STORE_METADATA))
    return survey


def _clear_outdated(tree: Tree, job: _Job, survey: _Survey) -> None:
    """Make DEST unfinished again, and drop the chunks that the source has lost since the last run."""
    destination = job.destination
    for path in survey.last_files:
        destination.remove(_relative(job.top, path))

    def is_wanted(path: str) -> tuple[str, bool]:
        return path, isinstance(tree.lookup(join(job.top, path)), FileEntry)

    for path, wanted in tree.decoder.store.map(is_wanted, destination.files()):
        if not wanted and not _is_chunk(join(job.top, path), survey):
            raise ExportError(f"{destination.root}/{path}: is not in the source, or no longer; move it away to resume")
        if not wanted:
            destination.remove(path)


def _is_chunk(path: str, survey: _Survey) -> bool:
    while path and path not in survey.folders:
        path, _, name = path.rpartition("/")
        if parse_index(name) is None:
            return False
    return isinstance(survey.folders.get(path), DatasetFolder)


def _plan(tree: Tree, job: _Job, survey: _Survey, task_bytes: int) -> Iterator[_Chunks | _Files]:
    # Channels and fields go into the same tasks, so that their source chunks are decoded once.
    siblings: dict[Hashable, dict[str, DatasetFolder]] = {}
    for path, folder in survey.folders.items():
        if isinstance(folder, DatasetFolder):
            layout = folder.dataset.layout
            grid = layout.dimensions, layout.block_size, layout.pick(layout.corner)
            siblings.setdefault((layout.volume, source_cells(layout), grid), {})[path] = folder
            continue
        for found in pack(plain_files(tree, path, folder), _FILE_BYTES, task_bytes):
            if isinstance(found, SourceError):
                raise found
            paths = [file for file in found if file not in survey.last_files]
            yield _Files(job, paths, len(paths) * _FILE_BYTES)

    for folders in siblings.values():
        signatures = {path: _signature(folder) for path, folder in folders.items()}
        datasets = [folder.dataset for folder in folders.values()]
        size = sum(math.prod(dataset.layout.block_size) * dataset.dtype.itemsize for dataset in datasets)
        for cells in pack(datasets[0].scan(), size, task_bytes):
            if isinstance(cells, SourceError):
                raise cells
            yield _Chunks(job, signatures, cells, len(cells) * size)


def _write(tree: Tree, task: _Chunks | _Files) -> Tally:
    tally = Tally()
    if isinstance(task, _Files):
        for path in task.paths:
            _copy(tree, task.job, path, tally)
        return tally
    for path, signature in task.datasets.items():
        folder = tree.dataset(path)
        if _signature(folder) != signature:
            raise SourceChangedError("its metadata changed during the export", path or redact(tree.spec.source))
        _write_chunks(folder, path, (signature, folder.level.mtime), task, tally)
    return tally


def _copy(tree: Tree, job: _Job, path: str, tally: Tally) -> None:
    entry, target = tree.file(path), _relative(job.top, path)
    origin = _origin(entry.open().stamp)
    tally.files += 1
    if job.destination.holds(target, origin):
        tally.kept += 1
    else:
        job.destination.write(target, pieces(entry), origin)


def _write_chunks(folder: DatasetFolder, path: str, metadata: Hashable, task: _Chunks, tally: Tally) -> None:
    dataset, (top, destination, compression) = folder.dataset, task.job
    store, cache = dataset.decoder.store, dataset.decoder.cache
    wanted = []
    for cell, sources in store.map(lambda cell: (cell, list(dataset.sources(cell))), task.cells):
        target, origin = join(_relative(top, path), *cell), _origin((metadata, *sources))
        if not sources and not dataset.is_filled(cell):
            continue
        tally.chunks += 1
        if destination.holds(target, origin):
            tally.kept += 1
        else:
            wanted.append((cell, sources, target, origin))
    step = max(1, _FETCH_BYTES // dataset.file_size(dataset.layout.block_size))
    for position, (cell, sources, target, origin) in enumerate(wanted):
        if store.is_remote and position % step == 0:  # a request for each chunk in turn would leave the CPUs idle
            with suppress(SourceError):  # met again when the damaged chunk's turn comes
                dataset.preload([cell for cell, *_ in wanted[position : position + step]])
        key = dataset.key(cell, sources)
        voxels = cache.peek(key)
        cache.discard(key)
        if voxels is None:
            voxels = dataset.build(cell, sources)
        body = compression.compress(voxels.ravel("F").view("u1").data, voxels.itemsize)
        destination.write(target, [dataset.header(voxels.shape), body], origin)


def _signature(folder: DatasetFolder) -> str:
    """Stands for the metadata that decides how a dataset's chunks come out."""
    volume = folder.dataset.volume
    return digest((to_json(folder.attributes), volume.describe(), volume.dtype, volume.fill)).hex()


def _origin(stamp: object) -> str | None:
    """The versions of the source files in `stamp`, as any process would spell them. None if one cannot be told."""
    if isinstance(stamp, File):
        # A server that gives no time of change may give no version either.
        return ascii((str(stamp), *stamp.stat)) if stamp.stat.mtime else None
    if not isinstance(stamp, tuple):
        return ascii(stamp)
    parts = [_origin(part) for part in stamp]
    return None if None in parts else f"({','.join(map(str, parts))})"


def _relative(top: str, path: str) -> str:
    return path[len(top) :].lstrip("/")
