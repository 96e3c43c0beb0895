"""From slices to a PNG: contrast, colours for labels, and true proportions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]

_GAP = 8
_BACKGROUND = (30, 34, 42)  # not a grey, so that the edge of a dark slice shows
_STRIP_HEIGHT = 48  # for an array with one axis
_PERCENTILES = 0.5, 99.5


class Panel(NamedTuple):
    """A slice whose first axis runs across, with its extent in space."""

    voxels: NDArray[Any]
    width: float
    height: float | None = None


def render(panels: Sequence[Panel], size: int, is_labels: bool) -> bytes:
    """The panels side by side, all at one scale."""
    longest = max(max(panel.width, panel.height or 0) for panel in panels)
    paint = _colour if is_labels else _contrast([panel.voxels for panel in panels])
    images = [paint(_resample(panel, size / longest)) for panel in panels]
    width = sum(image.shape[1] + _GAP for image in images) - _GAP
    canvas = np.full((max(map(len, images)), width, 3), _BACKGROUND, np.uint8)
    left = 0
    for image in images:
        canvas[: len(image), left : left + image.shape[1]] = image
        left += image.shape[1] + _GAP
    return bytes(imagecodecs.png_encode(canvas))


def _resample(panel: Panel, pixels_per_length: float) -> NDArray[Any]:
    """Rows of pixels, each the nearest voxel: labels cannot be averaged."""
    voxels = panel.voxels.reshape(len(panel.voxels), -1)
    width = max(1, round(panel.width * pixels_per_length))
    height = _STRIP_HEIGHT if panel.height is None else max(1, round(panel.height * pixels_per_length))
    across = (2 * np.arange(width) + 1) * voxels.shape[0] // (2 * width)
    down = (2 * np.arange(height) + 1) * voxels.shape[1] // (2 * height)
    return voxels[np.ix_(across, down)].T


def _contrast(planes: Sequence[NDArray[Any]]) -> Callable[[NDArray[Any]], Pixels]:
    """One grey scale for all panels, which neither a few hot voxels nor a wide empty margin may set."""
    # Halved, so that the difference of two floats cannot overflow.
    values = np.concatenate([plane.ravel() for plane in planes]).astype(float) / 2
    values = values[np.isfinite(values)]
    filled = values[values != 0]
    low, high = np.percentile(filled, _PERCENTILES) if len(filled) else (0.0, 1.0)
    if len(filled) < len(values) and low > 0:  # keep the darkest data apart from the emptiness around it
        low = max(0.0, low - (high - low) / 4)
    if low == high:  # a mask, or a constant
        low, high = min(0.0, values.min()), max(0.0, values.max())

    def paint(voxels: NDArray[Any]) -> Pixels:
        levels = (np.clip(voxels.astype(float) / 2, low, high) - low) / (high - low)
        return np.rint(255 * np.nan_to_num(levels)).astype(np.uint8)[..., None]  # type: ignore[no-any-return]

    return paint


def _colour(labels: NDArray[Any]) -> Pixels:
    """Black for 0. Any other id has the same colour in every picture, unrelated to that of the next id."""
    mixed = labels.astype(float).view(np.uint64) if labels.dtype.kind == "f" else labels.astype(np.uint64)
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 32)) * np.uint64(0x9E3779B97F4A7C15)
    hue, saturation, value = (((mixed >> shift) & 0xFFF)[..., None] / 0xFFF for shift in (52, 40, 28))
    pure = np.clip(np.abs((6 * hue + (0, 4, 2)) % 6 - 3) - 1, 0, 1)
    colours = (0.65 + 0.35 * value) * (1 - (0.4 + 0.4 * saturation) * (1 - pure))
    return np.where(labels[..., None] == 0, 0, 255 * colours).astype(np.uint8)
