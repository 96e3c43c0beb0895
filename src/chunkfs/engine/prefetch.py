"""Recognising that reads follow an order, and decoding ahead of them. A failure here is left for the reader to find."""

import itertools
import logging
import math
import operator
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import floordiv
from typing import NamedTuple, Protocol

from chunkfs.core.cache import Cache
from chunkfs.core.grid import Box, Cell, Vector, cell_box
from chunkfs.core.scheduler import scheduler

log = logging.getLogger(__name__)

_CELLS_REMEMBERED = 4096
_REMOTE_CELLS_PER_READ = 8
_READS_BEFORE_CUBES = 9  # fetch whole cubes only after so many reads; the rows of most cutouts are shorter
_CELLS_BEFORE_CUBES = 16  # a cell fetched alone costs a request, and the rest of its cube then costs several
_SWEEPS_REMEMBERED = 32
_CELLS_SCOUTED, _CUBES_SCOUTED = 512, 64  # at most, at one go
_READS_TO_CONFIRM = 3
_MOST_SWEEPS = 32  # each reader may have its own
_MOST_CANDIDATES = 256
_MOST_DISORDER = 12  # a reader's threads overtake each other, and skip absent chunks


class NestedOrder:
    """Nested loops over the axes, `axes[0]` outermost."""

    def __init__(self, grid: Vector, axes: tuple[int, ...]) -> None:
        self.length = math.prod(grid)
        self._grid = grid
        self._strides = [math.prod(grid[inner] for inner in axes[axes.index(axis) + 1 :]) for axis in range(len(grid))]

    def position(self, cell: Cell) -> int:
        return sum(map(operator.mul, cell, self._strides))

    def cell(self, position: int) -> Cell | None:
        return tuple([position // stride % size for stride, size in zip(self._strides, self._grid, strict=True)])


class MortonOrder:
    """The order in which shards and WKW files store their chunks."""

    def __init__(self, grid: Vector) -> None:
        widths = [max(0, size - 1).bit_length() for size in grid]
        self._bits = [(axis, bit) for bit in range(max(widths)) for axis, width in enumerate(widths) if bit < width]
        self._grid = grid
        self.length = 1 << len(self._bits)

    def position(self, cell: Cell) -> int:
        return sum([(cell[axis] >> bit & 1) << place for place, (axis, bit) in enumerate(self._bits)])

    def cell(self, position: int) -> Cell | None:
        cell = [0] * len(self._grid)
        for place, (axis, bit) in enumerate(self._bits):
            cell[axis] |= (position >> place & 1) << bit
        return tuple(cell) if all(map(operator.lt, cell, self._grid)) else None


Order = NestedOrder | MortonOrder


@dataclass(eq=False)
class Sweep:
    order: Order
    head: int  # the furthest position read
    frontier: int  # the furthest position handed out
    reads: int
    orderly_reads: int  # grows with each read in order, as one thread's mostly are, and shrinks with the others
    scouted: int = 0  # the furthest position whose index has been asked for

    def advance(self, cell: Cell) -> bool:
        position = self.order.position(cell)
        slack = min(self.reads // 2 + 1, _MOST_DISORDER)
        reach = max(slack, self.frontier - self.head)
        if not -reach <= position - self.head <= reach:
            return False
        self.orderly_reads = self.orderly_reads + 1 if position > self.head else max(0, self.orderly_reads - 2)
        self.head = max(self.head, position)
        self.reads += 1
        return True


class SweepTracker:
    """Follows the reads of one dataset. Not thread-safe."""

    def __init__(self, grid: Vector) -> None:
        moving = [axis for axis, size in enumerate(grid) if size > 1]
        still = [axis for axis, size in enumerate(grid) if size <= 1]
        nestings = itertools.permutations(moving) if len(moving) <= 3 else _rotations(moving)
        self._orders: list[Order] = [NestedOrder(grid, (*still, *axes)) for axes in nestings]
        self._orders += [MortonOrder(grid)] if len(moving) > 1 else []
        self._sweeps: list[Sweep] = []  # the most recently used first
        self._candidates: OrderedDict[tuple[int, int], int] = OrderedDict()  # (order, position): reads in a row so far

    def follow(self, cell: Cell) -> Sweep | None:
        """The sweep that this read continues, if any."""
        sweeps = self._sweeps
        for sweep in sweeps:
            is_latest = sweep is sweeps[0]
            if sweep.advance(cell) or (is_latest and self._reorder(sweep, cell)):
                if not is_latest:
                    sweeps.remove(sweep)
                    sweeps.insert(0, sweep)
                return sweep
        return self._guess(cell)

    def _reorder(self, sweep: Sweep, cell: Cell) -> bool:
        """Orders that share their innermost axis can be told apart only at the end of a row."""
        last = sweep.order.cell(sweep.head)
        for order in self._orders:
            if last and (position := order.position(cell)) == order.position(last) + 1:
                sweep.order, sweep.head, sweep.frontier, sweep.scouted = order, position, position, 0
                return True
        return False

    def _guess(self, cell: Cell) -> Sweep | None:
        candidates = self._candidates
        for number, order in enumerate(self._orders):
            position = order.position(cell)
            reads = 1 + (candidates.pop((number, position - 1), 0) or candidates.pop((number, position - 2), 0))
            if reads >= _READS_TO_CONFIRM:
                self._sweeps = [Sweep(order, position, position, reads, reads), *self._sweeps[: _MOST_SWEEPS - 1]]
                return self._sweeps[0]
            candidates[number, position] = reads
        while len(candidates) > _MOST_CANDIDATES:
            candidates.popitem(last=False)
        return None


def _rotations(axes: list[int]) -> list[list[int]]:
    """For high ranks: each axis innermost once, among others in either direction."""
    return [[*(other for other in others if other != axis), axis] for others in (axes, axes[::-1]) for axis in axes]


class Sweepable(Protocol):
    identity: int
    grid: Box
    is_remote: bool
    is_packed: bool
    chunk_bytes: int
    cached_bytes: int  # what a chunk takes up in the cache, where a split one brings its whole source

    def preload(self, groups: Sequence[Sequence[Cell]], *, has_idle_processor: bool) -> None: ...

    def preload_indexes(self, cells: Sequence[Cell]) -> None: ...


class Pace(NamedTuple):
    workers: int
    batches: int  # ahead of one reader
    batch_cells: int
    batch_bytes: int


def pace_for(is_remote: bool, threads: int, is_ahead: bool) -> Pace:
    """Locally it is enough to keep the processors busy. Once prefetch `is_ahead`, it leaves one to the reader.

    A server's latency takes far more to hide. Only a large batch holds cells that are neighbours in a file, and the
    store runs a batch's requests concurrently.
    """
    if is_remote:
        return Pace(8, 8, 128, 16 << 20)
    return Pace(max(1, threads - 1) if is_ahead else threads, 8 * threads, 32, 1 << 20)


def next_batch(sweep: Sweep, pace: Pace, chunk_bytes: int, depth: int) -> range:
    """The positions to fetch next, so as to be up to `depth` ahead of the reader. Empty if that is far enough."""
    size = max(1, min(pace.batch_bytes // chunk_bytes, pace.batch_cells))
    depth = min(depth, size * pace.batches)
    size = 1 << max(1, min(size, depth // 2)).bit_length() - 1  # files group their cells in powers of two
    first = max(sweep.frontier, sweep.head) + 1
    last = first | size - 1
    return range(first, min(last + 1, sweep.order.length) if last <= sweep.head + depth else first)


def cells_per_read(sweep: Sweep, recent: Sequence[Sweep]) -> int:
    """How many cells to fetch ahead for each one read. Few, if recent sweeps left more unread than they read."""
    waste = sum(other.frontier - other.head - other.reads for other in recent if other is not sweep)
    return 1 if waste > 0 else _REMOTE_CELLS_PER_READ


def is_promising(sweep: Sweep, recent: Sequence[Sweep]) -> bool:
    """Whether the sweep is likely to go far: it already has, or no recent one was as short as a cutout's row."""
    return sweep.reads >= _CUBES_SCOUTED or all(other.reads >= _CUBES_SCOUTED for other in recent if other is not sweep)


def cubes_around(cells: Sequence[Cell], grid: Box) -> list[Box]:
    """Aligned, and two cells a side. Shards and WKW files keep each in one piece, but not a row or a plane."""
    side = ((2, 2, 2) + (1,) * len(grid.stop))[: len(grid.stop)]
    return [cell_box(cube, side, grid.stop) for cube in dict.fromkeys(tuple(map(floordiv, at, side)) for at in cells)]


class Prefetcher:
    """`room` is the share of the cache that it may fill."""

    def __init__(self, threads: int, room: int, enabled: bool) -> None:
        self._threads = threads
        self._room = room
        self._enabled = enabled
        self._trackers = Cache(256 << 10)  # a few hundred datasets
        self._lock = threading.Lock()
        self._jobs: deque[tuple[Sweepable, Sweep, Order, range]] = deque()
        self._workers = 0
        # Cells that have been read, and may have left our cache for the kernel's, or that a worker has taken on.
        self._done: OrderedDict[tuple[int, Cell], None] = OrderedDict()
        self._sweeps: deque[Sweep] = deque(maxlen=_SWEEPS_REMEMBERED)
        self._opened = 0
        self._loading = 0
        self._readers = 1.0  # an estimate of how many are at work

    def count_open(self) -> int:
        """A reader has opened a chunk. Gives the ticket for `begin_load`."""
        self._opened += 1
        return self._opened

    def begin_load(self, dataset: Sweepable, cell: Cell, ticket: int, *, is_ready: bool = False) -> None:
        """A reader is about to load `cell`, which may be ready in the cache. Follow with `end_load`."""
        with self._lock:
            # Chunks opened since this one belong to other readers. A reader spends about a third of its time between
            # opening and reading, so each that we see stands for three.
            others = max(self._loading, 3 * min(self._opened - ticket, self._threads))
            self._readers += (1 + others - self._readers) / 16
            self._loading += 1
            if self._enabled and (self._has_idle_processor() or dataset.is_remote):
                self._claim(dataset, cell)
                if sweep := self._trackers.get(dataset.identity, SweepTracker, dataset.grid.stop).follow(cell):
                    self._extend(dataset, sweep, pace_for(dataset.is_remote, self._threads, is_ready))

    def end_load(self) -> None:
        with self._lock:
            self._loading -= 1

    def close(self) -> None:
        with self._lock:
            self._enabled = False
            self._jobs.clear()

    def _has_idle_processor(self) -> bool:
        return self._readers < max(1.4, self._threads / 2)

    def _claim(self, dataset: Sweepable, cell: Cell) -> bool:
        is_new = (dataset.identity, cell) not in self._done
        self._done[dataset.identity, cell] = None
        if len(self._done) > _CELLS_REMEMBERED:
            self._done.popitem(last=False)
        return is_new

    def _claim_batch(self, dataset: Sweepable, sweep: Sweep, positions: range) -> list[list[Cell]]:
        """Take on the cells at `positions`, in groups of neighbours.

        From a server, also take the cells of the same cubes that the sweep will soon reach.
        """
        order = sweep.order
        cells = [cell for position in positions if (cell := order.cell(position))]
        groups = [[cell] for cell in cells]
        if dataset.is_remote and dataset.is_packed and sweep.reads >= _READS_BEFORE_CUBES:
            reach = min(2 * self._depth(dataset, sweep), self._room // dataset.cached_bytes)
            soon, cubes = range(positions.start, sweep.head + 1 + reach), cubes_around(cells, dataset.grid)
            groups = [[cell for cell in cube.points() if order.position(cell) in soon] for cube in cubes]
        return [claimed for group in groups if (claimed := [cell for cell in group if self._claim(dataset, cell)])]

    def _depth(self, dataset: Sweepable, sweep: Sweep) -> int:
        """How many cells to be ahead. It follows how far the reader has come, so that a short run wastes little."""
        # Reads out of order come from several threads, which keep local processors busy by themselves but cannot
        # hide a server's latency.
        depth = cells_per_read(sweep, self._sweeps) * sweep.reads if dataset.is_remote else sweep.orderly_reads - 2
        if dataset.is_remote and dataset.is_packed and sweep.reads < _READS_BEFORE_CUBES:
            depth = min(depth, _CELLS_BEFORE_CUBES)
        return min(depth, self._room // dataset.cached_bytes)

    def _extend(self, dataset: Sweepable, sweep: Sweep, pace: Pace) -> None:
        if dataset.is_remote and sweep not in self._sweeps:
            self._sweeps.append(sweep)
        depth = self._depth(dataset, sweep)
        sweep.frontier = max(sweep.frontier, sweep.head)
        while len(self._jobs) < pace.batches and (batch := next_batch(sweep, pace, dataset.chunk_bytes, depth)):
            sweep.frontier = batch[-1]
            self._jobs.append((dataset, sweep, sweep.order, batch))
            if self._workers < pace.workers and scheduler.prefetch(self._work):
                self._workers += 1
        is_due = sweep.scouted < min(sweep.frontier + depth, sweep.order.length - 1)
        if is_due and dataset.is_remote and dataset.is_packed and is_promising(sweep, self._sweeps):
            self._scout(dataset, sweep)

    def _scout(self, dataset: Sweepable, sweep: Sweep) -> None:
        """Fetch the indexes of the shards that lie ahead.

        Reaching a new shard takes several requests in turn. They are small, so they can be made long before.
        """
        order, first = sweep.order, max(sweep.scouted, sweep.frontier) + 1
        positions = range(first, min(first + _CELLS_SCOUTED, order.length))
        sweep.scouted = positions.stop - 1

        def fetch() -> None:
            cubes = cubes_around([cell for position in positions if (cell := order.cell(position))], dataset.grid)
            with suppress(Exception):
                dataset.preload_indexes([cube.start for cube in cubes[:_CUBES_SCOUTED]])

        scheduler.prefetch(fetch)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._workers -= 1
                    return
                dataset, sweep, order, positions = self._jobs.popleft()
            try:
                with self._lock:
                    groups = self._claim_batch(dataset, sweep, positions) if order is sweep.order else []
                dataset.preload(groups, has_idle_processor=self._has_idle_processor())
            except Exception as error:
                log.debug("prefetch gave up: %s", error)
