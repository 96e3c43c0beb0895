"""Finding a voxel worth looking at, at a cost that does not grow with the volume."""

import itertools
from collections.abc import Iterator

import numpy as np

from chunkfs.errors import SourceError, UnlistableError
from chunkfs.grid import Box, Cell, Vector, add
from chunkfs.tools.contents import source_cells, voxels_over
from chunkfs.view.dataset import Dataset
from chunkfs.view.region import read_region

_MOST_LOCAL_CELLS, _MOST_REMOTE_CELLS = 1 << 15, 512  # to look up in the indexes
_MOST_CHUNKS, _MOST_BYTES = 512, 256 << 20  # to decode


def find_data(dataset: Dataset) -> Vector | None:
    """The middle of the dataset if there is data about it, or else a voxel that holds some. None if none is found."""
    layout = dataset.layout
    middle = tuple(size // 2 for size in layout.dimensions)
    cell = tuple(at // step for at, step in zip(middle, layout.block_size, strict=True))
    voxels = dataset.read(cell)
    if voxels is not None and _is_data(dataset, voxels).mean() > 0.5:
        return middle
    count = max(2, min(_MOST_CHUNKS, _MOST_BYTES // dataset.volume.chunk_bytes))
    for source in itertools.islice(_promising(dataset), count):
        box = voxels_over(layout, source)
        is_data = _is_data(dataset, read_region(dataset, list(map(range, box.start, box.stop))))
        if is_data.any():
            return add(box.start, _innermost(is_data))
    return None


def blank_value(dataset: Dataset) -> np.generic:
    """What stands where nothing is stored."""
    volume = dataset.volume
    item = np.frombuffer(volume.fill or bytes(volume.dtype.itemsize), volume.dtype)
    return dataset.layout.component.extract(item, volume.dtype).flat[0]  # type: ignore[no-any-return]


def _is_data(dataset: Dataset, voxels: np.ndarray) -> np.ndarray:
    return (voxels != blank_value(dataset)) & (voxels == voxels)  # type: ignore[no-any-return]  # NaN is no data


def _innermost(mask: np.ndarray) -> Vector:
    """A true element near the middle of them all: the median along each axis in turn."""
    point = []
    while mask.ndim:
        counts = np.cumsum(mask.reshape(len(mask), -1).sum(axis=1))
        point.append(int(np.searchsorted(counts, counts[-1] // 2, side="right")))
        mask = mask[point[-1]]
    return tuple(point)


def _promising(dataset: Dataset) -> Iterator[Cell]:
    """Stored source cells, by turns from the middle of those that compress poorly, and from all over."""
    decoder, volume = dataset.decoder, dataset.volume

    def stored_size(cell: Cell) -> int:
        location = decoder.locate(volume, cell)
        return -1 if location is None else (location.stop or location.file.stat.size) - location.start

    most = _MOST_REMOTE_CELLS if decoder.store.is_remote else _MOST_LOCAL_CELLS
    cells = list(itertools.islice(_candidates(dataset, most), most))
    sizes = np.array(list(decoder.store.map(stored_size, cells)), np.int64)
    stored = np.flatnonzero(sizes >= 0)
    if not len(stored):
        return
    rich = stored[2 * sizes[stored] >= sizes.max()]  # writers store empty chunks too, but those shrink to nothing
    places = np.array([cells[index] for index in rich], float)
    central = rich[np.argsort(np.abs(places - np.median(places, axis=0)).sum(axis=1), kind="stable")]
    scattered = np.random.default_rng(0).permutation(stored)
    by_turns = itertools.chain(*zip(central, scattered, strict=False), scattered)
    yield from (cells[index] for index in dict.fromkeys(by_turns))


def _candidates(dataset: Dataset, most: int) -> Iterator[Cell]:
    wanted: Box = source_cells(dataset.layout)
    try:
        for batch in dataset.volume.scan(wanted):
            if isinstance(batch, SourceError):
                raise batch
            yield from filter(wanted.holds, batch)
    except UnlistableError:  # all that is left is to ask for some
        if wanted.size <= most:
            yield from wanted.points()
        else:
            yield wanted.start
            yield from map(tuple, np.random.default_rng(0).integers(*wanted, (most, len(wanted.start))).tolist())
