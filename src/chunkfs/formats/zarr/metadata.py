"""Array metadata of both versions, checked and turned into N5 axis order."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkfs.errors import SourceError
from chunkfs.formats.metadata import integer, keyword, list_of, mapping, optional, required, text
from chunkfs.formats.zarr.chains import Chain, Items, Shard
from chunkfs.formats.zarr.datatypes import dtype_v2, dtype_v3, extension, parse_fill
from chunkfs.formats.zarr.keys import Keys
from chunkfs.formats.zarr.steps import FILTERS, Checksum, Step, parse_step
from chunkfs.grid import Vector
from chunkfs.limits import MAX_CHUNK_BYTES, MAX_INDEX_BYTES, MAX_RANK, check_size

Codecs = Sequence[tuple[str, Mapping[str, Any]]]

_MAX_CODECS = 16
_LAYOUT_CODECS = ("transpose", "bytes", "endian", "sharding_indexed")
_DRAFT_INDEX_CODECS: Codecs = (("bytes", {}), ("crc32c", {}))  # before a shard could name its own
_GROUP_MEMBERS = frozenset({"zarr_format", "node_type", "attributes", "consolidated_metadata"})
_ARRAY_MEMBERS = _GROUP_MEMBERS | {
    "shape",
    "data_type",
    "chunk_grid",
    "chunk_key_encoding",
    "fill_value",
    "codecs",
    "storage_transformers",
    "dimension_names",
}


@dataclass(frozen=True, kw_only=True)
class ArrayMetadata:
    shape: Vector  # a 0-d array has one axis of length 1
    dtype: np.dtype[Any]  # in this machine's byte order
    fill: bytes | None
    keys: Keys
    chain: Chain  # decodes one file


def parse_v2(document: Mapping[str, Any]) -> ArrayMetadata:
    check_version(document, 2)
    shape, chunk_shape = _shapes(document, document, "chunks")
    dtype = required(document, "dtype", dtype_v2)
    order = optional(document, "order", keyword) or "c"
    if order not in ("c", "f"):
        raise SourceError(f'"order" should be "C" or "F", not "{order:.60}"')
    codecs = optional(document, "filters", list_of(mapping)) or ()
    compressor = optional(document, "compressor", mapping)
    if compressor and compressor.get("id", compressor.get("type")) != "raw":  # how early n5-zarr spells null
        codecs += (compressor,)
    axes = tuple(range(len(shape)))
    items = Items(chunk_shape, dtype, axes if order == "f" else axes[::-1])
    separator = _separator(document, "dimension_separator", ".")
    return ArrayMetadata(
        shape=shape,
        dtype=dtype.newbyteorder("="),
        fill=parse_fill(document.get("fill_value"), dtype),
        keys=Keys(len(document["shape"]), separator, either_separator=True),
        chain=_chain(items, [(required(codec, "id", text), codec) for codec in codecs]),
    )


def parse_v3(document: Mapping[str, Any]) -> ArrayMetadata:
    check_version(document, 3)
    _check_members(document, _ARRAY_MEMBERS)
    for transformer in _needed(document, "storage_transformers"):
        raise SourceError(f'the storage transformer "{transformer:.60}" is not supported')
    grid, grid_configuration = required(document, "chunk_grid", extension)
    if grid != "regular":
        raise SourceError(f'the chunk grid "{grid:.60}" is not supported: N5 needs chunks of one shape')
    shape, chunk_shape = _shapes(document, grid_configuration, "chunk_shape")
    dtype = required(document, "data_type", dtype_v3)
    fill = parse_fill(document.get("fill_value"), dtype)
    dtype = dtype.newbyteorder("=")
    codecs = required(document, "codecs", list_of(extension))
    return ArrayMetadata(
        shape=shape,
        dtype=dtype,
        fill=fill,
        keys=_keys_v3(*required(document, "chunk_key_encoding", extension), rank=len(document["shape"])),
        chain=_chain_v3(codecs, chunk_shape, dtype, fill, tuple(reversed(range(len(shape))))),
    )


def check_group_v3(document: Mapping[str, Any]) -> None:
    check_version(document, 3)
    if (node_type := required(document, "node_type", text)) != "group":
        raise SourceError(f'"node_type" should be "array" or "group", not "{node_type:.60}"')
    _check_members(document, _GROUP_MEMBERS)


def check_version(document: Mapping[str, Any], expected: int) -> None:
    version = document.get("zarr_format", expected)
    if version not in (expected, str(expected)):
        raise SourceError(f'"zarr_format" {version!r:.60} is not supported in this file, only {expected}')


def _check_members(document: Mapping[str, Any], known: frozenset[str]) -> None:
    """An unknown member may change what the chunks mean, unless it says that it does not."""
    unknown = [name for name, value in document.items() if name not in known and not _is_optional(value)]
    for name in _needed(document, "extensions") + [name for name in unknown if name != "extensions"]:
        raise SourceError(f'the extension "{name:.60}" is not supported, and is not marked as safe to ignore')


def _needed(document: Mapping[str, Any], member: str) -> list[str]:
    """The names in a list of extensions that a reader has to understand."""
    names = optional(document, member, list_of(lambda entry: None if _is_optional(entry) else extension(entry)[0]))
    return [name for name in names or () if name is not None]


def _is_optional(value: Any) -> bool:
    return isinstance(value, dict) and value.get("must_understand") is False


def _shapes(document: Mapping[str, Any], grid: Mapping[str, Any], member: str) -> tuple[Vector, Vector]:
    shape = required(document, "shape", list_of(integer))
    if len(shape) > MAX_RANK:
        raise SourceError(f"has {len(shape):,} axes, but the limit is {MAX_RANK}")
    chunks = required(grid, member, list_of(integer, len(shape)))
    chunks = tuple(1 if size == step == 0 else step for size, step in zip(shape, chunks, strict=True))
    if min(chunks, default=1) < 1:
        raise SourceError(f'"{member}" should be at least 1 on every axis, not {list(chunks)}')
    return shape[::-1] or (1,), chunks[::-1] or (1,)


def _separator(document: Mapping[str, Any], member: str, default: str) -> str:
    separator = optional(document, member, text) or default
    if separator not in (".", "/"):
        raise SourceError(f'"{member}" should be "." or "/", not "{separator:.60}"')
    return separator


def _keys_v3(name: str, configuration: Mapping[str, Any], rank: int) -> Keys:
    if name == "default":
        return Keys(rank, _separator(configuration, "separator", "/"), ("c",))
    if name == "v2":
        return Keys(rank, _separator(configuration, "separator", "."))
    raise SourceError(f'the chunk key encoding "{name:.60}" is not supported')


def _chain(layout: Items | Shard, codecs: Codecs) -> Chain:
    if len(codecs) > _MAX_CODECS:
        raise SourceError(f"has {len(codecs):,} codecs, but the limit is {_MAX_CODECS}")
    steps: list[Step] = []
    for name, configuration in codecs:
        size = steps[-1].encoded_size if steps else layout.size
        steps.append(parse_step(name, configuration, size, layout.dtype))
        check_size(f'the data under the codec "{name}"', size, 2 * MAX_CHUNK_BYTES)
    return Chain(layout, tuple(steps))


def _chain_v3(codecs: Codecs, shape: Vector, dtype: np.dtype[Any], fill: bytes | None, order: Vector) -> Chain:
    """`order` is how earlier transposes have left the axes."""
    filters: list[tuple[str, Mapping[str, Any]]] = []
    rest: Codecs = ()
    for position, (name, configuration) in enumerate(codecs):
        if name.removeprefix("numcodecs.") == "bitround":  # only the writer rounds
            continue
        if name.startswith("numcodecs.") and name.removeprefix("numcodecs.") in FILTERS:
            filters.append((name, configuration))
            continue
        if name not in _LAYOUT_CODECS:
            parse_step(name, configuration, 0, dtype)  # refuses an unknown one by name
            if any(later in _LAYOUT_CODECS for later, _ in codecs[position:]):
                raise SourceError(f'the codec "{name}" should follow "bytes" or "sharding_indexed"')
            rest = codecs[position:]
            break
        # Filters see the items in whatever order and byte order the writer had them in memory.
        if filters and (name in ("transpose", "sharding_indexed") or configuration.get("endian") == "big"):
            raise SourceError(f'the codec "{filters[-1][0]}" is supported only directly before little-endian "bytes"')
        if name == "transpose":
            order = _transposed(order, configuration)
            continue
        rest = codecs[position + 1 :]
        if name == "sharding_indexed":
            return _chain(_shard(configuration, shape, dtype, fill, order), rest)
        return _chain(Items(shape, _with_endian(dtype, configuration), order), [*filters, *rest])
    # Drafts of the format implied little-endian "bytes", and zarrita still leaves it out.
    return _chain(Items(shape, dtype.newbyteorder("<"), order), [*filters, *rest])


def _with_endian(dtype: np.dtype[Any], configuration: Mapping[str, Any]) -> np.dtype[Any]:
    endian = optional(configuration, "endian", keyword) or "little"
    if endian not in ("little", "big"):
        raise SourceError(f'"endian" should be "little" or "big", not "{endian:.60}"')
    return dtype.newbyteorder("<" if endian == "little" else ">")


def _transposed(order: Vector, configuration: Mapping[str, Any]) -> Vector:
    if configuration.get("order") in ("C", "F"):  # from drafts of the format
        return order if configuration["order"] == "C" else order[::-1]
    permutation = required(configuration, "order", list_of(integer)) or (0,)
    if sorted(permutation) != list(range(len(order))):
        raise SourceError(f'the "order" of a transpose should name each axis once, not {list(permutation)!r:.60}')
    return tuple(order[axis] for axis in permutation)


def _shard(
    configuration: Mapping[str, Any], shape: Vector, dtype: np.dtype[Any], fill: bytes | None, order: Vector
) -> Shard:
    stated = required(configuration, "chunk_shape", list_of(integer)) or (1,)
    if len(stated) != len(shape) or any(
        step < 1 or shape[axis] % step for axis, step in zip(order, stated, strict=True)
    ):
        outer = [shape[axis] for axis in order]
        raise SourceError(f"inner chunks of shape {list(stated)!r:.200} do not divide shards of shape {outer}")
    inner_shape = tuple(stated[order.index(axis)] for axis in range(len(shape)))
    counts = tuple(size // step for size, step in zip(shape, inner_shape, strict=True))
    check_size("the shard index", 16 * math.prod(counts), MAX_INDEX_BYTES)

    stated_codecs = optional(configuration, "index_codecs", list_of(extension))
    index_codecs = _DRAFT_INDEX_CODECS if stated_codecs is None else stated_codecs
    index = _chain_v3(index_codecs, (2, *counts), np.dtype(np.uint64), None, (*(axis + 1 for axis in order), 0))
    if isinstance(index.layout, Shard) or not all(isinstance(step, Checksum) for step in index.steps):
        raise SourceError(f"a shard index stored as {index} is not supported: it needs a fixed size")
    location = optional(configuration, "index_location", keyword) or "end"
    if location not in ("start", "end"):
        raise SourceError(f'"index_location" should be "start" or "end", not "{location:.60}"')

    inner = _chain_v3(required(configuration, "codecs", list_of(extension)), inner_shape, dtype, fill, order)
    return Shard(shape, dtype, fill, inner, index, location == "start")
