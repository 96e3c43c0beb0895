import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from chunkfs.mount.fuse.files import OpenFiles
from chunkfs.mount.table import mount_at
from chunkfs.options import TreeSpec
from chunkfs.tree import PathTree
from support.mounts import eventually, is_mounted, status_of, unmount
from support.n5 import write_n5
from support.precomputed import sharding_spec, write_precomputed
from support.servers import faulty_server
from support.voxels import noise


@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_threads_join_until_every_slow_read_has_one_and_others_are_still_answered(tmp_path, mount, libfuse):
    array, stalls = noise(60) | 1, 40
    write_n5(tmp_path, array, chunk=1)
    arrived = threading.Semaphore(0)

    def stall_the_first_chunks(exchange):
        if exchange.method == "GET" and exchange.path[1:] in map(str, range(stalls)):
            arrived.release()
            server.released.wait()

    with faulty_server(tmp_path) as server, ThreadPoolExecutor(stalls) as pool:
        root = mount(server.url, "--libfuse", libfuse, "--no-prefetch")
        assert all((root / str(index)).exists() for index in range(stalls))
        server.fault = stall_the_first_chunks
        try:
            slow = [pool.submit((root / str(index)).read_bytes) for index in range(stalls)]
            assert all(arrived.acquire(timeout=20) for _ in slow)
            assert [(root / str(index)).read_bytes()[-1] for index in range(stalls, 60)] == array[stalls:].tolist()
            assert not any(read.done() for read in slow)
        finally:
            server.released.set()
        assert [read.result()[-1] for read in slow] == array[:stalls].tolist()


@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_names_in_one_folder_are_looked_up_at_the_same_time(tmp_path, mount, libfuse):
    write_n5(tmp_path, noise(16) | 1, chunk=1)
    together = threading.Barrier(8, timeout=20)

    def answer_only_when_all_have_asked(exchange):
        if exchange.path[1:].isdigit() and not server.released.is_set():
            together.wait()
            server.released.set()

    with faulty_server(tmp_path) as server, ThreadPoolExecutor(8) as pool:
        root = mount(server.url, "--libfuse", libfuse, "--no-prefetch")
        server.fault = answer_only_when_all_have_asked
        assert all(pool.map(Path.exists, [root / str(index) for index in range(8, 16)]))
        assert not together.broken


@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_a_stalled_shard_index_holds_up_no_neighbour_in_another_shard(tmp_path, mount, libfuse):
    sharding = sharding_spec("identity", preshift=0, minishard=0, shard=1)
    write_precomputed(tmp_path, noise((4, 4, 8)) | 1, chunk=(4, 4, 4), sharding=sharding)
    arrived = threading.Event()

    def stall_the_second_shard(exchange):
        if exchange.path.endswith("1.shard"):
            arrived.set()
            server.stall()

    with faulty_server(tmp_path) as server, ThreadPoolExecutor(2) as pool:
        folder = mount(server.url, "--libfuse", libfuse, "--no-prefetch") / "s0/0/0"
        server.fault = stall_the_second_shard
        try:
            stalled = pool.submit((folder / "1").exists)
            assert arrived.wait(20)
            assert pool.submit((folder / "0").exists).result(20)
            assert not stalled.done()
        finally:
            server.released.set()
        assert stalled.result(20)


def test_one_reader_is_told_from_several(tmp_path):
    write_n5(tmp_path, noise(8) | 1, chunk=1)
    with closing(PathTree(TreeSpec.of(tmp_path))) as tree:
        files = OpenFiles(tree)
        for path in (b"/0", b"/1"):
            files.stat(path)
            files.release(files.open(path)[0])
        assert files.has_one_reader()
        handles = [files.open(path)[0] for path in (b"/0", b"/1")]
        assert not files.has_one_reader()
        files.release(handles[0])
        eventually(files.has_one_reader)


def test_a_look_up_during_the_read_of_another_file_is_a_second_reader(tmp_path):
    write_n5(tmp_path, noise(8) | 1, chunk=1)
    with closing(PathTree(TreeSpec.of(tmp_path))) as tree:
        files = OpenFiles(tree)
        size = files.stat(b"/0").size
        handle, _ = files.open(b"/0")
        files.stat(b"/0")  # as for `fstat`
        assert files.has_one_reader()
        eventually(lambda: files.stat(b"/1") and not files.has_one_reader())
        files.read(handle, 0, size)
        eventually(lambda: files.stat(b"/1") and files.has_one_reader())


@contextmanager
def patched_mount(patch, source, root, *flags, **keywords):
    """A mount whose daemon first runs the Python code `patch`."""
    command = [sys.executable, "-c", f"{patch}\nfrom chunkfs import cli\ncli.main()", "mount", "-f", source, root]
    with subprocess.Popen([*command, *flags], **keywords) as daemon:
        watchdog = threading.Timer(60, daemon.kill)  # frees a reader that is never answered
        watchdog.start()
        try:
            eventually(lambda: is_mounted(root))
            yield daemon
        finally:
            watchdog.cancel()
            daemon.kill()
            daemon.wait()
            unmount(root)


# Root is exempt from the real limit.
AT_THE_PROCESS_LIMIT = """
import subprocess, threading
from chunkfs.mount.fuse import session as pruning
pruning.LOOKUPS_BETWEEN_PRUNES = 10

def start(thread, start=threading.Thread.start):
    if threading.active_count() >= {}:
        raise RuntimeError("can't start new thread")
    start(thread)

def run(*arguments, **keywords):
    raise BlockingIOError(11, "Resource temporarily unavailable")

threading.Thread.start, subprocess.run = start, run
"""


@pytest.mark.parametrize("threads", [2, 3])
def test_a_job_that_may_start_no_more_threads_reads_without_errors_and_ends(tmp_path, threads):
    array, root = noise(60) | 1, tmp_path / "mnt"
    source = write_n5(tmp_path / "source", array, chunk=1)
    with patched_mount(AT_THE_PROCESS_LIMIT.format(threads), source, root) as daemon:
        assert [(root / str(index)).read_bytes()[-1] for index in range(60)] == array.tolist()
        assert status_of(root)["errors"] == 0
        daemon.terminate()
        assert daemon.wait(20) == 0


# When the answer to `open` cannot be delivered, libfuse calls back once more, to release the file.
OPENS_AS_IT_STOPS = """
import threading
from chunkfs.mount.fuse.adapter import Filesystem
from chunkfs.mount.lifecycle.daemon import Daemon
stopping, openers = threading.Event(), []

def open(*arguments, open=Filesystem.open):
    openers.append(threading.current_thread())
    print(flush=True)
    stopping.wait()
    return open(*arguments)

def stop(daemon, stop=Daemon.stop):
    stopping.set()
    openers[0].join()
    stop(daemon)

Filesystem.open, Daemon.stop = open, stop
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may force an unmount")
@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_a_request_that_outlasts_an_aborted_connection_does_not_crash_the_daemon(tmp_path, libfuse):
    source, root = write_n5(tmp_path / "source", noise(8) | 1), tmp_path / "mnt"
    keywords = {"stdout": subprocess.PIPE, "env": {**os.environ, "PYTHONMALLOC": "debug"}}  # spoils freed memory
    with (
        ThreadPoolExecutor(1) as pool,
        patched_mount(OPENS_AS_IT_STOPS, source, root, "--libfuse", libfuse, **keywords) as daemon,
    ):
        read = pool.submit((root / "0").read_bytes)
        assert daemon.stdout.readline()
        subprocess.run(["umount", "--force", root], capture_output=True, timeout=20)
        assert daemon.wait(20) == 0
        assert isinstance(read.exception(), OSError)
        assert not is_mounted(root)


@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_reads_can_be_limited_in_size(tmp_path, mount, libfuse):
    array = noise(20_000)
    root = mount(write_n5(tmp_path, array, chunk=20_000), "--libfuse", libfuse, "-o", "max_read=4096")
    assert (root / "0").read_bytes()[8:] == array.tobytes()


def test_threads_leave_room_for_chunks_in_a_limited_address_space(tmp_path):
    array, root, stalls = noise(100 << 18) | 1, tmp_path / "mnt", 100
    source = write_n5(tmp_path / "source", array, chunk=1 << 18, compression="raw")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_AS, (800 << 20, 800 << 20))"
    arrived = threading.Semaphore(0)

    def first_voxel(index):
        with (root / str(index)).open("rb", buffering=0) as file:
            return file.read(9)[-1]

    with (
        faulty_server(source) as server,
        ThreadPoolExecutor(stalls) as pool,
        patched_mount(limit, server.url, root, "--no-prefetch"),
    ):
        assert all((root / str(index)).exists() for index in range(stalls))
        server.fault = lambda exchange: (arrived.release(), server.stall())
        reads = pool.map(first_voxel, range(stalls))
        assert all(arrived.acquire(timeout=20) for _ in range(stalls))
        server.released.set()
        assert list(reads) == array[:: 1 << 18].tolist()
        assert status_of(root)["errors"] == 0


@pytest.mark.skipif(not os.access("/sys/class/bdi", os.W_OK), reason="only root may set the read-ahead")
def test_for_root_the_kernel_asks_for_large_pieces(tmp_path, mount):
    root = mount(write_n5(tmp_path, noise(8) | 1))
    (root / "0").read_bytes()
    assert Path(f"/sys/class/bdi/{mount_at(str(root)).device}/read_ahead_kb").read_text() == "1024\n"
