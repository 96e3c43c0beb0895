"""BigDataViewer's HDF5 appears as its N5."""

import h5py
import numpy as np
import pytest

import chunkfs
from support.commands import invoke
from support.hdf5s import write_bdv, write_bdv_xml
from support.readers import attributes_of, read_tree
from support.voxels import noise

FACTORS = ((1, 1, 1), (2, 2, 1))
VIEWS = {view: noise((12, 10, 9), "uint16", seed) for seed, view in enumerate([(0, 0), (0, 2), (3, 2)])}
CALIBRATION = "1 0 0 0  0 1 0 0  0 0 4 0"


def folders(tree, path=""):
    return [name for name in tree.listdir(path) if name != "attributes.json"]


@pytest.fixture
def hdf5(tmp_path):
    return write_bdv(tmp_path / "data.h5", VIEWS, FACTORS, scaleoffset=0)


@pytest.mark.parametrize("name", ["data.xml", "data.h5"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_the_tree(tmp_path, hdf5, faulty, name, is_remote):
    write_bdv_xml(tmp_path / "data.xml", setups=(0, 3), timepoints="0-2:2", missing=[(3, 0)])
    with chunkfs.open(f"{faulty.url if is_remote else tmp_path}/{name}") as tree:
        assert folders(tree) == ["setup0", "setup3"]
        assert (folders(tree, "setup0"), folders(tree, "setup3")) == (["timepoint0", "timepoint2"], ["timepoint2"])
        setup = attributes_of(tree, "setup3")
        assert (setup["dataType"], setup["downsamplingFactors"]) == ("uint16", [[1, 1, 1], [2, 2, 1]])
        for (setup, time), array in VIEWS.items():
            np.testing.assert_array_equal(read_tree(tree, f"setup{setup}/timepoint{time}/s0"), array)
            np.testing.assert_array_equal(read_tree(tree, f"setup{setup}/timepoint{time}/s1"), array[::2, ::2])


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint64", "float32"])
def test_a_setup_may_state_its_type(tmp_path, dtype):
    array = noise((5, 4, 3), dtype)
    with chunkfs.open(write_bdv(tmp_path / "data.h5", {(0, 0): array}, data_type=dtype)) as tree:
        assert attributes_of(tree, "setup0")["dataType"] == dtype
        np.testing.assert_array_equal(read_tree(tree, "setup0/timepoint0/s0"), array, strict=True)


def test_the_registration_places_the_levels(tmp_path, hdf5):
    xml = write_bdv_xml(tmp_path / "data.xml", affines={(0, 0): ["1 0 0 10  0 1 0 20  0 0 1 8", CALIBRATION]})
    with chunkfs.open(xml) as tree:
        fine, coarse = (attributes_of(tree, f"setup0/timepoint0/s{level}")["transform"] for level in range(2))
    assert (fine["scale"], fine["translate"], fine["units"]) == ([2, 0.5, 0.5], [4, 10, 5], ["um"] * 3)
    assert (coarse["scale"], coarse["translate"]) == ([2, 1, 1], [4, 10.25, 5.25])
    outcome = invoke("info", xml)
    assert "its registration" not in outcome.out + outcome.err


@pytest.mark.parametrize("affine", ["0 1 0 5  -1 0 0 0  0 0 1 0", "1 0 .3 5  0 1 0 0  0 0 1 0"])
def test_a_rotation_or_shear_is_not_applied_and_is_warned_of(tmp_path, hdf5, affine):
    xml = write_bdv_xml(tmp_path / "data.xml", affines={(0, 0): [affine, CALIBRATION]})
    with chunkfs.open(xml) as tree:
        assert attributes_of(tree, "setup0/timepoint0/s0")["transform"]["translate"] == [0, 0, 0]
    outcome = invoke("info", xml)
    assert "rotation" in outcome.out + outcome.err


def test_a_lost_partition_or_view_is_damage(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["s00/resolutions"] = [[1.0, 1, 1]]
        for time in (0, 1):
            file[f"t0000{time}/s00/0/cells"] = h5py.ExternalLink(f"data-0{time}.h5", "t00000/s00/0/cells")
    write_bdv(tmp_path / "data-01.h5", {(0, 0): VIEWS[0, 0]})
    xml = write_bdv_xml(tmp_path / "data.xml", timepoints="0-2")
    with chunkfs.open(xml) as tree:
        assert b"data-00.h5" in tree.read_bytes("setup0/timepoint0/chunkfs-error.txt")
        np.testing.assert_array_equal(read_tree(tree, "setup0/timepoint1/s0"), VIEWS[0, 0])
        assert b"t00002/s00/0/cells: is missing" in tree.read_bytes("setup0/timepoint2/chunkfs-error.txt")
    invoke("verify", xml, code=1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hdf5": "gone.h5"}, "needs the file gone.h5"),
        ({"hdf5": "http://127.0.0.1:1/data.h5"}, "--allow-outside"),
        ({"timepoints": "0-999999999"}, "limit"),
        ({"timepoints": "all"}, "Timepoints"),
        ({"affines": {(0, 0): ["1 2 3"]}}, "12 numbers"),
        ({"loader": "<ImageLoader"}, "not valid XML"),
        ({"loader": '<ImageLoader format="bdv.n5"><n5 type="relative">data.n5</n5></ImageLoader>'}, "mount data.n5"),
    ],
)
def test_refusals(tmp_path, hdf5, options, cause):
    error = invoke("info", write_bdv_xml(tmp_path / "data.xml", **options), code=1).err
    assert cause in error
    assert "data.xml" in error


def test_entities_are_not_expanded(tmp_path, hdf5):
    xml = write_bdv_xml(tmp_path / "data.xml", hdf5="&name;")
    xml.write_text(xml.read_text().replace("<SpimData", '<!DOCTYPE SpimData [<!ENTITY name "data.h5">]><SpimData'))
    assert "entities" in invoke("info", xml, code=1).err
