"""The "multiscales" attribute of OME-Zarr: an image's axes, and where each level lies. Results are in N5 order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import add, mul, truediv
from typing import Any, NamedTuple

from chunkfs.errors import SourceError
from chunkfs.formats.metadata import list_of, mapping, number, optional, required, text
from chunkfs.grid import Vector

SPACE = ("x", "y", "z")
_MAX_LEVELS = 256
_KIND_BY_NAME = {
    **dict.fromkeys(SPACE, "space"),
    **dict.fromkeys(("c", "channel"), "channel"),
    **dict.fromkeys(("t", "time"), "time"),
}

Floats = tuple[float, ...]


class Axis(NamedTuple):
    name: str
    kind: str
    unit: str


class Placement(NamedTuple):
    """Maps an index to the centre of its voxel. Each part is None until a transformation states it."""

    scale: Floats | None = None
    translation: Floats | None = None


@dataclass(frozen=True)
class Multiscale:
    axes: tuple[Axis, ...] | None  # None before version 0.3
    levels: tuple[tuple[str, Placement], ...]  # by path


def parse_multiscale(multiscale: Mapping[str, Any]) -> Multiscale:
    datasets = required(multiscale, "datasets", list_of(mapping))
    if not 1 <= len(datasets) <= _MAX_LEVELS:
        raise SourceError(f'"datasets" should list 1 to {_MAX_LEVELS} levels, not {len(datasets):,}')
    shared: Sequence[Mapping[str, Any]]
    if "axes" not in multiscale and "coordinateSystems" in multiscale:
        # From version 0.6 on, the shared transformations lead out of the image's own space into other ones.
        axes, shared = optional(_own_system(multiscale, datasets[0]), "axes", list_of(_axis)), ()
    else:
        axes, shared = optional(multiscale, "axes", list_of(_axis)), _transformations(multiscale)
    levels = []
    for dataset in datasets:
        placement = _compose(Placement(), (*_transformations(dataset), *shared), None if axes is None else len(axes))
        levels.append((required(dataset, "path", text), placement))
    return Multiscale(None if axes is None else axes[::-1], tuple(levels))


def implied_axes(rank: int) -> tuple[Axis, ...]:
    """Before version 0.3, every image had these five axes. Fewer can only be told apart if all are in space."""
    if rank not in (2, 3, 5):
        raise SourceError(f'"axes" is missing, and cannot be guessed for {rank} dimensions')
    return tuple(_axis(name) for name in "xyzct"[:rank])


def axis_names(axes: Sequence[Axis]) -> tuple[str, ...]:
    """Space axes become x, y and z, the channel axis c and time t, whatever the image calls them."""
    space = [axis.name.lower() for axis in axes if axis.kind == "space"]
    if not 1 <= len(space) <= len(SPACE):
        raise SourceError(f'"axes" should have 1 to 3 axes in space, not {len(space)}')
    if len(set(space) & set(SPACE)) < len(space):
        space = list(SPACE)
    unused = {"space": space, "channel": ["c"], "time": ["t"]}
    claimed = [unused[axis.kind].pop(0) if unused.get(axis.kind) else None for axis in axes]
    names: list[str] = []
    for axis, name in zip(axes, claimed, strict=True):
        if name is None:
            name = axis.name
            while name in ("c", "t", *SPACE, *names):
                name += "'"
        names.append(name)
    return tuple(names)


def scales_from_shapes(shapes: Sequence[Vector]) -> list[Floats]:
    """Relative voxel sizes for levels that state none. Writers round odd sizes either way."""
    scales = [(1.0,) * len(shapes[0])]
    for finer, coarser in pairwise(shapes):
        scales.append(tuple(map(mul, scales[-1], map(_factor, finer, coarser))))
    finest = tuple(map(min, zip(*scales, strict=True)))  # which need not be listed first
    return [tuple(map(truediv, scale, finest)) for scale in scales]


def _factor(finer: int, coarser: int) -> float:
    if finer == coarser or not finer or not coarser:
        return 1
    for factor in (2, round(finer / coarser)):
        if factor > 1 and coarser in (finer // factor, -(-finer // factor)):
            return factor
    return finer / coarser


def _axis(value: Any) -> Axis:
    axis = {"name": value} if isinstance(value, str) else mapping(value)  # version 0.3 has only names
    name = required(axis, "name", text)
    kind = optional(axis, "type", text) or _KIND_BY_NAME.get(name.lower(), "")
    return Axis(name, kind.lower(), optional(axis, "unit", text) or "")


def _own_system(multiscale: Mapping[str, Any], dataset: Mapping[str, Any]) -> Mapping[str, Any]:
    """The coordinate system that the levels map to."""
    outputs = [transformation.get("output") for transformation in _transformations(dataset)]
    names = [output.get("name") if isinstance(output, dict) else output for output in outputs]
    for system in required(multiscale, "coordinateSystems", list_of(mapping)):
        if system.get("name") in names:
            return system
    raise SourceError('none of the "coordinateSystems" is the output of the first level')


def _transformations(owner: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    return optional(owner, "coordinateTransformations", list_of(mapping)) or ()


def _compose(placement: Placement, transformations: Sequence[Mapping[str, Any]], rank: int | None) -> Placement:
    for transformation in transformations:
        kind = required(transformation, "type", text)
        scale, translation = placement
        if kind == "sequence":
            placement = _compose(placement, required(transformation, "transformations", list_of(mapping)), rank)
        elif kind == "scale":
            by = required(transformation, kind, list_of(number, rank))[::-1]
            scaled = tuple(map(mul, scale, by)) if scale else by
            placement = Placement(scaled, translation and tuple(map(mul, translation, by)))
        elif kind == "translation":
            by = required(transformation, kind, list_of(number, rank))[::-1]
            placement = Placement(scale, tuple(map(add, translation, by)) if translation else by)
        elif kind != "identity":
            raise SourceError(f'the coordinate transformation "{kind:.60}" is not supported')
    if not all(math.isfinite(value) for part in placement for value in part or ()):
        raise SourceError("the coordinate transformations overflow")
    return placement
