"""A series is one image of a file. This turns it into a pyramid."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from chunkfs.errors import SourceError, StoreError
from chunkfs.formats.colours import RGB as RGB_CHANNELS
from chunkfs.formats.nodes import Channel, Level, Pyramid
from chunkfs.formats.tiff.chain import MAX_PAGES
from chunkfs.formats.tiff.pages import PALETTE, RGB, WHITE_IS_ZERO, Page
from chunkfs.formats.tiff.planes import Planes, ReducedPlanes
from chunkfs.formats.tiff.volume import Step, TiffVolume, chunk_of
from chunkfs.storage import File

MAX_SERIES = 1 << 16
_MOST_LEVELS = 32
_LARGEST_FACTOR = 8  # from one level to the next. A picture that is smaller still is a thumbnail


class Spacing(NamedTuple):
    size: float
    unit: str = ""
    position: float = 0.0  # of the first voxel


@dataclass(frozen=True, kw_only=True)
class Series:
    planes: Planes
    page: Page  # one of its pages, which stands for all
    steps: tuple[Step, ...] = ()
    first: int = 0
    sample: int = 0  # which plane `page` is, counted like `first`
    format: str = "tiff"
    name: str = ""
    spacing: Mapping[str, Spacing] = field(default_factory=dict)  # by axis
    channels: tuple[Channel, ...] = ()
    reduced: "tuple[Series, ...]" = ()  # levels that are pages of their own
    warnings: tuple[str, ...] = ()

    def count(self, axis: str) -> int:
        return math.prod(step.size for step in self.steps if step.axis == axis)

    def warning(self, *warnings: str) -> "Series":
        return replace(self, warnings=self.warnings + warnings)


def steps_of(sizes: Iterable[tuple[str, int]]) -> tuple[Step, ...]:
    """From each axis along which planes are stored, fastest first, with its length."""
    steps, stride = [], 1
    for axis, size in sizes:
        if not 1 <= size * stride <= MAX_PAGES:
            raise SourceError(f"its metadata claims {size * stride:,} planes, but the limit is {MAX_PAGES:,}")
        steps += [Step(axis, size, stride)] * (size > 1)
        stride *= size
    return tuple(steps)


def by_letters(series: Series, letters: str, shape: Sequence[int]) -> list[Series]:
    """Arrange planes by tifffile's axis letters, slowest first. Other axes are z; or if there is a z, more series."""
    known = {"Z": "z", "T": "t", "C": "c", "S": "c"}
    has_z = "Z" in letters or series.page.shape[2] > 1
    names = [known.get(letter, "" if has_z else "z") for letter in letters]
    steps = steps_of(zip(names[::-1], shape[::-1], strict=True))
    series = replace(series, steps=tuple(step for step in steps if step.axis))
    if sum(step.axis == "z" for step in steps) > 1:
        series = series.warning(
            f"its planes have the axes {letters} and the shape {list(shape)}; z counts through them"
        )
    others = [step for step in steps if not step.axis][::-1]
    if math.prod(step.size for step in others) > MAX_SERIES:
        raise SourceError(f"has more than {MAX_SERIES:,} series, which is the limit")
    firsts = [0]
    for step in others:
        firsts = [first + index * step.stride for first in firsts for index in range(step.size)]
    return [replace(series, first=first, sample=first) for first in firsts]


def fold_levels(found: Sequence[Series]) -> list[Series]:
    """Make smaller copies the levels of the series before them, and leave out thumbnails and masks."""
    has_full = any(not (series.page.notes.is_reduced or series.page.notes.is_mask) for series in found)
    kept: list[Series] = []
    left_out = 0
    for series in found:
        notes = series.page.notes
        if kept and (notes.is_reduced or notes.is_tiled) and _is_next_level(kept[-1], series):
            kept[-1] = replace(kept[-1], reduced=(*kept[-1].reduced, series))
        elif has_full and (notes.is_reduced or notes.is_mask):
            left_out += 1
        else:
            kept.append(series)
    if left_out:
        kept[0] = kept[0].warning(f"{left_out} thumbnail(s), label(s) or mask(s) in the file are not shown")
    return kept


def _is_next_level(full: Series, small: Series) -> bool:
    last, page = (full, *full.reduced)[-1].page, small.page
    if small.steps != full.steps or not _is_smaller(page, last) or page.notes.is_mask:
        return False
    factor = max(last.shape[:2]) / max(page.shape[:2])
    has_same_proportions = all(abs(last.shape[axis] / factor - page.shape[axis]) <= 1.5 for axis in (0, 1))
    is_whole = _factor(max(last.shape[:2]), max(page.shape[:2])).is_integer()
    return has_same_proportions and factor < _LARGEST_FACTOR + 0.5 and (page.notes.is_reduced or is_whole)


def _is_smaller(page: Page, other: Page) -> bool:
    is_alike = page.dtype == other.dtype and page.shape[3] == other.shape[3] and page.shape != other.shape
    return is_alike and all(size <= limit for size, limit in zip(page.shape, other.shape, strict=True))


def to_pyramid(series: Series, file: File, keep_z: bool = False) -> Pyramid:
    """`file` is the one that describes it."""
    levels, warnings = _levels(series)
    counts = {"z": series.count("z") * series.page.shape[2], "t": series.count("t")}
    counts["c"] = series.count("c") * series.page.shape[3]
    axes = ("x", "y", *(axis for axis, count in counts.items() if count > 1 or (keep_z and axis == "z")))
    spacings = [series.spacing.get(axis, Spacing(1.0)) for axis in axes]
    if "z" in axes and spacings[0].unit and not spacings[2].unit:
        warnings += ("it records a pixel size but no step in z; give all three with --resolution",)

    def level(number: int, part: Series, factors: dict[str, float]) -> Level:
        scale = tuple(each.size * factors.get(axis, 1.0) for axis, each in zip(axes, spacings, strict=True))
        centres = tuple(each.position + (size - each.size) / 2 for each, size in zip(spacings, scale, strict=True))
        return Level(
            volume=_volume(part, axes),
            format=series.format,
            name=f"level {number}",
            mtime=file.stat.mtime,
            axes=axes,
            scale=scale,
            units=tuple(each.unit for each in spacings) if any(each.unit for each in spacings) else None,
            translation=centres if any(each.position for each in spacings) else None,
            metadata={"name": series.name} if series.name else {},
        )

    built, factors = [], dict.fromkeys("xyz", 1.0)
    for number, part in enumerate(levels):
        before = levels[max(0, number - 1)].page.shape
        steps = [_factor(large, small) for large, small in zip(before[:3], part.page.shape, strict=False)]
        longest = int(before[1] > before[0])
        if steps[longest] > 1 and abs(before[1 - longest] / steps[longest] - part.page.shape[1 - longest]) < 1:
            steps[1 - longest] = steps[longest]  # a short side says little about the factor
        factors = {axis: factor * step for (axis, factor), step in zip(factors.items(), steps, strict=True)}
        built.append(level(number, part, factors))
    channels = _channels(series)
    return Pyramid(
        levels=tuple(built),
        warnings=series.warnings + warnings + _not_applied(series.page),
        channels=channels if len(channels) == counts["c"] and any(map(any, channels)) else (),
    )


def _levels(series: Series) -> tuple[list[Series], tuple[str, ...]]:
    levels, warnings = [series, *series.reduced], []
    for number in range(0 if series.reduced else min(len(series.page.subifds), _MOST_LEVELS)):
        planes = ReducedPlanes(series.planes, number)
        try:
            page = planes.find(series.sample).page()
        except StoreError:
            raise
        except SourceError as error:  # the next must not take its name
            warnings.append(f"the levels from s{len(levels)} on cannot be read: {error.cause}")
            break
        if _is_smaller(page, levels[-1].page) and not page.notes.is_mask:
            levels.append(replace(series, planes=planes, page=page))
        else:
            warnings.append(f"SubIFD {number}, with {page}, is no coarser level and is not shown")
    return levels, tuple(warnings)


def _factor(large: int, small: int) -> float:
    """Writers round the sizes of levels, up or down."""
    whole = [factor for factor in (1, 2, 4, round(large / small)) if abs(large / factor - small) < 1]
    return float(whole[0]) if whole else large / small


def _volume(series: Series, axes: tuple[str, ...]) -> TiffVolume:
    page = series.page
    width, height, depth, samples = page.shape
    shape = {"x": width, "y": height, "z": depth * series.count("z"), "t": series.count("t")}
    shape["c"] = samples * series.count("c")
    chunk = dict(zip("xyzc", chunk_of(page), strict=True))
    if shape["z"] > depth:  # a chunk must lie in one page
        chunk["z"] = math.gcd(chunk["z"], depth)
    is_sparse = page.notes.is_tiled or not page.counts.all()
    return TiffVolume(
        shape=tuple(shape[axis] for axis in axes),
        chunk_shape=tuple(chunk.get(axis, 1) for axis in axes),
        dtype=page.dtype,
        fill=np.array(page.fill, page.dtype).tobytes() if page.fill and is_sparse else None,
        planes=series.planes,
        first=series.first,
        steps=series.steps,
        axes=axes,
        page_shape=page.shape,
        encoding=str(page.encoding),
        is_plain=page.encoding.is_plain,
        is_sparse=is_sparse,
    )


def _channels(series: Series) -> tuple[Channel, ...]:
    """Metadata describes a plane's samples as one channel, if at all."""
    notes, samples = series.page.notes, series.page.shape[3]
    if len(series.channels) == series.count("c") * samples:
        return series.channels
    if notes.photometric == RGB and samples >= 3:
        colours = (*RGB_CHANNELS, *[Channel("alpha" if samples == 4 else None)] * (samples - 3))
        return colours * series.count("c") if series.count("c") <= 256 else ()
    return (Channel(colour=notes.colour),)


def _not_applied(page: Page) -> tuple[str, ...]:
    notes, warnings = page.notes, []
    if notes.orientation in range(2, 9):
        warnings.append(f"the flip or rotation in its Orientation tag ({notes.orientation}) is not applied")
    if notes.photometric == PALETTE and notes.colour is None:
        warnings.append("its values are indices into a palette, which is not applied")
    if notes.photometric == WHITE_IS_ZERO:
        warnings.append("it means 0 to be shown as white; the values are not inverted")
    return tuple(warnings)
