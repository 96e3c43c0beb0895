"""Three orthogonal slices of a volume: which level, where, and how much of it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.errors import OptionError, SourceError
from chunkfs.grid import Box, Vector
from chunkfs.storage.urls import redact
from chunkfs.tools import picture
from chunkfs.tools.contents import join
from chunkfs.tools.search import blank_value, find_data
from chunkfs.view.broken import BrokenFolder
from chunkfs.view.chunks import DatasetFolder
from chunkfs.view.region import read_region
from chunkfs.view.tree import Tree, tidy

_MOST_BYTES = 512 << 20  # to decode for one picture
_NOT_SPACE = ("c", "t", "byte", "item")


class Slices(NamedTuple):
    path: str
    folder: DatasetFolder
    point: Vector  # where they cross
    window: Box
    planes: dict[tuple[int, ...], NDArray[Any]]  # by their axes
    has_data: bool


def preview(tree: Tree, path: str, size: int, at: Vector | None, labels: bool | None) -> tuple[bytes, Slices]:
    """A PNG in which the longest side of a slice has `size` pixels. `at` is in the finest level's indices."""
    levels = _levels(tree, tidy(path))
    slices = _choose(levels, size) if at is None else _cut(*levels[0], _check_point(levels[0][1], at), size)
    folder, lengths = slices.folder, _voxel_lengths(slices.folder)
    if labels is None:  # no camera gives 64 bits
        labels = folder.is_labels or folder.dataset.dtype.name == "uint64"
    panels = [
        picture.Panel(plane, *(slices.window.shape[axis] * lengths[axis] for axis in axes))
        for axes, plane in slices.planes.items()
    ]
    return picture.render(panels, size, labels), slices


def _levels(tree: Tree, top: str) -> list[tuple[str, DatasetFolder]]:
    """The dataset at `top`, or else the first below it, with the coarser levels beside that."""
    errors = []
    for path, folder in tree.walk(top):
        if isinstance(folder, BrokenFolder):
            errors.append(folder.error)
        elif isinstance(folder, DatasetFolder) and folder.dataset.grid.size:
            levels = [(path, folder)]
            parent, _, name = path.rpartition("/")
            for number in itertools.count(1) if path != top and name == "s0" else ():
                try:
                    levels.append((join(parent, f"s{number}"), tree.dataset(join(parent, f"s{number}"))))
                except (OSError, OptionError, SourceError):
                    break
            return [level for level in levels if level[1].dataset.grid.size]
    raise errors[0] if errors else SourceError("holds no array with voxels to show", top or redact(tree.spec.source))


def _choose(levels: list[tuple[str, DatasetFolder]], size: int) -> Slices:
    """The coarsest level that about fills the picture. Finer ones are tried if it holds nothing, or only a speck."""
    large = [at for at, (_, folder) in enumerate(levels) if max(_spatial(folder, _shape(folder))) >= size * 3 // 4]
    first = max(large, default=0)
    best = None
    for path, folder in levels[first::-1]:
        if (point := find_data(folder.dataset)) is not None:
            best = _cut(path, folder, point, size)
            if max(_content(best).shape) >= size // 8:
                break
    for path, folder in levels[first + 1 :]:  # only the coarse levels may have been written, or copied
        if best is None and (point := find_data(folder.dataset)) is not None:
            best = _cut(path, folder, point, size)
    if best is None:
        path, folder = levels[first]
        return _cut(path, folder, tuple(side // 2 for side in _shape(folder)), size)
    is_whole = _spatial(best.folder, best.window.shape) == _spatial(best.folder, _shape(best.folder))
    return best if is_whole else _trim(best)


def _cut(path: str, folder: DatasetFolder, point: Vector, size: int) -> Slices:
    window = _window(folder, point, size)
    planes = {}
    for axes in _planes(folder):
        ranges = [range(*_side(window, axis)) if axis in axes else range(at, at + 1) for axis, at in enumerate(point)]
        voxels = read_region(folder.dataset, ranges)
        planes[axes] = np.moveaxis(voxels, axes, range(len(axes))).reshape([len(ranges[axis]) for axis in axes])
    has_data = any((plane != blank_value(folder.dataset)).any() for plane in planes.values())
    return Slices(path, folder, point, window, planes, has_data)


def _window(folder: DatasetFolder, point: Vector, size: int) -> Box:
    """A cube in space about `point`, of up to two voxels to a pixel, and less if that would take too much decoding."""
    shape, lengths, layout = _shape(folder), _voxel_lengths(folder), folder.dataset.layout
    stored = layout.component.item_shape + layout.pick(layout.volume.chunk_shape)
    steps = tuple(map(max, stored, layout.block_size))
    chunk_bytes = max(layout.volume.chunk_bytes, math.prod(steps) * folder.dataset.dtype.itemsize)
    sides = [1] * len(shape)
    for axis in lengths:
        sides[axis] = min(shape[axis], max(1, round(2 * size * min(lengths.values()) / lengths[axis])))
        if shape[axis] <= 2 * size and max(_spatial(folder, shape)) <= 2 * size:
            sides[axis] = shape[axis]

    def count(axis: int) -> int:
        return -(-sides[axis] // steps[axis])

    while sum(math.prod(map(count, axes)) for axes in _planes(folder)) * chunk_bytes > _MOST_BYTES:
        widest = max(lengths, key=count)
        if count(widest) == 1:
            break
        sides[widest] //= 2
    start = [max(0, min(at - side // 2, whole - side)) for at, side, whole in zip(point, sides, shape, strict=True)]
    return Box.of(tuple(sides)).shift(tuple(start))


def _content(slices: Slices) -> Box:
    """The part of the window in which the slices show anything."""
    start, stop = list(slices.point), [at + 1 for at in slices.point]
    for axes, plane in slices.planes.items():
        filled = np.nonzero((plane != blank_value(slices.folder.dataset)) & (plane == plane))
        for axis, indices in zip(axes, filled, strict=True):
            if len(indices):
                start[axis] = min(start[axis], slices.window.start[axis] + int(indices.min()))
                stop[axis] = max(stop[axis], slices.window.start[axis] + int(indices.max()) + 1)
    return Box(tuple(start), tuple(stop))


def _trim(slices: Slices) -> Slices:
    """Zoom in on an island of data, leaving a margin."""
    content = _content(slices)
    margin = tuple(side // 8 + 2 for side in content.shape)
    start = tuple(at - by for at, by in zip(content.start, margin, strict=True))
    window = Box(start, tuple(at + by for at, by in zip(content.stop, margin, strict=True))).intersect(slices.window)
    parts = window.slices(slices.window.start)
    planes = {axes: plane[tuple(parts[axis] for axis in axes)] for axes, plane in slices.planes.items()}
    return slices._replace(window=window, planes=planes)


def _space(folder: DatasetFolder) -> list[int]:
    """Up to three axes to slice along. The others stay at one index."""
    names, shape = folder.calibration.axes, _shape(folder)
    named = [names.index(name) for name in "xyz" if name in names]
    others = [
        axis for axis, name in enumerate(names) if axis not in named and name.rstrip("0123456789") not in _NOT_SPACE
    ]
    return [axis for axis in named + others if shape[axis] > 1][:3] or [int(np.argmax(shape))]


def _planes(folder: DatasetFolder) -> list[tuple[int, ...]]:
    space = _space(folder)
    return list(itertools.combinations(space, min(2, len(space))))


def _voxel_lengths(folder: DatasetFolder) -> dict[int, float]:
    scale = folder.calibration.scale
    is_sound = all(0 < scale[axis] < math.inf for axis in _space(folder))
    return {axis: scale[axis] if is_sound else 1.0 for axis in _space(folder)}


def _check_point(folder: DatasetFolder, at: Vector) -> Vector:
    shape = _shape(folder)
    if len(at) != len(shape) or not Box.of(shape).holds(at):
        raise OptionError(f"--at must be {len(shape)} indices within the shape {','.join(map(str, shape))}")
    return at


def _shape(folder: DatasetFolder) -> Vector:
    return folder.dataset.layout.dimensions


def _spatial(folder: DatasetFolder, values: Sequence[int]) -> list[int]:
    return [values[axis] for axis in _space(folder)]


def _side(box: Box, axis: int) -> tuple[int, int]:
    return box.start[axis], box.stop[axis]
