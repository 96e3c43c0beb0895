"""xarray masks the fill value in Zarr 2, and the value of the attribute "_FillValue" in Zarr 3."""

import base64
import struct
from typing import Any, NamedTuple

import numpy as np

from chunkfs.images.image import ImageLevel


class Masking(NamedTuple):
    fill_value: np.generic | None  # to declare
    attribute: Any = None  # "_FillValue", unless None
    warnings: tuple[str, ...] = ()


def masking(level: ImageLevel, version: int, *, is_lone: bool) -> Masking:
    """What makes xarray mask the same values as in the source, or else a warning."""
    stored, missing = level.stored, level.missing_value
    fill = level.dataset.fill_value if level.stand_in_fill is None else level.stand_in_fill
    declared = fill if stored.has_fill or version == 3 else None
    if missing is None:
        is_for_xarray = is_lone and stored.format == "zarr3" and stored.axes is not None
        if version == 2 and is_for_xarray and not np.isnan(fill):
            warning = f"xarray will mask each {fill}, which is the fill value; with --layout zarr3 it masks nothing"
            return Masking(declared, warnings=(warning,))
        return Masking(declared)
    if missing.dtype.kind not in "buif":
        return Masking(declared, warnings=(f"xarray will not mask {missing}, since each item is taken apart",))
    value = level.dataset.dtype.type(missing).item()
    if version == 3:
        return Masking(fill, base64.b64encode(struct.pack("<d", value)).decode() if isinstance(value, float) else value)
    if declared is None:  # xarray then reads the attribute, as a plain number
        return Masking(None, None if np.isnan(value) else value)
    if np.array_equal(fill, missing, equal_nan=True):
        return Masking(fill)
    warning = f"xarray will mask each {fill} and not {missing}, since --origin zero pads with it; use --layout zarr3"
    return Masking(fill, warnings=(warning,))
