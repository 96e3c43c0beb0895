"""An Imaris file is one pyramid, cropped to the true size."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import chunkfs
from support.commands import invoke
from support.hdf5s import open_root, write_imaris
from support.readers import attributes_of, read_tree
from support.voxels import noise

ARRAY = noise((13, 10, 3, 2, 11), "uint16")
IMAGE = {"ExtMin0": 1, "ExtMax0": 7.5, "ExtMin1": -5, "ExtMax1": 0, "ExtMin2": 0, "ExtMax2": 6, "Unit": "µm"}


@pytest.mark.parametrize("options", [{"shuffle": True, **hdf5plugin.LZ4()}, {"compression": None}])
def test_channels_time_points_and_levels(tmp_path, options):
    source = write_imaris(tmp_path / "a.ims", ARRAY, levels=2, **options)
    with chunkfs.open(source) as tree:
        assert attributes_of(tree, "c1/s0")["axes"] == ["x", "y", "z", "t"]
        np.testing.assert_array_equal(read_tree(tree, "c1/s0"), ARRAY[:, :, :, 1])
        np.testing.assert_array_equal(read_tree(tree, "c0/s1"), ARRAY[::2, ::2, :, 0])
    with chunkfs.open(source, block_size=(3, 3, 1)) as tree:
        np.testing.assert_array_equal(tree.array("c1/s0")[9:12, 3:6, 2, 10], ARRAY[9:12, 3:6, 2, 1, 10])
    invoke("verify", source)


def test_extents_give_the_voxel_size_and_corner(tmp_path):
    with chunkfs.open(write_imaris(tmp_path / "a.ims", ARRAY[..., 0, 0], levels=2, image=IMAGE)) as tree:
        fine, coarse = (attributes_of(tree, level)["transform"] for level in ("s0", "s1"))
    assert (fine["scale"], fine["translate"], fine["units"]) == ([2, 0.5, 0.5], [1, -4.75, 1.25], ["um"] * 3)
    assert (coarse["scale"], coarse["translate"]) == ([2, 1, 1], [1, -4.5, 1.5])


def test_channels_have_names_colours_and_ranges(tmp_path):
    channels = [{"Name": "GFP", "Color": "0.000 1.000 0.200", "ColorRange": "10.0 400.5"}, {"Color": "red"}]
    pyramid = open_root(write_imaris(tmp_path / "a.ims", ARRAY[..., 0], channels=channels))
    assert pyramid.channels == (("GFP", "00FF33", (10, 400.5)), (None, None, None))


def test_a_missing_or_different_channel_is_damage(tmp_path):
    source = write_imaris(tmp_path / "a.ims", ARRAY[..., :3])
    with h5py.File(source, "a") as file:
        level = file["DataSet/ResolutionLevel 0"]
        del level["TimePoint 1"], level["TimePoint 2/Channel 1/Data"]
        level["TimePoint 2/Channel 1/Data"] = np.zeros((8, 16, 16), "f4")
    with chunkfs.open(source) as tree:
        np.testing.assert_array_equal(tree.array("c0/s0")[..., 2], ARRAY[..., 0, 2])
        for time, cause in {1: "TimePoint 1/Channel 1: is missing", 2: "another type"}.items():
            with pytest.raises(chunkfs.SourceError, match=cause):
                tree.array("c1/s0")[..., time]
