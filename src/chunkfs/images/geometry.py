"""The arithmetic between a dataset's grid and its source's, and putting a chunk together by it. No I/O.

"Cell" alone means a cell of the dataset, with the dataset's axes. The source's are "source cells", and they and all
boxes of voxels have the source's axes and indices.
"""

import functools
import math
import operator
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Box, Cell, Vector, cell_box, grid_shape, negate
from chunkfs.engine.chunks import Found
from chunkfs.images.window import Window

Cuts = dict[int, tuple[slice, slice]]

Slices = tuple[slice, ...]
# Given source chunks and the part of each that is wanted, gives those parts with their positions, in any order.
Reader = Callable[[Sequence[Found], Sequence[Slices]], Generator[tuple[int, NDArray[Any]], None, None]]


class Geometry:
    def __init__(self, window: Window) -> None:
        self._window = window
        self._step = step = window.source.chunk_shape
        self._stop = window.voxels.stop
        self._whole_cells = tuple(map(operator.floordiv, window.shape, window.chunk_shape))
        self._item_axes = len(window.component.item_shape)  # they lead the dataset's axes, and are one cell long

        self.grid = Box.of(grid_shape(window.shape, window.chunk_shape))
        self._has_no_edge = self._whole_cells == self.grid.stop
        self.data = window.data
        self._data_cells = self.cells_over(self.data)
        self._corner_cell = tuple(map(operator.floordiv, window.corner, step))

        is_on_grid = all(window.corner[axis] % step[axis] == 0 for axis in window.shown)
        # Each cell is one source cell or nothing, and none needs padding.
        self.is_direct = (
            is_on_grid
            and window.pick(window.block) == window.pick(step)
            and self.data == window.voxels
            and all(self.data.start[axis] % step[axis] == 0 for axis in window.shown)
        )
        # Some source chunk serves several cells, or other channels or fields too.
        self.shares_sources = (
            not is_on_grid or any(map(operator.mod, window.block, step)) or bool(window.component.steps)
        )
        self._has_data, self._no_cells = self.data.size > 0, Box.of((0,) * len(step))
        self._axes = [
            (at, axis, window.corner[axis], window.block[axis], self.data.start[axis], self.data.stop[axis], step[axis])
            for at, axis in enumerate(window.shown, self._item_axes)
        ]
        # In the usual case, a source cell is the cell itself followed by the index of a channel.
        rank = len(window.shown)
        is_in_order = window.shown == tuple(range(rank)) and not self._item_axes
        is_unmoved = not any(window.corner[:rank] + self.data.start[:rank])
        self._suffix = self._corner_cell[rank:] if is_in_order and is_unmoved else None

    def shape_of(self, cell: Cell) -> Vector:
        block = self._window.chunk_shape
        if self._has_no_edge or all(map(operator.lt, cell, self._whole_cells)):
            return block
        return cell_box(cell, block, self._window.shape).shape

    def voxels_of(self, cell: Cell) -> Box:
        window = self._window
        start = list(window.corner)
        for axis, index in zip(window.shown, cell[self._item_axes :], strict=True):
            start[axis] += index * window.block[axis]
        return Box(tuple(start), tuple(map(min, map(operator.add, start, window.block), self._stop)))

    def only_source_cell(self, cell: Cell) -> Cell | None:
        """A quicker `source_cells`, if `is_direct`."""
        if self._suffix is not None:
            return cell + self._suffix
        if any(map(operator.lt, cell, self._data_cells.start)):
            return None
        source = list(self._corner_cell)
        for axis, index in zip(self._window.shown, cell[self._item_axes :], strict=True):
            source[axis] += index
        return tuple(source)

    def source_cells(self, cells: Box) -> Box:
        first, last = list(self._corner_cell), [index + 1 for index in self._corner_cell]
        for at, axis, corner, block, low, high, step in self._axes:
            start, stop = max(low, corner + cells.start[at] * block), min(high, corner + cells.stop[at] * block)
            if start >= stop:
                return self._no_cells
            first[axis], last[axis] = start // step, -(-stop // step)
        return Box(tuple(first), tuple(last)) if self._has_data else self._no_cells

    def cells_over(self, voxels: Box) -> Box:
        window = self._window
        start, stop = voxels.intersect(self.data).shift(negate(window.corner)).cells(window.block)
        return Box((0,) * self._item_axes + window.pick(start), (1,) * self._item_axes + window.pick(stop))

    def cuts(self, data: Box, corner: Vector) -> list[Cuts]:
        """For each axis, by the index of a source cell: its chunk's part of `data`, and its place from `corner`."""
        return list(map(_cuts, data.start, data.stop, corner, self._step))


def _cuts(start: int, stop: int, corner: int, step: int) -> Cuts:
    cuts = {}
    for index in range(start // step, -(-stop // step)):
        first, last = max(start, index * step), min(stop, (index + 1) * step)
        cuts[index] = slice(first - index * step, last - index * step), slice(first - corner, last - corner)
    return cuts


class Assembler:
    def __init__(self, window: Window, geometry: Geometry) -> None:
        self._geometry = geometry
        self._source = window.source
        self._component = window.component
        self._is_plain = window.component.is_whole(window.source.dtype)

        items = len(window.component.item_shape)
        hidden = tuple(axis for axis in range(len(window.corner)) if axis not in window.shown)
        # The transposition from the source's axes to the dataset's, with the hidden ones last.
        self._order = (*range(items), *(items + axis for axis in window.shown + hidden))
        self._is_in_order = self._order == tuple(sorted(self._order))
        self.keeps_bytes = self._is_plain and self._is_in_order  # whether `convert` can only crop and swap them
        self._inverse = tuple(np.argsort(self._order).tolist())
        self._whole_items = (slice(None),) * items
        self._drop_hidden: Any = (..., *(0,) * len(hidden))
        self._add_hidden: Any = (..., *(None,) * len(hidden))

    def convert(self, cell: Cell, voxels: NDArray[Any]) -> NDArray[Any]:
        """The direct path: no copy at all if the decoder's output already has the right order."""
        shape = self._geometry.shape_of(cell)
        values = voxels if self._is_plain else self._extract(voxels)
        values = (values if self._is_in_order else values.transpose(self._order))[self._drop_hidden]
        if values.shape != shape and (values := values[tuple(map(slice, shape))]).shape != shape:
            raise SourceError(f"decodes to the shape {list(values.shape)}, but its cell has {list(shape)}")
        return np.asfortranarray(values, self._component.dtype)

    def assemble(self, cell: Cell, sources: Sequence[Found], read: Reader) -> NDArray[Any]:
        geometry, source = self._geometry, self._source
        box = geometry.voxels_of(cell)
        data = box.intersect(geometry.data)
        cuts = geometry.cuts(data, box.start)
        is_covered = data == box and len(sources) == math.prod(map(len, cuts))
        chunk = (np.empty if is_covered else np.zeros)(geometry.shape_of(cell), self._component.dtype, order="F")
        canvas = chunk[self._add_hidden].transpose(self._inverse)  # the same memory, with the source's axes
        if source.fill is not None and not is_covered:
            item = np.frombuffer(source.fill, source.dtype).reshape((1,) * len(source.shape))
            canvas[self._whole_items + data.slices(box.start)] = self._extract(item)

        places = [tuple(zip(*map(operator.getitem, cuts, source_cell), strict=True)) for source_cell, _ in sources]
        # A traceback would keep the generator alive, and with it the reservations that others wait for.
        with closing(read(sources, [part for part, _ in places])) as decoded:
            for position, voxels in decoded:
                values, place = self._extract(voxels), canvas[self._whole_items + places[position][1]]
                if values.shape != place.shape:  # NumPy would broadcast an axis of length 1
                    raise SourceError("decodes to a shape that is too small", source.where(sources[position][1]))
                _copy(values, place)
        return chunk

    def _extract(self, voxels: NDArray[Any]) -> NDArray[Any]:
        return voxels if self._is_plain else self._component.extract(voxels, self._source.dtype)


def _copy(values: NDArray[Any], place: NDArray[Any]) -> None:
    has_rows = values.dtype == place.dtype and values.strides[0] == place.strides[0] == values.itemsize
    if has_rows and not place.flags.f_contiguous:
        row = _opaque(len(values) * values.itemsize)  # NumPy is slow over many short rows, so each moves as one item
        place.T.view(row)[...] = values.T.view(row)
    else:
        place[...] = values


@functools.lru_cache(64)
def _opaque(size: int) -> np.dtype[Any]:
    return np.dtype((np.void, size))
