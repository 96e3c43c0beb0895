import collections
import itertools
import math
import random
import threading
from contextlib import closing

import numpy as np
import pytest

import chunkfs
from chunkfs.core.grid import Box
from chunkfs.core.scheduler import scheduler
from chunkfs.core.tuning import cgroup_quotas
from chunkfs.engine.prefetch import Prefetcher, SweepTracker
from chunkfs.images.geometry import Geometry
from chunkfs.options import TreeSpec
from chunkfs.tree import PathTree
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
    with closing(PathTree(TreeSpec.of(tmp_path, prefetch=prefetch))) as tree:
        for index in range(40):
            if index == 12:
                with pytest.raises(chunkfs.SourceError, match="12"):
                    tree.read_bytes("12")
            else:
                assert tree.read_bytes(str(index))[8:] == array[8 * index : 8 * index + 8].tobytes()
            if index == 6:
                eventually(lambda: tree.engine.decoded > 7 if prefetch else tree.engine.decoded == 7)
        assert (tree.engine.decoded, tree.errors) == (39, 0)


def test_the_cpu_allowance_of_a_job_or_of_its_parent_group_is_found(tmp_path):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/cpu.max").write_text("250000 100000\n")
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    assert list(cgroup_quotas(str(tmp_path), str(tmp_path / "membership"))) == [3]


def test_nothing_is_decoded_ahead_of_readers_that_already_use_every_processor(monkeypatch):
    started = []
    monkeypatch.setattr(scheduler, "prefetch", started.append)
    prefetcher, dataset = Prefetcher(threads=2, room=1 << 30, enabled=True), Recorder((200,), is_remote=False)
    for first in range(0, 100, 4):
        for index, ticket in [(index, prefetcher.count_open()) for index in range(first, first + 4)]:
            prefetcher.begin_load(dataset, (index,), ticket)
            prefetcher.end_load()
    assert not started


@pytest.mark.parametrize(("is_ready", "workers"), [(False, 4), (True, 3)])
def test_prefetch_that_is_ahead_leaves_a_processor_to_the_reader(monkeypatch, is_ready, workers):
    started = []
    monkeypatch.setattr(scheduler, "prefetch", lambda job: started.append(job) or True)
    prefetcher, dataset = Prefetcher(threads=4, room=1 << 30, enabled=True), Recorder((200,), is_remote=False)
    for index in range(100):
        prefetcher.begin_load(dataset, (index,), prefetcher.count_open(), is_ready=is_ready)
        prefetcher.end_load()
    assert len(started) == workers


def test_with_no_idle_processor_remote_chunks_are_fetched_ahead_once_and_decoded_by_their_readers(tmp_path):
    array = noise(8 * 10)
    write_n5(tmp_path, array)
    (tmp_path / "4").write_bytes(b"damaged")
    with faulty_server(tmp_path) as server, closing(PathTree(TreeSpec.of(server.url, prefetch=False))) as tree:
        dataset = tree.level("").dataset
        tree.read_bytes("0")
        dataset.preload([[(index,)] for index in range(10)], has_idle_processor=False)
        assert (tree.engine.decoded, len(server.asked_for("/0", "GET"))) == (1, 2)  # its look-up, and its read
        server.log.clear()
        with pytest.raises(chunkfs.SourceError, match="/4"):
            tree.read_bytes("4")
        assert b"".join(tree.read_bytes(str(index))[8:] for index in range(5, 10)) == array[40:].tobytes()
        assert not server.log


@pytest.mark.parametrize("has_idle_processor", [True, False])
def test_prefetch_does_not_ask_for_a_chunk_that_a_reader_is_downloading(tmp_path, has_idle_processor):
    write_n5(tmp_path, noise(8 * 2))
    with faulty_server(tmp_path) as server, closing(PathTree(TreeSpec.of(server.url, prefetch=False))) as tree:
        dataset = tree.level("").dataset

        def prefetch_before_answering(exchange):
            server.fault = lambda exchange: None
            dataset.preload([[(1,)]], has_idle_processor=has_idle_processor)

        tree.file("1")
        server.log.clear()
        server.fault = prefetch_before_answering
        tree.read_bytes("1")
        assert len(server.asked_for("/1", "GET")) == 1


def test_a_prefetch_thread_that_cannot_start_does_not_fail_the_read(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    array = noise(8 * 40)
    with chunkfs.open(write_n5(tmp_path, array)) as tree:
        monkeypatch.setattr(threading.Thread, "start", refuse)
        assert b"".join(tree.read_bytes(str(index))[8:] for index in range(40)) == array.tobytes()


class Recorder:
    """A dataset that only notes what it is asked to preload."""

    identity = 0
    is_packed = False

    def __init__(self, grid, is_remote=True, chunk_bytes=1, cached_bytes=1):
        self.grid, self.is_remote, self.chunk_bytes, self.cached_bytes = (
            Box.of(grid),
            is_remote,
            chunk_bytes,
            cached_bytes,
        )
        self.cells, self.scouted = [], []

    def preload(self, groups, has_idle_processor):
        self.cells += itertools.chain(*groups)

    def preload_indexes(self, cells):
        self.scouted += cells


def cells_asked_ahead(monkeypatch, dataset, cells, room=1 << 30):
    jobs, prefetcher = [], Prefetcher(threads=2, room=room, enabled=True)
    monkeypatch.setattr(scheduler, "prefetch", lambda job: jobs.append(job) or True)
    for cell in cells:
        prefetcher.begin_load(dataset, cell, prefetcher.count_open())
        prefetcher.end_load()
        while jobs:
            jobs.pop()()
    return len(dataset.cells)


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_cutout_of_a_remote_volume_fetches_little_beyond_its_rows(monkeypatch, is_packed):
    dataset = Recorder((12, 200))
    dataset.is_packed = is_packed
    assert 0 < cells_asked_ahead(monkeypatch, dataset, np.ndindex(12, 8)) <= 3 * 12 * 8


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 4, 4), (4, 4, 4), (8, 8, 8)])
def test_a_small_cutout_of_remote_shards_fetches_at_most_three_times_its_size(monkeypatch, shape):
    packed = Recorder((32, 64, 64))
    packed.is_packed = True
    assert 0 < cells_asked_ahead(monkeypatch, packed, np.ndindex(shape)) <= 3 * math.prod(shape)


@pytest.mark.parametrize(("is_packed", "room", "planes"), [(True, 512, {0, 1}), (True, 32, {0}), (False, 512, {0})])
def test_neighbours_in_a_remote_shard_come_along_if_the_cache_can_keep_them(monkeypatch, is_packed, room, planes):
    dataset = Recorder((8, 16, 16))
    dataset.is_packed = is_packed
    cells_asked_ahead(monkeypatch, dataset, np.ndindex(1, 2, 16), room)
    assert {x for x, _, _ in dataset.cells} == planes
    assert len(set(dataset.cells)) == len(dataset.cells)


def test_indexes_of_remote_shards_are_fetched_further_ahead_than_chunks_but_not_for_every_row_of_a_cutout(monkeypatch):
    whole, cutout = Recorder((8, 8, 8)), Recorder((8, 64, 4096))
    whole.is_packed = cutout.is_packed = True
    cells_asked_ahead(monkeypatch, whole, np.ndindex(1, 1, 8))
    assert (max(whole.cells)[0], max(whole.scouted)[0]) == (0, 6)
    cells_asked_ahead(monkeypatch, cutout, np.ndindex(1, 64, 4))
    assert len(cutout.scouted) == 64


def test_prefetch_of_split_chunks_leaves_room_for_their_sources(monkeypatch):
    dataset = Recorder((16, 8, 1), chunk_bytes=1 << 18, cached_bytes=2 << 20)
    assert 0 < cells_asked_ahead(monkeypatch, dataset, np.ndindex(4, 1, 1), room=4 << 20) <= 3


def test_a_chunk_that_fails_midway_leaves_none_of_its_sources_reserved(tmp_path, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    array = noise(48) | 1
    with chunkfs.open(write_n5(tmp_path, array), block_size=20) as tree:
        with monkeypatch.context() as patch:
            patch.setattr(Geometry, "cuts", lambda *arguments: [collections.defaultdict(fail)])
            with pytest.raises(chunkfs.SourceError, match="memory") as caught:
                tree.read_bytes("0")
        assert caught.value.__traceback__  # someone still holds the error
        assert tree.read_bytes("0")[8:] == array[:20].tobytes()  # would wait for ever for a reservation
