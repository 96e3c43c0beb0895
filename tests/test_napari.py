"""napari's layers, with no window, over the arrays of the Python API."""

import re
from pathlib import Path

import numpy as np
import pytest
from napari.components import Dims
from napari.layers import Image, Labels

import chunkfs
from support.precomputed import write_precomputed
from support.voxels import noise

VOXELS = noise((64, 64, 32), "uint32") % 200 + 1


@pytest.mark.parametrize("kind", [Image, Labels])
@pytest.mark.parametrize("wrap", [lambda level: level.T, lambda level: level.T.to_dask()], ids=["array", "dask"])
def test_a_multiscale_layer_has_the_right_scale_and_reads_only_what_it_shows(tmp_path, faulty, kind, wrap):
    for step in (1, 2):
        place = {"resolution": (4 * step, 4 * step, 40), "offset": (64 // step, 0, 10)}
        write_precomputed(tmp_path, VOXELS[::step, ::step], chunk=(16, 16, 4), key=f"level{step}", **place)

    def chunks_read():
        return {each.path for each in faulty.log if each.method == "GET" and "level" in each.path}

    with chunkfs.open(faulty.url, prefetch=False) as tree:
        levels = tree.levels()
        finest = levels[0].T
        place = {"scale": finest.voxel_size, "translate": finest.translation, "units": finest.units}
        layer = kind([wrap(level) for level in levels], multiscale=True, axis_labels=finest.axes, **place)
        assert layer.extent.world.tolist() == [[400, 0, 256], [400 + 31 * 40, 63 * 4, 256 + 63 * 4]]
        assert layer.downsample_factors.tolist() == [[1, 1, 1], [1, 2, 2]]

        # What a window does when it moves to the slice 21, and zooms in on a corner.
        layer._slice_dims(Dims(ndim=3, range=[(0, 2000, 1)] * 3, point=(400 + 21 * 40, 0, 0)))
        assert all("level2" in path for path in chunks_read())
        assert 4 <= len(chunks_read()) <= 8  # of 32: this slice of the coarsest level, and at most the first
        faulty.log.clear()
        layer._update_draw(1, np.array([[4, 260], [40, 300]]), (800, 800))
        assert chunks_read() == {"/level1/64-80_0-16_30-34"}
        (_, top, left), (_, bottom, right) = layer.corner_pixels
        np.testing.assert_array_equal(layer._slice.image.raw, VOXELS.T[21, top : bottom + 1, left : right + 1])


def test_the_example_in_the_docs_runs(tmp_path):
    page = (Path(__file__).parent.parent / "docs/api.md").read_text()
    (example,) = re.findall(r"```python\n(import napari.*?)```", page, re.DOTALL)
    source = write_precomputed(tmp_path, VOXELS, resolution=(4, 4, 8))
    exec(example.replace("/data/em", str(source)), names := {"chunkfs": chunkfs})
    assert names["layer"].scale.tolist() == [8, 4, 4]
