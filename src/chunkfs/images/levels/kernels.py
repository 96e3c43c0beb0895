"""One voxel from each block of two along some axes. Exact for every type, which no library that we know of is."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def downsample(voxels: Array, axes: Sequence[int], method: str) -> Array:
    """Each of `axes` has an even length. Quickest with the first axis fastest."""
    return _KERNELS[method](voxels.astype(voxels.dtype.newbyteorder("="), copy=False), axes)


def _mean(voxels: Array, axes: Sequence[int]) -> Array:
    """Halves round to the even number, so that levels do not grow brighter with depth."""
    dtype, bits = voxels.dtype, len(axes)
    if dtype.kind == "f":
        return _float_mean(voxels, axes)
    almost_half, low_bits = (1 << bits - 1) - 1, (1 << bits) - 1
    if dtype.itemsize < 8:
        total = _sum(voxels, axes, np.dtype(f"{dtype.kind}{2 * dtype.itemsize}"))
        total += (total >> bits & 1) + almost_half
        return (total >> bits).astype(dtype)
    # No type is wider, so the bits that the division drops are summed apart.
    rest = _sum(voxels.astype(np.uint8) & low_bits, axes, np.dtype(np.uint8)).astype(dtype)
    mean: Array = _sum(voxels >> bits, axes, dtype) + (rest >> bits)
    mean += ((rest & low_bits) + (mean & 1) + almost_half) >> bits
    return mean


def _float_mean(voxels: Array, axes: Sequence[int]) -> Array:
    """NaN stands for no data, and is left out: otherwise one such voxel would spread over the whole overview."""
    count = 1 << len(axes)
    with np.errstate(all="ignore"):
        mean = _sum(voxels, axes, np.dtype(np.float64)) / count
        if not (is_done := np.isfinite(mean)).all():
            is_number = ~np.isnan(voxels)
            shares = np.where(is_number, voxels, 0).astype(np.float64) / count  # their sum cannot overflow
            numbers = _sum(is_number, axes, np.dtype(np.uint8))
            mean = np.where(is_done, mean, _sum(shares, axes, shares.dtype) / (numbers / count))
        return mean.astype(voxels.dtype)


def _mode(voxels: Array, axes: Sequence[int]) -> Array:
    """Of values that are equally common, the smallest."""
    corners = [_corner(voxels, axes, at).T for at in itertools.product((0, 1), repeat=len(axes))]
    blocks = np.array(corners, order="C").reshape(len(corners), -1)
    bits = blocks.view(f"u{blocks.itemsize}")  # so that NaN equals NaN
    mode: Array = blocks[0].copy()
    mixed = np.flatnonzero((bits[1:] != bits[0]).any(axis=0))  # most blocks lie within one segment
    if len(mixed):
        bits = bits.take(mixed, axis=1)
        repeats = np.zeros(bits.shape, np.uint8)
        for at in range(len(bits) - 1):
            repeats[at] = (bits[at + 1 :] == bits[at]).view(np.uint8).sum(axis=0, dtype=np.uint8)
        last = voxels.dtype.type(np.nan if voxels.dtype.kind == "f" else np.iinfo(voxels.dtype).max)
        mode[mixed] = np.fmin.reduce(np.where(repeats == repeats.max(axis=0), bits.view(voxels.dtype), last))
    return mode.reshape(corners[0].shape).T


def _nearest(voxels: Array, axes: Sequence[int]) -> Array:
    return _corner(voxels, axes, (0,) * len(axes))


def _sum(voxels: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    for axis in sorted(axes, reverse=True):  # the fastest axis is the slowest to halve, so it comes when least is left
        voxels = np.add(_corner(voxels, (axis,), (0,)), _corner(voxels, (axis,), (1,)), dtype=dtype)
    return voxels


def _corner(voxels: Array, axes: Sequence[int], at: Sequence[int]) -> Array:
    """The voxel at one place in each block."""
    steps = {axis: slice(first, None, 2) for axis, first in zip(axes, at, strict=True)}
    return voxels[tuple(steps.get(axis, slice(None)) for axis in range(voxels.ndim))]


_KERNELS: dict[str, Callable[[Array, Sequence[int]], Array]] = {"mean": _mean, "mode": _mode, "nearest": _nearest}
