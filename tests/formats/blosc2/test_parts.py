"""Reading part of a frame's decoded bytes, as tensors, indexes and embedded members need."""

import blosc2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from chunkfs.codecs.blosc2 import decompress_part, parse_header
from support.frames import patch, write_b2nd
from support.readers import read_tree
from support.voxels import labels, noise


@given(
    st.data(), st.integers(300, 9000), st.sampled_from([1, 4, 8]), st.sampled_from(blosc2.SplitMode), st.integers(0, 9)
)
def test_blocks_decode_without_the_rest_of_their_chunk(data, size, typesize, splitmode, clevel):
    content = labels([size], "uint8", side=37).tobytes()
    chunk = blosc2.compress2(content, typesize=typesize, blocksize=512, splitmode=splitmode, clevel=clevel, nthreads=2)
    header = parse_header(chunk)
    edges = [*range(0, size, 512), size]
    start, stop = sorted(data.draw(st.lists(st.sampled_from(edges), min_size=2, max_size=2, unique=True)))
    assert decompress_part(header, lambda a, b: chunk[a:b], start, stop, typesize) == content[start:stop]


@pytest.mark.parametrize("value", [np.nan, 1.5])
def test_a_tensor_made_of_runs(tmp_path, open_tree, value):
    frame = blosc2.SChunk(1_200_000, urlpath=str(tmp_path / "a"), cparams={"typesize": 4})
    run = (blosc2.SpecialValue.NAN,) if np.isnan(value) else (blosc2.SpecialValue.VALUE, np.float32(value).tobytes())
    frame.fill_special(900_000, *run)
    frame.vlmeta["__pack_tensor__"] = ("numpy", (900, 1000), "<f4")
    np.testing.assert_array_equal(read_tree(open_tree(tmp_path / "a"), "s0"), np.full((1000, 900), value, "f4"))


def test_members_embedded_in_an_array_with_padded_chunks(tmp_path, open_tree):
    voxels = noise((20, 30))
    member = write_b2nd(tmp_path / "member", voxels, chunk=(10, 10)).read_bytes()
    table = {"estore_metadata": {"embed_map": {"/a": {"offset": 7, "length": len(member)}}}}
    path = write_b2nd(tmp_path / "a", np.frombuffer(bytes(7) + member, "u1"), chunk=[100], block=[64], vlmeta=table)
    np.testing.assert_array_equal(read_tree(open_tree(path), "a/s0"), voxels)


def test_the_size_of_the_chunks_can_vouch_for_a_dtype_against_the_typesize(tmp_path, open_tree):
    voxels = noise((9, 7), "int32")
    path = write_b2nd(tmp_path / "a", voxels, chunk=(5, 4))
    patch(path, 0x30, (1).to_bytes(4, "big"))
    np.testing.assert_array_equal(read_tree(open_tree(path), "s0"), voxels, strict=True)


def test_a_cell_of_a_tensor_names_the_chunks_under_it(tmp_path, node_of):
    blosc2.save_tensor(np.ones((3, 1024, 1024), "uint8"), str(tmp_path / "a"), chunksize=500_000)
    facts = node_of(tmp_path / "a").levels[0].volume.describe((0, 0, 1))
    assert (facts["first chunk number"], facts["last chunk number"]) == (4, 6)


def test_a_chunk_in_a_zip_can_be_found_from_its_description(tmp_path, node_of):
    with blosc2.DictStore(str(tmp_path / "a.b2z"), mode="w", threshold=0) as store:
        store["/a"] = np.arange(1000)
    facts = node_of(tmp_path / "a.b2z").child("a").open().levels[0].volume.describe((0,))
    start, stop = map(int, facts["stored bytes"].split(" to "))
    member = (tmp_path / "a.b2z").read_bytes()[facts["offset of the member in the zip"] :]
    assert blosc2.decompress2(member[start:stop]) == np.arange(1000).tobytes()
