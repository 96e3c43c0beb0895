"""Shard files: one shard, a folder of them as a store of byte ranges under 64-bit keys, and a scale stored so.

The format has no checksums, so an index is trusted only if all that it says is consistent.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.codecs.compression import decompress
from chunkfs.core.errors import AccessDeniedError, SourceError, UnlistableError, blame
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.core.limits import MAX_INDEX_BYTES, check_size
from chunkfs.formats.precomputed.encodings import Encoding
from chunkfs.formats.precomputed.files import real_data_name, recent_leftovers, recent_sample
from chunkfs.formats.precomputed.sharding import ENTRY_BYTES, Minishard, MortonGrid, Sharding, parse_minishard
from chunkfs.formats.volume import Location, Volume
from chunkfs.loss.traces import unfinished
from chunkfs.storage import File, Place
from chunkfs.storage.base import Span

# The shard index is read this many entries at a time. That is all of it for nearly every real store.
_PAGE_ENTRIES = 4096
_MAX_PAGES_SEARCHED = 16

_EMPTY = parse_minishard(b"")

SHARD_NAME = re.compile(r"([0-9a-fA-F]+)\.(shard|index|data)")

_MAX_PROBED_SHARD_BITS = 16  # where there is no listing

_FEW_CELLS = 4096  # up to here, working out the minishards of a box is cheaper than reading them all


class Shard(NamedTuple):
    """`head` holds the shard index. It is `data` itself, except in the obsolete layout of .index and .data files."""

    head: File
    data: File
    number: int
    sharding: Sharding
    grid: MortonGrid | None  # the keys that may occur, if not all
    base: int  # the byte of `data` from which offsets count

    def find(self, key: int, minishard: int) -> Span | None:
        found = self.minishard(minishard).find(key)
        if found is None:
            return None
        start = self.base + found[0]
        if (stop := start + found[1]) > self.data.stat.size:
            raise self._cut_short(stop, f"key {key}")
        return Span(self.data, start, stop)

    def minishard(self, number: int) -> Minishard:
        return self.data.cached((self, number), self._load_minishard, number)

    def occupied(self) -> list[int]:
        """The minishards that are not plainly empty."""
        check_size("the shard index", self.sharding.index_bytes, MAX_INDEX_BYTES)
        if moved := self._moved_entries():
            return list(moved)
        numbers: list[int] = []
        for first, page in self._pages():
            in_use = (page[:, 0] != page[:, 1]) | (page[:, 1] > self.data.size - self.base)
            numbers += (first + np.flatnonzero(in_use)).tolist()
        if not numbers:
            self._check_not_blank()
        return numbers

    def _load_minishard(self, number: int) -> Minishard:
        moved = self._moved_entries()
        if moved and number not in moved:
            return _EMPTY
        minishard = self._read_entry(moved.get(number, number))
        if not self.sharding.all_belong(minishard.keys, self.number, number):
            raise self._inconsistent(number, "keys that belong elsewhere")
        return minishard

    def _read_entry(self, number: int) -> Minishard:
        """The minishard index that an entry of the shard index points to."""
        position = number % _PAGE_ENTRIES
        start, stop = self._page(number - position)[position].tolist()
        what = f"the index of minishard {number}"
        if self.base + stop > self.data.size:
            raise self._cut_short(self.base + stop, what)
        if start == stop:
            self._check_not_blank()
            return _EMPTY
        if stop - start > MAX_INDEX_BYTES:
            raise SourceError(f"{what} claims {stop - start:,} bytes, but the limit is {MAX_INDEX_BYTES:,}", self.data)
        stored = self.data.read(self.base + start, self.base + stop, what)
        if self.grid is not None and not stored.strip(b"\0"):  # it would pass for a list of key 0 alone
            raise SourceError(f"{what} is all zeros (incomplete copy?)", self.data)
        try:
            is_raw = self.sharding.index_encoding == "raw"
            minishard = parse_minishard(stored if is_raw else decompress("gzip", stored, self._index_limit()))
        except SourceError as error:
            raise SourceError(f"{what}: {error.cause}", self.data) from error

        keys, starts, sizes = minishard.keys, minishard.starts, minishard.sizes
        if ((starts < stop) & (starts + sizes > start) & (sizes > 0)).any():
            raise self._inconsistent(number, "values that overlap the index itself")
        if self.grid is None or (on_grid := self.grid.holds(keys)).all():
            return minishard
        if sizes[~on_grid].any():  # empty ones are how neuroglancer-scripts fills gaps between keys
            raise self._inconsistent(number, f"keys outside the grid of {list(self.grid.shape)} cells")
        return Minishard(keys[on_grid], starts[on_grid], sizes[on_grid])

    def _index_limit(self) -> int:
        """A shard cannot have many more keys than bytes, nor more than its grid."""
        keys = self.data.size + (1 << 16)
        return min(MAX_INDEX_BYTES, 24 * (keys if self.grid is None else min(keys, sum(self.grid.masks) + 1)))

    def _moved_entries(self) -> dict[int, int]:
        """The entry of each minishard, if they are not in their places.

        neuroglancer-scripts skips empty minishards and pads the shard index with entries that point at the end of the
        file. Taken at its word, such an index hides chunks.
        """
        if not 1 < 1 << self.sharding.minishard_bits <= _PAGE_ENTRIES:
            return {}
        page = self._page(0)
        if not page[-1, 0] == page[-1, 1] == self.data.size - self.base:
            return {}
        return self.data.cached((self, "moved"), self._find_moved_entries, page)

    def _find_moved_entries(self, page: NDArray[np.uint64]) -> "_Entries":
        def owner(entry: int) -> int:
            keys = self._read_entry(entry).keys
            return self.sharding.address(keys.item(0))[1] if len(keys) else entry

        count = int((page[:, 0] != page[:, 1]).sum())
        if not count or (page[count:] != page[-1]).any() or owner(count - 1) == count - 1:
            return _Entries()
        moved = _Entries({owner(entry): entry for entry in range(count)})
        if len(moved) < count:
            raise SourceError("the shard index lists a minishard twice", self.head)
        return moved

    def _check_not_blank(self) -> None:
        """Writers fill in the shard index last, so an interrupted one leaves data behind an index of zeros."""
        is_searchable = 1 << self.sharding.minishard_bits <= _MAX_PAGES_SEARCHED * _PAGE_ENTRIES
        if self.data.size > self.base and is_searchable and not any(page.any() for _, page in self._pages()):
            raise SourceError("holds data, but its shard index is all zeros (interrupted write?)", self.head)

    def _pages(self) -> Iterator[tuple[int, NDArray[np.uint64]]]:
        return ((first, self._page(first)) for first in range(0, 1 << self.sharding.minishard_bits, _PAGE_ENTRIES))

    def _page(self, first: int) -> NDArray[np.uint64]:
        """Rows of (start, stop), from the entry `first` on."""
        size = self.sharding.index_bytes
        if self.head.size < size or (self.head is not self.data and self.head.size != size):
            cause = f"the shard index takes {size:,} bytes but the file has {self.head.size:,} (incomplete copy?)"
            raise SourceError(cause, self.head)
        start, stop = first * ENTRY_BYTES, min(size, (first + _PAGE_ENTRIES) * ENTRY_BYTES)
        return np.frombuffer(self.head.cached((start, stop), self.head.read, start, stop), "<u8").reshape(-1, 2)

    def _cut_short(self, stop: int, what: str) -> SourceError:
        cause = f"{what} ends at byte {stop:,} but the file has {self.data.size:,} bytes (incomplete copy?)"
        return SourceError(cause, self.data)

    def _inconsistent(self, minishard: int, what: str) -> SourceError:
        return SourceError(f"minishard {minishard} lists {what} (damaged, or written for another `info`?)", self.data)


class _Entries(dict[int, int]):
    @property
    def nbytes(self) -> int:
        return 100 * len(self)


class Shards(NamedTuple):
    folder: Place
    sharding: Sharding
    grid: MortonGrid | None = None  # the keys that may occur, if not all

    def find(self, key: int) -> Span | None:
        """Where a key's value lies, still in the sharding's data encoding. None only if provably absent."""
        number, minishard = self.sharding.address(key)
        shard = self.open(number)
        return shard and shard.find(key, minishard)

    def open(self, number: int) -> Shard | None:
        return self.folder.recent((self.sharding, self.grid, number), self._open, number)

    def scan(self, near: Iterable[int] | None = None) -> Iterator[NDArray[np.uint64] | SourceError]:
        """The keys of each minishard, or why it cannot be read. `near` limits the walk to those keys' minishards."""
        if near is not None:
            return self._keys_at(sorted(set(map(self.sharding.address, near))))
        numbers, lost = self.list_shards()
        return itertools.chain(lost.values(), self.scan_shards(numbers))

    def scan_shards(self, numbers: Iterable[int]) -> Iterator[NDArray[np.uint64] | SourceError]:
        return self._keys_at(itertools.chain.from_iterable(self.folder.store.map(self._occupied, numbers)))

    def list_shards(self) -> tuple[Iterable[int], dict[int, SourceError]]:
        """The shards that may exist, and those of which a copy has left only a temporary file."""
        found, leftovers = set(), {}
        try:
            for name, _ in self.folder.stored_children():
                if (number := self.number_of(name)) is not None:
                    found.add(number)
                elif (number := self.number_of(real_data_name(name) or "")) is not None:
                    leftovers[number] = name
        except (UnlistableError, AccessDeniedError):
            if self.sharding.shard_bits > _MAX_PROBED_SHARD_BITS:
                raise
            return range(1 << self.sharding.shard_bits), {}
        return sorted(found), {at: unfinished(self.folder, leftovers[at]) for at in sorted(leftovers.keys() - found)}

    def number_of(self, name: str) -> int | None:
        """The shard that a file of this name belongs to."""
        match = SHARD_NAME.fullmatch(name)
        if match is None or (number := int(match[1], 16)) >> self.sharding.shard_bits:
            return None
        return number if self.sharding.stem(number) == match[1] else None

    def mismatch(self) -> SourceError | None:
        """Why the folder does not look like this store at all, if it does not."""
        names = self._names()
        if any(self.number_of(name) is not None for name in names):
            return None
        if self.grid is None:  # such stores keep unrelated files beside their shards, but none named like a key
            names = tuple(name for name in names if name.partition(".")[0].isdigit())
        return self._unexpected(min(names)) if names else None

    def unfinished(self) -> SourceError | None:
        """One of the shards of which a copy has left only a temporary file."""
        for real, leftover in recent_leftovers(self.folder).items():
            if self.number_of(real) is not None and not (self.folder / real).is_file():
                return unfinished(self.folder, leftover)
        return None

    def doubt(self) -> SourceError | None:
        """Why a missing shard would not prove that its keys are absent."""
        for name in self._names():
            match = SHARD_NAME.match(name)
            if match and match[2] == "shard" and self.number_of(match[0]) is None:
                return self._unexpected(name)
        return self.mismatch()

    def _open(self, number: int) -> Shard | None:
        expected, index_bytes = f"{self.sharding.stem(number)}.shard", self.sharding.index_bytes
        try:
            file = self.folder.stored_file(expected, min(index_bytes, _PAGE_ENTRIES * ENTRY_BYTES))
        except AccessDeniedError:  # a bucket that cannot be listed answers so for an absent file
            if pair := self._open_pair(number):
                return pair
            raise
        if file is not None:
            return Shard(file, file, number, self.sharding, self.grid, index_bytes)
        if pair := self._open_pair(number):
            return pair
        if error := self.doubt():
            raise error
        for real, leftover in recent_leftovers(self.folder).items():
            if self.number_of(real) == number:
                raise unfinished(self.folder, leftover)
        for name in recent_sample(self.folder).names:
            if name.startswith(expected) and name != expected:  # compressed, for one
                raise SourceError(f"is missing, though there is a {name}", self.folder / expected)
        return None

    def _open_pair(self, number: int) -> Shard | None:
        names = [f"{self.sharding.stem(number)}.{extension}" for extension in ("index", "data")]
        index, data = map(self.folder.stored_file, names)
        if index and data:
            return Shard(index, data, number, self.sharding, self.grid, 0)
        if index or data:
            missing = names[1] if index else names[0]
            raise SourceError("is missing, though the other half of its shard is there", self.folder / missing)
        return None

    def _occupied(self, number: int) -> list[tuple[int, int] | SourceError]:
        try:
            with blame(self.folder):
                shard = self.open(number)
                return [(number, minishard) for minishard in shard.occupied()] if shard else []
        except SourceError as error:
            return [error.detached()]

    def _keys_at(
        self, addresses: Iterable[tuple[int, int] | SourceError]
    ) -> Iterator[NDArray[np.uint64] | SourceError]:
        def keys(address: tuple[int, int] | SourceError) -> NDArray[np.uint64] | SourceError | None:
            if isinstance(address, SourceError):
                return address
            try:
                shard = self.open(address[0])
                return shard.minishard(address[1]).keys if shard else None
            except SourceError as error:
                return error.detached()

        last_error = None
        for found in self.folder.store.map(keys, addresses):
            if isinstance(found, SourceError):
                if str(found) != last_error:  # a damaged shard index fails all its minishards alike
                    yield found
                last_error = str(found)
            elif found is not None and len(found):
                yield found

    def _names(self) -> tuple[str, ...]:
        """The first few, as they will be once any copy has finished."""
        return tuple([real_data_name(name) or name for name in recent_sample(self.folder).names])

    def _unexpected(self, name: str) -> SourceError:
        first, last = self.sharding.stem(0), self.sharding.stem((1 << self.sharding.shard_bits) - 1)
        expected = f"{first}.shard" if first == last else f"{first}.shard to {last}.shard"
        return SourceError(f"holds {name}, but `info` describes a sharded layout of {expected}", self.folder)


@dataclass(frozen=True, kw_only=True)
class ShardedVolume(Volume):
    shards: Shards
    morton: MortonGrid
    encoding: Encoding

    @property
    def is_packed(self) -> bool:
        return self.shards.sharding.preshift_bits >= 3  # the bits of a key that tell the cells of a cube apart

    def key_parts(self) -> tuple[object, ...]:
        return "precomputed shards", self.encoding.name, self.encoding.block_xyz, self.shards.sharding.data_encoding

    def locate(self, cell: Cell) -> Location | None:
        span = self.shards.find(self.morton.key(cell))
        return None if span is None else Location(*span)

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        compression = "gzip" if self.shards.sharding.data_encoding == "gzip" else None
        try:
            return self.encoding.decode(data, compression, self.shape_of(cell), self.dtype, self.preferred_order)
        except SourceError as error:
            raise SourceError(f"key {self.morton.key(cell)}: {error.cause}") from error

    @property
    def part_shape(self) -> Vector | None:
        return (1, 1, 1, 1) if self.encoding.name == self.shards.sharding.data_encoding == "raw" else None

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        if self.part_shape is None or location.stop is None:
            return None
        span = Span(location.file, location.start, location.stop)
        return self.encoding.read_part(span, self.shape_of(cell), self.dtype, part)

    def scan(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        cells = cells.intersect(self.grid)
        is_small = cells.size <= _FEW_CELLS
        if not is_small and (doubt := self.shards.doubt()):
            yield doubt
        for keys in self.shards.scan(map(self.morton.key, cells.points()) if is_small else None):
            yield keys if isinstance(keys, SourceError) else [(*cell, 0) for cell in self.morton.cells(keys)]

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        facts: dict[str, str | int] = {"encoding": self.encoding.name, "sharding": str(self.shards.sharding)}
        if cell is not None:
            key = self.morton.key(cell)
            shard, minishard = self.shards.sharding.address(key)
            facts |= {"shard": shard, "minishard": minishard, "key": key}
        return facts
