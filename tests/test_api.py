import copy
import os
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import chunkfs
from chunkfs.api import Options
from chunkfs.cli.flags import TREE_OPTION_NAMES
from support.n5 import set_attributes, write_n5
from support.precomputed import create_precomputed, write_precomputed
from support.readers import read_n5
from support.servers import faulty_server
from support.voxels import noise

VOXELS = noise((21, 18, 10), "uint16")
VOXELS[8:16, 8:16] = 0  # absent chunks


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_precomputed(tmp_path_factory.mktemp("api"), VOXELS, chunk=(8, 8, 4))


@pytest.fixture(scope="module")
def tree(source):
    with chunkfs.open(source) as opened:
        yield opened


def test_the_public_names_are_few_and_load_lazily():
    assert dir(chunkfs) == ["Array", "ChunkfsError", "OptionError", "SourceError", "Tree", "mounted", "open"]
    subprocess.run([sys.executable, "-c", "import chunkfs, sys; assert 'numpy' not in sys.modules"], check=True)


def test_folders_and_files_behave_as_on_a_disk(tree):
    assert tree.listdir() == ["attributes.json", "s0"]
    assert tree.listdir("/s0/1/1/") == []
    assert tree.read_bytes("s0/0/0/0")[16:] == VOXELS[:8, :8, :4].astype(">u2").tobytes("F")
    for call, path, error in [
        (tree.read_bytes, "s0/1/1/0", FileNotFoundError),
        (tree.read_bytes, "s0", IsADirectoryError),
        (tree.listdir, "s1", FileNotFoundError),
        (tree.listdir, "attributes.json", NotADirectoryError),
        (tree.array, "s1", FileNotFoundError),
    ]:
        with pytest.raises(error):
            call(path)


def test_a_group_is_no_array_but_names_one(tree):
    with pytest.raises(chunkfs.OptionError, match="try 's0'"):
        tree.array()


def test_an_array_describes_itself(tree):
    array = tree.array("s0")
    assert (array.shape, array.chunks, array.dtype) == (VOXELS.shape, (8, 8, 4), VOXELS.dtype)
    assert (array.ndim, array.size, len(array)) == (3, VOXELS.size, 21)
    np.testing.assert_array_equal(np.asarray(array, float), VOXELS.astype(float), strict=True)


@settings(max_examples=200)
@given(key=basic_indices(VOXELS.shape, allow_newaxis=True))
def test_any_basic_index_gives_what_numpy_gives(tree, key):
    np.testing.assert_array_equal(tree.array("s0")[key], VOXELS[key], strict=True)


@given(key=st.tuples(*[st.builds(slice, *[st.none() | st.integers(-30, 30).filter(bool)] * 3)] * 3))
def test_slices_may_reach_past_the_ends(tree, key):
    np.testing.assert_array_equal(tree.array("s0")[key], VOXELS[key], strict=True)


@pytest.mark.parametrize("key", [21, -22, (0, 0, 0, 0), (..., ...), [1, 2], 1.0, True, "x"])
def test_other_indices_are_refused(tree, key):
    with pytest.raises(IndexError):
        tree.array("s0")[key]


def test_a_result_is_the_callers_own(tree):
    tree.array("s0")[:8, :8, :4][...] = 0
    np.testing.assert_array_equal(tree.array("s0")[...], VOXELS)


def test_threads_may_share_an_array(source):
    with chunkfs.open(source, block_size=5, cache_size="16K") as tree, ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(tree.array("s0").__getitem__, range(21))), VOXELS)


def test_options_are_keywords_in_either_spelling(source):
    for crop in ("2:20,:,3:", [(2, 20), (None, None), (3, None)], np.s_[2:20, :, 3:]):
        with chunkfs.open(source, crop=crop, block_size=7) as tree:
            assert tree.array("s0").chunks == (7, 7, 7)
            np.testing.assert_array_equal(tree.array("s0"), VOXELS[2:20, :, 3:])
    with pytest.raises(ValueError, match="block-size"):
        chunkfs.open(source, block_size=0)


@pytest.mark.parametrize("keyword", ["blocksize", "shared", "mountpoint"])
def test_other_keywords_are_refused(source, keyword):
    with pytest.raises(TypeError, match=keyword):
        chunkfs.open(source, **{keyword: "8"})
    with pytest.raises(TypeError, match="shared"), chunkfs.mounted(source, shared=True):
        pass


def test_the_keywords_are_the_options_of_the_command_line():
    assert Options.__optional_keys__ == set(TREE_OPTION_NAMES)


def test_only_the_chunks_asked_for_are_read_and_damage_is_an_error(tmp_path):
    create_precomputed(tmp_path, (1 << 17,) * 3, "uint8")[:48, :16, :16] = 7
    os.truncate(tmp_path / "8_8_8/16-32_0-16_0-16", 9)
    with chunkfs.open(tmp_path) as tree:
        array = tree.array("s0")
        assert array[:96:32, 0, 0].tolist() == [7, 7, 0]
        with pytest.raises(chunkfs.SourceError, match="16-32_0-16_0-16"):
            array[:96, 0, 0]
    with pytest.raises(chunkfs.SourceError, match="nowhere"):
        chunkfs.open(tmp_path / "nowhere")


def test_a_pickled_array_works_in_another_process_and_folder(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    with chunkfs.open(source.name, crop="3:,:,:") as tree:
        data = pickle.dumps(tree.array("s0"))
    script = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer)[...], sys.stdout.buffer)"
    done = subprocess.run([sys.executable, "-c", script], input=data, cwd="/", capture_output=True, check=True)
    np.testing.assert_array_equal(pickle.loads(done.stdout), VOXELS[3:])


@pytest.mark.parametrize("read", ["array[16, 0, 0]", "tree.read_bytes('s0/2/0/0')[17]"])
def test_a_forked_child_does_not_use_the_connections_of_its_parent(source, read):
    script = f"""
import os, sys, chunkfs
with chunkfs.open(sys.argv[1], prefetch=False) as tree:
    array = tree.array("s0")
    array[0, 0, 0]
    input("ready\\n")
    if not os.fork():
        print({read} % 256, flush=True)
        os._exit(0)
    os.wait()
"""
    with faulty_server(source) as server:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", script, server.url], **pipes) as process:
            process.stdout.readline()
            inherited = server.connections
            assert int(process.communicate("\n", timeout=60)[0]) == VOXELS[16, 0, 0] % 256
        assert server.connections > inherited


def test_a_copy_refuses_a_source_that_has_changed_shape(tmp_path):
    with chunkfs.open(write_n5(tmp_path, VOXELS)) as tree:
        array = copy.deepcopy(tree.array())
    set_attributes(tmp_path, {"dimensions": [8, 8, 8]})
    with pytest.raises(chunkfs.SourceError, match="changed"):
        array[0]


def test_mounted_lasts_for_the_block(source):
    with chunkfs.mounted(source, block_size=16) as path:
        np.testing.assert_array_equal(read_n5(path / "s0"), VOXELS)
    assert not path.exists()


def test_the_examples_in_the_docs_run(source):
    page = (Path(__file__).parent.parent / "docs/api.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec("".join(examples).replace("/data/em", str(source)), names)
    assert names["mean"] == VOXELS.mean()
