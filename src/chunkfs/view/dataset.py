"""An N5 dataset over a volume: which of its chunks exist, and what they hold. `Geometry` defines the words."""

import contextlib
import functools
import itertools
import math
import struct
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from chunkfs.errors import SourceError, UnlistableError, as_source_error
from chunkfs.formats.volume import Location
from chunkfs.grid import Box, Cell, Vector, add
from chunkfs.view.assembly import Assembler, compact
from chunkfs.view.decoder import Decoder, Stored, plan_requests
from chunkfs.view.geometry import Geometry
from chunkfs.view.layout import Layout

# Up to this many source cells, asking for each is cheaper than walking the files.
_MOST_TO_PROBE = 4096
_BATCH = 256


class Dataset:
    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        self.layout = layout
        self.decoder = decoder
        self.volume = layout.volume
        self.dtype = layout.component.dtype
        self.identity = decoder.identity(layout)
        self.geometry = geometry = Geometry(layout)
        self.grid = geometry.grid
        self._assembler = Assembler(layout, geometry)
        self._volume_identity = decoder.identity(layout.volume)
        self._header = struct.Struct(f">HH{len(layout.dimensions)}I")
        self._is_one_to_one = geometry.is_direct and not geometry.shares_sources

    def header(self, shape: Vector) -> bytes:
        return self._header.pack(0, len(shape), *shape)

    def file_size(self, shape: Vector) -> int:
        return self._header.size + math.prod(shape) * self.dtype.itemsize

    def sources(self, cell: Cell) -> Iterator[Stored]:
        """The stored source chunks under a cell. Reads at most indexes; raises if one cannot be decided."""
        if not self.geometry.is_direct:
            return self._locate_all(self.geometry.source_cells(Box.at(cell)))
        source = self.geometry.only_source_cell(cell)
        if source is None or (location := self.decoder.locate(self.volume, source)) is None:
            return iter(())
        return iter([(source, location)])

    def is_filled(self, cell: Cell) -> bool:
        """Whether the cell exists even with no source chunk under it, because the fill value is not zero."""
        return self.volume.fill is not None and self.geometry.source_cells(Box.at(cell)).size > 0

    def key(self, cell: Cell, sources: Sequence[Stored]) -> Hashable:
        """Identifies the chunk's content."""
        return self.identity, cell, hash(tuple(sources))

    def read(self, cell: Cell) -> NDArray[Any] | None:
        """A chunk's voxels through the cache, so do not change them. None if it is absent."""
        sources = list(self.sources(cell))
        if not sources and not self.is_filled(cell):
            return None
        return self.decoder.cache.get(self.key(cell, sources), self.build, cell, sources)

    def build(self, cell: Cell, sources: Sequence[Stored]) -> NDArray[Any]:
        """A chunk's voxels as they stand in its file. The result is not cached."""
        try:
            if self._is_one_to_one and sources:
                return self._assembler.convert(cell, self.decoder.decode(self.volume, *sources[0]))
            # A traceback would keep the generator alive, and with it the reservations that others wait for.
            with contextlib.closing(self._source_voxels(sources)) as decoded:
                return self._assembler.assemble(cell, sources, decoded)
        except Exception as error:
            raise as_source_error(error, sources[0][1].file if sources else f"cell {list(cell)}")  # noqa: B904

    def preload(self, cells: Sequence[Cell]) -> None:
        """Bring chunks into the cache. Each is reserved only as its own read begins, so that a stall holds up few."""
        store = self.decoder.store
        found = store.map(lambda cell: (cell, list(self.sources(cell))), cells)
        stored = [(cell, sources) for cell, sources in found if sources]
        if self._is_one_to_one:
            requests = plan_requests(self.volume, [sources[0] for _, sources in stored])
            list(store.map(self._preload_neighbours, [[stored[at] for at in positions] for _, positions in requests]))
        else:
            list(store.map(self._preload_one, stored))

    def scan(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The cells that exist, each once, in batches that follow the source's files; see `Volume.scan`."""
        cells = cells or self.grid
        if self.volume.fill is not None:
            yield from _batches(self.geometry.cells_over(self.geometry.data).intersect(cells).points())
            return
        # A cell comes with the first source cell under it. Remembering those already given would take unbounded memory.
        first_source = functools.lru_cache(maxsize=_MOST_TO_PROBE)(self._first_source)
        for batch in self.scan_sources(cells):
            if isinstance(batch, SourceError):
                yield batch
                continue
            yield from _batches(
                cell
                for source in batch
                for cell in self.geometry.cells_over(self.volume.box(source)).intersect(cells).points()
                if self.geometry.is_direct or first_source(cell) == source
            )

    def scan_sources(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The stored source cells under `cells`, with those that are in doubt or the errors that hide them."""
        wanted = self.geometry.source_cells(cells or self.grid)
        if wanted.size > _MOST_TO_PROBE or (cells is None and wanted == self.volume.grid):
            try:
                for batch in self.volume.scan(wanted):
                    if isinstance(batch, SourceError):
                        yield batch
                    elif inside := [cell for cell in batch if wanted.holds(cell)]:
                        yield inside
                return
            except UnlistableError:
                pass
        yield from self._probe(wanted)

    def indices(self, prefix: Cell) -> Iterable[int]:
        """The next index of each cell that exists and begins with `prefix`, ascending."""
        rest = self.grid.stop[len(prefix) :]
        cells = Box(prefix + (0,) * len(rest), add(prefix, (1,) * len(prefix)) + rest)
        if self.volume.fill is not None:
            filled = self.geometry.cells_over(self.geometry.data).intersect(cells)
            return range(filled.start[len(prefix)], filled.stop[len(prefix)]) if filled.size else ()
        found: set[int] = set()
        for batch in self.scan(cells):
            if isinstance(batch, SourceError):  # it does not say which cells it hides, and those must be listed
                return [index for index in range(rest[0]) if len(rest) > 1 or self._first_source((*prefix, index))]
            found.update(cell[len(prefix)] for cell in batch)
        return sorted(found)

    def _preload_neighbours(self, chunks: Sequence[tuple[Cell, list[Stored]]]) -> None:
        def finish(position: int, voxels: NDArray[Any]) -> NDArray[Any]:
            return self._assembler.convert(chunks[position][0], voxels)

        keys = [self.key(*chunk) for chunk in chunks]
        for _ in self.decoder.fill_cache(self.volume, [sources[0] for _, sources in chunks], keys, finish):
            pass

    def _preload_one(self, chunk: tuple[Cell, list[Stored]]) -> None:
        cache, key = self.decoder.cache, self.key(*chunk)
        if cache.reserve(key):
            try:
                voxels = self.build(*chunk)
            except BaseException:
                cache.release(key)
                raise
            cache.fulfil(key, voxels)

    def _first_source(self, cell: Cell) -> Cell | None:
        return next(filter(self._may_be_stored, self.geometry.source_cells(Box.at(cell)).points()), None)

    def _may_be_stored(self, source: Cell) -> bool:
        try:
            return self.decoder.locate(self.volume, source) is not None
        except SourceError:
            return True

    def _probe(self, source_cells: Box) -> Iterator[list[Cell]]:
        verdicts = self.decoder.store.map(self._may_be_stored, source_cells.points())
        return _batches(itertools.compress(source_cells.points(), verdicts))

    def _locate_all(self, source_cells: Box) -> Iterator[Stored]:
        locate = functools.partial(self.decoder.locate, self.volume)
        locations: Iterable[Location | None] = self.decoder.store.map(locate, source_cells.points())
        return ((cell, at) for cell, at in zip(source_cells.points(), locations, strict=True) if at is not None)

    def _source_voxels(self, sources: Sequence[Stored]) -> Generator[tuple[int, NDArray[Any]], None, None]:
        decoder, volume = self.decoder, self.volume
        if not self.geometry.shares_sources:  # so they are not worth keeping
            yield from decoder.decode_many(volume, sources)
            return
        keys = [(self._volume_identity, *source) for source in sources]
        others = set(range(len(sources)))
        for position, voxels in decoder.fill_cache(volume, sources, keys, lambda _, voxels: compact(voxels)):
            others.remove(position)
            yield position, voxels
        for position in others:  # only now, so that two threads never wait for each other's reservations
            yield position, decoder.cache.get(keys[position], self._decode_compact, sources[position])

    def _decode_compact(self, source: Stored) -> NDArray[Any]:
        return compact(self.decoder.decode(self.volume, *source))


def _batches(cells: Iterator[Cell]) -> Iterator[list[Cell]]:
    while batch := list(itertools.islice(cells, _BATCH)):
        yield batch
