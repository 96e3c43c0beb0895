"""--layout tiff: slices cut across chunks, and must not pay for a chunk again and again. Counted, never timed."""

import os
import re
import tracemalloc
import weakref
from contextlib import closing

import numpy as np
import pytest

from chunkfs.engine.engine import Engine
from chunkfs.engine.stored import StoredChunks
from chunkfs.images.dataset import Dataset
from chunkfs.layouts.tiff import bands
from chunkfs.options import TreeSpec
from chunkfs.tree import PathTree
from support.commands import invoke
from support.layouts import LAYOUTS
from support.mounts import eventually, status_of
from support.n5 import write_n5
from support.precomputed import create_precomputed
from support.voxels import noise

VOXELS = noise((256, 256, 96), "uint16")
CHUNKS = 4 * 4 * 3
CROP = ("--crop", "3:,5:,7:")  # off the grid


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_n5(tmp_path_factory.mktemp("source"), VOXELS, chunk=(64, 64, 32), compression="raw")


def count_calls(monkeypatch, owner, name):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or method(*arguments))
    return calls


def test_the_cache_size_that_the_warning_names_is_enough_to_decode_each_chunk_once(source, mount, tmp_path):
    warning = invoke("ls", source, "--layout", "tiff", *CROP, "--cache-size", "2M").err
    (size,) = re.findall(r"--cache-size (\w+)", warning)
    assert size == "5M"  # a layer has 4 MiB
    root = mount(source, "--layout", "tiff", *CROP, "--cache-size", size, at=tmp_path / "mounted")
    assert not invoke("ls", source, "--layout", "tiff", *CROP, "--cache-size", size).err
    np.testing.assert_array_equal(LAYOUTS["tiff"].read(root / "s0"), VOXELS[3:, 5:, 7:])
    assert status_of(root)["chunks_decoded"] == CHUNKS


def test_an_export_decodes_each_chunk_once_even_without_a_cache(source, tmp_path, monkeypatch):
    decodes = count_calls(monkeypatch, Engine, "decode")
    assert not invoke("export", source, tmp_path, "--layout", "tiff", *CROP, "--cache-size", 0, "--threads", 4).err
    assert len(decodes) == CHUNKS
    np.testing.assert_array_equal(LAYOUTS["tiff"].read(tmp_path / "s0"), VOXELS[3:, 5:, 7:])


def test_an_export_says_when_a_row_of_chunks_does_not_fit(tmp_path):
    create_precomputed(tmp_path / "a", (2000, 1, 60), "uint8", chunk=(1000, 1000, 100))
    assert (
        "--cache-size 573M"
        in invoke("export", tmp_path / "a", tmp_path / "b", "--layout", "tiff", "--cache-size", 0).err
    )
    assert len(os.listdir(tmp_path / "b/s0")) == 60


def test_a_layer_is_looked_up_once_for_all_its_slices(source, monkeypatch):
    finds = count_calls(monkeypatch, StoredChunks, "find")
    invoke("ls", source, "s0", "-l", "--layout", "tiff")
    assert len(finds) == CHUNKS


def test_looking_at_large_slices_looks_up_nothing(tmp_path, monkeypatch):
    create_precomputed(tmp_path, (20_000, 20_000, 100), "uint8", chunk=(64, 64, 64))
    finds = count_calls(monkeypatch, StoredChunks, "find")
    assert invoke("ls", tmp_path, "s0", "-l", "--layout", "tiff").out.count(".tif") == 100
    assert not finds


def test_a_slice_is_as_new_as_the_newest_of_its_chunks(tmp_path, mount):
    source = write_n5(tmp_path / "a", noise((16, 16, 16)))
    os.utime(source / "1/1/1", (2_000_000_000, 2_000_000_000))
    level = mount(source, "--layout", "tiff", at=tmp_path / "mounted") / "s0"
    assert (level / "z00007.tif").stat().st_mtime < (level / "z00008.tif").stat().st_mtime == 2_000_000_000


def test_a_layer_leaves_the_cache_once_the_kernel_has_all_its_slices(tmp_path, mount):
    array = noise((256, 256, 16))
    root = mount(write_n5(tmp_path, array, chunk=(64, 64, 16)), "--layout", "tiff", "--crop", "3:,:,2:")
    *others, last = sorted((root / "s0").iterdir())
    for z, file in enumerate(others, 2):
        assert file.read_bytes().endswith(array[3:, :, z].tobytes("F"))
    assert status_of(root)["cache_used"] > array.nbytes
    last.read_bytes()
    eventually(lambda: status_of(root)["cache_used"] < array.nbytes)
    assert status_of(root)["chunks_decoded"] == 16


def test_a_read_that_waits_for_a_band_keeps_no_earlier_band_in_memory(source, monkeypatch):
    loaded, kept = [], []

    def load_after_other_readers_have_filled_the_cache(dataset, *arguments, load=Dataset.load):
        dataset.engine.cache.clear()
        kept.append(sum(band() is not None for band in loaded))
        loaded.append(weakref.ref(voxels := load(dataset, *arguments)))
        return voxels

    monkeypatch.setattr(bands, "_BAND_BYTES", 1)
    monkeypatch.setattr(Dataset, "load", load_after_other_readers_have_filled_the_cache)
    with closing(PathTree(TreeSpec.of(source, layout="tiff", prefetch=False))) as tree:
        assert tree.read_bytes("s0/z00005.tif").endswith(VOXELS[:, :, 5].tobytes("F"))
    assert kept == [0, 0, 0, 0]


def test_a_read_that_waits_for_a_band_of_one_slice_keeps_no_large_earlier_band_in_memory(tmp_path, monkeypatch):
    built, kept = [], []

    def note_build(dataset, *arguments, build=Dataset.build):
        kept.append(sum(band() is not None for band in built))
        built.append(weakref.ref(voxels := build(dataset, *arguments)))
        return voxels

    array = noise((64, 64, 2))
    monkeypatch.setattr(bands, "_BAND_BYTES", 1)
    monkeypatch.setattr(Dataset, "build", note_build)
    with closing(PathTree(TreeSpec.of(write_n5(tmp_path, array, chunk=(32, 16, 1)), layout="tiff"))) as tree:
        tree.engine.budget.capacity = 1  # so that a band is too large to be held beside the next
        assert tree.read_bytes("s0/z00001.tif").endswith(array[:, :, 1].tobytes("F"))
    assert kept == [0, 0, 0, 0]


def test_bands_that_are_in_use_outlast_what_others_have_put_in_the_cache(source):
    with closing(PathTree(TreeSpec.of(source, layout="tiff", cache_size=10 << 20, prefetch=False))) as tree:
        for z in range(32):
            tree.read_bytes(f"s0/z{z:05}.tif")
            tree.engine.cache.put(("another reader's chunk", z), bytes(1 << 20))
        assert tree.engine.decoded == 4 * 4


def test_the_padding_before_the_data_takes_no_memory_for_other_slices(tmp_path):
    create_precomputed(tmp_path, (1024, 64, 64), "uint8", chunk=(64, 64, 64), offset=(0, 0, 128))
    with closing(PathTree(TreeSpec.of(tmp_path, layout="tiff", origin="zero"))) as tree:
        tree.read_bytes("s0/z00000.tif")
        tracemalloc.start()
        try:
            assert tree.read_bytes("s0/z00001.tif").endswith(bytes(1024 * 64))
            assert tracemalloc.get_traced_memory()[1] < 1 << 20  # a band has 4 MiB
        finally:
            tracemalloc.stop()
