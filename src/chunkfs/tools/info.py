"""What a source holds and where a chunk is stored, as plain data. `info --json` prints these as they are."""

import math
from typing import Any

from chunkfs.errors import OptionError, SourceError
from chunkfs.grid import parse_index
from chunkfs.storage.urls import redact
from chunkfs.view.broken import BrokenFolder
from chunkfs.view.chunks import DatasetFolder
from chunkfs.view.entries import FolderEntry
from chunkfs.view.tree import Tree, tidy

Facts = dict[str, Any]


def describe(tree: Tree) -> Facts:
    """Reads metadata only. A container is the outermost folder that has a format, or that cannot be opened."""
    containers: list[Facts] = []
    for path, folder in tree.walk():
        is_broken = isinstance(folder, BrokenFolder)
        if not (containers and _is_within(path, containers[-1]["path"])):
            if folder.format is None and not is_broken:
                continue
            lists: Facts = {name: [] for name in ("datasets", "fileStores", "related", "warnings", "errors")}
            containers.append({"path": path, "format": folder.format, **lists})
        _add(containers[-1], path, folder)
    return {"source": redact(tree.spec.source), "containers": containers}


def _is_within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(f"{folder}/")


def _add(container: Facts, path: str, folder: FolderEntry) -> None:
    container["warnings"] += [{"path": path, "message": text} for text in folder.warnings]
    container["related"] += [{"path": path, "name": redact(name)} for name in folder.related]
    if isinstance(folder, BrokenFolder):
        container["errors"].append({"path": path, "message": str(folder.error)})
    elif isinstance(folder, DatasetFolder):
        try:
            container["datasets"].append(_dataset(path, folder))
        except SourceError as error:
            container["errors"].append({"path": path, "message": str(error)})
    elif not folder.may_hold_datasets:
        attributes = folder.attributes or {}
        declared = {name: attributes[name] for name in ("dataType", "dimensions", "blockSize") if name in attributes}
        container["fileStores"].append({"path": path, **declared})


def _dataset(path: str, folder: DatasetFolder) -> Facts:
    dataset, calibration = folder.dataset, folder.calibration
    layout, storage = dataset.layout, dataset.volume.describe()
    return {
        "path": path,
        "format": folder.level.format,
        "level": folder.level.name,
        "axes": calibration.axes,
        "dimensions": layout.dimensions,
        "dataType": dataset.dtype.name,
        "blockSize": layout.block_size,
        "sourceBlockSize": layout.component.item_shape + layout.pick(dataset.volume.chunk_shape),
        "encoding": storage.get("encoding"),
        "sharding": storage.get("sharding"),
        "voxelSize": None if calibration.units is None else [float(f"{size:.15g}") for size in calibration.scale],
        "units": calibration.units,
        "voxelOffset": calibration.voxel_offset,
        "isLabels": folder.is_labels,
        "decodedBytes": math.prod(layout.dimensions) * dataset.dtype.itemsize,
    }


def locate(tree: Tree, path: str) -> Facts:
    """The source chunks under the chunk at `path`: none if it is absent, several if regrouped. Decodes nothing."""
    steps = tidy(path).split("/")
    folder, depth = _dataset_above(tree, steps)
    dataset, grid = folder.dataset, folder.dataset.grid
    cell = tuple(index for index in map(parse_index, steps[depth:]) if index is not None)
    if len(cell) != len(steps) - depth or len(cell) != len(grid.stop) or not grid.holds(cell):
        last = "/".join([*steps[:depth], *(str(count - 1) for count in grid.stop)])
        raise OptionError(f"{path} is not a chunk: " + (f"the last one is {last}" if grid.size else "there are none"))
    sources = [
        {
            "file": str(file),
            "start": start,
            "stop": file.size if stop is None else stop,
            "cell": source,
            **dataset.volume.describe(source),
        }
        for source, (file, start, stop, _) in dataset.sources(cell)
    ]
    return {"path": "/".join(steps), "exists": bool(sources) or dataset.is_filled(cell), "sources": sources}


def _dataset_above(tree: Tree, steps: list[str]) -> tuple[DatasetFolder, int]:
    for depth in range(len(steps)):
        folder = tree.folder("/".join(steps[:depth]))
        if isinstance(folder, DatasetFolder):
            return folder, depth
        if isinstance(folder, BrokenFolder):
            raise folder.error
        if not folder.may_hold_datasets:
            break
    raise OptionError(f"--chunk takes the path of a chunk of numbers, such as s0/2/0/1, not {'/'.join(steps)}")
