import os
import resource
import shutil
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import chunkfs
from chunkfs.disk_cache import DiskCache
from support.commands import invoke
from support.disk_caches import bytes_in, entries_in
from support.mounts import chunkfs_command
from support.precomputed import write_precomputed
from support.voxels import noise

VOXELS = noise((16, 16, 16), "uint8")


def test_an_entry_outlives_its_writer_and_is_private(folder):
    before = os.umask(0)
    try:
        DiskCache(str(folder), 1 << 20).put("a secret name", memoryview(VOXELS.T))
    finally:
        os.umask(before)
    cache = DiskCache(str(folder), 1 << 20)
    assert (cache.get("a secret name"), cache.get("another")) == (VOXELS.T.tobytes(), None)
    for path in (folder, *folder.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
        assert b"secret" not in bytes(path.relative_to(folder)) + (path.read_bytes() if path.is_file() else b"")


DAMAGE = {
    "emptied": lambda data, other: b"",
    "torn": lambda data, other: data[:-1],
    "longer": lambda data, other: data + b"\0",
    "zeroed": lambda data, other: bytes(len(data)),
    "flipped": lambda data, other: data[:50] + bytes([data[50] ^ 1]) + data[51:],
    "misplaced": lambda data, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_a_miss_and_is_made_again(folder, damage):
    cache = DiskCache(str(folder), 1 << 20)
    cache.put("a", b"a" * 100)
    cache.put("b", b"b" * 100)
    contents = [path.read_bytes() for path in entries_in(folder)]
    for path, data, other in zip(entries_in(folder), contents, contents[::-1], strict=True):
        path.write_bytes(DAMAGE[damage](data, other))
    assert (cache.get("a"), cache.get("b")) == (None, None)
    cache.put("a", b"a" * 100)
    assert cache.get("a") == b"a" * 100


def test_the_least_recently_used_go_first(folder):
    cache = DiskCache(str(folder), 1 << 20)
    for number in range(200):
        cache.put(str(number), bytes(16_000))
        assert cache.get("0") is not None
        assert 16_000 < bytes_in(folder) <= 1 << 20
    assert all(str(number) in cache for number in range(170, 200))
    assert not any(str(number) in cache for number in range(1, 120))


def test_writing_seldom_lists_the_entries(folder, monkeypatch):
    cache, listed, listdir = DiskCache(str(folder), 8 << 20), [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    for number in range(3000):  # half as much again as it holds
        cache.put(str(number), b"")
    assert 0 < listed.count(f"{folder}/chunkfs-cache-v1/") < 20


def test_short_runs_add_up(folder):
    for number in range(100):
        DiskCache(str(folder), 1 << 20).put(str(number), bytes(60_000))
    assert 1 << 19 < bytes_in(folder) <= (1 << 20) + 60_016  # a count may miss the entry that is being written


WORKER = """
import random, sys
from chunkfs.disk_cache import DiskCache
cache, hits = DiskCache(sys.argv[1], 2 << 20), 0
for number in random.Random(sys.argv[2]).choices(range(250), k=500):
    expected = bytes([number]) * (20_000 + number)
    if (data := cache.get(str(number))) is None:
        cache.put(str(number), expected)
    assert data in (None, expected)
    hits += data is not None
assert hits and cache.failure is None, cache.failure
"""


def test_several_processes_share_it_and_keep_to_its_size(folder):
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, folder, str(seed)]) for seed in range(4)]
    assert [worker.wait(100) for worker in workers] == [0] * 4
    assert 1 << 19 < bytes_in(folder) <= (2 << 20) + 4 * 20_266  # a count may miss the entry that each is writing


def test_what_a_killed_writer_leaves_is_cleaned_up(folder):
    script = """
import os, sys
from chunkfs.disk_cache import DiskCache
cache = DiskCache(sys.argv[1], 1 << 30)
cache.put("whole", b"1")
os.replace = lambda *paths: os.kill(os.getpid(), 9)
cache.put("torn", b"2")
"""
    assert subprocess.run([sys.executable, "-c", script, folder]).returncode == -signal.SIGKILL
    (left,) = folder.glob("*/tmp/*")
    old, recent = left.with_name("a" * 40), left.with_name("b" * 40)  # as from other machines
    old.touch()
    os.utime(old, (1, 1))
    recent.touch()
    cache = DiskCache(str(folder), 1 << 30)
    assert (cache.get("whole"), cache.get("torn")) == (b"1", None)
    assert list(left.parent.iterdir()) == [recent]


def test_it_may_be_deleted_while_in_use(folder, caplog):
    cache = DiskCache(str(folder), 1 << 20)
    for delete in (shutil.rmtree, lambda path: invoke("cache", "clear", path)):
        cache.put("a", b"1")
        delete(folder)
        assert cache.get("a") is None
        cache.put("b", b"2")
        assert cache.get("b") == b"2"
    assert not caplog.records


def test_a_full_disk_costs_one_warning(tmp_path, faulty, folder, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # under the limit, Python would leave half a .pyc for others
    voxels = noise((64, 32, 32), "uint8")
    write_precomputed(tmp_path, voxels, chunk=(32, 32, 32))

    def fill_the_disk():  # a write then fails halfway, as on a full one
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    arguments = (faulty.url, "--levels", "2", "--disk-cache", folder)
    done = chunkfs_command("cat", *arguments, "s1/0/0/0", preexec_fn=fill_the_disk, text=False)
    assert done.stdout == invoke("cat", faulty.url, "--levels", "2", "s1/0/0/0").data
    assert len(done.stderr.splitlines()) == 1
    assert b"warning: cannot write to the disk cache" in done.stderr
    assert not list(folder.glob("*/tmp/*"))
    assert chunkfs_command("cache", "fill", *arguments, preexec_fn=fill_the_disk, check=False).returncode == 1


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, faulty, folder, caplog):
    write_precomputed(tmp_path, VOXELS, chunk=(8, 8, 8))
    folder.touch()
    with chunkfs.open(faulty.url, disk_cache=folder / "below a file") as tree:
        np.testing.assert_array_equal(tree.array("s0"), VOXELS)
    assert len(caplog.records) == 1


def test_another_users_folder_is_refused(tmp_path, folder, monkeypatch):
    DiskCache(str(folder), 1 << 20).put("a", b"1")
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(chunkfs.OptionError, match="belongs to another user"):
        chunkfs.open(write_precomputed(tmp_path, VOXELS), disk_cache=folder)
    assert "belongs to another user" in invoke("cache", "clear", folder, code=2).err
    assert entries_in(folder)


def test_it_is_refused_inside_a_source_or_the_mount_point(tmp_path):
    source, other = (write_precomputed(tmp_path / name, VOXELS) for name in ("em", "other"))
    (tmp_path / "link").symlink_to(source / "8_8_8")
    for given, inside in [(source, "em"), (source, "link/new"), (source / "info", "em/new"), (source, "other/a/b")]:
        with pytest.raises(chunkfs.OptionError, match="inside the source"):
            chunkfs.open(given, add={"more": other}, disk_cache=tmp_path / inside)
    with (
        pytest.raises(chunkfs.ChunkfsError, match="inside the mount point"),
        chunkfs.mounted(source, tmp_path / "mount", disk_cache=tmp_path / "mount/new"),
    ):
        pass
    assert not [path for path in tmp_path.rglob("*") if path.name in ("new", "a", "chunkfs-cache-v1")]


def test_clear_deletes_only_what_is_ours(folder, tmp_path):
    cache = DiskCache(str(folder), 1 << 20)
    for key in "abc":
        cache.put(key, bytes(100_000))
    assert "3 entries (0.3 MiB)" in invoke("cache", "info", folder).out
    ours, like_an_entry = folder / "chunkfs-cache-v1", "00" * 20
    others = [folder / "notes", folder / like_an_entry, entries_in(folder)[0].with_name("notes"), ours / "tmp/notes"]
    for path in (*others, tmp_path / like_an_entry):
        path.write_text("mine")
    (ours / "00").symlink_to(tmp_path)
    assert "Deleted 3 entries" in invoke("cache", "clear", folder).out
    assert {path for path in folder.rglob("*") if path.is_file()} == set(others)
    assert (tmp_path / like_an_entry).exists()


def test_info_and_clear_create_nothing(tmp_path):
    for command in ("info", "clear"):
        assert "0 entries" in invoke("cache", command, tmp_path).out
        assert "no such folder" in invoke("cache", command, tmp_path / "absent", code=1).err
    assert not list(tmp_path.iterdir())
