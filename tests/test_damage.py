"""Damage to any file of any format is an error for the chunks it touches, and never zeros."""

import errno
import resource
import shutil
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkfs
from support.mounts import chunkfs_command, errno_of_reading, status_of
from support.n5 import set_attributes, write_n5
from support.precomputed import edit_info, sharding_spec, write_precomputed
from support.samples import FORMATS, SIDE, files_of, is_metadata
from support.voxels import noise

ARRAY = noise((3 * SIDE, 2 * SIDE, 3 * SIDE), "uint32")
CELLS = list(np.ndindex(3, 2, 3))


def true_voxels(cell):
    return ARRAY[tuple(slice(index * SIDE, (index + 1) * SIDE) for index in cell)].astype(">u4").tobytes("F")


def path_of(dataset, cell):
    return "/".join([dataset, *map(str, cell)]).lstrip("/")


@pytest.fixture(scope="module", params=FORMATS)
def sample(request, tmp_path_factory):
    format = FORMATS[request.param]
    return format.write(tmp_path_factory.mktemp("source") / "data", ARRAY), format.dataset


def copy_of(source, folder):
    return (shutil.copy if source.is_file() else shutil.copytree)(source, folder / "data") and folder / "data"


def outcomes(source, dataset):
    """Each cell's bytes, or its error. Fails the test if a cell is called absent."""
    try:
        tree = chunkfs.open(source)
    except chunkfs.SourceError as error:
        return dict.fromkeys(CELLS, error)
    with tree:
        if "chunkfs-error.txt" in tree.listdir(dataset.partition("/")[0]):
            return dict.fromkeys(CELLS, chunkfs.SourceError(tree.read_bytes(f"{dataset[:2]}/chunkfs-error.txt")))
        found = {}
        for cell in CELLS:
            try:
                found[cell] = tree.read_bytes(path_of(dataset, cell))[16:]
            except chunkfs.SourceError as error:
                found[cell] = error
        return found


@given(st.data(), st.sampled_from([0, 1, 15, 16, 17, 0.1, 0.5, 0.9, -1]))
def test_a_file_cut_short_gives_true_voxels_or_an_error_that_names_it(sample, tmp_path_factory, data, keep):
    source = copy_of(sample[0], tmp_path_factory.mktemp("cut"))
    victim = data.draw(st.sampled_from([path for path in files_of(source) if not is_metadata(path)]))
    content = victim.read_bytes()
    victim.write_bytes(content[: int(keep * len(content)) if isinstance(keep, float) else keep])
    for cell, outcome in outcomes(source, sample[1]).items():
        assert victim.name in str(outcome) if isinstance(outcome, Exception) else outcome == true_voxels(cell)


@given(st.data())
def test_a_flipped_bit_raises_nothing_but_our_own_errors(sample, tmp_path_factory, data):
    """Most formats have no checksum, so a flip can also change voxels or hide a chunk: see docs/semantics.md."""
    source = copy_of(sample[0], tmp_path_factory.mktemp("flip"))
    victim = data.draw(st.sampled_from([path for path in files_of(source) if not is_metadata(path)]))
    content = bytearray(victim.read_bytes())
    near_an_end = st.integers(-min(200, len(content)), min(200, len(content) - 1))  # where headers and indexes are
    content[data.draw(near_an_end | st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    victim.write_bytes(content)
    try:
        with chunkfs.open(source) as tree:
            array = tree.array(sample[1])
            corner = array[tuple(slice(24) for _ in array.shape)]
            assert corner.shape == tuple(min(24, size) for size in array.shape)
    except (chunkfs.ChunkfsError, FileNotFoundError) as error:
        assert str(error)  # noqa: PT017


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "blosc2"])  # that one is a single file
def test_an_emptied_file_fails_its_chunks_and_no_others(tmp_path, mount, name):
    source = FORMATS[name].write(tmp_path / "data", ARRAY)
    victim = next(path for path in files_of(source) if not is_metadata(path))
    victim.write_bytes(b"")
    root = mount(source)
    failed = 0
    for cell in CELLS * 2:
        path = root / path_of(FORMATS[name].dataset, cell)
        assert path.stat().st_size == 16 + 4 * SIDE**3
        assert path.name in [sibling.name for sibling in path.parent.iterdir()]
        try:
            assert path.read_bytes()[16:] == true_voxels(cell)
        except OSError as error:
            assert error.errno == errno.EIO  # noqa: PT017
            failed += 1
    assert 0 < failed < 2 * len(CELLS)
    assert status_of(root)["errors"] >= failed
    lines = [line for line in (root.parent / "log").read_text().splitlines() if " ERROR " in line]
    assert 1 <= len(lines) <= failed // 2
    assert all(str(victim) in line for line in lines)


def test_a_broken_link_is_not_an_absent_chunk(tmp_path, mount):
    source = write_n5(tmp_path / "data", ARRAY)
    (source / "0/0/0").unlink()
    (source / "0/0/0").symlink_to("annex/not-fetched")
    assert errno_of_reading(mount(source) / "0/0/0") == errno.EIO


def gzip_bomb():
    """4 GiB of zeros in 4 MB."""
    packer = zlib.compressobj(9, wbits=31)
    head = packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)
    return head + (packer.compress(bytes(1 << 20)) + packer.flush(zlib.Z_FULL_FLUSH)) * 4095


def a_chunk_that_is_a_bomb(path):
    chunk = write_n5(path, ARRAY) / "0/0/0"
    chunk.write_bytes(chunk.read_bytes()[:16] + gzip_bomb())
    return "0/0/0", "expands to more"


def an_index_that_is_a_bomb(path):
    write_precomputed(path, ARRAY, sharding=sharding_spec(minishard=0, shard=0))
    bomb = gzip_bomb()
    next(path.glob("*/0.shard")).write_bytes(np.array([0, len(bomb)], "<u8").tobytes() + bomb)
    return "s0/0/0/0", "expands to more"


def a_chunk_file_of_a_terabyte(path):
    with (write_n5(path, ARRAY) / "0/0/0").open("r+b") as file:
        file.truncate(1 << 40)
    return "0/0/0", "limit"


def a_declared_chunk_of_a_petabyte(path):
    set_attributes(write_n5(path, ARRAY), {"dimensions": [100_000] * 3, "blockSize": [100_000] * 3})
    return "0/0/0", "limit"


def a_shard_index_of_64_gibibytes(path):
    write_precomputed(path, ARRAY, sharding=sharding_spec(shard=0))
    edit_info(path, lambda info: info["scales"][0]["sharding"].update(minishard_bits=32))
    return "s0/0/0/0", "0.shard"


def metadata_of_a_terabyte(path):
    with (write_n5(path, ARRAY) / "attributes.json").open("r+b") as file:
        file.truncate(1 << 40)
    return "0/0/0", "limit"


def metadata_nested_without_end(path):
    (write_n5(path, ARRAY) / "attributes.json").write_text('{"a":' * 100_000)
    return "0/0/0", "nested"


@pytest.mark.parametrize(
    "spoil",
    [
        a_chunk_that_is_a_bomb,
        an_index_that_is_a_bomb,
        a_chunk_file_of_a_terabyte,
        a_declared_chunk_of_a_petabyte,
        a_shard_index_of_64_gibibytes,
        metadata_of_a_terabyte,
        metadata_nested_without_end,
    ],
)
def test_absurd_sizes_are_refused_under_a_memory_cap(tmp_path, spoil):
    path, cause = spoil(tmp_path / "data")
    cap = lambda: resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))  # noqa: E731
    done = chunkfs_command("cat", tmp_path / "data", path, check=False, preexec_fn=cap)
    assert done.returncode == 1
    assert cause in done.stderr
    assert "memory" not in done.stderr.replace(str(tmp_path), "")
