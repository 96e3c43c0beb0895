"""Decoding ahead of a reader that sweeps a dataset. Whatever goes wrong here is left for the reader to find."""

import contextlib
import logging
import math
import queue
import threading
from collections import OrderedDict, deque
from typing import NamedTuple

from chunkfs.cache import Cache
from chunkfs.grid import Cell
from chunkfs.tuning import give_way
from chunkfs.view.dataset import Dataset
from chunkfs.view.decoder import Decoder
from chunkfs.view.sweeps import Order, Sweep, SweepTracker

log = logging.getLogger(__name__)

_READS_REMEMBERED = 4096
_REMOTE_EAGERNESS = 8  # cells fetched ahead for each that has been read
_SWEEPS_REMEMBERED = 32


class _Pace(NamedTuple):
    workers: int
    batches: int  # ahead of one reader
    batch_cells: int
    batch_bytes: int


# Locally it is enough to keep the processors busy. A server's latency takes far more to hide, and only a large batch
# holds cells that are neighbours in a file. The store runs the requests of a batch concurrently.
_REMOTE_PACE = _Pace(workers=4, batches=4, batch_cells=256, batch_bytes=32 << 20)


def _local_pace(threads: int) -> _Pace:
    return _Pace(workers=threads, batches=8 * threads, batch_cells=32, batch_bytes=1 << 20)


class SweepWatcher:
    """Shared by all datasets of a tree."""

    def __init__(self, decoder: Decoder, enabled: bool) -> None:
        self._is_remote = is_remote = decoder.store.is_remote
        self._enabled = enabled
        self._pace = _REMOTE_PACE if is_remote else _local_pace(decoder.threads)
        self._budget = decoder.cache.capacity // 4
        self._trackers = Cache(256 << 10)  # a few hundred datasets
        self._lock = threading.Lock()
        self._jobs: queue.SimpleQueue[tuple[Dataset, Sweep, Order, range] | None] = queue.SimpleQueue()
        self._workers = 0
        # These may have left the cache for the kernel's.
        self._read: OrderedDict[tuple[int, Cell], None] = OrderedDict()
        self._sweeps: deque[Sweep] = deque(maxlen=_SWEEPS_REMEMBERED)
        self._opened = 0
        self._loading = 0
        self._readers = 1.0  # an estimate of how many are at work

    def count_open(self) -> int:
        """A reader has opened a chunk. Gives the ticket for `begin_load`."""
        self._opened += 1
        return self._opened

    def begin_load(self, dataset: Dataset, cell: Cell, ticket: int) -> None:
        """A reader is about to decode `cell`. Follow with `end_load`."""
        with self._lock:
            # Whoever opened a chunk in the meantime is another reader, at one of its three steps.
            others = max(self._loading, 3 * min(self._opened - ticket, self._pace.workers))
            self._readers += (1 + others - self._readers) / 16
            self._loading += 1
            self._read[dataset.identity, cell] = None
            if len(self._read) > _READS_REMEMBERED:
                self._read.popitem(last=False)
            has_idle_processor = self._readers < max(1.4, self._pace.workers / 2)
            if self._enabled and (has_idle_processor or self._is_remote):
                tracker = self._trackers.get(dataset.identity, SweepTracker, dataset.grid.stop)
                if sweep := tracker.follow(cell):
                    self._extend(dataset, sweep)

    def end_load(self) -> None:
        with self._lock:
            self._loading -= 1

    def close(self) -> None:
        with self._lock:
            self._enabled = False
            for _ in range(self._workers):
                self._jobs.put(None)

    def _extend(self, dataset: Dataset, sweep: Sweep) -> None:
        chunk_bytes = math.prod(dataset.layout.block_size) * dataset.dtype.itemsize
        batch = max(1, min(self._pace.batch_bytes // chunk_bytes, self._pace.batch_cells))
        # How far the reader has come sets how far we go, so that a short run wastes little. Reads out of order come
        # from several threads, which keep local processors busy by themselves but cannot hide a server's latency.
        earned = self._eagerness(sweep) * sweep.reads if self._is_remote else sweep.orderly_reads - 2
        room = self._budget // max(chunk_bytes, dataset.volume.chunk_bytes)  # a split chunk brings its whole source
        depth = min(earned, batch * self._pace.batches, room)
        batch = 1 << max(1, min(batch, depth // 2)).bit_length() - 1  # files group their cells in powers of two
        sweep.frontier = max(sweep.frontier, sweep.head)
        while (first := sweep.frontier + 1) < sweep.order.length and self._jobs.qsize() < self._pace.batches:
            if (last := first | batch - 1) > sweep.head + depth:
                return
            sweep.frontier = last
            self._jobs.put((dataset, sweep, sweep.order, range(first, min(last + 1, sweep.order.length))))
            if self._workers < self._pace.workers:
                with contextlib.suppress(RuntimeError):  # the job may have no more threads
                    threading.Thread(target=self._work, name="chunkfs-prefetch", daemon=True).start()
                    self._workers += 1

    def _eagerness(self, sweep: Sweep) -> int:
        """Low once other sweeps have left more unread than they read, as the rows of a cutout do."""
        if sweep not in self._sweeps:
            self._sweeps.append(sweep)
        waste = sum(other.frontier - other.head - other.reads for other in self._sweeps if other is not sweep)
        return 1 if waste > 0 else _REMOTE_EAGERNESS

    def _work(self) -> None:
        give_way()
        while (job := self._jobs.get()) is not None and self._enabled:
            dataset, sweep, order, positions = job
            cells = [order.cell(position) for position in positions if order is sweep.order]
            try:
                dataset.preload([cell for cell in cells if cell and (dataset.identity, cell) not in self._read])
            except Exception as error:
                log.debug("prefetch gave up: %s", error)
