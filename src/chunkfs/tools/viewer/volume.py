"""An image as Neuroglancer reads it, whatever the tree's layout: OME-Zarr in a type that it can draw, with its meshes.

Lengths count voxels of the finest level. A layer's transform then says where the image lies among the others.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.codecs.writing import Compression
from chunkfs.errors import blame
from chunkfs.formats.metadata import parse_json
from chunkfs.formats.nodes import Blob, Related
from chunkfs.grid import Cell
from chunkfs.images.calibration import tidy
from chunkfs.images.image import Image, ImageLevel
from chunkfs.layouts.chunks import CellFolder, raw_bytes
from chunkfs.layouts.entries import Entry, FileEntry, FilesFolder, FixedFolder, FolderEntry, PlainFile
from chunkfs.layouts.zarr.chunks import Chunks
from chunkfs.limits import MAX_INDEX_BYTES, check_size
from chunkfs.tools.placement import factors, offsets

QUICK = "quick"
METADATA = ("zarr.json", "info")

_QUICK_BYTES = 32 << 20
_DRAWABLE = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "float32")
_TYPES_WITHOUT_INFO = {"mesh": "neuroglancer_legacy_mesh", "skeletons": "neuroglancer_skeletons"}


def usable_levels(image: Image) -> dict[int, ImageLevel]:
    """By their numbers. An N5 group may hold an s1 that does not say how much coarser it is."""
    return {
        at: level
        for at, level in enumerate(image.levels)
        if level.dataset.grid.size and (at == 0 or max(factors(image, level)) > 1)
    }


def drawn_type(image: Image) -> np.dtype[Any]:
    """Labels stay exact. Other values of a type that Neuroglancer lacks are rounded to float32."""
    dtype = image.finest.dataset.dtype
    if dtype.name in _DRAWABLE:
        return dtype
    return np.dtype("<u8" if image.may_be_labels and dtype.kind == "i" else "<f4")


def axis_names(image: Image) -> list[str]:
    """Neuroglancer takes only distinct identifiers."""
    names = image.finest.calibration.axes
    is_fine = len(set(names)) == len(names) and all(re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII) for name in names)
    return [name if is_fine or name in ("x", "y", "z", "c", "t") else f"axis{at}" for at, name in enumerate(names)]


def quick_levels(image: Image) -> dict[int, ImageLevel]:
    """Neuroglancer asks for the coarsest chunks first, so one that takes hours to compute would hold up all others."""
    base = stored_base(image)

    def bytes_below_a_chunk(level: ImageLevel) -> float:
        voxels = math.prod(map(min, level.dataset.chunk_shape, level.dataset.shape))
        return (
            voxels * level.dataset.dtype.itemsize * math.prod(factors(image, level)) / math.prod(factors(image, base))
        )

    return {
        at: level
        for at, level in usable_levels(image).items()
        if level.downsampling is None or bytes_below_a_chunk(level) <= _QUICK_BYTES
    }


def stored_base(image: Image) -> ImageLevel:
    """The level from which computed ones are made."""
    return [level for level in image.levels if level.downsampling is None][-1]


def open_volume(image: Image) -> FolderEntry:
    """Holds the same again as QUICK, with only the quick levels."""
    quick = FixedFolder(_entries(image, quick_levels(image)), image.mtime)
    return FixedFolder({**_entries(image, usable_levels(image)), QUICK: quick}, image.mtime)


def _entries(image: Image, levels: dict[int, ImageLevel]) -> dict[str, Entry]:
    datasets = []
    for at, level in levels.items():
        scale = factors(image, level)
        centre = [offset + size / 2 for offset, size in zip(offsets(image, level), scale, strict=True)]
        steps = [
            {"type": "scale", "scale": tidy(scale[::-1])},
            {"type": "translation", "translation": tidy(centre[::-1])},
        ]
        datasets.append({"path": f"s{at}", "coordinateTransformations": steps})
    axes = [{"name": name} for name in axis_names(image)[::-1]]
    ome = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}
    group = _json_file({"zarr_format": 3, "node_type": "group", "attributes": {"ome": ome}})
    arrays = {f"s{at}": _array(level, drawn_type(image)) for at, level in levels.items()}
    return {"zarr.json": group, **arrays}


class RelatedFolder(FilesFolder):
    """Meshes, skeletons or segment properties, with an `info` by which Neuroglancer can open them on their own."""

    def __init__(self, related: Related) -> None:
        super().__init__(related.open())
        self._related = related

    def child(self, name: str) -> Entry | None:
        entry = super().child(name)
        if name != "info" or self._related.kind not in _TYPES_WITHOUT_INFO:
            return entry
        info = {"@type": _TYPES_WITHOUT_INFO[self._related.kind]}
        if isinstance(entry, FileEntry):
            with blame(f"{self._related.name}/info"), closing(entry.open()) as content:
                check_size("the file", entry.size, MAX_INDEX_BYTES)
                info |= parse_json(b"".join(content.read(0, entry.size)))
        # Properties that lie outside this folder are not served, and would keep the whole store from opening.
        if descend(self, f"{info.get('segment_properties')}/info".split("/")) is None:
            info.pop("segment_properties", None)
        return _json_file(info)

    def holds(self, label: int) -> bool:
        return any(isinstance(self.child(f"{label}{ending}"), FileEntry) for ending in (":0", ".index", ""))


def descend(folder: FolderEntry, steps: Sequence[str]) -> Entry | None:
    entry: Entry | None = folder
    for step in filter(None, steps):
        entry = entry.child(step) if isinstance(entry, FolderEntry) and step not in (".", "..") else None
    return entry


class _DrawnChunks(Chunks):
    def __init__(self, level: ImageLevel, dtype: np.dtype[Any]) -> None:
        super().__init__(level, (), Compression.of("raw", None))
        self._dtype = dtype

    def size(self, cell: Cell) -> int:
        return math.prod(self.dataset.chunk_shape) * self._dtype.itemsize

    def parts(self, cell: Cell, voxels: NDArray[Any]) -> Sequence[Bytes]:
        (padded,) = super().parts(cell, voxels)
        with np.errstate(over="ignore"):
            return (raw_bytes(np.frombuffer(padded, self.dataset.dtype).astype(self._dtype, copy=False)),)


def _array(level: ImageLevel, dtype: np.dtype[Any]) -> FolderEntry:
    dataset = level.dataset
    with np.errstate(over="ignore"):
        fill = dataset.fill_value.astype(dtype).item()
    array = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": dataset.shape[::-1],
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": dataset.chunk_shape[::-1]}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill if math.isfinite(fill) else json.dumps(fill),
        "codecs": [{"name": "bytes", "configuration": {"endian": "big" if dtype.str[0] == ">" else "little"}}],
    }
    return FixedFolder(
        {"zarr.json": _json_file(array), "c": CellFolder(_DrawnChunks(level, dtype))}, level.stored.mtime
    )


def _json_file(document: object) -> FileEntry:
    return PlainFile(Blob.of_bytes(json.dumps(document).encode(), 0.0))
