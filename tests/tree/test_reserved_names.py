"""A member that has the name of a layout's metadata file is left out, but never silently."""

import h5py
import pytest

import chunkfs
from support.commands import invoke
from support.n5 import write_n5
from support.voxels import noise

VOXELS = noise((4, 4, 4))


@pytest.mark.parametrize("command", ["export", "info", "verify"])
def test_a_command_warns_once_of_a_dataset_that_it_leaves_out(tmp_path, command):
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file["raw"] = file["info"] = VOXELS
    said = invoke(
        command, tmp_path / "in.h5", *[tmp_path / "out"] * (command == "export"), "--layout", "precomputed"
    ).err
    assert said.count("'info' is left out") == 1


@pytest.mark.parametrize(("layout", "name"), [("precomputed", "info"), ("zarr3", ".zmetadata")])
def test_a_listing_warns_of_a_container_and_not_of_a_plain_file(tmp_path, caplog, layout, name):
    for folder in ("plain", "taken"):
        write_n5(tmp_path / folder / "raw", VOXELS)
    (tmp_path / "plain" / name).write_text("{}")
    write_n5(tmp_path / "taken" / name, VOXELS)
    with chunkfs.open(tmp_path, layout=layout) as tree:
        for folder in ("plain", "taken", "taken"):
            assert "raw" in tree.listdir(folder)
    said = [message for message in caplog.messages if "left out" in message]
    assert said == [f"taken: {name!r} is left out, because a metadata file has that name"]
