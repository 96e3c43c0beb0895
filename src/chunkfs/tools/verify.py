"""Decode everything that a source stores, and say what is damaged."""

import operator
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from chunkfs.errors import SourceError
from chunkfs.grid import Cell
from chunkfs.storage.urls import redact
from chunkfs.tools import n5_rules
from chunkfs.tools.contents import join, pieces, plain_files, source_cells, voxels_over
from chunkfs.tools.destination import WORK_FOLDER
from chunkfs.tools.progress import Progress
from chunkfs.tools.tasks import open_workers, pack, run
from chunkfs.view.broken import BrokenFolder
from chunkfs.view.chunks import CellFolder, DatasetFolder
from chunkfs.view.dataset import Dataset
from chunkfs.view.decoder import Stored
from chunkfs.view.entries import ATTRIBUTES, FileEntry, FolderEntry
from chunkfs.view.tree import Tree, tidy

_FILE_BYTES = 64 << 10  # what a plain file counts for, since asking for its size would cost a request


class Finding(NamedTuple):
    path: str  # in the tree
    message: str  # names the source file
    is_damage: bool = True


@dataclass
class Tally:
    chunks: int = 0
    files: int = 0
    damaged: int = 0
    warnings: int = 0


class _Chunks(NamedTuple):
    path: str
    cells: list[Cell]  # of the source
    nbytes: int


class _Files(NamedTuple):
    paths: list[str]
    nbytes: int


def verify(tree: Tree, path: str, scheduler: str | None, report: Callable[[Finding], None]) -> Tally:
    """Check all at and below `path`. Findings go to `report` as they are made."""
    path, tally = tidy(path), Tally()
    if not isinstance(tree.lookup(path), FileEntry) and not any(map(_is_checked, tree.walk(path))):
        source = redact(tree.spec.source)
        raise SourceError("holds nothing in a format that chunkfs reads, so nothing was checked", path or source)

    def note(finding: Finding) -> None:
        tally.damaged += finding.is_damage
        tally.warnings += not finding.is_damage
        with progress.hidden():
            report(finding)

    def tasks() -> Iterator[_Chunks | _Files]:
        for item in _plan(tree, path, workers.task_bytes):
            if isinstance(item, Finding):
                note(item)
            else:
                yield item

    def sizes() -> Iterator[int]:
        return (item.nbytes for item in _plan(tree, path, workers.task_bytes) if not isinstance(item, Finding))

    with open_workers(tree, scheduler) as workers, Progress("verify", sizes) as progress:
        for task, (count, findings) in run(workers, _check, tasks()):
            if isinstance(task, _Chunks):
                tally.chunks += count
            else:
                tally.files += count
            progress.advance(task.nbytes)
            for finding in findings:
                note(finding)
    return tally


def _is_checked(found: tuple[str, FolderEntry]) -> bool:
    path, folder = found
    is_container = folder.format is not None or folder.attributes is not None
    return is_container or not folder.may_hold_datasets or path.rpartition("/")[2] == WORK_FOLDER


def _plan(tree: Tree, top: str, task_bytes: int) -> Iterator[_Chunks | _Files | Finding]:
    entry = tree.lookup(top)
    if isinstance(entry, FileEntry):
        yield _Files([top], entry.size)
        return
    seen: set[Hashable] = set()
    for path, folder in tree.walk(top):
        yield from (Finding(path, text, is_damage=False) for text in folder.warnings)
        if isinstance(folder, BrokenFolder):
            yield Finding(path, str(folder.error))
        elif path.rpartition("/")[2] == WORK_FOLDER:
            yield Finding(path, "the export that holds this folder is unfinished; run it again")
        elif isinstance(folder, DatasetFolder):
            identity = folder.dataset.volume, source_cells(folder.dataset.layout)
            if identity not in seen:  # channels and fields share their source chunks
                seen.add(identity)
                for text in n5_rules.check_volume(folder.dataset.volume):
                    yield Finding(join(path, ATTRIBUTES), text, is_damage=False)
                yield from _plan_chunks(path, folder.dataset, task_bytes)
        elif not folder.may_hold_datasets:
            if folder.format == "n5" and folder.attributes is not None and not isinstance(folder, CellFolder):
                for text in n5_rules.check_dataset(folder.attributes):
                    yield Finding(join(path, ATTRIBUTES), text, is_damage=False)
            for paths in pack(plain_files(tree, path, folder), _FILE_BYTES, task_bytes):
                if isinstance(paths, SourceError):
                    yield Finding(path, str(paths))
                else:
                    yield _Files(paths, len(paths) * _FILE_BYTES)


def _plan_chunks(path: str, dataset: Dataset, task_bytes: int) -> Iterator[_Chunks | Finding]:
    size = dataset.volume.chunk_bytes
    try:
        for cells in pack(dataset.scan_sources(), size, task_bytes):
            yield (
                Finding(path, str(cells)) if isinstance(cells, SourceError) else _Chunks(path, cells, len(cells) * size)
            )
    except SourceError as error:
        yield Finding(path, str(error))


def _check(tree: Tree, task: _Chunks | _Files) -> tuple[int, list[Finding]]:
    """How many chunks or files were looked at, and which of them are damaged."""
    if isinstance(task, _Files):
        findings = tree.decoder.store.map(lambda path: _check_file(tree, path), task.paths)
        return len(task.paths), [finding for finding in findings if finding is not None]
    dataset = tree.dataset(task.path).dataset
    count, errors = _check_chunks(dataset, task.cells)
    layout = dataset.layout
    names = {cell: join(task.path, *voxels_over(layout, cell).cells(layout.block_size).start) for cell in errors}
    return count, [Finding(names[cell], str(errors[cell])) for cell in sorted(errors)]


def _check_file(tree: Tree, path: str) -> Finding | None:
    try:
        for _ in pieces(tree.file(path)):
            pass
    except SourceError as error:
        return Finding(path, str(error))
    except (FileNotFoundError, IsADirectoryError):
        return Finding(path, "is listed, but is no file that can be read")
    return None


def _check_chunks(dataset: Dataset, cells: list[Cell]) -> tuple[int, dict[Cell, SourceError]]:
    decoder, volume = dataset.decoder, dataset.volume
    errors: dict[Cell, SourceError] = {}

    def locate(cell: Cell) -> Stored | None:
        try:
            location = decoder.locate(volume, cell)
        except SourceError as error:
            errors[cell] = error
            return None
        return None if location is None else (cell, location)

    def measure(chunk: Stored, voxels: NDArray[Any]) -> None:
        if any(map(operator.lt, voxels.shape, volume.box(chunk[0]).shape)):
            errors[chunk[0]] = SourceError(f"decodes to the shape {list(voxels.shape)}, too small", chunk[1].file)

    stored = [chunk for chunk in decoder.store.map(locate, cells) if chunk is not None]
    count = len(stored) + len(errors)
    unchecked = dict(enumerate(stored))
    with suppress(SourceError):  # merged reads end at the first damage, without saying whose it is
        for position, voxels in decoder.decode_many(volume, stored):
            measure(unchecked.pop(position), voxels)
    for chunk in unchecked.values():
        try:
            measure(chunk, decoder.decode(volume, *chunk))
        except SourceError as error:
            errors[chunk[0]] = SourceError(str(error))  # without the traceback, which holds the chunk's bytes
    return count, errors
