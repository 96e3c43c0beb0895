"""Fetching and decoding source chunks: merged reads, a limit on concurrent decodes, and errors that name the file."""

import functools
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.errors import SourceError, as_source_error
from chunkfs.formats.volume import Location, Volume
from chunkfs.grid import Cell
from chunkfs.storage import Store
from chunkfs.storage.ranges import Span, merge

Stored = tuple[Cell, Location]

# A format that is given no bytes reads its own, and may stall, so it takes no turn. This covers any other stall.
_LONGEST_WAIT_FOR_TURN = 10.0
# About what a chunk costs in Python, which only one thread can run at a time.
_SECONDS_WITH_THE_GIL = 0.0001
_IDLE_SECONDS = 0.02


class Decoder:
    """Shared by all datasets of a tree."""

    def __init__(self, store: Store, threads: int) -> None:
        self.store = store
        self.cache = store.cache
        self.threads = threads
        self.decoded = 0
        self._last_decode = -math.inf
        self._typical_seconds = 0.0  # of processor time, for one of the latest chunks
        # A number that stands for a layout or volume in cache keys: quick to hash, and the same after unchanged
        # metadata has been read again.
        serial_numbers = itertools.count()
        self.identity: Callable[[Hashable], int] = functools.lru_cache(4096)(lambda value: next(serial_numbers))
        self._counting = threading.Lock()
        self._turns: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range(threads):
            self._turns.put(True)

    @property
    def useful_threads(self) -> int:
        """How many threads can work on chunks like the latest without getting in each other's way. 0 if idle."""
        if time.monotonic() > self._last_decode + _IDLE_SECONDS:
            return 0
        return max(1, min(self.threads, round(self._typical_seconds / _SECONDS_WITH_THE_GIL)))

    def locate(self, volume: Volume, cell: Cell) -> Location | None:
        try:
            return volume.locate(cell)
        except Exception as error:
            raise as_source_error(error, f"the index for cell {list(cell)}")  # noqa: B904

    def decode(self, volume: Volume, cell: Cell, location: Location) -> NDArray[Any]:
        return self._decode(volume, cell, location, _fetch(volume, location))

    def decode_many(self, volume: Volume, chunks: Sequence[Stored]) -> Iterator[tuple[int, NDArray[Any]]]:
        """Each chunk's position in `chunks`, with its voxels, in any order. Neighbours in a file share a read."""
        requests = plan_requests(volume, chunks)
        fetched = self.store.map(lambda request: _fetch(volume, request[0]), requests)
        for (whole, positions), data in zip(requests, fetched, strict=True):
            for position in positions:
                cell, location = chunks[position]
                part: Bytes = data
                if len(positions) > 1 and location.stop is not None:
                    part = memoryview(data)[location.start - whole.start : location.stop - whole.start]
                yield position, self._decode(volume, cell, location, part)

    def fill_cache(
        self,
        volume: Volume,
        chunks: Sequence[Stored],
        keys: Sequence[Hashable],
        finish: Callable[[int, NDArray[Any]], NDArray[Any]],
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """Like `decode_many`, for the chunks whose keys are neither cached nor being loaded; caches them too."""
        claimed = [position for position, key in enumerate(keys) if self.cache.reserve(key)]
        owed = set(claimed)
        try:
            for index, voxels in self.decode_many(volume, [chunks[position] for position in claimed]):
                position = claimed[index]
                value = finish(position, voxels)
                owed.remove(position)
                self.cache.fulfil(keys[position], value)
                yield position, value
        finally:
            for position in owed:
                self.cache.release(keys[position])

    def _decode(self, volume: Volume, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        try:
            has_turn = len(data) > 0 and self._turns.get(timeout=_LONGEST_WAIT_FOR_TURN)
        except queue.Empty:
            has_turn = False
        start = time.thread_time()
        try:
            voxels = volume.decode(cell, location, data)
        except Exception as error:
            part = "" if location.stop in (None, 0) else f" (bytes {location.start:,} to {location.stop:,})"
            raise as_source_error(error, f"{location.file}{part}")  # noqa: B904
        finally:
            if has_turn:
                self._turns.put(True)
        with self._counting:
            self.decoded += 1
            self._last_decode = time.monotonic()
            self._typical_seconds += (time.thread_time() - start - self._typical_seconds) / 8
        return voxels


def plan_requests(volume: Volume, chunks: Sequence[Stored]) -> list[tuple[Location, list[int]]]:
    """The reads that fetch these chunks, each with the positions in `chunks` of those that it covers."""
    limit = _stored_limit(volume)
    spans, spanned, requests = [], [], []
    for position, (_, (file, start, stop, _)) in enumerate(chunks):
        if stop is not None and start < stop <= min(file.stat.size, start + limit):
            spans.append(Span(file, start, stop))
            spanned.append(position)
        else:  # a whole file, or a range whose own read will say what is wrong with it
            requests.append((chunks[position][1], [position]))
    return requests + [(Location(*span), [spanned[member] for member in members]) for span, members in merge(spans)]


def _stored_limit(volume: Volume) -> int:
    """No encoding makes a chunk this large, so a longer one is damage and is not worth the memory."""
    return 4 * volume.chunk_bytes + (16 << 20)


def _fetch(volume: Volume, location: Location) -> bytes:
    file, start, stop, _ = location
    if stop is None:
        return file.read_all(_stored_limit(volume), "the chunk")
    if stop <= file.size and stop - start > _stored_limit(volume):
        raise SourceError(f"a chunk of {volume.chunk_bytes:,} bytes claims to be stored in {stop - start:,}", file)
    return file.read(start, stop, "the chunk")
