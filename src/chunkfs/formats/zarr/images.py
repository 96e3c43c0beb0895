"""An OME-Zarr image as a pyramid, with its labels beside it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from chunkfs.errors import SourceError
from chunkfs.formats.metadata import list_of, mapping, required
from chunkfs.formats.nodes import Group, Level, Node, Opener, Pyramid, Unopened
from chunkfs.formats.zarr.documents import Document, open_level, read_document
from chunkfs.formats.zarr.groups import ZarrGroup
from chunkfs.formats.zarr.multiscales import (
    SPACE,
    Axis,
    Placement,
    axis_names,
    implied_axes,
    parse_multiscale,
    scales_from_shapes,
)
from chunkfs.storage import Child, Place


def open_image(group: Document, opener: Opener) -> Node:
    """A plain group if "multiscales" makes no sense: other conventions use that name, and the arrays may be sound."""
    try:
        return _open_pyramid(group, opener)
    except SourceError as error:
        if error.where is not None:  # not about the attribute, but about a level's own file
            raise
        warning = f'{group.place}: shown as a plain group, since "multiscales" is not understood: {error.cause}'
        return ZarrGroup(group, opener, (warning,))


def _open_pyramid(group: Document, opener: Opener) -> Pyramid:
    multiscales = required(group.ome, "multiscales", list_of(mapping))
    if not multiscales:
        raise SourceError("it is empty")
    multiscale = parse_multiscale(multiscales[0])
    warnings = [f"shows the first of {len(multiscales)} multiscales"] if len(multiscales) > 1 else []

    levels, placements = [], []
    opened = group.place.store.map(partial(_open_level, group), [path for path, _ in multiscale.levels])
    for (path, placement), level in zip(multiscale.levels, opened, strict=True):
        if level is None:
            warnings.append(f'the level "{path}" is listed but has no array, so it is left out')
        else:
            levels.append(level)
            placements.append(placement)
    if not levels:
        raise SourceError("none of its levels is an array")

    axes = multiscale.axes or implied_axes(len(levels[0].volume.shape))
    levels = _calibrate(levels, placements, axes, warnings)
    levels[0] = replace(levels[0], metadata={**levels[0].metadata, "imageAttributes": group.attributes})
    return Pyramid(
        levels=tuple(levels),
        is_labels="image-label" in group.ome or group.place.parent.name == "labels",
        warnings=tuple(f"{group.place}: {warning}" for warning in warnings),
        beside=_Labels(group, opener),
    )


def _open_level(group: Document, path: str) -> Level | None:
    array = read_document(group.place.follow(path.strip("/")), group.version)
    return replace(open_level(array), name=path) if array is not None and array.is_array else None


def _calibrate(
    levels: Sequence[Level], placements: Sequence[Placement], axes: Sequence[Axis], warnings: list[str]
) -> list[Level]:
    """The levels with their axes and places in space, finest first."""
    names = axis_names(axes)
    for level, placement in zip(levels, placements, strict=True):
        if any(len(vector) != len(axes) for vector in (level.volume.shape, *placement) if vector is not None):
            raise SourceError(f'the level "{level.name}" does not have the {len(axes)} axes of the image')

    dtypes = {level.volume.dtype for level in levels}
    if len(dtypes) > 1 and any(dtype.kind not in "buif" for dtype in dtypes):  # they would split into other parts
        raise SourceError("its levels differ in their type")
    for axis, name in enumerate(names):
        # Channels are split and a single time point is dropped, which must work out alike on every level.
        lengths = {level.volume.shape[axis] for level in levels}
        if len(lengths) > 1 and (name == "c" or (name == "t" and 1 in lengths)):
            raise SourceError(f'its levels differ in their length along "{axes[axis].name}"')

    units = [axis.unit for axis in axes]
    scales = [placement.scale for placement in placements if placement.scale is not None]
    if len(scales) < len(levels):
        scales, units = scales_from_shapes([level.volume.shape for level in levels]), [""] * len(axes)
    for axis, name in enumerate(names):
        if min(scale[axis] for scale in scales) <= 0:  # how some writers say that they do not know
            relative = scales_from_shapes([level.volume.shape for level in levels])
            scales = [(*old[:axis], new[axis], *old[axis + 1 :]) for old, new in zip(scales, relative, strict=True)]
            units[axis] = ""
            if name in SPACE:
                warnings.append(f"the scale along {name} is not above 0, so it is ignored")

    space = [axis for axis, name in enumerate(names) if name in SPACE]
    unmoved = (0.0,) * len(axes) if any(placement.translation for placement in placements) else None
    placed = [
        replace(
            level,
            axes=names,
            scale=scale,
            units=tuple(units) if any(units[axis] for axis in space) else None,
            translation=placement.translation or unmoved,
        )
        for level, scale, placement in zip(levels, scales, placements, strict=True)
    ]
    coarseness = [math.prod(scale[axis] for axis in space) for scale in scales]
    return [placed[index] for index in sorted(range(len(placed)), key=coarseness.__getitem__)]


class _Labels(Group):
    """Holds an image's "labels" group, if it has one."""

    def __init__(self, image: Document, opener: Opener) -> None:
        self.format = image.format
        self.mtime = image.file.stat.mtime
        self._version = image.version
        self._place: Place = image.place / "labels"
        self._opener = opener

    def children(self) -> Iterable[Child]:
        return [Child("labels", True)] if self._exists() else []

    def child(self, name: str) -> Node | None:
        return Unopened(partial(self._opener, self._place), self.mtime) if name == "labels" and self._exists() else None

    def _exists(self) -> bool:
        try:
            if not self._place.store.is_remote:
                return (stat := self._place.stat()) is not None and stat.is_folder
            return read_document(self._place, self._version) is not None
        except SourceError:
            return True  # opening it will say what is wrong
