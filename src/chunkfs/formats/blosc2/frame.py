"""A frame as a numbered sequence of chunks, and as one sequence of decoded bytes. Its index is read in pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes, blosc2
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Vector
from chunkfs.core.limits import MAX_CHUNK_BYTES, MAX_INDEX_BYTES, check_size
from chunkfs.formats.blosc2.chunk import Blocks, StoredChunk
from chunkfs.formats.blosc2.header import FrameHeader
from chunkfs.formats.volume import Location
from chunkfs.storage import File
from chunkfs.storage.base import Span, merge

PAGE = 1 << 14  # index entries
PIECE_BYTES = 1 << 20

# Index entries that stand for a whole chunk. Any other negative entry is damage.
_ZEROS, _NANS, _UNINITIALISED = ((run << 56) - (1 << 63) for run in (blosc2.ZEROS, blosc2.NANS, blosc2.UNINITIALISED))


class Mark(Enum):
    """What the index says of a chunk besides its place. It is a Location's `detail`."""

    NAN_RUN = auto()
    SHARED = auto()  # another entry points here too


class _Page(NamedTuple):
    entries: NDArray[np.int64]
    following: NDArray[np.int64]  # for each entry, the next higher one; negated if the entry occurs twice

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes + self.following.nbytes


@dataclass(frozen=True)
class Frame:
    file: File  # of a sparse frame, chunks.b2frame
    header: FrameHeader

    def count(self) -> int:
        """The number of chunks."""
        if self.header.chunk_size is not None:
            return -(-self.header.size // self.header.chunk_size)
        return self._index().header().size // 8 if self.header.size else 0

    def is_uneven(self) -> bool:
        """Whether chunks vary in length although the header says not. Old writers allow a short one anywhere."""
        step, count = self.header.chunk_size, self.count()
        if step is None or not count:
            return False
        if self._index().header().size // 8 > count:
            return True
        rest = self.header.size % step
        last = self.locate(count - 1) if rest else None
        return last is not None and last.detail is None and rest < self.stored(count - 1, last).header().size <= step

    def has_whole_index(self) -> bool:
        """Whether the trailer begins after the index. A copy that stopped in preallocated space has zeros there."""
        if not self.header.size:
            return True
        index = self._index()
        if not any(index.fetch(0, 1)):
            return False
        end = index.header().stored
        return any(index.fetch(end, end + 1))

    def locate(self, number: int) -> Location | None:
        """None for a chunk of zeros, or one never written. The range may run past the end of the chunk."""
        page = self.file.cached(("blosc2 index", number // PAGE), self._read_page, number // PAGE)
        entry, following = page.entries.item(number % PAGE), page.following.item(number % PAGE)
        header = self.header
        if entry in (_ZEROS, _UNINITIALISED):
            return None
        if entry == _NANS:
            return Location(self.file, 0, 0, Mark.NAN_RUN)
        if not 0 <= entry < (1 << 32 if header.is_sparse else header.stored):
            raise SourceError(f"the index is damaged: it puts chunk {number} at {entry:,}", self.file)
        detail = Mark.SHARED if following < 0 else None
        if header.is_sparse:
            folder, name = self.file.place.parent, f"{entry:08X}.chunk"
            file = folder.stored_file(name)
            if file is None:
                self.check_index()
                raise SourceError(f"is missing, but should hold chunk {number} (incomplete copy?)", folder / name)
            return Location(file, detail=detail)
        stop = min(abs(following), entry + self._longest_chunk, header.stored)
        return Location(self.file, header.length + entry, header.length + stop, detail)

    def stored_numbers(self, start: int, stop: int) -> Iterator[NDArray[np.int64] | SourceError]:
        """In batches, the chunks from `start` to `stop` that are not absent, and the errors of unreadable pages."""
        for page in range(start // PAGE, -(-stop // PAGE)):
            try:
                self._checked_index()
            except SourceError as error:
                yield error
                return
            try:
                entries = self._read_entries(page)
            except SourceError as error:
                yield error
                continue
            numbers = page * PAGE + np.flatnonzero((entries != _ZEROS) & (entries != _UNINITIALISED))
            yield numbers[(start <= numbers) & (numbers < stop)]

    def decode(
        self, number: int, location: Location, data: Bytes, size: int, block_shape: Vector | None
    ) -> Bytes | None:
        """The `size` bytes of a chunk, given what lies at its location. None for a run of NaN."""
        if location.detail is Mark.NAN_RUN:
            return None
        chunk = self.stored(number, location)
        self.check_index()
        with chunk.blamed():
            if len(data) < blosc2.HEADER_BYTES:  # a damaged entry for another chunk may have cut the range short
                data = chunk.fetch(0, min(blosc2.HEADER_BYTES, chunk.limit - chunk.start))
            header = blosc2.parse_header(data)
            _check_chunk(header, location, size)
            if len(data) < header.stored:
                data = chunk.fetch(0, header.stored)
            if header.run == blosc2.NANS:
                return None
            return blosc2.decompress(header, data, self.header.typesize, block_shape)

    def read(self, number: int, size: int, start: int, stop: int) -> Bytes:
        """A range of the decoded bytes of a chunk that should have `size` of them."""
        location = self.locate(number)
        if location is None:
            return bytes(stop - start)
        if location.detail is Mark.NAN_RUN:
            return blosc2.repeat(blosc2.run_item(blosc2.NANS, self.header.typesize), start, stop)
        chunk = self.stored(number, location)
        with chunk.blamed():
            _check_chunk(chunk.header(), location, size)
        data = chunk.read(start, stop, self.header.typesize, PIECE_BYTES, MAX_CHUNK_BYTES)
        self.check_index()
        return data

    def blocks(self, number: int, location: Location, size: int, block_bytes: int) -> Blocks:
        """The blocks of a stored chunk that should have `size` bytes. Follow a read of them with `check_index`."""
        tag = ("blosc2 blocks", number, location.start, location.detail, size, block_bytes)
        return location.file.cached(tag, self._read_blocks, number, location, size, block_bytes)

    def check_index(self) -> None:
        """A sparse frame's chunk files mean something only with the index that names them."""
        if self.header.is_sparse:
            self.file.read(0, 1)

    def stored(self, number: int, location: Location) -> StoredChunk:
        limit = location.file.size if self.header.is_sparse else self.header.index_start
        return StoredChunk(location.file, location.start, limit, f"chunk {number}")

    @cached_property
    def _longest_chunk(self) -> int:
        """Writers store a chunk as it is if compression would make it longer."""
        return (self.header.chunk_size or MAX_CHUNK_BYTES) + blosc2.HEADER_BYTES

    def _read_blocks(self, number: int, location: Location, size: int, block_bytes: int) -> Blocks:
        chunk = self.stored(number, location)
        with chunk.blamed():
            _check_chunk(chunk.header(), location, size)
            return Blocks.of(chunk, block_bytes)

    def _index(self) -> StoredChunk:
        return StoredChunk(self.file, self.header.index_start, self.header.frame_length, "the index")

    def _checked_index(self) -> StoredChunk:
        index = self._index()
        size = index.header().size
        if size != 8 * self.count():
            raise SourceError(f"the index has {size:,} bytes, but the frame has {self.count():,} chunks", self.file)
        return index

    def _read_entries(self, page: int) -> NDArray[np.int64]:
        start, stop = 8 * PAGE * page, 8 * min(PAGE * (page + 1), self.count())
        return np.frombuffer(self._checked_index().read(start, stop, 8, 8 * PAGE, MAX_INDEX_BYTES), "<i8")

    def _read_page(self, page: int) -> _Page:
        entries = self._read_entries(page).copy()  # or it would keep a larger piece alive
        offsets, position, uses = np.unique(entries, return_inverse=True, return_counts=True)
        following = np.append(offsets[1:], np.iinfo(np.int64).max)
        return _Page(entries, np.where(uses > 1, -following, following)[position])


def _check_chunk(header: blosc2.ChunkHeader, location: Location, size: int) -> None:
    if header.size != size:
        raise blosc2.ChunkError(f"claims to hold {header.size:,} bytes, but should hold {size:,}")
    if header.stored > 4 * size + (1 << 20):  # room for a table of the smallest blocks, and a dictionary
        raise blosc2.ChunkError(f"claims to take {header.stored:,} bytes to store {size:,}")
    # No writer stores two chunks in one place, but an index with a stretch of zeros in it says just that.
    if location.detail is Mark.SHARED and header.run != blosc2.REPEAT:
        raise blosc2.ChunkError("has the same place as another chunk, so the index is damaged")


@dataclass(frozen=True)
class Stream:
    frame: Frame
    used: int | None = None  # the bytes of each chunk that count, if the rest is padding

    def read(self, start: int, stop: int) -> Bytes:
        parts = [self.frame.read(*part) for part in self._parts(start, stop)]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def is_stored(self, start: int, stop: int) -> bool:
        """Reads no more than the index. Where chunks vary in length, none can be absent."""
        if self.frame.header.chunk_size is None:
            return True
        return any(self.frame.locate(number) for number, *_ in self._parts(start, stop))

    def chunk_at(self, position: int) -> int:
        return next(self._parts(position, position + 1))[0]

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """For each chunk under the range: its number, its size, and the range within it."""
        header = self.frame.header
        while start < stop:
            if header.chunk_size is None:
                bounds = self.frame.file.cached("blosc2 chunk bounds", self._measure)
                number = int(bounds.searchsorted(start, "right")) - 1
                offset = start - bounds.item(number)
                size = used = bounds.item(number + 1) - bounds.item(number)
            else:
                number, offset = divmod(start, self.used or header.chunk_size)
                size = min(header.chunk_size, header.size - number * header.chunk_size)
                used = self.used or size
            end = min(used, offset + stop - start)
            yield number, size, offset, end
            start += end - offset

    def _measure(self) -> NDArray[np.int64]:
        """Where each chunk of varying length starts. Only the chunks' own headers record that."""
        frame, count = self.frame, self.frame.count()
        check_size("the index", 8 * count, MAX_INDEX_BYTES)
        bounds = np.zeros(count + 1, np.int64)
        for first in range(0, count, PAGE):
            numbers = range(first, min(first + PAGE, count))
            bounds[first + 1 : numbers.stop + 1] = self._sizes(numbers)
        np.cumsum(bounds, out=bounds)
        if bounds[-1] != frame.header.size:
            raise SourceError(
                f"its chunks hold {bounds[-1]:,} bytes, but should hold {frame.header.size:,}", frame.file
            )
        return bounds

    def _sizes(self, numbers: range) -> list[int]:
        frame, store = self.frame, self.frame.file.place.store
        chunks = []
        locations = (store.map if frame.header.is_sparse else map)(frame.locate, numbers)
        for number, location in zip(numbers, locations, strict=True):
            if location is None or location.detail is Mark.NAN_RUN:
                raise SourceError(
                    f"its chunks vary in length, and the length of chunk {number}, a run of zeros or NaN, "
                    "was not recorded",
                    frame.file,
                )
            chunks.append(frame.stored(number, location))
        spans = [Span(file, start, min(start + blosc2.HEADER_BYTES, limit)) for file, start, limit, _ in chunks]
        sizes = [0] * len(chunks)

        def measure(request: tuple[Span, list[int]]) -> None:
            (file, start, stop), members = request
            data = memoryview(file.read(start, stop))
            for member in members:
                with chunks[member].blamed():
                    sizes[member] = blosc2.parse_header(data[spans[member].start - start :]).size

        list(store.map(measure, merge(spans)))
        return sizes
