"""The attributes of plain arrays and groups."""

from typing import Any

from chunkfs.formats.nodes import Group
from chunkfs.images.axes import CHANNEL
from chunkfs.images.calibration import Calibration, tidy
from chunkfs.images.image import Image, ImageLevel
from chunkfs.layouts.zarr.ome import Attributes, namespaced

# What OME-Zarr says of groups other than images. It holds for the tree too, since groups keep their paths.
_OME_GROUP_MEMBERS = ("labels", "plate", "well", "series", "bioformats2raw.layout")
_ABOUT_IMAGES = ("ome", "multiscales", "omero", "image-label")


def array_attributes(image: Image, level: ImageLevel, *, keeps_own: bool) -> Attributes:
    """An array of a Zarr source keeps its own attributes, unless options may have made them untrue."""
    calibration, ours = level.calibration, level.provenance
    ours["voxelOffset"] = calibration.voxel_offset[::-1]
    if level.attributes:
        ours["n5Attributes"] = level.attributes
    if not image.is_pyramid:
        if calibration.units is not None:
            ours |= {"scale": tidy(calibration.scale[::-1]), "units": calibration.units[::-1]}
        if any(calibration.translate):
            ours["translation"] = tidy(calibration.translate[::-1])
        if image.max_id is not None:
            ours["maxId"] = image.max_id
    is_own = keeps_own and not image.is_pyramid and not image.is_recalibrated and level.stored.format.startswith("zarr")
    own = ours.pop("attributes", {}) if is_own else {}
    return {**_for_funlib(calibration), **own, "chunkfs": ours}


def group_attributes(group: Group, ome_version: str) -> Attributes:
    is_described = group.metadata is not None or group.format == "n5"
    ours: Attributes = {"format": group.format, **(group.metadata or {})} if is_described else {}
    own = ours.pop("attributes", {}) if str(group.format).startswith("zarr") else {}
    stated = own | (own["ome"] if isinstance(own.get("ome"), dict) else {})
    members = {name: _unstamped(stated[name]) for name in _OME_GROUP_MEMBERS if name in stated}
    if group.attributes:
        ours["n5Attributes"] = dict(group.attributes)
    if outdated := {name: own[name] for name in _ABOUT_IMAGES if name in own and not members}:
        ours["attributes"] = outdated
    others = {name: value for name, value in own.items() if name not in (*_OME_GROUP_MEMBERS, *_ABOUT_IMAGES)}
    return others | namespaced(members, ome_version) | ({"chunkfs": ours} if ours else {})


def _unstamped(member: Any) -> Any:
    return {name: value for name, value in member.items() if name != "version"} if isinstance(member, dict) else member


def _for_funlib(calibration: Calibration) -> Attributes:
    """funlib and daisy read an array's place from its own attributes, and would cut off any fraction."""
    axes = [axis for axis, name in enumerate(calibration.axes) if name != CHANNEL][::-1]
    size = tidy(calibration.scale[axis] for axis in axes)
    corner = tidy(
        calibration.translate[axis] - (calibration.scale[axis] - calibration.base_scale[axis]) / 2 for axis in axes
    )
    if calibration.units is None or not all(isinstance(value, int) for value in size + corner):
        return {}
    return {
        "voxel_size": size,
        "offset": corner,
        "units": [calibration.units[axis] for axis in axes],
        "axis_names": [f"{name}^" if name == CHANNEL else name for name in calibration.axes[::-1]],
    }
