"""A level as one file for each slice."""

import itertools
import math
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.grid import Box, Cell
from chunkfs.engine.budget import UNCOUNTED_BYTES
from chunkfs.images.blocks import BOOKKEEPING_BYTES
from chunkfs.images.dataset import Dataset, Sources
from chunkfs.images.image import ImageLevel
from chunkfs.layouts.chunks import ChunkFiles, InterleavedFiles, Observer, raw_bytes
from chunkfs.layouts.names import Names, Steps
from chunkfs.layouts.space import Axes
from chunkfs.layouts.tiff.bands import FOUND_BYTES, Bands, ChunkLayer
from chunkfs.layouts.tiff.header import Header

_MOST_BYTES = 2 << 30  # ImageJ counts a slice's bytes in a signed 32-bit integer
_MOST_PAGES = 65535
_LEAST_DIGITS = 5
_NAME = re.compile(r"z([0-9]{5,20})\.tif")
_OVERHEAD_BYTES = FOUND_BYTES + BOOKKEEPING_BYTES  # what each source chunk of a cached layer costs beside its voxels


def misfit(level: ImageLevel, axes: Axes) -> str | None:
    """Why the level cannot be shown as slices."""
    width, height, _, channels = axes.xyzc(level.dataset.shape, 1)
    size = width * height * channels * level.dataset.dtype.itemsize
    if not size:
        return "its slices have no voxels, which a TIFF file cannot express"
    if channels > _MOST_PAGES:
        return f"{channels:,} channels are too many for one TIFF file; pass --channels split"
    if size > _MOST_BYTES:
        return (
            f"a slice of {width:,} x {height:,} takes {size:,} bytes, but the limit is 2 GiB; choose a part with --crop"
        )
    return None


class SliceNames(Names):
    """z00000.tif, with as many more digits in all names as it takes for them to sort."""

    def __init__(self, axes: Axes, count: int) -> None:
        self._axes, self._count = axes, count
        self._digits = max(_LEAST_DIGITS, len(str(count - 1)))

    def path(self, cell: Cell) -> str:
        return self._name(self._axes.xyzc(cell, 0)[2])

    def cell(self, steps: Steps) -> Cell | None:
        match = _NAME.fullmatch(steps[0]) if len(steps) == 1 else None
        if match is None or len(match[1]) != self._digits or int(match[1]) >= self._count:
            return None
        return self._axes.own((0, 0, int(match[1]), 0), 0)

    def below(self, steps: Steps, dataset: Dataset) -> Iterator[str]:
        return map(self._name, range(self._count))

    def _name(self, z: int) -> str:
        return f"z{z:0{self._digits}}.tif"


class TiffSlices(ChunkFiles, InterleavedFiles):
    def __init__(self, level: ImageLevel, axes: Axes, header: Header) -> None:
        self._axes, self.header = axes, header
        self.shape_xyzc = width, height, count, channels = axes.xyzc(level.dataset.shape, 1)
        dataset = level.dataset.with_chunks(axes.own((width, height, 1, channels), 1))
        super().__init__(level, SliceNames(axes, count), dataset)

    @cached_property
    def bands(self) -> Bands:
        """As deep as the source chunks if a layer fits in the cache, so that a slice is not put together from each."""
        source, engine, depth = self.dataset.source, self.dataset.engine, self._step[2]
        band_bytes = self._row_bytes * depth
        has_room = self._layer_bytes <= engine.cache.capacity // 2 and band_bytes <= engine.budget.capacity // 8
        is_worthwhile = source.is_stored and source.chunk_bytes < UNCOUNTED_BYTES  # larger ones may decode in parts
        return Bands(self.dataset, self._axes, depth if has_room and is_worthwhile else 1)

    @property
    def swept(self) -> Dataset:
        return self._deep_bands.dataset

    def z(self, cell: Cell) -> int:
        return self._axes.xyzc(cell, 0)[2]

    @cached_property
    def cells_in_layer(self) -> int:
        counts = self._axes.xyzc(self.dataset.window.pick(self.dataset.window.source_cells.shape), 1)
        return counts[0] * counts[1] * counts[3]

    def layer(self, cell: Cell) -> ChunkLayer:
        """Looked up once for all the slices that cut through it."""
        return self._layer(self.dataset.geometry.source_cells(Box.at(cell)))

    def find(self, cell: Cell) -> Sources:
        return list(self.layer(cell).versions.items())

    def size(self, cell: Cell) -> int:
        return self.header.size + self.dataset.chunk_bytes

    def parts(self, cell: Cell, voxels: NDArray[Any]) -> Sequence[Bytes]:
        return self.header.of_slice(self.z(cell)), raw_bytes(voxels)

    compressed = parts

    def over(self, dataset: Dataset) -> "TiffSlices":
        return TiffSlices(replace(self.level, dataset=dataset), self._axes, self.header)

    def sets(self, cells: Iterable[Cell]) -> Iterator[list[Cell]]:
        by_band = itertools.groupby(cells, lambda cell: self._deep_bands.at_slice(self.z(cell))[0])
        return (list(alike) for _, alike in by_band)

    def sources_of_set(self, cell: Cell) -> Sources:
        """A band may span two layers, and computed levels are made from all of it."""
        first = self.z(cell) - self._deep_bands.at_slice(self.z(cell))[1]
        start, stop = max(first, 0), min(first + self._export_depth, self.shape_xyzc[2])
        cells = Box(self._axes.own((0, 0, start, 0), 0), self._axes.own((1, 1, stop, 1), 1))
        return list(self._layer(self.dataset.geometry.source_cells(cells)).versions.items())

    def pieces(
        self, cells: Sequence[Cell], sources: Sources, observe: Observer
    ) -> Generator[tuple[Cell, Bytes], None, None]:
        """A band goes to all its slices at once, so that the layer need not be kept."""
        bands, layer = self._deep_bands, ChunkLayer(self.dataset, sources, 0.0)
        places = {cell: bands.at_slice(self.z(cell)) for cell in cells}
        yield from ((cell, self.header.of_slice(self.z(cell))) for cell in cells)
        for channel, row in itertools.product(range(bands.channels), range(bands.count)):
            band = 0, row, places[cells[0]][0], channel
            found = bands.sources(band, layer)
            with self.dataset.engine.budget.take(bands.cost(band, found)):
                voxels = bands.build(band, found, observe)
                yield from ((cell, raw_bytes(voxels[:, :, z])) for cell, (_, z) in places.items())
                del voxels  # free the memory before its lease ends

    def cache_warnings(self, *, is_export: bool) -> Iterator[str]:
        """If going through the slices in order would decode source chunks again and again."""
        thickness = min(self._step[2], self.shape_xyzc[2])
        if is_export:
            what, need, times = "row", 2 * self._row_bytes * self._step[2], math.ceil(thickness / self._export_depth)
        else:
            what, need = "layer", self._layer_bytes
            times = thickness if need > self.dataset.engine.cache.capacity else 1
        if times > 1:
            yield (
                f"one {what} of source chunks does not fit in the cache, so reading the slices in order may decode "
                f"each {times} times; pass --cache-size {math.ceil(need / 2**20)}M or more, or a smaller --crop"
            )

    def _layer(self, source_cells: Box) -> ChunkLayer:
        source, cache = self.dataset.source, self.dataset.engine.cache
        # Split channels may share their source chunks, but not a layer: it remembers the bands of one dataset.
        key = self.dataset.identity, "layer", source_cells, cache.epoch()
        return cache.get(key, lambda: ChunkLayer(self.dataset, source.find_all(source_cells), self.level.stored.mtime))

    @property
    def _step(self) -> tuple[int, ...]:
        return self._axes.xyzc(self.dataset.window.source_chunk_shape, 1)

    @property
    def _layer_bytes(self) -> int:
        return self.cells_in_layer * (self.dataset.source.chunk_bytes + _OVERHEAD_BYTES)

    @property
    def _row_bytes(self) -> int:
        """The size of one slice of a row of source chunks."""
        return (self.shape_xyzc[0] + self._step[0]) * self._step[1] * self.dataset.dtype.itemsize

    @cached_property
    def _export_depth(self) -> int:
        """The depth of a source chunk, unless a row of them would take too much memory."""
        return max(1, min(self._step[2], self.dataset.engine.budget.capacity // 2 // self._row_bytes))

    @cached_property
    def _deep_bands(self) -> Bands:
        return Bands(self.dataset, self._axes, self._export_depth)
