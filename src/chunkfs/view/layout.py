"""From a level and the view options to the geometry of one N5 dataset."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import TypeVar

from chunkfs.errors import OptionError
from chunkfs.formats.nodes import Level
from chunkfs.formats.volume import Volume
from chunkfs.grid import Box, Vector, add, negate
from chunkfs.limits import MAX_CHUNK_BYTES
from chunkfs.options import ViewOptions
from chunkfs.view.components import Component

T = TypeVar("T")

CHANNEL, TIME = "c", "t"
_PYRAMID_ORDER = {"x": 0, "y": 1, "z": 2, TIME: 4, CHANNEL: 5}


@dataclass(frozen=True)
class Layout:
    """How a dataset lies over a volume. Fields are in the volume's indices and axis order.

    Axes that are not in `shown`, such as that of a split channel, are one voxel thick and dropped from the dataset.
    """

    volume: Volume
    component: Component
    shown: tuple[int, ...]  # the volume's axes in the order of the dataset's
    window: Box  # the voxels to show
    corner: Vector  # where the dataset's index 0 lies: at the window's start, or before it
    block: Vector

    @cached_property
    def dimensions(self) -> Vector:
        return self.component.item_shape + self.pick(add(self.window.stop, negate(self.corner)))

    @cached_property
    def block_size(self) -> Vector:
        return self.component.item_shape + self.pick(self.block)

    def pick(self, values: Sequence[T]) -> tuple[T, ...]:
        """From one value for each of the volume's axes, those of the axes shown."""
        return tuple([values[axis] for axis in self.shown])

    def at(self, axis: int, index: int) -> "Layout":
        """The same dataset, `index` further along an axis that is not shown."""
        step = tuple(index * (each == axis) for each in range(len(self.corner)))
        return replace(self, window=self.window.shift(step), corner=add(self.corner, step))


def axis_names(level: Level) -> tuple[str, ...]:
    rank = len(level.volume.shape)
    return level.axes or tuple("xyz"[axis] if axis < 3 else f"d{axis}" for axis in range(rank))


def extent_of(level: Level) -> Box:
    """In the source's own coordinates."""
    return level.extent or Box.of(level.volume.shape).shift(origin_of(level))


def origin_of(level: Level) -> Vector:
    return level.origin or (0,) * len(level.volume.shape)


def scale_of(level: Level) -> tuple[float, ...]:
    return level.scale or (1.0,) * len(level.volume.shape)


def base_scale_of(level: Level, finest: Level) -> tuple[float, ...]:
    """The size of the voxel that options count in, in the axis order of `level`."""
    return level.base_scale or _align(scale_of(finest), finest, level)


def counted_in(image: Level, level: Level) -> Level:
    """`level`, with options counting in the voxels of `image`, so that a crop takes the same region from both."""
    is_comparable = set(level.units or ()) <= {"", *(image.units or ())} and (level.units is None) == (
        image.units is None
    )
    return replace(level, base_scale=_align(base_scale_of(image, image), image, level)) if is_comparable else level


def _align(values: tuple[float, ...], source: Level, target: Level) -> tuple[float, ...]:
    """Reorder from one level's axes to another's: the levels of a webKnossos layer need not share a format."""
    if source.axes == target.axes:
        return values
    by_name = dict(zip(axis_names(source), values, strict=True))
    return tuple(by_name.get(name, 1.0) for name in axis_names(target))


def pyramid_axes(level: Level, options: ViewOptions) -> tuple[int, ...]:
    """x, y, z, then time unless it has length 1, then channels unless they are split."""
    names, shape = axis_names(level), extent_of(level).shape
    dropped = {CHANNEL} if options.channels == "split" else set()
    kept = [axis for axis, name in enumerate(names) if name not in dropped and (name, shape[axis]) != (TIME, 1)]
    return tuple(sorted(kept, key=lambda axis: _PYRAMID_ORDER.get(names[axis], 3))) or (0,)


def spread(flag: str, values: Sequence[T], level: Level, shown: tuple[int, ...]) -> dict[int, T]:
    """Match an option's values to axes of the volume: one for each axis shown, or for each spatial one."""
    spatial = spatial_axes(level, shown)
    for axes in (shown, spatial):
        if len(values) == len(axes):
            return dict(zip(axes, values, strict=True))
    names = ",".join(axis_names(level)[axis] for axis in shown)
    raise OptionError(f"{flag} has {len(values)} values, but the data has {len(shown)} axes ({names})")


def spatial_axes(level: Level, shown: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis in shown if axis_names(level)[axis] not in (CHANNEL, TIME))


def plan(level: Level, finest: Level, shown: tuple[int, ...], component: Component, options: ViewOptions) -> Layout:
    volume, origin = level.volume, origin_of(level)
    start, stop = _cropped(level, finest, shown, options)
    window = Box(start, tuple(stop[axis] if axis in shown else start[axis] + 1 for axis in range(len(start))))
    corner = start
    if options.origin == "zero":
        if min(start[axis] for axis in shown) < 0:
            at = [start[axis] for axis in shown]
            raise OptionError(f"--origin zero needs coordinates of 0 or more, but {level.name} starts at {at}")
        corner = tuple(0 if axis in shown else at for axis, at in enumerate(start))

    asked: dict[int, int] = {}
    if options.block_size is not None and len(options.block_size) == 1:
        asked = dict.fromkeys(spatial_axes(level, shown) or shown, options.block_size[0])
    elif options.block_size is not None:
        asked = spread("--block-size", options.block_size, level, shown)
    block = tuple(asked.get(axis, size) if axis in shown else 1 for axis, size in enumerate(volume.chunk_shape))

    layout = Layout(volume, component, shown, window.shift(negate(origin)), add(corner, negate(origin)), block)
    size = math.prod(layout.block_size) * component.dtype.itemsize
    if size >= MAX_CHUNK_BYTES:
        raise OptionError(
            f"a chunk of {list(layout.block_size)} {component.dtype.name} voxels takes {size:,} bytes, "
            "but N5's limit is 2 GiB; choose a smaller --block-size"
        )
    return layout


def _cropped(level: Level, finest: Level, shown: tuple[int, ...], options: ViewOptions) -> Box:
    extent = extent_of(level)
    if options.crop is None:
        return extent
    start, stop = list(extent.start), list(extent.stop)
    scale, base = scale_of(level), base_scale_of(level, finest)
    for axis, (low, high) in spread("--crop", options.crop, level, shown).items():
        factor = Fraction(scale[axis] / base[axis]).limit_denominator(1_000_000)  # 0.3 / 0.1 must be 3
        first = start[axis] if low is None else max(start[axis], math.floor(low / factor))
        last = stop[axis] if high is None else min(stop[axis], math.ceil(high / factor))
        if first >= last and level is finest:
            spans = f"{math.floor(start[axis] * factor)}:{math.ceil(stop[axis] * factor)}"
            raise OptionError(f"--crop is empty: it lies outside the data, whose {axis_names(level)[axis]} is {spans}")
        if first >= last:  # a coarse level whose own extent was rounded inward: keep its nearest voxel
            first = max(start[axis], min(first, stop[axis] - 1))
            last = min(stop[axis], first + 1)
        start[axis], stop[axis] = first, last
    return Box(tuple(start), tuple(stop))
