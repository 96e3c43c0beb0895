"""An N5 dataset over a volume. One mechanism serves block size, origin, crop and channels: see `Layout`.

"Cell" alone means a cell of the dataset; the volume's are "source cells".
"""

import functools
import itertools
import math
import operator
import struct
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.errors import SourceError, UnlistableError, as_source_error
from chunkfs.formats.volume import Location
from chunkfs.grid import Box, Cell, Vector, add, cell_box, grid_shape, negate
from chunkfs.view.decoder import Decoder, Stored
from chunkfs.view.layout import Layout

# Up to this many source cells, asking for each is cheaper than walking the files.
_MOST_TO_PROBE = 4096
_BATCH = 256

_serial_numbers = itertools.count()


@functools.lru_cache(maxsize=4096)
def _identity(value: Hashable) -> int:
    """Stands for `value` in cache keys: quick to hash, and the same after unchanged metadata is read again."""
    return next(_serial_numbers)


class Dataset:
    def __init__(self, layout: Layout, decoder: Decoder) -> None:
        self.layout = layout
        self.volume = volume = layout.volume
        self.dtype = layout.component.dtype
        self.grid = Box.of(grid_shape(layout.dimensions, layout.block_size))
        self.identity = _identity(layout)
        self.decoder = decoder
        self._volume_identity = _identity(volume)
        self._items = len(layout.component.item_shape)
        self._held = layout.window.intersect(Box.of(volume.shape))
        self._span = add(layout.window.stop, negate(layout.corner))
        self._hidden = tuple(axis for axis in range(len(volume.shape)) if axis not in layout.shown)
        self._order = (*range(self._items), *(self._items + axis for axis in layout.shown + self._hidden))
        self._drop_hidden: Any = (..., *(0,) * len(self._hidden))
        self._whole_cells = tuple(map(operator.floordiv, layout.dimensions, layout.block_size))
        self._is_plain = layout.component.is_whole(volume.dtype)
        self._header = struct.Struct(f">HH{len(layout.dimensions)}I")

        step, corner = volume.chunk_shape, layout.corner
        on_grid = all(corner[axis] % step[axis] == 0 for axis in layout.shown)
        # Each cell is then one source cell, at a fixed distance.
        self.is_direct = (
            on_grid
            and layout.pick(layout.block) == layout.pick(step)
            and self._held == layout.window
            and all(layout.window.start[axis] % step[axis] == 0 for axis in layout.shown)
        )
        self._first_source_cell = tuple(at // size for at, size in zip(corner, step, strict=True))
        # Source chunks are worth keeping only if several of our chunks, or of our siblings', draw on one.
        self._shares_sources = (
            not on_grid
            or any(layout.block[axis] % step[axis] for axis in range(len(step)))
            or bool(layout.component.steps)
        )

    def shape_of(self, cell: Cell) -> Vector:
        block = self.layout.block_size
        if all(map(operator.lt, cell, self._whole_cells)):
            return block
        return cell_box(cell, block, self.layout.dimensions).shape

    def header(self, shape: Vector) -> bytes:
        return self._header.pack(0, len(shape), *shape)

    def file_size(self, shape: Vector) -> int:
        return self._header.size + math.prod(shape) * self.dtype.itemsize

    def sources(self, cell: Cell) -> Iterator[Stored]:
        """The stored source chunks under a cell. Reads at most indexes; raises if one cannot be decided."""
        if self.is_direct:
            source = list(self._first_source_cell)
            for axis, index in zip(self.layout.shown, cell[self._items :], strict=True):
                source[axis] += index
            location = self.decoder.locate(self.volume, tuple(source))
            return iter(() if location is None else [(tuple(source), location)])
        return self._locate_all(self._source_cells(Box.at(cell)))

    def is_filled(self, cell: Cell) -> bool:
        """Whether the cell exists even with no source chunk under it, because the fill value is not zero."""
        return self.volume.fill is not None and self._box(cell).intersect(self._held).size > 0

    def key(self, cell: Cell, sources: Sequence[Stored]) -> Hashable:
        """Identifies the chunk's content."""
        return self.identity, cell, hash(tuple(sources))

    def read(self, cell: Cell) -> NDArray[Any] | None:
        """A chunk's voxels, or None if it is absent."""
        sources = list(self.sources(cell))
        return self.load(cell, sources) if sources or self.is_filled(cell) else None

    def load(self, cell: Cell, sources: Sequence[Stored]) -> NDArray[Any]:
        """A chunk's voxels as they stand in its file: big-endian, first axis fastest. Do not change them."""
        return self.decoder.cache.get(self.key(cell, sources), self.build, cell, sources)

    def build(self, cell: Cell, sources: Sequence[Stored]) -> NDArray[Any]:
        """Like `load`, without keeping the result: for those who go through the chunks once."""
        try:
            if self.is_direct and sources and not self._shares_sources:
                return self._convert(cell, self.decoder.decode(self.volume, *sources[0]))
            return self._assemble(cell, sources)
        except Exception as error:
            raise as_source_error(error, sources[0][1].file if sources else f"cell {list(cell)}")  # noqa: B904

    def preload(self, cells: Sequence[Cell]) -> None:
        """Bring chunks into the cache, reading neighbours together."""
        found = self.decoder.store.map(lambda cell: (cell, list(self.sources(cell))), cells)
        stored = [(cell, sources) for cell, sources in found if sources]
        cache, keys = self.decoder.cache, [self.key(*chunk) for chunk in stored]
        if self.is_direct and not self._shares_sources:
            chunks = [sources[0] for _, sources in stored]
            for _ in self.decoder.fill_cache(self.volume, chunks, keys, lambda at, v: self._convert(stored[at][0], v)):
                pass
            return
        for key, chunk in zip(keys, stored, strict=True):
            if cache.reserve(key):
                try:
                    voxels = self.build(*chunk)
                except BaseException:
                    cache.release(key)
                    raise
                cache.fulfil(key, voxels)

    def scan(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The cells that exist, each once, in batches that follow the source's files; see `Volume.scan`."""
        cells = cells or self.grid
        if self.volume.fill is not None:
            yield from _batches(self._cells_over(self._held).intersect(cells).points())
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
                for cell in self._cells_over(self.volume.box(source)).intersect(cells).points()
                if self.is_direct or first_source(cell) == source
            )

    def scan_sources(self, cells: Box | None = None) -> Iterator[list[Cell] | SourceError]:
        """The stored source cells under `cells`, with those that are in doubt or the errors that hide them."""
        wanted = self._source_cells(cells or self.grid)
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
        found: set[int] = set()
        for batch in self.scan(cells):
            if isinstance(batch, SourceError):  # it does not say which cells it hides, and those must be listed
                return [index for index in range(rest[0]) if len(rest) > 1 or self._first_source((*prefix, index))]
            found.update(cell[len(prefix)] for cell in batch)
        return sorted(found)

    def _first_source(self, cell: Cell) -> Cell | None:
        return next(filter(self._may_be_stored, self._source_cells(Box.at(cell)).points()), None)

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

    def _box(self, cell: Cell) -> Box:
        """A cell's voxels, in the volume's indices."""
        return cell_box(self._in_volume_order(cell, 0), self.layout.block, self._span).shift(self.layout.corner)

    def _in_volume_order(self, vector: Vector, for_hidden: int) -> Vector:
        result = [for_hidden] * len(self._span)
        for axis, value in zip(self.layout.shown, vector[self._items :], strict=True):
            result[axis] = value
        return tuple(result)

    def _source_cells(self, cells: Box) -> Box:
        if not cells.size:
            return Box.of((0,) * len(self._span))
        last = add(cells.stop, (-1,) * len(cells.stop))
        voxels = Box(self._box(cells.start).start, self._box(last).stop)
        return voxels.intersect(self._held).cells(self.volume.chunk_shape)

    def _cells_over(self, voxels: Box) -> Box:
        start, stop = voxels.intersect(self._held).shift(negate(self.layout.corner)).cells(self.layout.block)
        return Box((0,) * self._items + self.layout.pick(start), (1,) * self._items + self.layout.pick(stop))

    def _extract(self, voxels: NDArray[Any]) -> NDArray[Any]:
        return voxels if self._is_plain else self.layout.component.extract(voxels, self.volume.dtype)

    def _convert(self, cell: Cell, voxels: NDArray[Any]) -> NDArray[Any]:
        """The direct path: no copy at all if the decoder's output already has N5's order."""
        shape = self.shape_of(cell)
        values = self._extract(voxels).transpose(self._order)[self._drop_hidden]
        if values.shape != shape and (values := values[tuple(map(slice, shape))]).shape != shape:
            raise SourceError(f"decodes to the shape {list(values.shape)}, but its cell has {list(shape)}")
        return _compact(np.asfortranarray(values, self.dtype))

    def _assemble(self, cell: Cell, sources: Sequence[Stored]) -> NDArray[Any]:
        box, volume = self._box(cell), self.volume
        held = box.intersect(self._held)
        is_covered = held == box and len(sources) == held.cells(volume.chunk_shape).size
        chunk = (np.empty if is_covered else np.zeros)(self.shape_of(cell), self.dtype, order="F")
        # The same memory, seen in the volume's axis order.
        canvas: Any = chunk[(..., *(None,) * len(self._hidden))].transpose(np.argsort(self._order))
        if volume.fill is not None and not is_covered:
            item = np.frombuffer(volume.fill, volume.dtype).reshape((1,) * len(volume.shape))
            canvas[(..., *held.slices(box.start))] = self._extract(item)
        items = (slice(None),) * self._items
        cuts = [_cuts(*axis) for axis in zip(*held, box.start, volume.chunk_shape, strict=True)]
        for position, voxels in self._source_voxels(sources):
            source, target = zip(*map(operator.getitem, cuts, sources[position][0]), strict=True)
            values, place = self._extract(voxels[source]), canvas[items + target]
            if values.shape != place.shape:  # NumPy would broadcast an axis of length 1
                raise SourceError(f"decodes to the shape {list(voxels.shape)}, too small", sources[position][1].file)
            _copy(values, place)
        return chunk

    def _source_voxels(self, sources: Sequence[Stored]) -> Iterator[tuple[int, NDArray[Any]]]:
        decoder, volume = self.decoder, self.volume
        if not self._shares_sources:
            yield from decoder.decode_many(volume, sources)
            return
        keys = [(self._volume_identity, *source) for source in sources]
        others = set(range(len(sources)))
        for position, voxels in decoder.fill_cache(volume, sources, keys, lambda _, voxels: _compact(voxels)):
            others.remove(position)
            yield position, voxels
        for position in others:  # only now, so that two threads never wait for each other's reservations
            yield position, decoder.cache.get(keys[position], self._decode_compact, sources[position])

    def _decode_compact(self, source: Stored) -> NDArray[Any]:
        return _compact(self.decoder.decode(self.volume, *source))


def _cuts(start: int, stop: int, corner: int, step: int) -> dict[int, tuple[slice, slice]]:
    """Along one axis, for each source cell between `start` and `stop`: the part to take, and where it goes."""
    cuts = {}
    for index in range(start // step, -(-stop // step)):
        first, last = max(start, index * step), min(stop, (index + 1) * step)
        cuts[index] = slice(first - index * step, last - index * step), slice(first - corner, last - corner)
    return cuts


def _copy(values: NDArray[Any], place: NDArray[Any]) -> None:
    if values.dtype == place.dtype and values.strides[0] == place.strides[0] == values.itemsize:
        row = np.dtype((np.void, len(values) * values.itemsize))  # NumPy is slow over many short rows, but not items
        place.T.view(row)[...] = values.T.view(row)
    else:
        place[...] = values


def _compact(array: NDArray[Any]) -> NDArray[Any]:
    """A copy if `array` keeps a much larger buffer alive, which the cache could not account for."""
    owner: Any = array
    while (inner := owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)) is not None:
        owner = inner
    size = len(owner) if isinstance(owner, bytes | bytearray) else getattr(owner, "nbytes", 0)
    return array.copy(order="K") if size > array.nbytes * 9 // 8 + 256 else array


def _batches(cells: Iterator[Cell]) -> Iterator[list[Cell]]:
    while batch := list(itertools.islice(cells, _BATCH)):
        yield batch
