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
from chunkfs.images.calibration import tidy
from chunkfs.images.image import Image, ImageLevel
from chunkfs.tools.serve.messages import quote_path
from chunkfs.tools.serve.policy import NEUROGLANCER
from chunkfs.tree import Tree

log = logging.getLogger(__name__)

MOST_LAYERS = 8
_MOST_NAMES = 256
_MOST_SECONDS = 5
_UNREADABLE_TYPES = ("int64", "float64")
_GIVES_RANK = frozenset({"axes", "units", "resolution", "pixelResolution"})


class _Volume(NamedTuple):
    path: str
    image: Image


def neuroglancer_link(tree: Tree, url: str) -> str | None:
    """With a layer for each pyramid or lone array near the top of the tree at `url`. None if there is none."""
    volumes = list(itertools.islice(filter(_is_viewable, _volumes(tree)), MOST_LAYERS + 1))
    if len(volumes) > MOST_LAYERS:
        log.warning("the Neuroglancer link has only the first %d volumes; all are served", MOST_LAYERS)
    # Neuroglancer draws in this order, and an image would hide labels under it.
    volumes = sorted(volumes[:MOST_LAYERS], key=lambda volume: volume.image.may_be_labels)
    if not volumes:
        return None
    layout = tree.layout.name
    state: dict[str, Any] = {"layers": [_layer(volume, url, layout) for volume in volumes], "layout": "4panel"}
    if tree.spec.view.origin == "zero":  # it would open halfway between the origin and the data's far corner
        window = volumes[0].image.finest.dataset.window
        state["position"] = [
            (start + stop) // 2 + 0.5 for start, stop in zip(*window.in_dataset(window.voxels), strict=True)
        ]
    return f"{NEUROGLANCER}/#!{quote(json.dumps(state, separators=(',', ':')), safe='/:,')}"


def _volumes(tree: Tree) -> Iterator[_Volume]:
    """Breadth first. Opening a name costs a read or a round trip, so their number and time are limited."""
    pending, allowance, deadline = deque([""]), _MOST_NAMES, time.monotonic() + _MOST_SECONDS
    while pending:
        path = pending.popleft()
        try:
            folder = tree.folder(path)
            if image := folder.image:
                yield _Volume(path if _is_readable_group(image) else posixpath.join(path, "s0"), image)
            if folder.may_hold_datasets:
                levels = {f"s{index}" for index in range(len(image.levels))} if image else ()
                names = (child.name for child in folder.children() if child.is_folder is not False)
                others = (name for name in names if name not in levels)
                inner = [posixpath.join(path, name) for name in itertools.islice(others, allowance)]
                allowance -= len(inner)
                pending += inner
        except (OSError, ChunkfsError):  # a plain file, or damage that its readers will hear of
            pass
        if time.monotonic() > deadline:
            return


def _is_readable_group(image: Image) -> bool:
    """Neuroglancer refuses an N5 source's own group unless its attributes give the levels' factors and rank."""
    if image.attributes is None or image.is_recalibrated:
        return True
    has_factors = len(image.levels) > 1 and "downsamplingFactors" in (image.levels[1].attributes or {})
    names = image.attributes.keys()
    return bool({"scales", "downsamplingFactors"} & names or (has_factors and _GIVES_RANK & names))


def _is_viewable(volume: _Volume) -> bool:
    dataset = volume.image.finest.dataset
    if dataset.dtype.name in _UNREADABLE_TYPES:
        cause = f"cannot show {dataset.dtype.name}"
    elif 0 in dataset.shape:
        cause = "cannot show an empty array"
    elif re.search("[\ud800-\udfff]", volume.path):
        cause = "needs names in UTF-8"
    else:
        return True
    log.warning("%s is served but not in the link: Neuroglancer %s", printable(f"/{volume.path}"), cause)
    return False


def _layer(volume: _Volume, url: str, layout: str) -> dict[str, Any]:
    source = f"{layout}://{url}{quote_path(volume.path)}".removesuffix("/")
    transform = _transform(volume.image.finest) if layout == "n5" else None
    kind = "segmentation" if volume.image.may_be_labels else "image"
    return {
        "type": kind,
        "name": volume.path or kind,
        "source": {"url": source, "transform": transform} if transform else source,
    }


def _transform(level: ImageLevel) -> dict[str, Any] | None:
    """Neuroglancer starts every N5 volume at 0, so layers with different corners need moving to line up."""
    calibration, offset = level.calibration, level.calibration.voxel_offset
    if not any(offset) or level.stored.format == "n5":
        return None
    rank = len(offset)
    # What Neuroglancer makes of the attributes, so that the matrix counts voxels.
    sizes = zip(tidy(calibration.scale), calibration.units, strict=True) if calibration.units else [(1, "nm")] * rank
    return {
        "matrix": [[*(int(row == column) for column in range(rank)), int(offset[row])] for row in range(rank)],
        "outputDimensions": dict(zip(calibration.axes, sizes, strict=True)),
    }
