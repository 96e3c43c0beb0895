"""Leica LIF, versions 1 and 2: the `description` of every image in XML, and then a block of raw values for each."""

import itertools
import math
import operator
import struct
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.core.errors import MissingError, NoImageError, SourceError, blame
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.core.limits import MAX_INDEX_BYTES, check_size
from chunkfs.formats.contiguous import SLAB_BYTES, ContiguousVolume, check_length
from chunkfs.formats.lif import description
from chunkfs.formats.microscopes import (
    MAX_SERIES,
    as_series,
    check_count,
    finite,
    level_of,
    parse_xml,
    pick,
    shown_axes,
)
from chunkfs.formats.nodes import Acquisition, Document, Node, Opener, Pyramid
from chunkfs.formats.volume import Location
from chunkfs.storage import File, Place

_MAGIC, _MARK = 0x70, 0x2A
_HEADER = struct.Struct("<I4xBI")  # the magic, the mark, and the length of the text in UTF-16
_BLOCK_HEADS = {1: struct.Struct("<I4xBIBI"), 2: struct.Struct("<I4xBQBI")}  # with the block's size and a second mark
_ROOT = "<LMSDataContainerHeader"
_LONGEST_NAME = 1024  # of a block
_WORTH_SKIPPING = 32 << 10  # a chunk ends where it would have to span more bytes than this that are not its own


class _Block(NamedTuple):
    name: str
    start: int  # of its values
    stop: int


class _Entry(NamedTuple):
    name: str
    image: description.Image | SourceError
    block: str
    likely_position: int  # of the block's head, if the blocks follow the order of the XML
    is_empty: bool


class _Contents(NamedTuple):
    version: int
    blocks_start: int
    entries: list[_Entry]
    nbytes: int


def recognise(place: Place, opener: Opener) -> Node | None:
    if (file := place.file()) is None:
        return None
    head = file.read(0, min(file.size, 256))
    if len(head) < _HEADER.size or _HEADER.unpack_from(head)[:2] != (_MAGIC, _MARK):
        if _ROOT.encode() in head.replace(b"\0", b""):
            raise NoImageError("Leica's XLEF, XLIF and XLCF are not supported; save it as LIF in LAS X", file)
        return None
    text = head[_HEADER.size :].decode("utf-16-le", "replace")
    if text.startswith(("LMS_Object_File", "<LMSDataContainerEnhancedHeader")):
        raise NoImageError("Leica's LOF and LIFEXT are not supported; save it as LIF in LAS X", file)
    if "<" not in text[:4]:
        return None
    with blame(file):
        entries = _contents(file).entries
        others = [entry.image.others if isinstance(entry.image, description.Image) else () for entry in entries]
        check_count("series", sum(math.prod(each.length for each in own) for own in others), MAX_SERIES)
    if not entries:
        raise NoImageError("holds no image", file)
    images = [
        partial(_pyramid, file, number, indices)
        for number, own in enumerate(others)
        for indices in itertools.product(*(range(each.length) for each in own))
    ]
    return as_series(file, "lif", images)


def _read_xml(file: File) -> tuple[str, int]:
    """The XML, and the byte at which it ends."""
    size = 2 * _HEADER.unpack(file.read(0, _HEADER.size))[2]
    check_size("the XML", size, MAX_INDEX_BYTES)
    return file.read(_HEADER.size, _HEADER.size + size, "the XML").decode("utf-16-le", "replace"), _HEADER.size + size


def _contents(file: File) -> _Contents:
    return file.cached("lif", _read_contents, file)


def _read_contents(file: File) -> _Contents:
    xml, blocks_start = _read_xml(file)
    root = parse_xml(xml)
    if (version := finite(root.get("Version", 1))) not in _BLOCK_HEADS:
        raise SourceError(f"version {root.get('Version', '')[:20]} of LIF is not supported")
    entries, position, weight = [], blocks_start, 0
    for path, element in description.elements(root):
        memory = next((each.attrib for each in element.iterfind("Memory")), {})
        block, size = memory.get("MemoryBlockID", ""), int(finite(memory.get("Size")) or 0)
        if description.is_image(element):
            image: description.Image | SourceError
            try:
                image = description.parse(element)
                weight += 300 * (10 + len(image.channels) + len(image.stage_positions_um))
            except SourceError as error:  # the other images are none the worse
                image = error.detached()
            entries.append(_Entry(path, image, block, position, memory.get("Size") == "0"))
        if block:
            position += _BLOCK_HEADS[int(version)].size + 2 * len(block) + size
    return _Contents(int(version), blocks_start, entries, weight)


def _read_block(file: File, version: int, position: int) -> _Block | None:
    """None if no block starts there."""
    head = _BLOCK_HEADS[version]
    if not 0 <= position <= file.size - head.size:
        return None
    data = file.read(position, min(position + head.size + 2 * _LONGEST_NAME, file.size))
    magic, mark, size, second_mark, length = head.unpack_from(data)
    if (magic, mark, second_mark) != (_MAGIC, _MARK, _MARK) or head.size + 2 * length > len(data):
        return None
    start = position + head.size + 2 * length
    return _Block(data[head.size : head.size + 2 * length].decode("utf-16-le", "replace"), start, start + size)


def _find_block(file: File, contents: _Contents, entry: _Entry) -> _Block:
    """Each block leads only to the next, so a good guess saves a read for every one before it."""

    def walk() -> dict[str, _Block]:
        blocks, position = {}, contents.blocks_start
        while block := _read_block(file, contents.version, position):
            blocks[block.name], position = block, block.stop
        return blocks

    guess = file.cached(("lif", entry.likely_position), _read_block, file, contents.version, entry.likely_position)
    if guess is not None and guess.name == entry.block:
        return guess
    if (found := file.cached("lif blocks", walk).get(entry.block)) is None:
        raise MissingError(f"the values of {entry.name!r} are not in the file (incomplete copy?)")
    return found


def _pyramid(file: File, number: int, indices: Vector) -> Pyramid:
    contents = _contents(file)
    entry = contents.entries[number]
    if isinstance(image := entry.image, SourceError):
        raise SourceError(f"{entry.name}: {image.cause}")
    if entry.is_empty:
        raise MissingError(f"{entry.name!r} was saved without its values")
    block = _find_block(file, contents, entry)

    lengths = dict.fromkeys("xyzt", 1) | {axis: each.length for axis, each in image.axes.items()}
    strides = dict.fromkeys("xyztc", 0) | {axis: each.stride for axis, each in image.axes.items()}
    lengths["c"] = len(image.channel_offsets)
    axes = shown_axes(lengths)
    volume = _BlockVolume(
        shape=pick(lengths, axes),
        chunk_shape=pick(_chunk_shape(image), axes),
        strides=pick(strides, axes),
        dtype=image.dtype,
        file=file,
        offset=block.start + sum(index * each.stride for index, each in zip(indices, image.others, strict=True)),
        channel_offsets=image.channel_offsets,
        block_stop=block.stop,
    )
    span = sum((each.length - 1) * each.stride for each in image.axes.values()) + image.dtype.itemsize
    if math.prod(volume.shape) * image.dtype.itemsize > span + max(image.channel_offsets):
        raise SourceError(f"{entry.name}: its XML is damaged: values would overlap")
    warnings = check_length(file, volume.offset + max(image.channel_offsets) + span)

    at = list(zip(image.others, indices, strict=True))
    tile = next((index for each, index in at if each.kind == description.TILES), 0)
    stage = image.stage_positions_um[tile] if tile < len(image.stage_positions_um) else {}
    level = level_of(file, "lif", volume, axes, image.steps, image.first_centre(stage))
    return Pyramid(
        levels=(replace(level, value_scale=image.value_scale),),
        name=", ".join([entry.name, *(f"{each.name} {index}" for each, index in at)]),
        acquisition=Acquisition(image.date, image.description, stage or None),
        documents=(Document("lif.xml", lambda: _read_xml(file)[0].encode()),),
        channels=image.channels,
        warnings=warnings,
    )


def _chunk_shape(image: description.Image) -> dict[str, int]:
    """A slab, grown along the fastest axes for as long as its bytes lie close together."""
    chunk, span, widest = dict.fromkeys("xyztc", 1), image.dtype.itemsize, 0
    for axis, dimension in sorted(image.axes.items(), key=lambda each: each[1].stride):
        if dimension.stride - span > _WORTH_SKIPPING:
            break
        room = max(1, SLAB_BYTES // dimension.stride)
        chunk[axis] = dimension.length if dimension.length <= room else 1 << room.bit_length() - 1
        span += (chunk[axis] - 1) * dimension.stride
        widest = dimension.stride if chunk[axis] > 1 else widest
        if chunk[axis] < dimension.length:
            break
    if max(image.channel_offsets) - min(image.channel_offsets) < widest:  # they lie among each other's bytes
        chunk["c"] = len(image.channel_offsets)
    return chunk


@dataclass(frozen=True, kw_only=True)
class _BlockVolume(ContiguousVolume):
    """Channels have no stride, but an offset each. A chunk holds one of them, or all."""

    channel_offsets: tuple[int, ...]
    block_stop: int

    def locate(self, cell: Cell) -> Location | None:
        box, offsets = self.box(cell), self._offsets(cell)
        start = self.offset + sum(map(operator.mul, box.start, self.strides))
        span = sum((size - 1) * stride for size, stride in zip(box.shape, self.strides, strict=True))
        stop = start + span + max(offsets) + self.dtype.itemsize
        if stop > self.block_stop:
            raise SourceError("the image's block ends before this chunk (was its acquisition stopped?)", self.file)
        self.file.check_written(stop)
        return Location(self.file, start + min(offsets), stop)

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        if len(offsets := self._offsets(cell)) == 1:
            return super().decode(cell, location, data)
        shape = self.shape_of(cell)
        voxels = np.empty(shape, self.dtype.newbyteorder(self.preferred_order), order="F")
        for channel, offset in enumerate(offsets):
            voxels[..., channel] = np.ndarray(shape[:-1], self.dtype, data, offset - min(offsets), self.strides[:-1])
        return voxels

    def read_part(self, cell: Cell, location: Location, part: Box) -> NDArray[Any] | None:
        return super().read_part(cell, location, part) if len(self._offsets(cell)) == 1 else None

    def plain_start(self, cell: Cell, location: Location) -> int | None:
        return super().plain_start(cell, location) if len(self._offsets(cell)) == 1 else None

    def key_parts(self) -> tuple[object, ...]:
        return "lif", self.strides, self.channel_offsets

    def _offsets(self, cell: Cell) -> tuple[int, ...]:
        """The byte offsets of the channels in a chunk."""
        if len(self.channel_offsets) == 1 or self.chunk_shape[-1] > 1:
            return self.channel_offsets
        return (self.channel_offsets[cell[-1]],)
