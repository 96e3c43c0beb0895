"""A Neuroglancer link to what the tree holds, from a bounded look at its metadata."""

import itertools
import json
import logging
import posixpath
import re
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import quote

from chunkfs.errors import ChunkfsError, printable
from chunkfs.tools.serve.messages import quote_path
from chunkfs.tools.serve.policy import NEUROGLANCER
from chunkfs.view.chunks import DatasetFolder
from chunkfs.view.entries import FolderEntry
from chunkfs.view.layout import Layout
from chunkfs.view.tree import Tree

log = logging.getLogger(__name__)

MOST_LAYERS = 8
_MOST_NAMES = 256
_MOST_SECONDS = 5
_UNREADABLE_TYPES = ("int64", "float64")
_GIVES_RANK = frozenset({"axes", "units", "resolution", "pixelResolution"})


class _Volume(NamedTuple):
    path: str
    top: FolderEntry  # a pyramid's group, or a lone dataset
    finest: DatasetFolder


def neuroglancer_link(tree: Tree, url: str) -> str | None:
    """With a layer for each pyramid or lone array near the top of the tree at `url`. None if there is none."""
    volumes = list(itertools.islice(filter(_is_viewable, _volumes(tree)), MOST_LAYERS + 1))
    if len(volumes) > MOST_LAYERS:
        log.warning("the Neuroglancer link has only the first %d volumes; all are served", MOST_LAYERS)
    # Neuroglancer draws in this order, and an image would hide labels under it.
    volumes = sorted(volumes[:MOST_LAYERS], key=_is_segmentation)
    if not volumes:
        return None
    state: dict[str, Any] = {"layers": [_layer(volume, url) for volume in volumes], "layout": "4panel"}
    if tree.spec.view.origin == "zero":  # it would open halfway between the origin and the data's far corner
        state["position"] = _centre(volumes[0].finest.dataset.layout)
    return f"{NEUROGLANCER}/#!{quote(json.dumps(state, separators=(',', ':')), safe='/:,')}"


def _volumes(tree: Tree) -> Iterator[_Volume]:
    """Breadth first. Opening a name costs a read or a round trip, so their number and time are limited."""
    pending, allowance, deadline = deque([""]), _MOST_NAMES, time.monotonic() + _MOST_SECONDS
    while pending:
        path = pending.popleft()
        try:
            folder = tree.folder(path)
            if isinstance(folder, DatasetFolder):
                yield _Volume(path, folder, folder)
            elif folder.may_hold_datasets:
                pyramid = _pyramid(tree, path, folder)
                if pyramid is not None:
                    yield pyramid
                names = (child.name for child in folder.children() if child.is_folder is not False)
                others = (name for name in names if pyramid is None or not re.fullmatch(r"s[0-9]+", name))
                inner = [posixpath.join(path, name) for name in itertools.islice(others, allowance)]
                allowance -= len(inner)
                pending += inner
        except (OSError, ChunkfsError):  # a plain file, or damage that its readers will hear of
            pass
        if time.monotonic() > deadline:
            return


def _pyramid(tree: Tree, path: str, group: FolderEntry) -> _Volume | None:
    finest = _level(tree, path, 0)
    if finest is None:
        return None
    attributes, second = group.attributes or {}, _level(tree, path, 1)
    has_factors = second is not None and "downsamplingFactors" in (second.attributes or {})
    if {"scales", "downsamplingFactors"} & attributes.keys() or (has_factors and _GIVES_RANK & attributes.keys()):
        return _Volume(path, group, finest)
    return _Volume(posixpath.join(path, "s0"), finest, finest)  # Neuroglancer would refuse the group


def _level(tree: Tree, path: str, index: int) -> DatasetFolder | None:
    try:
        folder = tree.folder(f"{path}/s{index}")
    except OSError:
        return None
    return folder if isinstance(folder, DatasetFolder) else None


def _is_viewable(volume: _Volume) -> bool:
    dataset = volume.finest.dataset
    if dataset.dtype.name in _UNREADABLE_TYPES:
        cause = f"cannot show {dataset.dtype.name}"
    elif 0 in dataset.layout.dimensions:
        cause = "cannot show an empty array"
    elif re.search("[\ud800-\udfff]", volume.path):
        cause = "needs names in UTF-8"
    else:
        return True
    log.warning("%s is served but not in the link: Neuroglancer %s", printable(f"/{volume.path}"), cause)
    return False


def _is_segmentation(volume: _Volume) -> bool:
    dtype = volume.finest.dataset.dtype
    is_labels = volume.finest.is_labels or "maxId" in (volume.top.attributes or {})
    return dtype.name == "uint64" or (is_labels and dtype.kind in "ui")


def _layer(volume: _Volume, url: str) -> dict[str, Any]:
    source = f"n5://{url}{quote_path(volume.path)}".removesuffix("/")
    transform = _transform(volume)
    kind = "segmentation" if _is_segmentation(volume) else "image"
    return {
        "type": kind,
        "name": volume.path or kind,
        "source": {"url": source, "transform": transform} if transform else source,
    }


def _transform(volume: _Volume) -> dict[str, Any] | None:
    """Neuroglancer starts every N5 volume at 0, so layers with different corners need moving to line up."""
    attributes, offset = volume.top.attributes or {}, volume.finest.calibration.voxel_offset
    if not any(offset) or "axes" not in attributes or volume.finest.level.format == "n5":
        return None
    rank = len(offset)
    # What Neuroglancer makes of the attributes, so that the matrix counts voxels.
    sizes = zip(attributes.get("resolution", [1] * rank), attributes.get("units", ["nm"] * rank), strict=False)
    return {
        "matrix": [[*(int(row == column) for column in range(rank)), int(offset[row])] for row in range(rank)],
        "outputDimensions": dict(zip(attributes["axes"], sizes, strict=False)),
    }


def _centre(layout: Layout) -> list[float]:
    ends = zip(layout.window.start, layout.window.stop, layout.corner, strict=True)
    middle = layout.pick([(start + stop) // 2 - corner + 0.5 for start, stop, corner in ends])
    return [0.5] * len(layout.component.item_shape) + list(middle)
