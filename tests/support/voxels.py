"""Seeded test volumes."""

import numpy as np


def noise(shape, dtype="uint8", seed=0):
    """Values that use the whole range of the type, so that a wrong byte order or offset shows."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        return rng.normal(0, 1000, shape).astype(dtype)
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype.newbyteorder("="), endpoint=True).astype(dtype)


def labels(shape, dtype="uint64", seed=0, side=5):
    """Blocky regions with large ids."""
    coarse = noise([-(-size // side) for size in shape], dtype, seed)
    return coarse[np.ix_(*(np.arange(size) // side for size in shape))]
