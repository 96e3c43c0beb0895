"""All that precedes the voxels in a slice's file: little-endian TIFF with ImageJ's calibration. No I/O.

As in ImageJ's own files, each channel is a page of one strip, and the strips follow each other.
"""

import json
import math
import struct
from dataclasses import replace
from fractions import Fraction
from operator import truediv
from typing import Any

import numpy as np

from chunkfs.core import units
from chunkfs.formats.nodes import ValueScale
from chunkfs.images.calibration import rounded
from chunkfs.images.image import Image, ImageLevel, kept_affine
from chunkfs.layouts.space import Axes
from chunkfs.layouts.strict_json import plain

_TEXT, _SHORT, _LONG, _RATIONAL = 2, 3, 4, 5
_SAMPLE_FORMATS = {"u": 1, "i": 2, "f": 3}
_LARGEST = 2**31 - 1  # ImageJ takes the parts of a fraction as signed

# Everything has a fixed place, so that all slices of a level have one size.
_PAGE_BYTES = 2 + 12 * 14 + 4
_DESCRIPTION_BYTES = 400
_AFFINE_BYTES = 500
_ALIGNMENT = 64


class Header:
    def __init__(self, image: Image, level: ImageLevel, axes: Axes) -> None:
        calibration, dtype = level.calibration, level.dataset.dtype
        self._width, self._height, _, self._pages = axes.xyzc(level.dataset.shape, 1)
        self._dtype = dtype
        self._corner = axes.xyzc(rounded(map(truediv, calibration.corner, calibration.scale)), 0.0)
        sizes = axes.xyzc(calibration.scale, 1.0)[:3]
        names = axes.xyzc(calibration.units or ("",) * axes.rank, "")[:3]
        if not 1e-6 <= sizes[0] <= 1e6 and units.is_length(names[0]):  # a fraction could not hold it
            unit = min(("nm", "um", "mm", "m"), key=lambda to: abs(math.log(sizes[0] * units.ratio(names[0], to))))
            ratios = [units.ratio(name, unit) if units.is_length(name) else 1.0 for name in names]
            sizes = tuple(size * by for size, by in zip(sizes, ratios, strict=True))
            names = tuple(unit if units.is_length(name) else name for name in names)
        self._resolutions = struct.pack("<4I", *_inverse(sizes[0]), *_inverse(sizes[1]))
        # The lines of the description that are the same in every slice.
        self._first_lines = _lines(self._common_facts(sizes[2], [name or "pixel" for name in names]))
        self._last_lines = _display_range(image) + _value_function(level.stored.value_scale, dtype)
        self._calibration, self._z_axis = calibration, axes.z
        self._ours = plain(replace(image, image_label={}).kept_description)  # a table of labels is too long to repeat

        self._resolutions_at = 8 + _PAGE_BYTES * self._pages
        self._description_at = self._resolutions_at + 16
        room = _DESCRIPTION_BYTES + len(self._last_lines) + (_AFFINE_BYTES if calibration.turn else 0)
        room += len(json.dumps(self._ours)) + len("chunkfs=\n") if self._ours else 0
        self.size = -(-(self._description_at + room) // _ALIGNMENT) * _ALIGNMENT
        self.page_bytes = self._width * self._height * dtype.itemsize

    def of_slice(self, z: int) -> bytes:
        description = self._description(z)
        pages = [self._page(index, len(description)) for index in range(self._pages)]
        return b"".join([b"II*\0\x08\0\0\0", *pages, self._resolutions, description]).ljust(self.size, b"\0")

    def _page(self, index: int, description_bytes: int) -> bytes:
        tags = [
            (256, _LONG, 1, self._width),
            (257, _LONG, 1, self._height),
            (258, _SHORT, 1, 8 * self._dtype.itemsize),
            (259, _SHORT, 1, 1),  # no compression
            (262, _SHORT, 1, 1),  # zero is black
            (270, _TEXT, description_bytes, self._description_at),
            (273, _LONG, 1, self.size + index * self.page_bytes),  # where the strip is
            (277, _SHORT, 1, 1),  # samples in a pixel
            (278, _LONG, 1, self._height),  # rows in the strip
            (279, _LONG, 1, self.page_bytes),
            (282, _RATIONAL, 1, self._resolutions_at),
            (283, _RATIONAL, 1, self._resolutions_at + 8),
            (296, _SHORT, 1, 1),  # the unit is neither inch nor centimetre
            (339, _SHORT, 1, _SAMPLE_FORMATS[self._dtype.kind]),
        ]
        following = 8 + _PAGE_BYTES * (index + 1) if index + 1 < self._pages else 0
        return struct.pack("<H" + "HHII" * len(tags) + "I", len(tags), *sum(tags, ()), following)

    def _common_facts(self, spacing: float, unit_names: list[str]) -> dict[str, object]:
        facts: dict[str, object] = {"ImageJ": "1.11a", "images": self._pages}
        if self._pages > 1:
            facts |= {"channels": self._pages, "hyperstack": "true", "mode": "grayscale"}
        facts["unit"] = unit_names[0]
        facts |= {f"{axis}unit": unit for axis, unit in zip("xyz", unit_names, strict=True) if unit != unit_names[0]}
        facts["spacing"] = f"{spacing:.15g}"
        # ImageJ's origin is the index at which the coordinate is 0.
        return facts | {"xorigin": f"{0.0 - self._corner[0]:.15g}", "yorigin": f"{0.0 - self._corner[1]:.15g}"}

    def _description(self, z: int) -> bytes:
        facts: dict[str, object] = {"zorigin": f"{0.0 - self._corner[2] - z:.15g}"}  # a stack takes its first file's
        ours = self._ours
        if (calibration := self._calibration).turn:  # each file's affine counts from its own slice
            grid = enumerate(zip(calibration.translate, calibration.scale, strict=True))
            first = tuple(at + z * size if axis == self._z_axis else at for axis, (at, size) in grid)
            ours = ours | kept_affine(replace(calibration, translate=first))
        if ours:
            facts["chunkfs"] = json.dumps(ours)
        return f"{self._first_lines}{_lines(facts)}{self._last_lines}\0".encode()


def _lines(facts: dict[str, object]) -> str:
    return "".join([f"{name}={value}\n" for name, value in facts.items()])


def _display_range(image: Image) -> str:
    """Of a file with one channel. ImageJ counts it in the values that it stores, with 32768 added to signed ones."""
    if len(image.channels) != 1 or (window := image.channels[0].window) is None:
        return ""
    low, high = (float(end) + (32768 if image.finest.dataset.dtype.name == "int16" else 0) for end in window)
    return f"min={low!r}\nmax={high!r}\n"


def _value_function(values: ValueScale | None, dtype: np.dtype[Any]) -> str:
    """ImageJ's straight line, in ASCII. It adds 32768 to signed 16-bit values before it applies that."""
    if values is None:
        return ""
    intercept = values.intercept - 32768 * values.slope if dtype.name == "int16" else values.intercept
    is_applied = dtype.itemsize <= 2 or (values.slope, values.intercept) == (1, 0)  # else it would only show the unit
    name = values.unit if values.unit and is_applied else "Gray Value"
    unit = "".join(each if " " <= each <= "~" else f"\\u{ord(each):04X}" for each in name)
    return f"cf=0\nc0={float(intercept)!r}\nc1={float(values.slope)!r}\nvunit={unit}\n"


def _inverse(size: float) -> tuple[int, int]:
    """Pixels in one unit, as numerator and denominator."""
    below_one = Fraction(min(size, 1 / size)).limit_denominator(_LARGEST) or Fraction(1, _LARGEST)
    return (1 / below_one if size < 1 else below_one).as_integer_ratio()
