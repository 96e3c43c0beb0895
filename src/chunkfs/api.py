"""The public Python API. Every name here is a promise, so the tree's own classes stay behind it."""

import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike, NDArray

from chunkfs import tree as inner
from chunkfs.errors import SourceChangedError
from chunkfs.images.region import read_region
from chunkfs.options import TreeSpec

Source = str | os.PathLike[str]


class Options(TypedDict, total=False):
    """The command line's options as keywords. Each also takes its command-line spelling, such as "64,64,32"."""

    layout: str | None
    add: Mapping[str, Source] | Sequence[str] | None
    block_size: int | Sequence[int] | str | None
    origin: str | None
    crop: Sequence[tuple[int | None, int | None] | slice] | str | None
    channels: str | None
    dialect: str | None
    resolution: float | Sequence[float] | str | None
    unit: str | None
    dtype: DTypeLike | None
    max_id: int | None
    labels: bool | None
    levels: int | str | None
    downsample: str | None

    cache_size: int | str | None
    disk_cache: Source | None
    disk_cache_size: int | str | None
    ttl: float | None
    threads: int | None
    prefetch: bool | None
    allow_outside: bool | None
    all_formats: bool | None
    signed: bool | None
    requester_pays: bool | None
    endpoint: str | None
    forbidden_is_absent: bool | None
    timeout: float | None


def open(source: Source, **options: Unpack[Options]) -> "Tree":
    """The tree of a path or URL, without FUSE. Reads metadata only."""
    return Tree(_Handle(_spec(source, options)))


@contextmanager
def mounted(source: Source, mountpoint: Source | None = None, **options: Unpack[Options]) -> Iterator[Path]:
    """Mount for the length of a `with` block, by default in a temporary folder."""
    from chunkfs.mount.temporary import temporary_mount

    with temporary_mount(_spec(source, options), mountpoint) as mount:
        yield mount.path


def _spec(source: Source, options: Options) -> TreeSpec:
    if unknown := options.keys() - Options.__optional_keys__:  # TreeSpec also takes what only the commands may set
        raise TypeError(f"unknown option {min(unknown)!r}")
    return TreeSpec.of(source, **options)


class _Handle:
    """An open tree, which only the process that opened it may use. Others open the source for themselves.

    A forked child inherits the connections, on which it would read the answers to another process's requests.
    """

    def __init__(self, spec: TreeSpec) -> None:
        self._spec = spec
        self._trees = {os.getpid(): inner.Tree(spec)}

    @property
    def tree(self) -> inner.Tree:
        return self._trees.get(os.getpid()) or inner.shared_tree(self._spec)

    def close(self) -> None:
        if own := self._trees.get(os.getpid()):
            own.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trees": {}}


class Tree:
    """Made by `chunkfs.open`. Thread-safe. An absent path raises FileNotFoundError, and damage SourceError."""

    def __init__(self, handle: _Handle) -> None:
        self._handle = handle

    def listdir(self, path: str = "") -> list[str]:
        """The names in a folder."""
        return [child.name for child in self._handle.tree.children(path)]

    def read_bytes(self, path: str) -> bytes:
        """A file, exactly as a mount would show it."""
        return self._handle.tree.read_bytes(path)

    def array(self, path: str = "") -> "Array":
        """The dataset at `path`. Nothing is decoded until it is sliced."""
        return Array(self._handle, path)

    def close(self) -> None:
        """Release the cache, threads and connections."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()


class Array:
    """A lazy, read-only array in N5 axis order (x first). Picklable: the copy opens the source where it is used."""

    def __init__(self, handle: _Handle, path: str) -> None:
        dataset = handle.tree.level(path).dataset
        self.shape: tuple[int, ...] = dataset.shape
        self.chunks: tuple[int, ...] = dataset.chunk_shape
        self.dtype: np.dtype[Any] = dataset.dtype.newbyteorder("=")
        self._handle = handle
        self._path = path

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<chunkfs.Array {self._path!r} shape={self.shape} dtype={self.dtype}>"

    def __getitem__(self, key: Any) -> Any:
        """Integers, slices, `...` and None, as in NumPy. Absent chunks read as zeros."""
        ranges, finish = _parse_key(key, self.shape)
        dataset = self._handle.tree.level(self._path).dataset
        if (dataset.shape, dataset.dtype.name) != (self.shape, self.dtype.name):
            raise SourceChangedError("its shape or type has changed since this array was opened", self._path)
        return read_region(dataset, ranges)[finish]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("the voxels must be decoded, so there is no array without a copy")
        return np.asarray(self[...], dtype)


def _parse_key(key: Any, shape: tuple[int, ...]) -> tuple[list[range], tuple[Any, ...]]:
    """Ascending ranges to read, and the index that turns what was read into what was asked for."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [at for at, item in enumerate(items) if item is ...]
    missing = len(shape) - sum(item is not None and item is not ... for item in items)
    if missing < 0 or len(ellipses) > 1:
        raise IndexError(f"too many indices for an array with {len(shape)} axes")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * missing

    ranges: list[range] = []
    finish: list[Any] = []
    for item in items:
        if item is None:
            finish.append(None)
            continue
        whole = range(shape[len(ranges)])
        if isinstance(item, slice):
            direction = 1 if whole[item].step > 0 else -1
            ranges.append(whole[item][::direction])
            finish.append(slice(None, None, direction))
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -len(whole) <= item < len(whole):
                raise IndexError(f"index {item} is out of bounds for axis {len(ranges)} with size {len(whole)}")
            ranges.append(range(whole[operator.index(item)], whole[operator.index(item)] + 1))
            finish.append(0)
        else:
            raise IndexError(f"only integers, slices, ... and None can index a chunkfs array, not {item!r}")
    return ranges, tuple(finish)
