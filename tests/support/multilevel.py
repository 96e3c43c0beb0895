"""Sources with two levels, for the suites that watch whole containers. Each is a (path, array) -> path."""

from support.n5 import set_attributes, write_n5
from support.precomputed import sharding_spec, write_precomputed
from support.samples import CHUNK, SIDE
from support.webknossos import write_dataset, write_layer
from support.zarrs import write_ome_zarr

MAGS = ((1, 1, 1), (2, 2, 2))


def half(array):
    return array[::2, ::2, ::2]


def _precomputed(path, array):
    write_precomputed(path, array, chunk=CHUNK, resolution=(4, 4, 4))
    return write_precomputed(path, half(array), chunk=CHUNK, resolution=(8, 8, 8), sharding=sharding_spec("identity"))


def _webknossos(path, array):
    return write_dataset(path, write_layer(path, "em", array, mags=MAGS, block=SIDE))


def _wkw_layer(path, array):
    write_layer(path.parent, path.name, array, mags=MAGS, block=SIDE)
    return path


def _n5(path, array):
    write_n5(path / "s0", array, chunk=CHUNK)
    write_n5(path / "s1", half(array), chunk=CHUNK, attributes={"downsamplingFactors": [2, 2, 2]})
    return set_attributes(path, {"n5": "2.0.0"})


def _ome_zarr(version):
    return lambda path, array: write_ome_zarr(path, [array, half(array)], chunk=SIDE, version=version)


# The writer, and the group in which s0 and s1 appear.
PYRAMIDS = {
    "precomputed-levels": (_precomputed, ""),
    "webknossos-levels": (_webknossos, "em"),
    "wkw-layer": (_wkw_layer, ""),
    "n5-levels": (_n5, ""),
    "ome-zarr2": (_ome_zarr(2), ""),
    "ome-zarr3": (_ome_zarr(3), ""),
}
