"""--crop takes the same region of space from volumes that start in different places."""

import numpy as np
import pytest

import chunkfs
from support.commands import invoke
from support.n5 import write_n5
from support.readers import attributes_of
from support.voxels import noise
from support.zarrs import scale, translation, write_group, write_image

WORLD = noise((64, 8, 8))
AXES = {"axes": [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"], "version": "0.4"}


def write_ome(path, start):
    levels = [WORLD[start:], WORLD[start::2]]
    placements = [[scale(4, 4, 4 * by), translation(0, 0, 4 * start + 2 * (by - 1))] for by in (1, 2)]
    return write_image(path, AXES, placements, levels)


@pytest.mark.parametrize("layout", ["n5", "zarr3"])
@pytest.mark.parametrize("start", [0, 8])
def test_an_image_and_its_labels(tmp_path, layout, start):
    write_ome(tmp_path, start)
    write_group(tmp_path / "labels", {"labels": ["cells"]}, version=2)
    write_ome(tmp_path / "labels/cells", 32)
    with chunkfs.open(tmp_path, crop="40:44,:,:", layout=layout) as tree:
        for path in ("", "labels/cells"):
            np.testing.assert_array_equal(tree.array(f"{path}/s0")[...], WORLD[40:44])
            np.testing.assert_array_equal(tree.array(f"{path}/s1")[...], WORLD[40:44:2])
            assert layout != "n5" or attributes_of(tree, f"{path}/s0")["transform"]["translate"] == [0, 0, 160]


@pytest.mark.parametrize(
    "place",
    [
        {"transform": {"axes": list("zyx"), "scale": [4, 4, 4], "translate": [0, 0, 128], "units": ["nm"] * 3}},
        {"resolution": [4, 4, 4], "offset": [128, 0, 0]},
        {"offset": [32, 0, 0]},
    ],
)
@pytest.mark.parametrize("path", ["labels", "labels/s0"])
def test_n5_with_a_transform_or_an_offset(tmp_path, place, path):
    write_n5(tmp_path / "raw", WORLD)
    write_n5(tmp_path / path, WORLD[32:], attributes=place)
    with chunkfs.open(tmp_path, crop="40:44,:,:") as tree:
        np.testing.assert_array_equal(tree.array(path)[...], tree.array("raw")[...])


def test_the_coordinates_of_a_translated_image_are_told(tmp_path):
    source = write_ome(tmp_path, 32)
    assert "32,0,0" in invoke("info", source).out
    assert "whose x is 32:64" in invoke("ls", source, "--crop", "0:4,:,:", code=2).err


def test_a_translation_with_no_unit_and_no_scale_is_kept(tmp_path):
    axes = {"axes": [{"name": name, "type": "space"} for name in "zyx"]}
    with chunkfs.open(write_image(tmp_path, axes, [[scale(1, 1, 1), translation(3, 2, 1)]], [WORLD])) as tree:
        assert attributes_of(tree, "s0")["transform"]["translate"] == [3, 2, 1]
