import itertools
import random
import threading
import time

import numpy as np
import pytest

import chunkfs
from chunkfs.view.assembly import Assembler
from chunkfs.view.cpus import cgroup_quotas
from chunkfs.view.prefetch import SweepWatcher
from chunkfs.view.sweeps import SweepTracker
from support.mounts import eventually
from support.n5 import write_n5
from support.servers import faulty_server
from support.voxels import noise

GRID = (15, 14, 17)


def nested(axes):
    return sorted(np.ndindex(*GRID), key=lambda cell: [cell[axis] for axis in axes])


def morton(cell):
    return sum((index >> bit & 1) << 3 * bit + axis for bit in range(3) for axis, index in enumerate(cell))


def predictions(cells, grid):
    """For each read but the last, whether the next one was foreseen."""
    tracker = SweepTracker(grid)
    for cell, following in itertools.pairwise(cells):
        sweep = tracker.follow(cell)
        yield sweep is not None and following in [sweep.order.cell(sweep.head + step) for step in range(1, 5)]


@pytest.mark.parametrize("axes", list(itertools.permutations(range(3))))
def test_a_sweep_along_any_axis_is_foreseen(axes):
    assert np.mean(list(predictions(nested(axes), GRID))) > 0.99


def test_a_sweep_in_morton_order_is_foreseen():
    assert np.mean(list(predictions(sorted(np.ndindex(8, 8, 8), key=morton), (8, 8, 8)))) > 0.95


def test_readers_that_take_turns_are_followed_separately():
    cells = [(x, 0, z) for z in range(100) for x in range(0, 40, 5)]
    tracker = SweepTracker((40, 40, 100))
    assert all([tracker.follow(cell) for cell in cells][3 * 8 :])


def test_random_reads_start_next_to_no_prefetch():
    cells = list(np.ndindex(16, 16, 16))
    random.Random(0).shuffle(cells)
    tracker = SweepTracker((16, 16, 16))
    assert sum(tracker.follow(cell) is not None for cell in cells) < len(cells) // 100


@pytest.mark.parametrize("prefetch", [True, False])
def test_chunks_ahead_are_decoded_once_and_their_damage_is_left_for_the_reader(tmp_path, prefetch):
    array = noise(8 * 40)
    write_n5(tmp_path, array)
    (tmp_path / "12").write_bytes(b"")
    with chunkfs.open(tmp_path, prefetch=prefetch) as tree:
        decoder = tree._handle.tree.decoder
        for index in range(40):
            if index == 12:
                with pytest.raises(chunkfs.SourceError, match="12"):
                    tree.read_bytes("12")
            else:
                assert tree.read_bytes(str(index))[8:] == array[8 * index : 8 * index + 8].tobytes()
            if index == 6:
                eventually(lambda: decoder.decoded > 7 if prefetch else decoder.decoded == 7)
        assert (decoder.decoded, tree._handle.tree.errors) == (39, 0)


def test_the_cpu_allowance_of_a_job_or_of_its_parent_group_is_found(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert list(cgroup_quotas(str(tmp_path), str(tmp_path / "membership"))) == [3]


def test_nothing_is_decoded_ahead_of_readers_that_already_use_every_processor(tmp_path):
    write_n5(tmp_path, noise(8 * 200))
    with chunkfs.open(tmp_path, threads=2) as tree:
        for first in range(0, 100, 4):
            for content in [tree._handle.tree.file(str(index)).open() for index in range(first, first + 4)]:
                content.read(0, 16)
        time.sleep(0.1)  # lets a wrongly started prefetch show
        assert tree._handle.tree.decoder.decoded == 100


def test_a_prefetch_thread_that_cannot_start_does_not_fail_the_read(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    array = noise(8 * 40)
    with chunkfs.open(write_n5(tmp_path, array)) as tree:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert b"".join(tree.read_bytes(str(index))[8:] for index in range(40)) == array.tobytes()


def cells_asked_ahead(monkeypatch, source, paths, **options):
    """For each read, how many cells it adds to those that are to be prefetched."""
    monkeypatch.setattr(SweepWatcher, "_work", lambda watcher: None)
    with faulty_server(source) as server, chunkfs.open(server.url, **options) as tree:
        jobs = tree._handle.tree._watcher._jobs
        for path in paths:
            tree.read_bytes(path)
            yield sum(len(jobs.get()[-1]) for _ in range(jobs.qsize()))


def test_a_cutout_of_a_remote_volume_fetches_little_beyond_its_rows(tmp_path, monkeypatch):
    array = np.zeros((12, 200), "uint8")
    array[:, :8] = 1
    paths = [f"{x}/{y}" for x, y in np.ndindex(12, 8)]
    assert sum(cells_asked_ahead(monkeypatch, write_n5(tmp_path, array, chunk=1), paths)) < 3 * len(paths)


def test_prefetch_of_split_chunks_leaves_room_for_their_sources(tmp_path, monkeypatch):
    source = write_n5(tmp_path, np.ones((1024, 512, 64), "uint8"), chunk=(64, 512, 64))  # 2 MiB each
    paths = [f"{x}/0/0" for x in range(4)]
    assert 0 < sum(cells_asked_ahead(monkeypatch, source, paths, block_size=64, cache_size="16M")) <= 3


def test_a_chunk_that_fails_midway_leaves_none_of_its_sources_reserved(tmp_path, monkeypatch):
    def fail(assembler, voxels):
        raise MemoryError

    monkeypatch.setattr(Assembler, "_extract", fail)
    with chunkfs.open(write_n5(tmp_path, noise(48) | 1), block_size=20) as tree:
        with pytest.raises(chunkfs.SourceError, match="memory") as caught:
            tree.read_bytes("0")
        assert caught.value.__traceback__  # someone still holds the error
        assert not tree._handle.tree.cache._flights
