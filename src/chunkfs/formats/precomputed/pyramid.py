"""A volume's scales as levels. A scale that cannot be read keeps its place, and each of its chunks says why."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from chunkfs.codecs import Bytes
from chunkfs.errors import SourceError, blame
from chunkfs.formats.metadata import read_json
from chunkfs.formats.nodes import Group, Level, Pyramid, Related
from chunkfs.formats.precomputed.info import Scale, VolumeInfo
from chunkfs.formats.precomputed.morton import MortonGrid
from chunkfs.formats.precomputed.names import Naming
from chunkfs.formats.precomputed.objects import LooseFiles
from chunkfs.formats.precomputed.sharded import ShardedVolume
from chunkfs.formats.precomputed.shards import Shards
from chunkfs.formats.precomputed.stores import open_store
from chunkfs.formats.precomputed.survey import stray_error
from chunkfs.formats.precomputed.unsharded import UnshardedVolume
from chunkfs.formats.volume import Location, Volume
from chunkfs.grid import Box, Cell, Vector, grid_shape
from chunkfs.storage import File


@dataclass(frozen=True, kw_only=True)
class UnreadableVolume(Volume):
    kind: type[SourceError]
    cause: str
    where: str | None

    def error(self) -> SourceError:
        return self.kind(self.cause, self.where)

    def locate(self, cell: Cell) -> NoReturn:
        raise self.error()

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NoReturn:
        raise self.error()

    def scan(self, cells: Box) -> Iterator[SourceError]:
        yield self.error()

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        return {"encoding": "unreadable"}


def open_pyramid(file: File, info: VolumeInfo, scales: Sequence[Scale]) -> Pyramid:
    """`scales` are those of `info` to show. Raises if none of them can be read."""
    with blame(file):
        volumes = list(file.place.store.map(lambda scale: _open_scale(file, info, scale), scales))
    errors = [volume.error() for volume in volumes if isinstance(volume, UnreadableVolume)]
    if len(errors) == len(volumes):
        raise errors[0]
    levels = (
        Level(
            volume=volume,
            format="precomputed",
            name=scale.key,
            mtime=file.stat.mtime,
            axes=("x", "y", "z", "c"),
            origin=(*scale.offset, 0),
            scale=(*scale.resolution, 1.0),
            units=("nm", "nm", "nm", ""),
        )
        for scale, volume in zip(scales, volumes, strict=True)
    )
    related = tuple(Related(kind, path, partial(_open_related, file, path)) for kind, path in info.related.items())
    return Pyramid(levels=tuple(levels), is_labels=info.is_labels, warnings=tuple(map(str, errors)), related=related)


def _open_related(file: File, path: str) -> Group:
    folder = file.place.parent.follow(path)
    own = (folder / "info").file()
    return open_store(own, read_json(own)) if own else LooseFiles(folder, file.stat.mtime)


def _open_scale(file: File, info: VolumeInfo, scale: Scale) -> Volume:
    try:
        return _open_readable(file, info, scale)
    except SourceError as error:
        cause = error.cause if error.where else f"scale {scale.key!r}: {error.cause}"
        geometry = _geometry(info, scale, scale.chunk_sizes[0])
        return UnreadableVolume(**geometry, kind=type(error), cause=cause, where=error.where or str(file))


def _open_readable(file: File, info: VolumeInfo, scale: Scale) -> Volume:
    encoding, sharding = scale.encoding(), scale.sharding()
    for chunk in scale.chunk_sizes:
        encoding.check((*chunk, info.channels), info.dtype)
    folder = file.place.parent.follow(scale.key)

    if sharding is not None:
        chunk = scale.chunk_sizes[0]
        morton = MortonGrid.of(grid_shape(scale.size, chunk))
        shards = Shards(folder, sharding, morton)
        if mismatch := shards.mismatch():
            raise mismatch
        return ShardedVolume(**_geometry(info, scale, chunk), shards=shards, morton=morton, encoding=encoding)

    namings = [Naming(scale.offset, scale.size, chunk) for chunk in dict.fromkeys(scale.chunk_sizes)]
    copies = [
        UnshardedVolume(
            **_geometry(info, scale, naming.chunk),
            folder=folder,
            naming=naming,
            copies=tuple(other for other in namings if other != naming),
            encoding=encoding,
        )
        for naming in namings
    ]
    volume = next((copy for copy in copies if copy.survey().own), copies[0])  # a partial download may hold only one
    survey = volume.survey()
    if survey.misfit:
        raise stray_error(folder, survey.misfit, volume.naming)
    volume.likely.extend(survey.seen)
    return volume


def _geometry(info: VolumeInfo, scale: Scale, chunk_xyz: Vector) -> dict[str, Any]:
    return {"shape": (*scale.size, info.channels), "chunk_shape": (*chunk_xyz, info.channels), "dtype": info.dtype}
