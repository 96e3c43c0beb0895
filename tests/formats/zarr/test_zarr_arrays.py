"""Arrays from zarr-python and tensorstore, read through the tree."""

import itertools
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import chunkfs
from support.readers import attributes_of, read_n5, read_tree
from support.voxels import noise
from support.zarrs import (
    BIG,
    LITTLE,
    codec,
    edited,
    sharding,
    write_chain,
    write_group,
    write_with_tensorstore,
    write_zarr,
)

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

VOXELS = noise((11, 7, 5), "uint16")
CHUNK = (6, 4, 3)


def read(source, path="", **options):
    with chunkfs.open(source, **options) as tree:
        return read_tree(tree, path)


def as_zarr_reads_it(path):
    return zarr.open_array(str(path), mode="r")[...].T


@pytest.mark.parametrize(("order", "endian", "separator"), list(itertools.product("CF", "<>", "./")))
def test_version_2_in_any_order_and_with_either_separator(tmp_path, order, endian, separator):
    metadata = {"chunks": [3, 4, 6], "order": order, "dtype": f"{endian}u2", "dimension_separator": separator}
    write_with_tensorstore(tmp_path, VOXELS, metadata, version=2)
    np.testing.assert_array_equal(read(tmp_path), VOXELS, strict=True)


@pytest.mark.parametrize(("name", "separator"), list(itertools.product(["default", "v2"], "./")))
def test_version_3_with_any_key_encoding(tmp_path, name, separator):
    write_chain(tmp_path, VOXELS, (3, 4, 6), [LITTLE], chunk_key_encoding=codec(name, separator=separator))
    np.testing.assert_array_equal(read(tmp_path), VOXELS)


@pytest.mark.parametrize(
    "compressor",
    [
        None,
        numcodecs.Blosc("lz4", shuffle=1),
        numcodecs.Blosc("zstd", shuffle=2),
        numcodecs.BZ2(),
        numcodecs.GZip(),
        numcodecs.LZ4(),
        numcodecs.LZMA(preset=0),
        numcodecs.LZMA(format=2, preset=0),
        numcodecs.Zlib(),
        numcodecs.Zstd(checksum=True),
    ],
    ids=str,
)
def test_compressors_under_their_names_in_both_versions(tmp_path, compressor):
    write_zarr(tmp_path / "2", VOXELS, chunk=CHUNK, version=2, compressors=compressor)
    write_zarr(tmp_path / "3", VOXELS, chunk=CHUNK, compressors=compressor and [as_version_3(compressor)])
    for version in "23":
        np.testing.assert_array_equal(read(tmp_path, version), VOXELS)


def as_version_3(numcodec):
    configuration = numcodec.get_config()
    return {"name": f"numcodecs.{configuration.pop('id')}", "configuration": configuration}


SMOOTH = (np.arange(11 * 7 * 5).reshape(11, 7, 5) * 0.37 + 1000).astype("f8")
FILTERED = [
    (numcodecs.Delta("<u2"), VOXELS),
    (numcodecs.Delta("<i4", astype="<i2"), SMOOTH.astype("i4")),
    (numcodecs.FixedScaleOffset(1000, 10, "<f8", astype="<u2"), SMOOTH),
    (numcodecs.Quantize(1, "<f8"), SMOOTH),
    (numcodecs.BitRound(12), SMOOTH.astype("f4")),
    (numcodecs.AsType("<f4", "<f8"), SMOOTH),
    (numcodecs.PackBits(), VOXELS > 30000),
]
BYTE_CODECS = [
    numcodecs.Shuffle(2),
    numcodecs.CRC32(),
    numcodecs.CRC32(location="end"),
    numcodecs.Adler32(),
    numcodecs.Fletcher32(),
    numcodecs.CRC32C(location="start"),
]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("numcodec", "voxels"), FILTERED, ids=[str(each) for each, _ in FILTERED])
def test_filters_give_what_zarr_python_reads(tmp_path, version, numcodec, voxels):
    filters = [numcodec if version == 2 else as_version_3(numcodec)]
    write_zarr(tmp_path, voxels, chunk=(5, 3, 3), version=version, filters=filters)
    np.testing.assert_array_equal(read(tmp_path), as_zarr_reads_it(tmp_path))


@pytest.mark.parametrize("numcodec", BYTE_CODECS, ids=str)
def test_shuffle_and_checksums(tmp_path, numcodec):
    write_zarr(tmp_path / "2", VOXELS, chunk=CHUNK, version=2, filters=[numcodec])
    write_zarr(tmp_path / "3", VOXELS, chunk=CHUNK, compressors=[as_version_3(numcodec), codec("gzip", level=1)])
    for version in "23":
        np.testing.assert_array_equal(read(tmp_path, version), VOXELS)


@st.composite
def chains(draw, shape, depth=0):
    """Any codecs that tensorstore writes, for chunks of this shape."""
    codecs = []
    for order in draw(st.lists(st.permutations(range(len(shape))), max_size=2)):
        codecs.append(codec("transpose", order=order))
        shape = [shape[axis] for axis in order]
    if depth < 2 and draw(st.booleans()):
        inner = [draw(st.sampled_from([step for step in range(1, size + 1) if size % step == 0])) for size in shape]
        index = [codec("transpose", order=draw(st.permutations(range(len(shape) + 1))))] * draw(st.integers(0, 1))
        index += [draw(st.sampled_from([LITTLE, BIG]))] + ["crc32c"] * draw(st.integers(0, 1))
        return [
            *codecs,
            sharding(inner, draw(chains(inner, depth + 1)), index, draw(st.sampled_from(["start", "end"]))),
        ]
    steps = draw(st.lists(st.sampled_from(["gzip", "zstd", "blosc", "crc32c"]), max_size=2))
    return [*codecs, draw(st.sampled_from([LITTLE, BIG])), *map(codec, steps)]


@given(data=st.data())
def test_any_chain_of_transposes_shards_and_compressors(tmp_path_factory, data):
    chunk = data.draw(st.lists(st.sampled_from([4, 6, 2, 1]), min_size=1, max_size=4))
    shape = [data.draw(st.integers(step, step + 2)) for step in reversed(chunk)]
    fill = data.draw(st.sampled_from([0, -7]))
    voxels = noise(shape, "int32")
    voxels[: shape[0] // 2] = fill
    path = write_chain(tmp_path_factory.mktemp("chain"), voxels, chunk, data.draw(chains(chunk)), fill_value=fill)
    np.testing.assert_array_equal(read(path), voxels)


def test_a_transpose_before_sharding_turns_the_inner_chunk_and_the_index(tmp_path):
    write_chain(tmp_path, VOXELS, (4, 6, 10), [codec("transpose", order=[1, 2, 0]), sharding((3, 2, 1))])
    with chunkfs.open(tmp_path) as tree:
        assert attributes_of(tree)["blockSize"] == [2, 3, 1]
        np.testing.assert_array_equal(read_tree(tree, ""), VOXELS)


def test_shards_within_shards(tmp_path):
    voxels = VOXELS.copy()
    voxels[:2] = 9
    write_chain(tmp_path, voxels, (4, 4, 8), [sharding((2, 4, 4), [sharding((1, 2, 2))])], fill_value=9)
    np.testing.assert_array_equal(read(tmp_path), voxels)


def test_a_shard_that_is_compressed_whole_is_one_chunk(tmp_path):
    voxels = VOXELS.copy()
    voxels[:2] = 9
    write_zarr(
        tmp_path, voxels, chunk=(4, 4, 2), fill=9, serializer=sharding((1, 2, 2)), compressors=[codec("gzip", level=1)]
    )
    with chunkfs.open(tmp_path) as tree:
        assert attributes_of(tree)["blockSize"] == [4, 4, 2]
        np.testing.assert_array_equal(read_tree(tree, ""), voxels)


@pytest.mark.parametrize("layout", [{"version": 2}, {"version": 3}, {"shard": (4, 4, 4)}], ids=str)
def test_only_stored_chunks_exist(tmp_path, layout):
    voxels = np.zeros((8, 4, 12), "uint8")
    voxels[2, 0, [1, 10]] = 1
    with chunkfs.open(write_zarr(tmp_path, voxels, chunk=2, **layout)) as tree:
        assert tree.listdir("1/0") == ["0", "5"]
        for absent in ("1/0/1", "3/1/3"):
            with pytest.raises(FileNotFoundError):
                tree.read_bytes(absent)


@pytest.mark.parametrize(("written", "stated"), [("/", None), ("/", "."), (".", "/")])
def test_chunks_are_found_under_the_separator_that_the_metadata_does_not_state(tmp_path, written, stated):
    write_zarr(tmp_path, VOXELS, chunk=CHUNK, version=2, chunk_key_encoding={"name": "v2", "separator": written})
    with edited(tmp_path / ".zarray") as metadata:
        metadata["dimension_separator"] = stated
    np.testing.assert_array_equal(read(tmp_path), VOXELS)


def test_the_stated_separator_wins(tmp_path):
    write_zarr(
        tmp_path / "old", VOXELS + 1, chunk=CHUNK, version=2, chunk_key_encoding={"name": "v2", "separator": "/"}
    )
    write_zarr(tmp_path / "new", VOXELS, chunk=CHUNK, version=2)
    shutil.copytree(tmp_path / "new", tmp_path / "old", dirs_exist_ok=True)
    np.testing.assert_array_equal(read(tmp_path / "old"), VOXELS)


@pytest.mark.parametrize("version", [2, 3])
def test_an_array_with_no_axes_has_length_1(tmp_path, version):
    write_zarr(tmp_path, np.array(41, "int16"), chunk=(), version=version)
    assert read(tmp_path).tolist() == [41]


def test_a_sharded_array_with_no_axes(tmp_path):
    write_chain(tmp_path, np.array(41, "int16"), (), [sharding(())])
    assert read(tmp_path).tolist() == [41]


@pytest.mark.parametrize("version", [2, 3])
def test_an_empty_array_has_no_chunks(tmp_path, version):
    with chunkfs.open(write_zarr(tmp_path, np.zeros((0, 5), "uint8"), chunk=2, version=version, fill=3)) as tree:
        assert attributes_of(tree)["dimensions"] == [0, 5]
        assert tree.listdir() == ["attributes.json"]


@pytest.mark.parametrize("version", [2, 3])
def test_groups_keep_their_paths_and_hide_their_metadata(tmp_path, version):
    write_group(tmp_path, version=version)
    write_group(tmp_path / "a", version=version)
    write_zarr(tmp_path / "a/raw", VOXELS, chunk=CHUNK, version=version)
    (tmp_path / "a/notes.txt").write_text("hello")
    with chunkfs.open(tmp_path) as tree:
        assert sorted(tree.listdir("a")) == ["attributes.json", "notes.txt", "raw"]
        assert tree.read_bytes("a/notes.txt") == b"hello"
        assert attributes_of(tree, "a/raw")["chunkfs"]["format"] == f"zarr{version}"
        np.testing.assert_array_equal(read_tree(tree, "a/raw"), VOXELS)


@pytest.mark.parametrize("version", [2, 3])
def test_attributes_are_kept_where_n5_readers_do_not_act_on_them(tmp_path, version):
    attributes = {"dimensions": [1], "dataType": "uint8", "resolution": [40, 4, 5], "offset": [0, 1, 2]}
    write_group(tmp_path / "group", attributes, version=version)
    write_zarr(tmp_path / "array", VOXELS, chunk=CHUNK, version=version, attributes=attributes)
    with chunkfs.open(tmp_path) as tree:
        group, array = attributes_of(tree, "group"), attributes_of(tree, "array")
    assert group["chunkfs"]["attributes"] == array["chunkfs"]["attributes"] == attributes
    assert not set(attributes) & set(group)
    assert array["dimensions"] == [11, 7, 5]
    assert not {"resolution", "offset"} & set(array)


def test_attributes_saved_as_null_are_none(tmp_path):
    (write_zarr(tmp_path, VOXELS, chunk=CHUNK, version=2) / ".zattrs").write_text("null\n")
    np.testing.assert_array_equal(read(tmp_path), VOXELS)


@pytest.mark.parametrize("naming", [{"axes": "uvw"}, {"version": 2, "attributes": {"_ARRAY_DIMENSIONS": list("wvu")}}])
def test_axis_names_are_reversed_with_the_axes(tmp_path, naming):
    with chunkfs.open(write_zarr(tmp_path, VOXELS, chunk=CHUNK, **naming)) as tree:
        assert attributes_of(tree)["axes"] == ["u", "v", "w"]


def test_a_plain_array_keeps_its_channel_axis(tmp_path):
    write_zarr(tmp_path, VOXELS, chunk=CHUNK, axes="cyx")
    np.testing.assert_array_equal(read(tmp_path), VOXELS)


def test_a_mounted_sharded_array_reads_in_tensorstore(tmp_path, mount):
    write_zarr(tmp_path / "raw", VOXELS, chunk=(3, 2, 3), shard=CHUNK)
    np.testing.assert_array_equal(read_n5(mount(tmp_path) / "raw"), VOXELS)
