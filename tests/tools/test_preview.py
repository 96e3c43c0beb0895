import io
import os
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from chunkfs.options import TreeSpec
from chunkfs.tools.preview import preview
from chunkfs.tree import Tree
from support.commands import invoke
from support.frames import write_b2nd
from support.n5 import write_n5
from support.precomputed import create_precomputed, write_precomputed
from support.servers import faulty_server
from support.voxels import labels, noise
from support.zarrs import write_ome_zarr, write_zarr


def pixels(png):
    """x first, like the voxels."""
    return np.asarray(Image.open(io.BytesIO(png))).transpose(1, 0, 2)


def picture(*arguments, size=32):
    return pixels(invoke("preview", *arguments, "--size", size, "-o", "-").data)


def draw(source, size=32):
    with closing(Tree(TreeSpec.of(source))) as tree:
        png, slices = preview(tree, "", size, None)
        return pixels(png), slices, tree.engine.decoded


def test_the_panels_are_the_three_slices_through_a_point(tmp_path):
    voxels = noise((32, 32, 32)) % 2
    image = picture(write_precomputed(tmp_path, voxels), "--at", "3,5,7")[..., 0]
    for left, plane in zip((0, 40, 80), (voxels[:, :, 7], voxels[:, 5], voxels[3]), strict=True):
        np.testing.assert_array_equal(image[left : left + 32], 255 * plane)


def test_thick_sections_are_drawn_thick(tmp_path):
    source = write_precomputed(tmp_path, noise((20, 10, 4)), resolution=(4, 4, 40))
    assert picture(source, size=80).shape == (40 + 8 + 40 + 8 + 20, 80, 3)


@pytest.mark.parametrize(("dtype", "base", "step"), [("uint16", 1000, 1), ("int8", -90, 2), ("float32", 1e-6, 1e-9)])
def test_contrast_follows_the_data_and_not_its_outliers(tmp_path, dtype, base, step):
    voxels = (base + step * np.arange(32))[:, None].repeat(32, axis=1).astype(dtype)
    voxels[5, :2] = (np.nan, np.inf) if dtype == "float32" else np.iinfo(dtype).max
    ramp = picture(write_n5(tmp_path, voxels, chunk=32))[:, 20, 0]
    np.testing.assert_allclose(ramp, np.linspace(0, 255, 32), atol=1)


def test_each_label_has_a_colour_of_its_own_and_zero_is_black(tmp_path):
    voxels = (labels((32, 32, 1), side=8) % 7 << 40).astype("uint64")
    source = write_precomputed(tmp_path, voxels, type="segmentation")
    image = picture(source)
    pairs = set(zip(voxels.ravel(), map(tuple, image.reshape(-1, 3)), strict=True))
    assert len(pairs) == len(np.unique(voxels)) == len({colour for _, colour in pairs})
    assert all(len(set(colour)) > 1 if label else colour == (0, 0, 0) for label, colour in pairs)
    assert not np.ptp(picture(source, "--no-labels"), axis=2).any()


def test_only_the_chunks_on_the_slices_of_a_fitting_level_are_read(tmp_path):
    for step in (1, 2, 4):
        write_precomputed(tmp_path, noise((64 // step,) * 3), chunk=(8, 8, 8), resolution=(step,) * 3, sharding=True)
    _, slices, decoded = draw(tmp_path)
    assert (slices.path, decoded) == ("s1", 4**3 - 3**3)


def test_a_large_volume_is_shown_in_part(tmp_path):
    _, slices, _ = draw(write_precomputed(tmp_path, noise((400, 20, 20)) | 1), size=16)
    assert slices.window == ((184, 0, 0), (216, 20, 20))


def test_data_is_found_in_a_sparse_petavoxel_pyramid(tmp_path):
    for step in (1, 512, 4096):
        scale = create_precomputed(tmp_path, ((1 << 17) // step,) * 3, "uint8", resolution=(step,) * 3, sharding=True)
        if step < 4096:
            scale[tuple(slice(at // step, at // step + max(1, 12 // step)) for at in (96003, 2001, 70000))] = 9
    image, slices, decoded = draw(tmp_path)
    assert (slices.path, decoded) == ("s0", 2)
    assert (image == 255).mean() > 0.2


def test_data_is_found_among_chunks_that_store_only_background(tmp_path):
    voxels = np.zeros((96, 96, 96), "uint8")
    voxels[80:86, 2:6, 90:] = 200
    _, slices, decoded = draw(write_b2nd(tmp_path / "a.b2nd", voxels, chunk=(8, 8, 8)), size=16)
    assert voxels[slices.point]
    assert decoded < 100
    _, slices, _ = draw(write_zarr(tmp_path / "a.zarr", voxels + 7, chunk=32, fill=7), size=16)
    assert voxels[slices.point]


def test_data_is_found_on_a_server_that_cannot_list(tmp_path):
    voxels = np.zeros((48, 48, 48), "uint8")
    voxels[40:, :4, :4] = 1
    with faulty_server(write_precomputed(tmp_path, voxels)) as server:
        assert voxels[draw(f"http://127.0.0.1:{server.server_address[1]}")[1].point]


def test_an_empty_volume_is_black_with_a_warning(tmp_path):
    create_precomputed(tmp_path, (1 << 17,) * 3, "float32")
    outcome = invoke("preview", tmp_path, "-o", "-", "--size", 16)
    assert "found no data" in outcome.err
    assert not pixels(outcome.data)[:16].any()


def test_any_number_of_axes_can_be_drawn(tmp_path):
    assert picture(write_n5(tmp_path / "line", noise((20,)))).shape == (32, 48, 3)
    assert picture(write_n5(tmp_path / "point", noise((1, 1)) | 1)).all()
    source = write_ome_zarr(tmp_path / "a.zarr", [noise((16, 16, 8, 2, 3))], axes="xyzct")
    assert picture(source, "c1").shape == picture(source, "--channels", "axis").shape == (112, 32, 3)


def test_mistakes_and_damage_leave_no_picture(tmp_path):
    source, output = write_precomputed(tmp_path / "em", noise((16, 16, 16))), tmp_path / "a.png"
    assert "inside the source" in invoke("preview", source, "-o", source / "a.png", code=2).err
    for at in ("1,2", "1,2,99", "here"):
        assert "--at" in invoke("preview", source, "-o", output, "--at", at, code=2).err
    assert "no array" in invoke("preview", source, "s0/0", "-o", output, code=1).err
    assert "xy, xz, yz of s0 at 8,8,8" in invoke("preview", source, "-o", output).out
    output.unlink()
    os.truncate(source / "8_8_8/0-16_0-16_0-16", 9)
    assert "0-16_0-16_0-16" in invoke("preview", source, "-o", output, code=1).err
    assert not output.exists()
