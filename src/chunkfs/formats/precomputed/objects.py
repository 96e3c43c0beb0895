"""Folders of values that are not voxels, shown as an unsharded, uncompressed store would hold them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs.compression import decompress
from chunkfs.errors import AccessDeniedError, SourceError, UnlistableError, blame
from chunkfs.formats.folder import has_children, natural_order
from chunkfs.formats.nodes import Blob, Group, Node
from chunkfs.formats.precomputed.files import SUFFIXES, compression_of, split_suffix
from chunkfs.formats.precomputed.meshes import fragment_bytes
from chunkfs.formats.precomputed.shards import SHARD_NAME, Shards
from chunkfs.grid import Box, parse_index
from chunkfs.limits import MAX_INDEX_BYTES, check_size
from chunkfs.storage import Child, File, Place
from chunkfs.storage.ranges import Span

_MAX_VALUE_BYTES = MAX_INDEX_BYTES  # of a value that has to be inflated in memory


class LooseFiles(Group):
    """A folder of files, with compression suffixes undone. `extras` are shown in place of the folder's own."""

    format = "precomputed"
    holds_only_files = True

    def __init__(self, folder: Place, mtime: float, extras: Mapping[str, Node] | None = None) -> None:
        self.mtime = mtime
        self._folder = folder
        self._extras = extras or {}

    def children(self) -> Iterable[Child]:
        found = {name if is_folder else split_suffix(name)[0]: is_folder for name, is_folder in self._folder.list()}
        found |= {name: not isinstance(node, Blob) for name, node in self._extras.items()}
        return [Child(name, found[name]) for name in sorted(found, key=natural_order)]

    def child(self, name: str) -> Node | None:
        if name in self._extras:
            return self._extras[name]
        try:
            return self._find(name)
        except SourceError as error:
            return Blob.of_error(error, self.mtime)

    def _find(self, name: str) -> Node | None:
        for suffix in SUFFIXES:
            place = self._folder / (name + suffix)
            if (stat := place.stat()) is None:
                continue
            if not stat.is_folder:
                file = File(place, stat)
                return _inflated(Span(file, 0, file.size), suffix) if suffix else Blob.of_file(file)
            if not suffix:
                return LooseFiles(place, stat.mtime)
        return LooseFiles(self._folder / name, self.mtime) if self._is_remote_folder(self._folder / name) else None

    @staticmethod
    def _is_remote_folder(place: Place) -> bool:
        if not place.store.is_remote:
            return False
        found = has_children(place)
        return (place / "info").is_file() if found is None else found


class ShardedFiles(LooseFiles):
    """One file per key: named by its decimal id or, if the keys are cells of a grid, as in `2_0_1`.

    A shard with a damaged index is listed under its own name and fails when read, so that a copy cannot look complete.
    """

    def __init__(self, shards: Shards, mtime: float, extras: Mapping[str, Node] | None = None) -> None:
        super().__init__(shards.folder, mtime, extras)
        self._shards = shards

    def children(self) -> Iterable[Child]:
        batches, damaged = [np.empty(0, np.uint64)], set()
        for found in self._shards.scan():
            if not isinstance(found, SourceError):
                batches.append(found)
            elif SHARD_NAME.fullmatch(name := str(found.where).rpartition("/")[2]):
                damaged.add(name)
            else:
                raise found
        if doubt := self._shards.doubt():
            raise doubt
        others = [Child(name, not isinstance(node, Blob)) for name, node in self._extras.items()]
        with suppress(UnlistableError, AccessDeniedError):
            others = [child for child in super().children() if self._is_other(child.name)]
        names = itertools.chain(sorted(damaged), self._names(np.sort(np.concatenate(batches))))
        return itertools.chain(others, (Child(name, is_folder=False) for name in names))

    def _find(self, name: str) -> Node | None:
        if (key := self._key(name)) is not None:
            span = self._shards.find(key)
            return span and self._value(name, span)
        if (number := self._shards.number_of(name)) is not None:
            for found in self._shards.scan_shards([number]):
                if isinstance(found, SourceError):
                    raise found
            return None
        return super()._find(name)

    def _is_other(self, name: str) -> bool:
        return self._key(name) is None and self._shards.number_of(name) is None

    def _names(self, keys: NDArray[np.uint64]) -> Iterator[str]:
        if self._shards.grid is None:
            return map(str, keys.data)
        return ("_".join(map(str, cell)) for cell in sorted(self._shards.grid.cells(keys)))

    def _key(self, name: str) -> int | None:
        grid = self._shards.grid
        if grid is None:
            key = parse_index(name)
            return key if key is not None and key < 1 << 64 else None
        parts = name.split("_")
        cell = tuple(index for part in parts if (index := parse_index(part)) is not None)
        return grid.key(cell) if len(cell) == len(parts) == len(grid.shape) and Box.of(grid.shape).holds(cell) else None

    def _value(self, name: str, span: Span) -> Blob:
        return _inflated(span) if self._shards.sharding.data_encoding == "gzip" else _stored(span)


class ShardedMeshes(ShardedFiles):
    """Two files per key: the manifest `<id>.index`, and the fragments `<id>`, which a shard keeps just before it."""

    def _names(self, keys: NDArray[np.uint64]) -> Iterator[str]:
        return (name + extension for name in super()._names(keys) for extension in ("", ".index"))

    def _key(self, name: str) -> int | None:
        return super()._key(name.removesuffix(".index"))

    def _value(self, name: str, span: Span) -> Blob:
        manifest = super()._value(name, span)
        if name.endswith(".index"):
            return manifest
        with blame(span.file):
            check_size("the mesh manifest", manifest.size, _MAX_VALUE_BYTES)
            size = span.file.cached((span, "fragments"), lambda: fragment_bytes(manifest.read(0, manifest.size)))
        first = self._shards.sharding.index_bytes if span.file.place.name.endswith(".shard") else 0
        if span.start - size < first:
            raise SourceError(f"mesh {name} claims {size:,} bytes of fragments, more than precede it", span.file)
        return _stored(Span(span.file, span.start - size, span.start))


def _stored(span: Span) -> Blob:
    file, first, end = span
    return Blob(
        size=end - first,
        mtime=file.stat.mtime,
        version=span,
        read=lambda start, stop: file.read(first + start, first + stop),
    )


def _inflated(span: Span, suffix: str | None = None) -> Blob:
    """A whole file with a suffix, or else gzip in a shard. No index has its size, so it is decoded to learn that."""
    file, first, end = span

    def inflate() -> bytes:
        with blame(file):
            check_size("a compressed value", end - first, _MAX_VALUE_BYTES)
            data = file.read(first, end) if suffix is None else file.read_all(_MAX_VALUE_BYTES)
            compression = "gzip" if suffix is None else compression_of(file, suffix, data)
            return data if compression is None else bytes(decompress(compression, data, _MAX_VALUE_BYTES))

    def content() -> bytes:
        return file.cached((span, "inflated"), inflate)

    size = file.cached((span, "size"), lambda: len(content()))
    return Blob(size=size, mtime=file.stat.mtime, version=span, read=lambda start, stop: content()[start:stop])
