"""One voxel from each block of two along some axes. Exact for every type, which no library that we know of is."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def downsample(voxels: Array, axes: Sequence[int], method: str) -> Array:
    """Each of `axes` has an even length. Quickest with the first axis fastest. The result may have any byte order."""
    return _KERNELS[method](voxels, axes)


def _mean(voxels: Array, axes: Sequence[int]) -> Array:
    """Halves round to the even number, so that levels do not grow brighter with depth."""
    dtype, bits = _native(voxels), len(axes)
    voxels = voxels.astype(dtype, copy=False)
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
    """Most blocks lie within one segment, so votes are counted only in the others."""
    first, is_mixed = _bits(voxels), None
    for axis in sorted(axes, reverse=True):
        first, second = _pair(first, axis)
        is_mixed = first != second if is_mixed is None else (first != second) | np.bitwise_or(*_pair(is_mixed, axis))
    mode: Array = first.flatten("F").view(voxels.dtype)
    if is_mixed is not None and len(mixed := np.flatnonzero(is_mixed.T)):
        steps = np.cumprod((1, *voxels.shape[:-1]))  # between neighbours along each axis, first axis fastest
        rows = [np.arange(0, size, 1 + (axis in axes)) * steps[axis] for axis, size in enumerate(voxels.shape)]
        starts = functools.reduce(np.add.outer, rows[::-1]).take(mixed)
        corners = functools.reduce(np.add.outer, [np.array([0, steps[axis]]) for axis in axes]).ravel()
        flat = voxels.ravel("F")
        mode[mixed] = _vote(np.array([flat[corner:].take(starts) for corner in corners], _native(voxels)))
    return mode.reshape(first.shape, order="F")


def _vote(blocks: Array) -> Array:
    """The commonest value of each column. Of values that are equally common, the smallest."""
    bits, repeats = _bits(blocks), np.zeros(blocks.shape, np.uint8)
    for at in range(len(bits) - 1):
        repeats[at] = (bits[at + 1 :] == bits[at]).view(np.uint8).sum(axis=0, dtype=np.uint8)
    last = blocks.dtype.type(np.nan if blocks.dtype.kind == "f" else np.iinfo(blocks.dtype).max)
    winners: Array = np.fmin.reduce(np.where(repeats == repeats.max(axis=0), blocks, last))
    return winners


def _nearest(voxels: Array, axes: Sequence[int]) -> Array:
    return voxels[tuple(slice(None, None, 1 + (axis in axes)) for axis in range(voxels.ndim))]


def _sum(voxels: Array, axes: Sequence[int], dtype: np.dtype[Any]) -> Array:
    for axis in sorted(axes, reverse=True):  # the fastest axis is the slowest to halve, so it comes when least is left
        voxels = np.add(*_pair(voxels, axis), dtype=dtype)
    return voxels


def _pair(voxels: Array, axis: int) -> tuple[Array, Array]:
    before = (slice(None),) * axis
    return voxels[(*before, slice(0, None, 2))], voxels[(*before, slice(1, None, 2))]


def _bits(voxels: Array) -> Array:
    """To compare by: NaN then equals NaN, and the byte order does not matter."""
    return voxels.view(f"u{voxels.itemsize}")


def _native(voxels: Array) -> np.dtype[Any]:
    return voxels.dtype.newbyteorder("=")


_KERNELS: dict[str, Callable[[Array, Sequence[int]], Array]] = {"mean": _mean, "mode": _mode, "nearest": _nearest}
