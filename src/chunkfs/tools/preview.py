"""Three orthogonal slices of a volume: which level, where, and how much of it."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.errors import OptionError, SourceError
from chunkfs.grid import Box, Vector
from chunkfs.images.image import Image, ImageLevel
from chunkfs.images.region import read_region
from chunkfs.tools import picture
from chunkfs.tools.search import find_data
from chunkfs.tree import Tree, join, tidy

_MOST_BYTES = 512 << 20  # to decode for one picture
_NOT_SPACE = ("c", "t", "byte", "item")


class Slices(NamedTuple):
    path: str
    level: ImageLevel
    point: Vector  # where they cross
    window: Box
    planes: dict[tuple[int, ...], NDArray[Any]]  # by their axes
    has_data: bool


def preview(tree: Tree, path: str, size: int, at: Vector | None) -> tuple[bytes, Slices]:
    """A PNG in which the longest side of a slice has `size` pixels. `at` is in the finest level's indices."""
    image, levels = _levels(tree, tidy(path))
    slices = _choose(levels, size) if at is None else _cut(*levels[0], _check_point(levels[0][1], at), size)
    lengths = _voxel_lengths(slices.level)
    panels = [
        picture.Panel(plane, *(slices.window.shape[axis] * lengths[axis] for axis in axes))
        for axes, plane in slices.planes.items()
    ]
    return picture.render(panels, size, image.may_be_labels or bool(tree.spec.view.labels)), slices


def _levels(tree: Tree, top: str) -> tuple[Image, list[tuple[str, ImageLevel]]]:
    """The image at `top`, or else the first below it, with the paths of its levels. Of a level, only that one."""
    folder = tree.folder(top)
    if folder.files and folder.image is None and (image := tree.folder(top.rpartition("/")[0]).image):
        return image, [(top, folder.files.level)]
    for path, image in tree.images(top):
        named = [(join(path, f"s{at}" * image.is_pyramid), level) for at, level in enumerate(image.levels)]
        if levels := [level for level in named if level[1].dataset.grid.size]:
            return image, levels
    errors = (folder.error for _, folder in tree.walk(top) if folder.error)
    raise next(errors, SourceError("holds no array with voxels to show", top or tree.name))


def _choose(levels: list[tuple[str, ImageLevel]], size: int) -> Slices:
    """The coarsest level that about fills the picture. Finer ones are tried if it holds nothing, or only a speck."""
    large = [at for at, (_, level) in enumerate(levels) if max(_spatial(level, _shape(level))) >= size * 3 // 4]
    first = max(large, default=0)
    best = None
    for path, level in levels[first::-1]:
        if (point := find_data(level.dataset)) is not None:
            best = _cut(path, level, point, size)
            if max(_content(best).shape) >= size // 8:
                break
    for path, level in levels[first + 1 :]:  # only the coarse levels may have been written, or copied
        if best is None and (point := find_data(level.dataset)) is not None:
            best = _cut(path, level, point, size)
    if best is None:
        path, level = levels[first]
        return _cut(path, level, tuple(side // 2 for side in _shape(level)), size)
    is_whole = _spatial(best.level, best.window.shape) == _spatial(best.level, _shape(best.level))
    return best if is_whole else _trim(best)


def _cut(path: str, level: ImageLevel, point: Vector, size: int) -> Slices:
    window = _window(level, point, size)
    planes = {}
    for axes in _planes(level):
        ranges = [range(*_side(window, axis)) if axis in axes else range(at, at + 1) for axis, at in enumerate(point)]
        voxels = read_region(level.dataset, ranges)
        planes[axes] = np.moveaxis(voxels, axes, range(len(axes))).reshape([len(ranges[axis]) for axis in axes])
    has_data = any((plane != level.dataset.blank).any() for plane in planes.values())
    return Slices(path, level, point, window, planes, has_data)


def _window(level: ImageLevel, point: Vector, size: int) -> Box:
    """A cube in space about `point`, of up to two voxels to a pixel, and less if that would take too much decoding."""
    shape, lengths, dataset = _shape(level), _voxel_lengths(level), level.dataset
    steps = tuple(map(max, dataset.window.source_chunk_shape, dataset.chunk_shape))
    chunk_bytes = max(dataset.source.chunk_bytes, math.prod(steps) * level.dataset.dtype.itemsize)
    sides = [1] * len(shape)
    for axis in lengths:
        sides[axis] = min(shape[axis], max(1, round(2 * size * min(lengths.values()) / lengths[axis])))
        if shape[axis] <= 2 * size and max(_spatial(level, shape)) <= 2 * size:
            sides[axis] = shape[axis]

    def count(axis: int) -> int:
        return -(-sides[axis] // steps[axis])

    while sum(math.prod(map(count, axes)) for axes in _planes(level)) * chunk_bytes > _MOST_BYTES:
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
        filled = np.nonzero((plane != slices.level.dataset.blank) & (plane == plane))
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


def _space(level: ImageLevel) -> list[int]:
    """Up to three axes to slice along. The others stay at one index."""
    names, shape = level.calibration.axes, _shape(level)
    named = [names.index(name) for name in "xyz" if name in names]
    others = [
        axis for axis, name in enumerate(names) if axis not in named and name.rstrip("0123456789") not in _NOT_SPACE
    ]
    return [axis for axis in named + others if shape[axis] > 1][:3] or [int(np.argmax(shape))]


def _planes(level: ImageLevel) -> list[tuple[int, ...]]:
    space = _space(level)
    return list(itertools.combinations(space, min(2, len(space))))


def _voxel_lengths(level: ImageLevel) -> dict[int, float]:
    scale = level.calibration.scale
    is_sound = all(0 < scale[axis] < math.inf for axis in _space(level))
    return {axis: scale[axis] if is_sound else 1.0 for axis in _space(level)}


def _check_point(level: ImageLevel, at: Vector) -> Vector:
    shape = _shape(level)
    if len(at) != len(shape) or not Box.of(shape).holds(at):
        raise OptionError(f"--at must be {len(shape)} indices within the shape {','.join(map(str, shape))}")
    return at


def _shape(level: ImageLevel) -> Vector:
    return level.dataset.shape


def _spatial(level: ImageLevel, values: Sequence[int]) -> list[int]:
    return [values[axis] for axis in _space(level)]


def _side(box: Box, axis: int) -> tuple[int, int]:
    return box.start[axis], box.stop[axis]
