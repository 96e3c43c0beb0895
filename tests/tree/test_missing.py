"""What metadata lists but is not there keeps its name and fails, in every format and kind of store."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import zarr

import chunkfs
from support.archives import write_zip
from support.commands import invoke
from support.n5 import set_attributes, write_n5
from support.precomputed import create_precomputed, write_precomputed
from support.voxels import noise
from support.webknossos import write_dataset, write_layer
from support.zarrs import write_group, write_ome_group, write_ome_zarr, write_zarr

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

FINE = noise((16, 16, 16)) | 1
LEVELS = [FINE, FINE[::2, ::2, ::2], FINE[::4, ::4, ::4]]


def precomputed(path, sharding=None):
    for index, level in enumerate(LEVELS):
        write_precomputed(path, level, chunk=(8, 8, 8), resolution=(4 << index,) * 3, sharding=sharding)
    return "", ["4_4_4", "8_8_8", "16_16_16"]


def webknossos(path):
    write_dataset(path, write_layer(path, "em", FINE, mags=[(factor,) * 3 for factor in (1, 2, 4)]))
    return "em/", ["em/1", "em/2", "em/4"]


def ome(path, version=3):
    write_ome_zarr(path, LEVELS, version=version)
    return "", ["0", "1", "2"]


def n5(path):
    for index, level in enumerate(LEVELS):
        write_n5(path / f"s{index}", level)
    set_attributes(path, {"scales": [[factor] * 3 for factor in (1, 2, 4)]})
    return "", ["s0", "s1", "s2"]


def n5_channels(path):
    n5(path / "c0")
    (path / "c0/attributes.json").rename(path / "attributes.json")
    return "c0/", ["c0/s0", "c0/s1", "c0/s2"]


WRITERS = {
    "precomputed": precomputed,
    "shards": lambda path: precomputed(path, sharding=True),
    "webknossos": webknossos,
    "ome3": ome,
    "ome2": lambda path: ome(path, version=2),
    "n5": n5,
    "n5-channels": n5_channels,
}


@pytest.fixture
def reach(request, tmp_path):
    """Gives the address of a folder in one kind of store."""

    def address(folder, store):
        if store == "zip":
            return write_zip(tmp_path / "source.zip", folder)
        return f"{request.getfixturevalue('faulty').url}/{folder.name}" if store == "http" else folder

    return address


def without_level(tmp_path, name, index):
    prefix, folders = WRITERS[name](tmp_path / "source")
    shutil.rmtree(tmp_path / "source" / folders[index])
    return prefix


@pytest.mark.parametrize(
    ("name", "index", "store"),
    [(name, 0, store) for name in WRITERS for store in ("disk", "http") if (name, store) != ("n5-channels", "http")]
    + [(name, 1, "zip") for name in ("precomputed", "webknossos", "ome3", "n5")],
)
def test_a_lost_level_keeps_its_number_and_fails(tmp_path, reach, name, index, store):
    prefix = without_level(tmp_path, name, index)
    source = reach(tmp_path / "source", store)
    with chunkfs.open(source) as tree:
        assert f"s{index}" in tree.listdir(prefix)
        with pytest.raises(chunkfs.SourceError, match="listed but missing"):
            tree.array(f"{prefix}s{index}")[...]
        np.testing.assert_array_equal(tree.array(f"{prefix}s2")[...], LEVELS[2])
    invoke("verify", source, code=1)
    invoke("export", source, tmp_path / "out", code=1)
    invoke("export", source, tmp_path / "rest", "--allow-missing")


@pytest.mark.parametrize(
    ("name", "store"),
    [("precomputed", "disk"), ("shards", "http"), ("webknossos", "disk"), ("ome2", "http"), ("n5", "disk")],
)
def test_a_lost_coarsest_level_is_left_out_and_only_verify_fails(tmp_path, reach, name, store):
    prefix = without_level(tmp_path, name, 2)
    source = reach(tmp_path / "source", store)
    with chunkfs.open(source) as tree:
        assert sorted(tree.listdir(prefix)) == ["attributes.json", "s0", "s1"]
    assert "listed but missing" in invoke("verify", source, code=1).out
    invoke("verify", source, "--allow-missing")
    invoke("export", source, tmp_path / "out")


def test_a_volume_with_no_scale_at_all_shows_its_levels_and_they_fail(tmp_path):
    for folder in precomputed(tmp_path)[1]:
        shutil.rmtree(tmp_path / folder)
    with chunkfs.open(tmp_path) as tree:
        assert [tree.array(f"s{index}").shape for index in range(3)] == [level.shape for level in LEVELS]
        with pytest.raises(chunkfs.SourceError, match="listed but missing"):
            tree.array("s2")[...]


@pytest.mark.parametrize("layout", ["zarr2", "precomputed", "tiff", "bdv"])
@pytest.mark.parametrize("lost", ["0", "labels/cells"])
def test_no_layout_exports_an_image_with_a_part_missing(tmp_path, layout, lost):
    ome(image := tmp_path / "image")
    write_ome_zarr(write_ome_group(image / "labels", {"labels": ["cells"]}) / "cells", [FINE])
    shutil.rmtree(image / lost)
    assert "listed but missing" in invoke("export", image, tmp_path / "out", "--layout", layout, code=1).err


def test_a_bucket_shows_a_lost_scale(tmp_path, s3):
    without_level(tmp_path, "precomputed", 0)
    invoke("verify", f"s3://{s3.bucket(tmp_path / 'source')}", "--endpoint", s3.endpoint, code=1)


@pytest.mark.parametrize(
    ("name", "expected"), [("precomputed", 0 * FINE), ("ome3", LEVELS[1]), ("webknossos", LEVELS[1])]
)
def test_allow_missing_shows_a_level_as_empty_or_leaves_it_out(tmp_path, name, expected):
    prefix = without_level(tmp_path, name, 0)
    with chunkfs.open(tmp_path / "source", allow_missing=True) as tree:
        np.testing.assert_array_equal(tree.array(f"{prefix}s0")[...], expected)


def test_the_level_after_a_lost_one_keeps_its_factors(tmp_path):
    without_level(tmp_path, "ome3", 0)
    with chunkfs.open(tmp_path / "source") as tree:
        assert json.loads(tree.read_bytes("s1/attributes.json"))["downsamplingFactors"] == [2, 2, 2]
        assert tree.array("s0").shape == FINE.shape


def test_an_emptied_scale_is_lost_if_a_coarser_one_has_data(tmp_path):
    without_level(tmp_path, "precomputed", 0)
    (tmp_path / "source/4_4_4").mkdir()
    invoke("verify", tmp_path / "source", code=1)
    for chunk in (tmp_path / "source").glob("*/0-*"):
        chunk.write_bytes(bytes(chunk.stat().st_size))
    invoke("verify", tmp_path / "source")


@pytest.mark.parametrize("is_lost", [False, True])
def test_without_listings_a_large_sparse_scale_is_judged_by_a_coarser_one(tmp_path, faulty, is_lost):
    fine = create_precomputed(tmp_path, (80, 80, 80), "uint8", chunk=(8, 8, 8), resolution=(4, 4, 4))
    coarse = create_precomputed(tmp_path, (20, 20, 20), "uint8", chunk=(8, 8, 8), resolution=(16, 16, 16))
    fine[68:72, 4:8, 4:8], coarse[17, 1, 1] = 5, 5
    if is_lost:
        shutil.rmtree(tmp_path / "4_4_4")
    assert ("listed but missing" in invoke("info", faulty.url).out) == is_lost


@pytest.mark.parametrize("sharding", [None, True])
@pytest.mark.parametrize("is_lost", [False, True])
def test_without_listings_a_lone_large_scale_must_show_one_chunk(tmp_path, faulty, is_lost, sharding):
    scale = create_precomputed(
        tmp_path / "p", (40, 40, 24), "uint8", chunk=(8,) * 3, resolution=(4,) * 3, sharding=sharding
    )
    scale[30, 10, 20] = 5
    if is_lost:
        shutil.rmtree(tmp_path / "p/4_4_4")
    source = f"{faulty.url}/p"
    with chunkfs.open(source) as tree, pytest.raises(chunkfs.SourceError) if is_lost else nullcontext():
        assert tree.array("s0")[0, 0, 0] == 0
    invoke("verify", source, code=1 if is_lost else 0)
    invoke("export", source, tmp_path / "out", code=1 if is_lost else 0)
    with chunkfs.open(source, allow_missing=True) as tree:
        assert tree.array("s0")[0, 0, 0] == 0


@pytest.mark.parametrize("store", ["disk", "http"])
def test_a_listed_table_is_exported_or_missed(tmp_path, reach, store):
    ome(image := tmp_path / "image")
    write_zarr(write_group(image / "tables", attributes={"tables": ["cells"]}) / "cells", FINE, chunk=16)
    invoke("export", reach(image, store), tmp_path / "out", "--layout", "zarr3")
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "out/tables/cells", mode="r")[:], FINE.T)
    shutil.rmtree(image / "tables/cells")
    assert "damaged: tables/cells: " in invoke("verify", reach(image, store), code=1).out


def test_a_stored_chunk_of_zeros_proves_nothing(tmp_path, faulty):
    create_precomputed(tmp_path, (80, 80, 80), "uint8", chunk=(8, 8, 8), resolution=(4, 4, 4))[70, 70, 4] = 5
    create_precomputed(tmp_path, (40, 40, 40), "uint8", chunk=(8, 8, 8), resolution=(8, 8, 8))
    (tmp_path / "8_8_8/0-8_0-8_0-8").write_bytes(bytes(512))
    with chunkfs.open(faulty.url) as tree:
        assert tree.array("s0")[70, 70, 4] == 5


def write_plate(root, version):
    write_ome_group(root, {"plate": {"wells": [{"path": "A/1"}, {"path": "A/2"}]}}, version=version)
    for well in ("A/1", "A/2"):  # the row has no metadata, as in some plates
        image = write_ome_group(root / well, {"well": {"images": [{"path": "0"}]}}, version=version) / "0"
        write_ome_zarr(image, [LEVELS[2]], version=version)
        labels = write_ome_group(image / "labels", {"labels": ["cells"]}, version=version)
        write_ome_zarr(labels / "cells", [LEVELS[2]], version=version)
    return root


@pytest.mark.parametrize(("store", "version"), [("disk", 3), ("http", 2)])
@pytest.mark.parametrize("lost", ["A/2", "A/2/0", "A/2/0/labels/cells"])
def test_a_listed_well_field_or_label_image_fails(tmp_path, reach, store, version, lost):
    shutil.rmtree(write_plate(tmp_path / "plate", version) / lost)
    source = reach(tmp_path / "plate", store)
    parent, _, name = lost.rpartition("/")
    with chunkfs.open(source) as tree:
        assert name in tree.listdir(parent)
    assert f"damaged: {lost}: " in invoke("verify", source, code=1).out
    invoke("export", source, tmp_path / "out", code=1)
    invoke("export", source, tmp_path / "rest", "--allow-missing")
    assert not (tmp_path / "rest" / lost).exists()


@pytest.mark.parametrize(("store", "version"), [("disk", 2), ("http", 3), ("zip", 3)])
@pytest.mark.parametrize("lost", ["array", "image/labels"])
def test_a_consolidated_member_fails(tmp_path, reach, store, version, lost):
    root = write_group(tmp_path / "data", version=version)
    write_zarr(root / "array", FINE, chunk=16, version=version)
    write_group(write_ome_zarr(root / "image", [LEVELS[2]], version=version) / "labels", version=version)
    zarr.consolidate_metadata(str(root))
    shutil.rmtree(root / lost)
    source = reach(root, store)
    assert f"damaged: {lost}: " in invoke("verify", source, code=1).out
    invoke("verify", source, "--allow-missing")


@pytest.mark.parametrize(("version", "lost", "name"), [(2, ".zgroup", "cells"), (3, "zarr.json", "0")])
def test_without_listings_labels_that_lost_their_metadata_are_still_found(tmp_path, faulty, version, lost, name):
    labels = write_ome_zarr(tmp_path, [FINE], version=version) / "labels"
    write_ome_zarr(write_ome_group(labels, {"labels": [name]}, version=version) / name, [FINE], version=version)
    (labels / lost).unlink()
    assert "damaged: labels: " in invoke("verify", faulty.url, code=1).out
    with chunkfs.open(faulty.url) as tree:
        np.testing.assert_array_equal(tree.array(f"labels/{name}/s0")[...], FINE)


@pytest.mark.parametrize("compressor", [None, {"id": "gzip", "level": 1}, {"id": "zstd", "level": 1}])
def test_a_sparse_zarr_without_metadata_is_no_folder_of_plain_files(tmp_path, compressor):
    array = zarr.create_array(
        tmp_path / "a", shape=(64,) * 3, chunks=(8,) * 3, dtype="u2", zarr_format=2, compressors=compressor
    )
    array[20, 30, 40] = 1
    for name in (".zarray", ".zattrs"):
        (tmp_path / "a" / name).unlink()
    assert "holds Zarr chunks" in invoke("verify", tmp_path / "a", code=1).out
