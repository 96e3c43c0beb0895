"""`--block-size auto`, and the warning about a view that the cache is too small for."""

import re

import numpy as np
import pytest

import chunkfs
from support.commands import invoke
from support.frames import write_b2nd
from support.n5 import set_attributes, write_n5
from support.readers import read_tree
from support.voxels import noise


def empty(path, shape, chunk, **attributes):
    write_n5(path, np.zeros((1,) * len(shape), "u1"), chunk=chunk)
    return set_attributes(path, {"dimensions": shape, **attributes})


@pytest.mark.parametrize(
    ("stored", "resolution", "shown"),
    [
        ((64, 64, 64), (1, 1, 1), (64, 64, 64)),
        ((128, 128, 16), (1, 1, 1), (128, 128, 16)),
        ((100, 100, 50), (1, 1, 1), (100, 100, 50)),
        ((256, 256, 16), (4, 4, 40), (256, 256, 16)),
        ((2048, 2048, 2), (1, 1, 1), (64, 64, 64)),
        ((2048, 2048, 1), (4, 4, 40), (128, 128, 16)),
        ((4000, 8, 1), (1, 1, 1), (64, 64, 64)),
        ((8, 8, 8), (1, 1, 1), (64, 64, 64)),
        ((20, 20, 20), (1, 1, 1), (60, 60, 60)),
        ((500, 500, 250), (1, 1, 1), (50, 50, 50)),
    ],
)
def test_only_chunks_that_do_not_suit_a_viewer_are_changed(tmp_path, stored, resolution, shown):
    empty(tmp_path, [4000] * 3, stored)
    with chunkfs.open(tmp_path, block_size="auto", resolution=resolution, unit="nm") as tree:
        assert tree.array().chunks == shown


def test_a_flat_image_gets_tiles_and_channels_stay_together(tmp_path):
    empty(tmp_path, [9000, 9000, 3], (9000, 4, 3), axes=["x", "y", "c"])
    with chunkfs.open(tmp_path, block_size="auto") as tree:
        assert tree.array().chunks == (512, 512, 3)


def test_chunks_line_up_with_the_blocks_that_decode_alone(tmp_path):
    voxels = noise((500, 400, 12))
    write_b2nd(tmp_path / "a.b2nd", voxels, chunk=(480, 384, 4), block=(48, 48, 4))
    with chunkfs.open(tmp_path / "a.b2nd", block_size="auto", levels=1) as tree:
        assert tree.array("s0").chunks == (144, 144, 16)
        np.testing.assert_array_equal(read_tree(tree, "s0"), voxels)


@pytest.mark.parametrize(("flags", "least"), [(("--block-size", "auto"), 512), (("--levels", "auto"), 64)])
def test_info_and_the_log_say_what_cache_a_view_needs(tmp_path, mount, flags, least):
    source = empty(tmp_path / "in", [1024, 1024, 512], (1024, 1024, 16))
    (need,) = re.findall(r"--cache-size (\d+)M", invoke("info", source, *flags, "--cache-size", "32M").out)
    assert least < int(need) < 1.2 * least
    assert "--cache-size" not in invoke("info", source, *flags, "--cache-size", f"{need}M").out
    assert "--cache-size" not in invoke("info", source, "--cache-size", "32M").out
    assert f"--cache-size {need}M" in (mount(source, *flags, "--cache-size", "32M").parent / "log").read_text()


def test_the_cache_that_is_asked_for_decodes_each_chunk_of_a_side_view_once(tmp_path, decodes):
    write_n5(tmp_path, np.ones((512, 512, 96), "u1"), chunk=(512, 512, 8), compression="zstd")
    (need,) = re.findall(r"--cache-size (\d+M)", invoke("info", tmp_path, "--block-size", 32, "--cache-size", "8M").out)
    with chunkfs.open(tmp_path, block_size=32, cache_size=need, prefetch=False) as tree:
        for x, z in np.ndindex(16, 3):
            tree.read_bytes(f"{x}/0/{z}")
    assert len(decodes) == 12
