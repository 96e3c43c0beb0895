"""The arithmetic between a dataset's grid and its volume's. No I/O.

"Cell" alone means a cell of the dataset, with the dataset's axes. The volume's are "source cells", and they and all
boxes of voxels have the volume's axes and indices.
"""

import operator

from chunkfs.grid import Box, Cell, Vector, add, cell_box, grid_shape, negate
from chunkfs.view.layout import Layout

Cuts = dict[int, tuple[slice, slice]]


class Geometry:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._step = step = layout.volume.chunk_shape
        self._span = add(layout.window.stop, negate(layout.corner))
        self._whole_cells = tuple(map(operator.floordiv, layout.dimensions, layout.block_size))
        self._item_axes = len(layout.component.item_shape)  # they lead the dataset's axes, and are one cell long

        self.grid = Box.of(grid_shape(layout.dimensions, layout.block_size))
        self.data = layout.window.intersect(Box.of(layout.volume.shape))  # beyond it, the dataset is zeros
        self._data_cells = self.cells_over(self.data)
        self._corner_cell = tuple(map(operator.floordiv, layout.corner, step))

        is_on_grid = all(layout.corner[axis] % step[axis] == 0 for axis in layout.shown)
        # Each cell is one source cell or nothing, and none needs padding.
        self.is_direct = (
            is_on_grid
            and layout.pick(layout.block) == layout.pick(step)
            and self.data == layout.window
            and all(self.data.start[axis] % step[axis] == 0 for axis in layout.shown)
        )
        # Some source chunk serves several cells, or other channels or fields too.
        self.shares_sources = (
            not is_on_grid or any(map(operator.mod, layout.block, step)) or bool(layout.component.steps)
        )

    def shape_of(self, cell: Cell) -> Vector:
        block = self._layout.block_size
        if all(map(operator.lt, cell, self._whole_cells)):
            return block
        return cell_box(cell, block, self._layout.dimensions).shape

    def voxels_of(self, cell: Cell) -> Box:
        index = [0] * len(self._span)
        for axis, value in zip(self._layout.shown, cell[self._item_axes :], strict=True):
            index[axis] = value
        return cell_box(tuple(index), self._layout.block, self._span).shift(self._layout.corner)

    def only_source_cell(self, cell: Cell) -> Cell | None:
        """A quicker `source_cells`, if `is_direct`."""
        if any(map(operator.lt, cell, self._data_cells.start)):
            return None
        source = list(self._corner_cell)
        for axis, index in zip(self._layout.shown, cell[self._item_axes :], strict=True):
            source[axis] += index
        return tuple(source)

    def source_cells(self, cells: Box) -> Box:
        if not cells.size:
            return Box.of((0,) * len(self._span))
        last = tuple([stop - 1 for stop in cells.stop])
        voxels = Box(self.voxels_of(cells.start).start, self.voxels_of(last).stop)
        return voxels.intersect(self.data).cells(self._step)

    def cells_over(self, voxels: Box) -> Box:
        layout = self._layout
        start, stop = voxels.intersect(self.data).shift(negate(layout.corner)).cells(layout.block)
        return Box((0,) * self._item_axes + layout.pick(start), (1,) * self._item_axes + layout.pick(stop))

    def cuts(self, voxels: Box) -> list[Cuts]:
        """For each axis, by the index of a source cell: the part of its chunk to take, and its place in `voxels`."""
        axes = zip(*voxels.intersect(self.data), voxels.start, self._step, strict=True)
        return [_cuts(*axis) for axis in axes]


def _cuts(start: int, stop: int, corner: int, step: int) -> Cuts:
    cuts = {}
    for index in range(start // step, -(-stop // step)):
        first, last = max(start, index * step), min(stop, (index + 1) * step)
        cuts[index] = slice(first - index * step, last - index * step), slice(first - corner, last - corner)
    return cuts
