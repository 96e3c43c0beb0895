"""An array as it is shown: which of its chunks exist, and what they hold. `Geometry` defines the words."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.core.errors import SourceError, UnlistableError, as_source_error, blame
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.core.scheduler import scheduler
from chunkfs.engine.budget import UNCOUNTED_BYTES
from chunkfs.engine.chunks import Found, compact, fill_cache, shared_chunks
from chunkfs.engine.engine import Engine
from chunkfs.engine.request_threads import for_this_client
from chunkfs.images.geometry import Assembler, Geometry, Slices
from chunkfs.images.window import Window

Sources = Sequence[Found]  # the source chunks under a cell

# Up to this many source cells, asking for each is cheaper than walking the files.
_MOST_TO_PROBE = 4096
_BATCH = 256
_FETCH_BYTES = 8 << 20
_SMALL_BYTES = 64 << 10
_START, _STOP = operator.attrgetter("start"), operator.attrgetter("stop")

_REMOTE_THREADS = 32
_LARGE_READ_BYTES = 64 << 20
_OWN_READ_BYTES = 1 << 20  # smaller chunks gain more from sharing a read with their neighbours
_BATCH_BYTES = 4 << 20

_Cut = tuple[int, slice, slice]  # along one axis: a cell's index, the part of its chunk, and where that goes


class Dataset:
    """Thread-safe. Chunks are cropped at the edges, with the first axis fastest. They are shared: do not change them.

    With `declares_fill`, a chunk that holds only the source's fill value may be absent, and `fill_value` says so.
    If `has_every_chunk` says yes, none is absent. It is asked only when that matters, since it may look for chunks.
    """

    def __init__(
        self,
        window: Window,
        engine: Engine,
        *,
        declares_fill: bool = False,
        has_every_chunk: Callable[[], bool] = lambda: False,
    ) -> None:
        window = window.regrouped() if engine.may_regroup else window
        self.window, self.engine, self.source = window, engine, window.source
        self.shape, self.chunk_shape, self.dtype = window.shape, window.chunk_shape, window.component.dtype
        self.geometry = geometry = Geometry(window)
        self.grid = geometry.grid
        self.identity = engine.identity(window)
        self.is_remote = self.source.is_remote
        self.chunk_bytes = math.prod(self.chunk_shape) * self.dtype.itemsize
        self.cached_bytes = max(self.chunk_bytes, self.source.chunk_bytes)

        item = np.frombuffer(self.source.fill or bytes(self.source.dtype.itemsize), self.source.dtype)
        self.blank: np.generic = window.component.extract(item, self.source.dtype).astype(self.dtype).flat[0]
        # One value cannot stand for both the fill and the zeros around the data.
        is_declared = declares_fill and window.in_dataset(window.data) == Box.of(self.shape)
        self._declares_fill, self.has_every_chunk = declares_fill, has_every_chunk
        self._shows_fill = self.source.fill is not None and not (is_declared and not window.component.item_shape)
        self.fill_value: np.generic = self.dtype.type(0) if self._shows_fill else self.blank  # of absent chunks
        self._assembler = Assembler(window, geometry)
        self._is_one_to_one = geometry.is_direct and not geometry.shares_sources
        self.is_packed = self._is_one_to_one and self.source.is_packed
        # Reading such a chunk again costs about as little as keeping it, and the kernel reads ahead within its file.
        self.is_cheap = self.is_packed and not self.is_remote and self.cached_bytes <= _SMALL_BYTES
        self._cost_of_one = self.chunk_bytes + self.source.working_bytes(1)

    def with_chunks(self, chunk_shape: Vector) -> "Dataset":
        return self.over(self.window.with_chunks(chunk_shape))

    def over(self, window: Window, has_every_chunk: Callable[[], bool] | None = None) -> "Dataset":
        has_every_chunk = has_every_chunk or self.has_every_chunk
        return Dataset(window, self.engine, declares_fill=self._declares_fill, has_every_chunk=has_every_chunk)

    def find(self, cell: Cell) -> Sources | None:
        """None if the cell is provably absent. Reads at most indexes, and raises if that does not decide it."""
        geometry = self.geometry
        if not geometry.is_direct:
            sources = self.source.find_all(geometry.source_cells(Box.at(cell)))
        elif (only := geometry.only_source_cell(cell)) is not None and (version := self.source.find(only)) is not None:
            return [(only, version)]
        else:
            sources = []
        exists = sources or (self._shows_fill and geometry.source_cells(Box.at(cell)).size) or self.has_every_chunk()
        return sources if exists else None

    def count_stored(self, cells: Iterable[Cell]) -> int:
        """How many of them have a source chunk under them, or are in doubt."""
        return len([first for first in self.source.map(self._first_source, cells) if first is not None])

    def key(self, cell: Cell, sources: Sources) -> Hashable:
        """Identifies the chunk's content."""
        return self.identity, cell, hash(tuple(sources))

    def mtime(self, sources: Sources, default: float) -> float:
        if len(sources) == 1:
            return self.source.mtime(sources[0][1])
        return max([self.source.mtime(version) for _, version in sources], default=default)

    def cost(self, sources: Sources) -> int:
        """What to take from the budget before `load` or `build`."""
        if self._is_one_to_one:
            return self._cost_of_one
        if self.geometry.shares_sources and self.source.chunk_bytes > UNCOUNTED_BYTES:
            sources = [chunk for chunk in sources if (self.source.identity, *chunk) not in self.engine.cache]
        return self.chunk_bytes + self.source.working_bytes(len(sources))

    def load(self, cell: Cell, sources: Sources, ticket: int | None = None) -> NDArray[Any]:
        """Build the chunk, or take it from the cache.

        With a `ticket` from the prefetcher, the chunks that come next may be loaded too.
        """
        engine, key = self.engine, self.key(cell, sources)
        if ticket is not None:
            engine.prefetcher.begin_load(self, cell, ticket, is_ready=key in engine.cache)
        try:
            return engine.cache.get(key, self._build_to_keep, cell, sources)
        finally:
            if ticket is not None:
                engine.prefetcher.end_load()

    def build(self, cell: Cell, sources: Sources) -> NDArray[Any]:
        try:
            if self._is_one_to_one and sources:
                return self._assembler.convert(cell, self.source.read(*sources[0]))
            return self._assembler.assemble(cell, sources, self._read_parts)
        except Exception as error:
            where = self.source.where(sources[0][1]) if sources else None
            raise as_source_error(error, where or f"cell {list(cell)}")  # noqa: B904

    def build_into(self, chunks: Sequence[tuple[Cell, Sources, NDArray[Any]]]) -> None:
        """Fill each array with the whole of its chunk, which is not kept. Give a few megabytes of them, or one."""
        small = []
        for cell, sources, out in chunks:
            if (kept := self.engine.cache.peek(self.key(cell, sources))) is not None:
                out[...] = kept
            elif self._is_one_to_one and sources and self.chunk_bytes < _OWN_READ_BYTES:
                small.append((cell, sources[0], out))
            elif not self._read_into(sources, out):
                with self.engine.budget.take(self.cost(sources)):
                    out[...] = self.build(cell, sources)
        with self.engine.budget.take(len(small) * self._cost_of_one):
            for position, voxels in self.source.read_many([found for _, found, _ in small]):
                cell, (_, version), out = small[position]
                with blame(self.source.where(version)):
                    out[...] = self._assembler.convert(cell, voxels)

    def _read_into(self, sources: Sources, out: NDArray[Any]) -> bool:
        """Raw voxels can go there straight from their file."""
        source = self.source
        is_alike = self._is_one_to_one and self._assembler.keeps_bytes and out.dtype == source.dtype
        is_whole = bool(sources) and out.flags.f_contiguous and out.size == source.box(sources[0][0]).size
        return is_alike and is_whole and source.read_into(*sources[0], out)

    def sweep(self, chunks: Sequence[tuple[Cell, Sources]]) -> Generator[tuple[Cell, NDArray[Any]], None, None]:
        """Yield each chunk in turn, for a caller that reads it once.

        Each counts against the budget until the next is asked for.
        """
        step = max(1, _FETCH_BYTES // self.chunk_bytes)
        for position, (cell, sources) in enumerate(chunks):
            if self.is_remote and position % step == 0:  # a request for each chunk in turn would leave the CPUs idle
                with contextlib.suppress(SourceError):  # met again when the damaged chunk's turn comes
                    self.preload([[cell] for cell, _ in chunks[position : position + step]])
            with self.engine.budget.take(self.cost(sources)):
                voxels = self.engine.cache.pop(self.key(cell, sources))
                voxels = self.build(cell, sources) if voxels is None else voxels
                yield cell, voxels
                del voxels  # free the memory before its lease ends

    def preload(self, groups: Sequence[Sequence[Cell]], *, has_idle_processor: bool = True) -> None:
        """Bring chunks into the cache, if there is memory to spare. A group's cells probably share their index.

        With no idle processor, decoding them would hold up the chunks that readers wait for, so they are only fetched.
        """
        if not self.source.is_stored:  # computing one may take minutes, and no reader's leaving would stop it
            return
        found = self.source.map(lambda cells: [(cell, self.find(cell)) for cell in cells], groups)
        chunks = [(cell, sources) for group in found for cell, sources in group if sources]
        requests = [[chunk] for chunk in chunks]
        if self._is_one_to_one:
            neighbours = self.source.neighbours([sources[0] for _, sources in chunks])
            requests = [[chunks[position] for position in positions] for positions in neighbours]
        only_fetches = self._is_one_to_one and self.is_remote and not has_idle_processor
        list(self.source.map(self._fetch_ahead if only_fetches else self._preload, requests))

    def preload_indexes(self, cells: Sequence[Cell]) -> None:
        list(self.source.map(self.find, cells))

    def scan(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The cells that exist, each once, in batches that follow the source's files; see `Volume.scan`."""
        geometry, cells = self.geometry, cells or self.grid
        if self._shows_fill:
            filled = self.grid if self.has_every_chunk() else geometry.cells_over(geometry.data)
            yield from _batches(filled.intersect(cells).points())
            return
        left = cells.size
        for batch in self._scan_stored(cells):
            left -= 0 if isinstance(batch, SourceError) else len(batch)
            yield batch
        if left and self.has_every_chunk():
            firsts = zip(cells.points(), self.source.map(self._first_source, cells.points()), strict=True)
            yield from _batches(cell for cell, first in firsts if first is None)

    def _scan_stored(self, cells: Box) -> Iterator[list[Cell] | SourceError]:
        geometry = self.geometry
        # A cell comes with the first source cell under it. Remembering those already given would take unbounded memory.
        first_source = functools.lru_cache(maxsize=_MOST_TO_PROBE)(self._first_source)
        for batch in self.scan_sources(cells):
            if isinstance(batch, SourceError):
                yield batch
                continue
            yield from _batches(
                cell
                for source in batch
                for cell in geometry.cells_over(self.source.box(source)).intersect(cells).points()
                if geometry.is_direct or first_source(cell) == source
            )

    def scan_sources(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The stored source cells under `cells`, with those that are in doubt or the errors that hide them."""
        wanted = self.geometry.source_cells(cells or self.grid)
        if wanted.size > _MOST_TO_PROBE or (cells in (None, self.grid) and wanted == self.source.grid):
            with contextlib.suppress(UnlistableError):
                yield from self.source.scan(wanted)
                return
        yield from _batches(itertools.compress(wanted.points(), self.source.map(self._may_be_stored, wanted.points())))

    def indices(self, cells: Box, axis: int) -> Iterable[int]:
        """Where along `axis` there are cells in the box that exist or are in doubt, ascending."""
        geometry, every = self.geometry, range(cells.start[axis], cells.stop[axis])
        if self.has_every_chunk():
            return every if cells.size else ()
        if self._shows_fill:
            filled = geometry.cells_over(geometry.data).intersect(cells)
            return range(filled.start[axis], filled.stop[axis]) if filled.size else ()

        def may_exist(index: int) -> bool:
            return self._first_source((*cells.start[:axis], index, *cells.start[axis + 1 :])) is not None

        if cells.size == len(every) and geometry.source_cells(cells).size <= _MOST_TO_PROBE:
            return list(itertools.compress(every, self.source.map(may_exist, every)))
        found: set[int] = set()
        for batch in self.scan_sources(cells):
            if isinstance(batch, SourceError):  # it does not say which cells it hides, and those must be listed
                return list(filter(may_exist, every)) if cells.size == len(every) else every
            for source in batch:
                over = geometry.cells_over(self.source.box(source)).intersect(cells)
                found.update(range(over.start[axis], over.stop[axis]))
        return sorted(found)

    def _build_to_keep(self, cell: Cell, sources: Sources) -> NDArray[Any]:
        return compact(self.build(cell, sources))

    def _fetch_ahead(self, chunks: Sequence[tuple[Cell, Sources]]) -> None:
        cache = self.engine.cache
        wanted = [sources[0] for cell, sources in chunks if not cache.is_here_or_coming(self.key(cell, sources))]
        if lease := self.engine.budget.take_if_spare(len(wanted) * self._cost_of_one):
            with lease:
                self.source.fetch_ahead(wanted)

    def _preload(self, chunks: Sequence[tuple[Cell, Sources]]) -> None:
        """Each chunk is reserved only as its own read begins, so that a stall holds up few."""
        lease = self.engine.budget.take_if_spare(sum(self.cost(sources) for _, sources in chunks))
        if lease is None:
            return

        def build(positions: list[int]) -> Iterator[tuple[int, NDArray[Any]]]:
            if not self._is_one_to_one:
                return ((index, self.build(*chunks[position])) for index, position in enumerate(positions))
            decoded = self.source.read_many([chunks[position][1][0] for position in positions])
            convert = self._assembler.convert
            return ((at, compact(convert(chunks[positions[at]][0], voxels))) for at, voxels in decoded)

        with lease:
            for _ in fill_cache(self.engine.cache, [self.key(*chunk) for chunk in chunks], build):
                pass

    def _first_source(self, cell: Cell) -> Cell | None:
        if self.geometry.is_direct:
            only = self.geometry.only_source_cell(cell)
            return only if only is not None and self._may_be_stored(only) else None
        return next(filter(self._may_be_stored, self.geometry.source_cells(Box.at(cell)).points()), None)

    def _may_be_stored(self, source: Cell) -> bool:
        try:
            return self.source.find(source) is not None
        except SourceError:
            return True

    def _read_parts(self, sources: Sources, parts: Sequence[Slices]) -> Generator[tuple[int, NDArray[Any]], None, None]:
        source, cache = self.source, self.engine.cache
        if not self.geometry.shares_sources:  # so they are not worth keeping
            yield from ((position, voxels[parts[position]]) for position, voxels in source.read_many(sources))
            return
        wholes = []
        for position, (chunk, part) in enumerate(zip(sources, parts, strict=True)):
            voxels = None
            if source.chunk_bytes >= UNCOUNTED_BYTES and (source.identity, *chunk) not in cache:
                voxels = source.read_part(*chunk, Box(tuple(map(_START, part)), tuple(map(_STOP, part))))
            if voxels is None:
                wholes.append(position)
            else:
                yield position, voxels
        if not wholes:
            return
        with contextlib.closing(shared_chunks(cache, source, [sources[position] for position in wholes])) as decoded:
            yield from ((wholes[index], voxels[parts[wholes[index]]]) for index, voxels in decoded)


def _batches(cells: Iterator[Cell]) -> Iterator[list[Cell]]:
    while batch := list(itertools.islice(cells, _BATCH)):
        yield batch


def read_region(dataset: Dataset, ranges: Sequence[range]) -> NDArray[Any]:
    """The voxels at ascending `ranges`, one for each axis. Only chunks that hold one of them are read."""
    result = np.zeros([len(each) for each in ranges], dataset.dtype.newbyteorder("="), order="F")
    is_filled = any(dataset.fill_value.tobytes())
    # A second copy of so much would push other chunks out of the cache, and fresh memory costs as much as most decodes.
    skips_cache = result.nbytes >= _LARGE_READ_BYTES and dataset.source.is_stored and not dataset.is_remote

    def paste_all(batch: list[tuple[_Cut, ...]]) -> None:
        used_up = []
        for cuts in batch:
            cell, source, target = zip(*cuts, strict=True)
            if (sources := dataset.find(cell)) is None:
                if is_filled:
                    result[target] = dataset.fill_value
            elif skips_cache and (out := result[target]).shape == dataset.geometry.shape_of(cell):
                used_up.append((cell, sources, out))
            else:
                with dataset.engine.budget.take(dataset.cost(sources)):
                    result[target] = dataset.load(cell, sources)[source]
        if used_up:
            dataset.build_into(used_up)

    axes = list(map(_cuts, ranges, dataset.chunk_shape))
    work, width = itertools.product(*axes), _REMOTE_THREADS if dataset.is_remote else dataset.engine.threads
    # Handing a small chunk to another thread costs more than decoding it.
    share = 1 if dataset.is_remote else min(_BATCH_BYTES // dataset.chunk_bytes, math.prod(map(len, axes)) // width)
    batches = iter(lambda: list(itertools.islice(work, max(1, share))), [])
    for _ in scheduler.map(for_this_client(paste_all), batches, width):
        pass
    return result


def _cuts(indices: range, block: int) -> list[_Cut]:
    cuts, done = [], 0
    while done < len(indices):
        index, within = divmod(indices[done], block)
        count = min(len(range(within, block, indices.step)), len(indices) - done)
        source = slice(within, within + (count - 1) * indices.step + 1, indices.step)
        cuts.append((index, source, slice(done, done + count)))
        done += count
    return cuts
