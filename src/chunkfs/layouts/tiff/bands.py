"""Slices in parts as wide as the image, so that none is ever held whole.

A *layer* is the source chunks that one slice cuts through. A *band* is some rows of one channel of neighbouring slices.
Bands begin where source chunks do, whatever the crop, so that no source chunk lies in two bands of one slice.
"""

import math
import threading
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.grid import Box, Cell
from chunkfs.engine.budget import Held
from chunkfs.images.dataset import Dataset, Sources
from chunkfs.layouts.chunks import Observer, raw_bytes
from chunkfs.layouts.space import Axes

FOUND_BYTES = 400  # what it takes to remember where one source chunk is
_BAND_BYTES = 2 << 20  # thin rows of source chunks are joined up to this size
_BANDS_HELD = 2  # the kernel's reads of one file overtake each other


class _KnownBand(NamedTuple):
    key: Hashable  # in the cache
    shape: tuple[int, ...]


class ChunkLayer:
    """One version of each of its source chunks that exists."""

    def __init__(self, dataset: Dataset, sources: Sources, mtime: float) -> None:
        self.versions = dict(sources)
        self.stamp = hash(tuple(sources))
        self.mtime = dataset.mtime(sources, mtime)
        self.nbytes = FOUND_BYTES * len(sources)
        self.bands: dict[Cell, _KnownBand] = {}  # those that have been read
        self.copied: set[int] = set()  # the slices that a reader, such as the kernel, has its own copy of


class Bands:
    """A band's cell is (0, row, its place along z, channel). `depth` is how many slices it has at most."""

    def __init__(self, dataset: Dataset, axes: Axes, depth: int = 1) -> None:
        window, self._axes = dataset.window, axes
        spatial = {window.shown[axis] for axis in (axes.x, axes.y, axes.z) if axis is not None}
        steps = window.source.chunk_shape
        leads = [at % steps[axis] if axis in spatial else 0 for axis, at in enumerate(window.corner)]
        self._lead = axes.xyzc(window.pick(leads), 0)  # from the corner of the first source chunk to the dataset's
        width, self.height, self._slices, self.channels = axes.xyzc(dataset.shape, 1)
        self.row_bytes = width * dataset.dtype.itemsize

        step_x, step_y, _, _ = axes.xyzc(window.source_chunk_shape, 1)
        padded_width = math.ceil((self._lead[0] + width) / step_x) * step_x
        self._rows = step_y * max(1, _BAND_BYTES // (padded_width * step_y * depth * dataset.dtype.itemsize))
        self.depth = depth
        self.count = self.at_row(self.height - 1) + 1  # in one channel of a slice

        window = replace(window, corner=tuple(at - lead for at, lead in zip(window.corner, leads, strict=True)))
        self.dataset = Dataset(window.with_chunks(axes.own((padded_width, self._rows, depth, 1), 1)), dataset.engine)
        if self.dataset.source != dataset.source:  # a layer's cells would mean other chunks, and seem absent
            raise NotImplementedError("bands must read the same source chunks as their slices")

    def at_row(self, y: int) -> int:
        return (self._lead[1] + y) // self._rows

    def first_row(self, index: int) -> int:
        return max(0, index * self._rows - self._lead[1])

    def at_slice(self, z: int) -> tuple[int, int]:
        """The place along z of the bands that hold a slice, and the slice's place in them."""
        return divmod(self._lead[2] + z, self.depth)

    def sources(self, band: Cell, layer: ChunkLayer) -> Sources:
        return [(cell, layer.versions[cell]) for cell in self._source_cells(band).points() if cell in layer.versions]

    def cost(self, band: Cell, sources: Sources) -> int:
        """What to take from the budget before `build`."""
        whole = self.dataset
        return whole.cost(sources) - whole.chunk_bytes + math.prod(self._shape(band)) * whole.dtype.itemsize

    def get_if_cached(self, band: Cell, layer: ChunkLayer) -> NDArray[Any] | None:
        """What `load` gives, if it has been called before and the band is still in the cache."""
        known = layer.bands.get(band)
        if known is None or (voxels := self.dataset.engine.cache.get_if_here(known.key)) is None:
            return None
        return self._rows_of(band, voxels, known.shape)

    def load(self, band: Cell, layer: ChunkLayer) -> NDArray[Any]:
        """Like `build`, through the cache, for a band that the next slices need too."""
        dataset, cell, shape = self.dataset, self._axes.own(band, 0), self._shape(band)
        if not self._source_cells(band).size:  # padding, which is not worth any memory
            return self._rows_of(band, np.broadcast_to(np.zeros((), dataset.dtype), shape), shape)
        sources = self.sources(band, layer)
        key = dataset.key(cell, sources)
        # Only a band's first slice tells the prefetcher where the reader is going.
        ticket = None if band in layer.bands else dataset.engine.prefetcher.count_open()
        layer.bands[band] = _KnownBand(key, shape)
        with dataset.engine.budget.take(0 if key in dataset.engine.cache else self.cost(band, sources)):
            return self._rows_of(band, dataset.load(cell, sources, ticket), shape)

    def note_copied(self, layer: ChunkLayer, z: int) -> None:
        """A reader has its own copy of slice `z`. Drop the bands whose slices are all copied, to free their memory."""
        place, plane = self.at_slice(z)
        slices = range(max(0, z - plane), min(z - plane + self.depth, self._slices))
        layer.copied.add(z)
        if layer.copied.issuperset(slices):
            layer.copied.difference_update(slices)
            for band, known in list(layer.bands.items()):
                if band[2] == place:
                    self.dataset.engine.cache.pop(known.key)

    def build(self, band: Cell, sources: Sources, observe: Observer | None = None) -> NDArray[Any]:
        """The band's rows, x first, and along z all of its depth."""
        return self._rows_of(band, self._build(band, sources, observe), self._shape(band))

    def _build(self, band: Cell, sources: Sources, observe: Observer | None = None) -> NDArray[Any]:
        if not self._source_cells(band).size:  # beyond the data, where not even a fill value applies
            return np.zeros(self._shape(band), self.dataset.dtype, order="F")
        voxels = self.dataset.build(cell := self._axes.own(band, 0), sources)
        if observe:
            observe(cell, voxels)
        return voxels

    def _rows_of(self, band: Cell, voxels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
        return voxels.reshape(shape, order="F")[self._lead[0] :, 0 if band[1] else self._lead[1] :]

    def _shape(self, band: Cell) -> tuple[int, ...]:
        return self._axes.xyzc(self.dataset.geometry.shape_of(self._axes.own(band, 0)), 1)[:3]

    def _source_cells(self, band: Cell) -> Box:
        return self.dataset.geometry.source_cells(Box.at(self._axes.own(band, 0)))


class SliceReader:
    """The voxels of one slice as bytes: channel after channel, and row after row."""

    def __init__(self, bands: Bands, layer: ChunkLayer, z: int) -> None:
        self._bands, self._layer, self._z = bands, layer, z
        self._place, self._plane = bands.at_slice(z)
        self._lock = threading.Lock()
        self._held: dict[Cell, Held] = {}  # oldest first

    def read(self, start: int, stop: int) -> list[Bytes]:
        """The range must lie within the slice."""
        bands, row_bytes = self._bands, self._bands.row_bytes
        pieces: list[Bytes] = []
        while start < stop:
            channel, within = divmod(start, row_bytes * bands.height)
            row = bands.at_row(within // row_bytes)
            band, first = (0, row, self._place, channel), within - bands.first_row(row) * row_bytes
            last = first + stop - start
            if bands.depth == 1:
                pieces.append(self._cut_thin(band, first, last))
            elif (voxels := bands.get_if_cached(band, self._layer)) is not None:
                pieces.append(self._cut(voxels, first, last))
            else:  # copy what we have, since views would keep whole bands in memory, uncounted, while we wait
                pieces = [bytes(piece) for piece in pieces]
                pieces.append(self._cut(bands.load(band, self._layer), first, last))
            start += len(pieces[-1])
        return pieces

    def close(self, is_copied: bool) -> None:
        for held in list(self._held.values()):
            held.release()
        if is_copied:
            self._bands.note_copied(self._layer, self._z)

    def _cut(self, voxels: NDArray[Any], start: int, stop: int) -> Bytes:
        """A range of this slice's bytes in a band. It takes only the rows in range, since a crop's must be copied."""
        row_bytes = self._bands.row_bytes
        rows = voxels[:, start // row_bytes : -(-stop // row_bytes), self._plane]
        return raw_bytes(rows)[start % row_bytes :][: stop - start]

    def _cut_thin(self, band: Cell, start: int, stop: int) -> Bytes:
        """Copies the end of a large band, which a view would keep in memory, uncounted, while we wait for the next."""
        data = self._thin_band(band)
        return bytes(data[start:]) if stop > len(data) > _BAND_BYTES else data[start:stop]

    def _thin_band(self, band: Cell) -> Bytes:
        """A band that is one slice deep. No other slice needs it, so it is held only while this one is read."""
        bands, layer, budget = self._bands, self._layer, self._bands.dataset.engine.budget

        def cost() -> int:
            return bands.cost(band, bands.sources(band, layer))

        with self._lock:
            if band not in self._held:
                # A reader must not wait for the room that its own earlier bands take.
                kept = _BANDS_HELD - 1 if cost() < budget.capacity // 8 else 0
                for old in list(self._held)[: -kept or None]:
                    self._held.pop(old).release()
                self._held[band] = Held(budget)
            return self._held[band].get(cost, lambda: [raw_bytes(bands.build(band, bands.sources(band, layer)))])[0]
