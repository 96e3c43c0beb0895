"""A format's volume as a source of chunks: merged reads, parts of large chunks, and errors that name the file."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.errors import SourceError, as_source_error
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.core.limits import MAX_INDEX_BYTES, stored_limit
from chunkfs.core.scheduler import REQUESTS_IN_FLIGHT
from chunkfs.engine.chunks import ChunkSource, Found, T, U, fill_cache
from chunkfs.engine.engine import Engine
from chunkfs.formats.volume import Location, Volume
from chunkfs.storage.base import Span, merge

_FETCHED = "fetched ahead"  # marks a chunk's stored bytes in the cache
_BATCH = 1024
_SECTOR_BYTES, _SUSPECT_ZEROS = 512, 64
_SMALLEST_CHUNK_BYTES = 1 << 20  # a smaller one is decoded whole in about the time that finding its parts would take
_SKIPPED_BYTES = 32 << 10  # uncompressed rows that are shorter than this are read whole


class _FullScan(NamedTuple):
    """What one scan of a whole volume found."""

    cells: NDArray[np.int64]  # a row for each
    errors: tuple[SourceError, ...]

    @property
    def nbytes(self) -> int:
        return self.cells.nbytes


class StoredChunks(ChunkSource[Location]):
    def __init__(self, volume: Volume, engine: Engine) -> None:
        super().__init__(volume, engine.identity(volume), volume.shape, volume.chunk_shape, volume.dtype, volume.fill)
        self.volume = volume
        self._engine = engine
        self._store = volume.store
        self.is_remote = self._store is not None and self._store.is_remote
        self.is_packed = volume.is_packed
        self._stored_limit = stored_limit(self.chunk_bytes)
        self._parts: PartPolicy | None = None
        # From a server, each part would cost a request.
        if not self.is_remote and PartPolicy.may_pay(self.chunk_bytes) and (part_shape := volume.part_shape):
            self._parts = PartPolicy(self.chunk_shape, part_shape, self.dtype.itemsize, engine.cache.capacity)
        self._deciding = threading.Lock()

    def find(self, cell: Cell) -> Location | None:
        if self.is_remote:
            self._engine.asked_server_at = time.monotonic()
        try:
            return self.volume.locate(cell)
        except Exception as error:
            raise as_source_error(error, f"the index for cell {list(cell)}")  # noqa: B904

    def mtime(self, version: Location) -> float:
        return version.file.stat.mtime

    def read(self, cell: Cell, version: Location) -> NDArray[Any]:
        data = self._engine.cache.take((_FETCHED, cell, version)) if self.is_remote else None
        return self._decode(cell, version, self._fetch(version) if data is None else data)

    def read_many(self, chunks: Sequence[Found]) -> Iterator[tuple[int, NDArray[Any]]]:
        return ((position, self._decode(*chunks[position], data)) for position, data in self._fetch_many(chunks))

    def fetch_ahead(self, chunks: Sequence[Found]) -> None:
        def fetch(positions: list[int]) -> Iterator[tuple[int, bytes]]:
            # Copies, since the cache cannot account for a buffer that neighbours share.
            return ((index, bytes(data)) for index, data in self._fetch_many([chunks[at] for at in positions]))

        for _ in fill_cache(self._engine.cache, [(_FETCHED, *chunk) for chunk in chunks], fetch):
            pass

    def read_part(self, cell: Cell, version: Location, part: Box) -> NDArray[Any] | None:
        with self._deciding:
            if self._parts is None or not self._parts.prefers_part(cell, part):
                return None
        try:
            version.file.check_written(version.file.size if version.stop is None else version.stop)
            return self._engine.decode(False, self.volume.read_part, cell, version, part)
        except Exception as error:
            raise as_source_error(error, version.file)  # noqa: B904

    def read_into(self, cell: Cell, version: Location, out: NDArray[Any]) -> bool:
        if (start := self.volume.plain_start(cell, version)) is None:
            return False
        version.file.check_written(start + out.nbytes)
        version.file.read_into(start, out.T.data.cast("B"), "the chunk")
        return True

    def regrouped(self, chunk_shape: Vector) -> "StoredChunks | None":
        volume = self.volume.regrouped(chunk_shape)
        return None if volume is None else StoredChunks(volume, self._engine)

    def neighbours(self, chunks: Sequence[Found]) -> list[list[int]]:
        return [positions for _, positions in self._requests(chunks)]

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        if self.volume.scans_everything and cells != self.grid:
            # Listing a regridded dataset asks for one small box after another.
            cache = self._engine.cache
            if scan := cache.get((self.identity, "scan", cache.epoch()), self._scan_all):
                yield from (error.detached() for error in scan.errors)
                rows = scan.cells[slice(*scan.cells[:, 0].searchsorted([cells.start[0], cells.stop[0]]))]
                rows = rows[((rows >= cells.start) & (rows < cells.stop)).all(axis=1)]
                yield from (list(map(tuple, rows[at : at + _BATCH].tolist())) for at in range(0, len(rows), _BATCH))
                return
        for batch in self.volume.scan(cells):
            if isinstance(batch, SourceError):
                yield batch
            elif inside := [cell for cell in batch if cells.holds(cell)]:
                yield inside

    def describe(self, chunk: Found | None = None) -> dict[str, Any]:
        if chunk is None:
            return self.volume.describe()
        cell, (file, start, stop, _) = chunk
        place = {"file": str(file), "start": start, "stop": file.size if stop is None else stop, "cell": cell}
        return place | self.volume.describe(cell)

    def working_bytes(self, count: int) -> int:
        return self.chunk_bytes * (min(count, REQUESTS_IN_FLIGHT if self.is_remote else 1) + min(count, 1))

    def stored_bytes(self, version: Location) -> int:
        return (version.stop or version.file.size) - version.start

    def where(self, version: Location) -> object:
        return version.file

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return map(function, items) if self._store is None else self._store.map(function, items)

    def _scan_all(self) -> _FullScan | None:
        """None if there are too many cells to keep."""
        batches, errors, size = [np.empty((0, len(self.shape)), np.int64)], [], 0
        for batch in self.volume.scan(self.grid):
            if isinstance(batch, SourceError):
                errors.append(batch.detached())
            elif batch:
                batches.append(np.array(batch, np.int64))
                if (size := size + batches[-1].nbytes) > MAX_INDEX_BYTES // 4:
                    return None
        cells = np.concatenate(batches)
        return _FullScan(cells[cells[:, 0].argsort(kind="stable")], tuple(errors[:_BATCH]))

    def _requests(self, chunks: Sequence[Found]) -> list[tuple[Location, list[int]]]:
        """The reads that fetch these chunks, each with the positions in `chunks` of those that it covers."""
        spans, spanned, alone = [], [], []
        for position, (_, (file, start, stop, _)) in enumerate(chunks):
            if stop is not None and start < stop <= min(file.stat.size, start + self._stored_limit):
                spans.append(Span(file, start, stop))
                spanned.append(position)
            else:  # a whole file, or a range whose own read will say what is wrong with it
                alone.append((chunks[position][1], [position]))
        return alone + [(Location(*span), [spanned[member] for member in members]) for span, members in merge(spans)]

    def _fetch_many(self, chunks: Sequence[Found]) -> Iterator[tuple[int, Bytes]]:
        requests = self._requests(chunks)
        fetched = self.map(self._fetch, [whole for whole, _ in requests])
        for (whole, positions), data in zip(requests, fetched, strict=True):
            for position in positions:
                location = chunks[position][1]
                part: Bytes = data
                if len(positions) > 1:
                    part = memoryview(data)[location.start - whole.start : location.stop - whole.start]
                yield position, part

    def _fetch(self, location: Location) -> bytes:
        if self.is_remote:
            self._engine.asked_server_at = time.monotonic()
        file, start, stop, _ = location
        if stop is None:
            data = file.read_all(self._stored_limit, "the chunk")
        elif stop - start > self._stored_limit and stop <= file.size:
            raise SourceError(f"a chunk of {self.chunk_bytes:,} bytes claims to be stored in {stop - start:,}", file)
        else:
            data = file.read(start, stop, "the chunk")
        if data.endswith(b"\0") and _may_end_unwritten(data, start):
            file.check_written(start + len(data))
        return data

    def _decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        try:
            return self._engine.decode(len(data) > 0, self.volume.decode, cell, location, data)
        except Exception as error:
            part = "" if location.stop in (None, 0) else f" (bytes {location.start:,} to {location.stop:,})"
            raise as_source_error(error, f"{location.file}{part}")  # noqa: B904


def _may_end_unwritten(data: bytes, start: int) -> bool:
    """Whether to ask the disk, which for every file would slow down a sweep. Unwritten space is whole sectors."""
    in_last_sector = (start + len(data) - 1) % _SECTOR_BYTES + 1
    return data.endswith(bytes(min(len(data), in_last_sector, _SUSPECT_ZEROS)))


class PartPolicy:
    """Decides between decoding a part of a large chunk, and decoding all of it for the cache.

    A part wins if little beyond it must be decoded, as when cells line up with the format's blocks. Otherwise a sweep
    would decode the same blocks again and again, so a chunk is decoded whole once its parts have cost an eighth of
    that. What they have cost is forgotten when the cache would have dropped the chunk.
    """

    def __init__(self, chunk_shape: Vector, part_shape: Vector, itemsize: int, cache_bytes: int) -> None:
        if math.prod(part_shape) == 1:
            part_shape = (chunk_shape[0] if chunk_shape[0] * itemsize < _SKIPPED_BYTES else 1, *part_shape[1:])
        self._part_shape = part_shape
        self._voxels = math.prod(chunk_shape)
        self._room = cache_bytes // (self._voxels * itemsize)
        self._spent: OrderedDict[Cell, int] = OrderedDict()  # voxels, for as many chunks as the cache would hold

    @staticmethod
    def may_pay(chunk_bytes: int) -> bool:
        return chunk_bytes >= _SMALLEST_CHUNK_BYTES

    def prefers_part(self, cell: Cell, part: Box) -> bool:
        """Not thread-safe."""
        cost = size = 1  # in voxels: what must be decoded, and what is wanted
        for start, stop, side in zip(part.start, part.stop, self._part_shape, strict=True):
            cost *= stop + -stop % side - (start - start % side)
            size *= stop - start
        if 4 * cost <= 5 * size:
            return 2 * cost <= self._voxels
        spent = self._spent[cell] = self._spent.pop(cell, 0) + cost
        if len(self._spent) > max(1, self._room):
            self._spent.popitem(last=False)
        return 8 * spent <= self._voxels
