"""Axes, voxel sizes and labels, from the attributes that Fiji, CREMI, ilastik and netCDF give a dataset."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from chunkfs.formats.hdf5.objects import Object
from chunkfs.formats.hdf5.records import Numbers
from chunkfs.formats.hdf5.volumes import open_volume
from chunkfs.formats.metadata import distinct_names
from chunkfs.formats.nodes import Array, Level


def open_array(dataset: Object, name: str) -> Array:
    level = open_level(dataset, "hdf5", name)
    warnings: list[str] = []
    level = _calibrate(replace(level, axes=_axes(dataset)), dataset.attributes, warnings)
    is_whole, stated = level.volume.dtype.kind in "ui", dataset.attributes.get("maxId")
    max_id = stated if is_whole and type(stated) is int else None
    is_cremi_labels = is_whole and b"/volumes/labels/" in dataset.path + b"/"
    return Array(
        level=level,
        is_labels=True if is_cremi_labels or max_id is not None else None,
        max_id=max_id,
        warnings=tuple(str(dataset.error(warning)) for warning in warnings),
    )


def open_level(dataset: Object, format: str, name: str) -> Level:
    return Level(
        volume=open_volume(dataset),
        format=format,
        name=name,
        mtime=dataset.file.stat.mtime,
        # Not at the top level, where N5 readers would take lists such as "resolution" in the wrong axis order.
        metadata=dataset.metadata,
    )


def numbers(value: Any) -> Numbers | None:
    """A list of finite numbers, in reverse: x first."""
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):  # MATLAB writes matrices
        value = value[0]
    if isinstance(value, list) and value and all(type(item) in (int, float) and math.isfinite(item) for item in value):
        return tuple(map(_as_written, value[::-1]))
    return None


def _as_written(value: float) -> float:
    """0.3, where a 32-bit float has made it 0.30000001192."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(value))) if float(np.float32(value)) == value and value % 1 else float(value)


def _tags(attributes: Mapping[str, Any]) -> list[dict[str, Any]]:
    """ilastik's description of each axis, in HDF5's order."""
    try:
        return [dict(tag) for tag in json.loads(attributes["axistags"])["axes"]]
    except (KeyError, TypeError, ValueError, RecursionError):
        return []


def _axes(dataset: Object) -> tuple[str, ...] | None:
    """Only if every axis has a name of its own."""
    attributes, header = dataset.attributes, dataset.dataset
    keys = [tag.get("key") for tag in _tags(attributes)]
    for stated in (keys, attributes.get("DIMENSION_LABELS"), list(header.dimension_names)):
        if names := distinct_names(stated, len(header.shape)):
            return names[::-1]
    if "element_size_um" in attributes and len(header.shape) == 4:  # Fiji's plug-in puts red, green and blue last
        return ("c", "x", "y", "z") if header.shape[-1] == 3 and header.dtype == "u1" else None
    return None


def _calibrate(level: Level, attributes: Mapping[str, Any], warnings: list[str]) -> Level:
    rank = len(level.volume.shape)
    if "element_size_um" in attributes:
        name, unit = "element_size_um", "um"
    elif "resolution" in attributes:
        name, unit = "resolution", "nm"
    else:
        stated = numbers([tag.get("resolution") for tag in _tags(attributes)]) or ()  # 0 if unknown, and in no unit
        is_known = len(stated) == rank and min(stated) >= 0 and max(stated) > 0
        return replace(level, scale=tuple(size or 1.0 for size in stated)) if is_known else level

    sizes = numbers(attributes[name]) or ()
    axes = _measured_axes(level, len(sizes), by_name=name == "element_size_um")
    if not axes or min(sizes[at] for at in axes.values()) <= 0:
        if sizes or name == "element_size_um":  # other fields use "resolution" for other things
            warnings.append(f'"{name}" is ignored, since it does not give each axis a size above 0')
        return level
    offset = numbers(attributes.get("offset")) if name == "resolution" else None
    if name == "resolution" and "offset" in attributes and len(offset or ()) != len(sizes):
        warnings.append('"offset" is ignored, since it does not fit "resolution"')
        offset = None

    def spread(values: Numbers, otherwise: float) -> Numbers:
        return tuple(values[axes[axis]] if axis in axes else otherwise for axis in range(rank))

    is_length = [axis in axes and (level.axes is None or level.axes[axis] not in ("c", "t")) for axis in range(rank)]
    return replace(
        level,
        scale=spread(sizes, 1.0),
        units=tuple(unit if each else "" for each in is_length),
        translation=spread(offset, 0.0) if offset else None,
    )


def _measured_axes(level: Level, count: int, by_name: bool) -> dict[int, int]:
    """For each axis that has one, which of `count` values it has. `by_name` says that they are x, y, z."""
    rank, names = len(level.volume.shape), level.axes or ()
    space = [axis for axis in range(rank) if not names or names[axis] not in ("c", "t")]
    if by_name and count in (2, 3) and {"x", "y"} <= set(names):
        return {names.index(name): at for at, name in enumerate("xyz"[:count]) if name in names}
    if count == rank:
        return {axis: axis for axis in range(rank)}
    if count == len(space) or (count == 3 and (len(space) > 3 or (by_name and len(space) == 2))):
        return {axis: at for at, axis in enumerate(space[:count])}
    return {}
