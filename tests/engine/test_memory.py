"""The bounds of docs/semantics.md, as the peak resident size of a real daemon."""

import hashlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import chunkfs
from chunkfs.engine.budget import Budget, Held
from support.mounts import status_of
from support.n5 import set_attributes, write_n5
from support.precomputed import create_precomputed, sharding_spec, write_precomputed
from support.voxels import noise
from support.zarrs import write_zarr

MIB = 1 << 20


def peak_mib(root):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{status_of(root)['pid']}/status").read_text())[1]) >> 10


def test_looking_at_the_chunks_of_a_half_copied_shard_keeps_no_memory(tmp_path, mount):
    sharding = sharding_spec("identity", minishard=0, shard=0, index="raw", data="raw")
    write_precomputed(tmp_path, noise((64, 64, 64)) | 1, chunk=(2, 2, 2), sharding=sharding)
    shard = next(tmp_path.glob("*/0.shard"))
    with shard.open("r+b") as file:  # the index is there, and large, but fails its checks
        file.seek(-400_000, os.SEEK_END)
        file.write(bytes(400_000))
    root = mount(tmp_path, "--cache-size", "64M")
    assert all((root / f"s0/0/{y}/{z}").is_file() for y, z in np.ndindex(20, 32))
    with pytest.raises(OSError, match="Input/output"):
        (root / "s0/0/0/0").read_bytes()
    assert peak_mib(root) < 160


@pytest.mark.parametrize("flags", [(), ("--block-size", 64)])
def test_readers_of_different_huge_chunks_take_turns(tmp_path, mount, flags):
    chunk = np.ones((512, 512, 128), "uint16")  # 64 MiB, in the other byte order than the tree's
    source = write_zarr(tmp_path, chunk, chunk=chunk.shape, version=2)
    metadata = (source / ".zarray").read_text()
    (source / ".zarray").write_text(re.sub(r'("shape": \[\s*)128', r"\g<1>1024", metadata))
    for index in range(1, 8):
        os.link(source / "0.0.0", source / f"{index}.0.0")
    root = mount(source, "--threads", 2, "--cache-size", "64M", *flags)

    def read(index):
        with (root / f"0/0/{index * (2 if flags else 1)}").open("rb") as file:
            return hashlib.file_digest(file, "md5").digest() if flags or index < 2 else file.read(18)[-2:]

    with ThreadPoolExecutor(8) as pool:  # all at once, their chunks alone would take 512 MiB
        assert len(set(pool.map(read, range(8)))) == (1 if flags else 2)
    assert peak_mib(root) < 450


def test_a_deep_computed_level_holds_little_of_what_is_below_it(tmp_path, mount):
    source = write_n5(tmp_path, np.full((128, 128, 128), 7, "u1"), chunk=128, compression="raw")
    set_attributes(source, {"dimensions": [2048, 2048, 1024]})  # 4 GiB, so that even s1 is twice the limit
    for x, y, z in list(np.ndindex(16, 16, 8))[1:]:
        (source / f"{x}/{y}").mkdir(parents=True, exist_ok=True)
        os.link(source / "0/0/0", source / f"{x}/{y}/{z}")
    root = mount(source, "--levels", 5, "--downsample", "nearest", "--threads", 2, "--cache-size", "64M")
    assert (root / "s4/0/0/0").read_bytes()[16:] == b"\7" * (128 * 128 * 64)
    assert peak_mib(root) < 256


def test_work_waits_for_room_and_small_work_passes_a_large_one():
    budget, entered = Budget(10 * MIB), threading.Event()

    def second():
        with budget.take(6 * MIB):
            entered.set()

    with ThreadPoolExecutor(1) as pool, budget.take(100 * MIB):
        with budget.take(6 * MIB):
            waiting = pool.submit(second)
            assert budget.take_if_spare(5 * MIB) is None
            assert not entered.is_set()
        waiting.result(timeout=20)


def test_a_chunk_that_nobody_reads_gives_way():
    budget = Budget(10 * MIB)
    held = Held(budget)
    assert held.get(lambda: 9 * MIB, lambda: [bytes(8 * MIB)]) is held.get(lambda: 9 * MIB, list)
    with budget.take(6 * MIB):
        assert held.get(lambda: 0, list) == []


def test_a_chunk_that_is_released_just_as_it_is_made_gives_its_room_back(monkeypatch):
    budget = Budget(10 * MIB)
    held = Held(budget)
    monkeypatch.setattr(budget, "shrink", lambda *given, shrink=budget.shrink: (held.release(), shrink(*given)))
    held.get(lambda: 2 * MIB, lambda: [bytes(2 * MIB)])
    assert budget.take_if_spare(10 * MIB)


def test_of_many_small_chunks_that_are_left_open_only_the_latest_are_held():
    budget = Budget(10 * MIB)
    helds = [Held(budget) for _ in range(1000)]
    for held in helds:
        held.get(lambda: MIB, lambda: [b"held"])
    assert [held.get(lambda: MIB, list) for held in (helds[-1], helds[-100], helds[0])] == [[b"held"], [], []]


def test_listing_a_regridded_unsharded_volume_walks_its_folder_once(tmp_path, monkeypatch):
    volume = create_precomputed(tmp_path, (400, 400, 2000), "uint8", chunk=(4, 4, 4))
    volume[::50, ::50, 1000] = 1
    listings, scandir = [], os.scandir
    with chunkfs.open(tmp_path, block_size=50) as tree:
        monkeypatch.setattr(os, "scandir", lambda path: listings.append(path) or scandir(path))
        assert all("20" in tree.listdir(f"s0/{x}/{y}") for x, y in np.ndindex(8, 8))
    assert len(listings) <= 2
