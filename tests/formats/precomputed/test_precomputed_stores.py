"""Skeletons, meshes and annotations."""

import gzip
import json
import struct

import pytest

import chunkfs
from chunkfs.errors import SourceError
from support.precomputed import sharding_spec, write_shards
from support.servers import faulty_server

VALUES = {0: b"zero", 7: b"", 10: b"\x1f\x8b\x08 is not gzip", 999: b"long" * 9000, 2**64 - 1: b"last"}
FILES = {str(key): value for key, value in VALUES.items()}


def write_store(folder, values=VALUES, sharding=None, **members):
    sharding = sharding or sharding_spec()
    write_shards(folder, values, sharding)
    (folder / "info").write_text(json.dumps({**members, "sharding": sharding}))
    return folder


def names(tree, path=""):
    return [name for name in tree.listdir(path) if name not in ("attributes.json", "info")]


def contents(tree, path=""):
    return {name: tree.read_bytes(f"{path}/{name}") for name in names(tree, path)}


@pytest.mark.parametrize("data", ["raw", "gzip"])
@pytest.mark.parametrize("members", [{}, {"@type": "neuroglancer_skeletons", "vertex_attributes": []}])
def test_each_key_is_a_file(tmp_path, data, members):
    with chunkfs.open(write_store(tmp_path, sharding=sharding_spec(data=data), **members)) as tree:
        assert list(contents(tree).items()) == list(FILES.items())
        assert json.loads(tree.read_bytes("info")) == members
        for name in ("8", "010", str(2**64), "0.shard"):
            with pytest.raises(FileNotFoundError):
                tree.read_bytes(name)


def test_sizes_are_exact_in_a_mount(tmp_path, mount):
    root = mount(write_store(tmp_path))
    assert {name: (root / name).stat().st_size for name in FILES} == {name: len(FILES[name]) for name in FILES}
    assert (root / "999").read_bytes() == FILES["999"]


def test_keys_are_listed_from_a_server_with_no_listing(tmp_path):
    with faulty_server(write_store(tmp_path)) as server, chunkfs.open(server.url) as tree:
        assert contents(tree) == FILES


def test_other_files_stay_beside_the_keys(tmp_path):
    (write_store(tmp_path) / "properties").mkdir()
    (tmp_path / "properties/info").write_text("{}")
    (tmp_path / "0-9_0-9_0-9.spatial.gz").write_bytes(gzip.compress(b"index"))
    with chunkfs.open(tmp_path) as tree:
        assert set(names(tree)) == {*FILES, "properties", "0-9_0-9_0-9.spatial"}
        assert tree.read_bytes("properties/info") == b"{}"
        assert tree.read_bytes("0-9_0-9_0-9.spatial") == b"index"


def test_a_damaged_shard_shows_in_the_listing_and_its_keys_fail(tmp_path):
    write_store(tmp_path, sharding=sharding_spec("identity", minishard=0))
    (tmp_path / "1.shard").write_bytes(b"")
    with chunkfs.open(tmp_path) as tree:
        assert names(tree) == ["1.shard", "0", "10"]
        assert tree.read_bytes("0") == b"zero"
        for name in ("7", "1.shard"):
            with pytest.raises(SourceError, match=r"1\.shard: .*incomplete copy"):
                tree.read_bytes(name)


def test_unsharded_files_under_a_sharded_info_are_not_absent(tmp_path):
    (write_store(tmp_path, {}) / "7").write_bytes(b"seven")
    with chunkfs.open(tmp_path) as tree, pytest.raises(SourceError, match="describes a sharded layout"):
        tree.read_bytes("7")


def test_an_index_bomb_is_refused_long_before_the_limit_on_indexes(tmp_path):
    bomb = gzip.compress(bytes(24 << 18), 1)
    write_store(tmp_path, sharding=sharding_spec(minishard=0, shard=0))
    (tmp_path / "0.shard").write_bytes(struct.pack("<QQ", 0, len(bomb)) + bomb)
    with chunkfs.open(tmp_path) as tree, pytest.raises(SourceError, match="expands to more"):
        tree.read_bytes("7")


def manifest(*levels):
    """For levels of detail with these fragment sizes."""
    head = bytes(24) + struct.pack("<I", len(levels)) + bytes(16 * len(levels))
    head += struct.pack(f"<{len(levels)}I", *map(len, levels))
    return head + b"".join(b"\7" * 12 * len(sizes) + struct.pack(f"<{len(sizes)}I", *sizes) for sizes in levels)


def write_meshes(folder, meshes, encoding):
    """tensorstore cannot leave room for fragments between values, so this one shard is put together here."""
    data, rows, last = b"", [], 0
    for key, (fragments, description) in meshes.items():
        stored = gzip.compress(description) if encoding == "gzip" else description
        data += fragments + stored
        rows.append((key - last, len(fragments), len(stored)))
        last = key
    index = b"".join(struct.pack(f"<{len(rows)}Q", *column) for column in zip(*rows, strict=True))
    (folder / "0.shard").write_bytes(struct.pack("<QQ", len(data), len(data) + len(index)) + data + index)
    sharding = sharding_spec(minishard=0, shard=0, index="raw", data=encoding)
    (folder / "info").write_text(json.dumps({"@type": "neuroglancer_multilod_draco", "sharding": sharding}))
    return folder


@pytest.mark.parametrize("encoding", ["raw", "gzip"])
def test_a_mesh_is_a_manifest_and_its_fragments(tmp_path, encoding):
    first, second = manifest([3, 4], [], [2]), manifest([5])
    with chunkfs.open(write_meshes(tmp_path, {5: (b"aaabbbbcc", first), 12: (b"ddddd", second)}, encoding)) as tree:
        assert contents(tree) == {"5": b"aaabbbbcc", "5.index": first, "12": b"ddddd", "12.index": second}


@pytest.mark.parametrize(("description", "message"), [(manifest([4]), "more than precede"), (bytes(40), "do not fit")])
def test_fragments_fail_if_their_manifest_is_wrong(tmp_path, description, message):
    write_meshes(tmp_path, {5: (b"abc", description)}, "raw")
    with chunkfs.open(tmp_path) as tree, pytest.raises(SourceError, match=message):
        tree.read_bytes("5")


def test_annotations_are_shown_unsharded(tmp_path):
    sharding = sharding_spec()
    write_shards(tmp_path / "by_id", VALUES, sharding)
    write_shards(tmp_path / "related/pre", {3: b"three"}, sharding)
    write_shards(tmp_path / "spatial1", {4: b"left", 7: b"corner"}, sharding)
    (tmp_path / "spatial0").mkdir()
    (tmp_path / "spatial0/0_0_0.gz").write_bytes(gzip.compress(b"all"))
    info = {
        "@type": "neuroglancer_annotations_v1",
        "by_id": {"key": "by_id", "sharding": sharding},
        "relationships": [{"id": "pre", "key": "related/pre", "sharding": sharding}],
        "spatial": [
            {"key": "spatial0", "grid_shape": [1, 1, 1]},
            {"key": "spatial1", "grid_shape": [4, 2, 1], "sharding": sharding},
        ],
    }
    (tmp_path / "info").write_text(json.dumps(info))
    with chunkfs.open(tmp_path) as tree:
        assert b"sharding" not in tree.read_bytes("info")
        assert contents(tree, "by_id") == FILES
        assert contents(tree, json.loads(tree.read_bytes("info"))["relationships"][0]["key"]) == {"3": b"three"}
        assert contents(tree, "spatial0") == {"0_0_0": b"all"}
        assert contents(tree, "spatial1") == {"2_0_0": b"left", "3_1_0": b"corner"}
        for name in ("6_0_0", "2_0", "2_0_0_x", "4"):
            with pytest.raises(FileNotFoundError):
                tree.read_bytes(f"spatial1/{name}")
    with chunkfs.open(tmp_path / "by_id") as tree:
        assert contents(tree) == FILES
