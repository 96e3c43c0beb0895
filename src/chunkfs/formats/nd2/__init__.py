"""Nikon ND2, versions 2 and 3.

Each frame is one of its `records`, and holds all channels of a plane. Other records hold `variants`, which describe the
`experiment`.
"""

import itertools
import json
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.codecs.compression import decompress
from chunkfs.core.errors import MissingError, SourceError, blame
from chunkfs.core.grid import Box, Cell, Vector
from chunkfs.core.limits import MAX_CHUNK_BYTES, check_size
from chunkfs.formats.microscopes import (
    LARGE_PLANE_BYTES,
    MAX_CHANNELS,
    MAX_SERIES,
    Step,
    as_series,
    band_rows,
    check_count,
    level_of,
    pick,
    positive,
    shown_axes,
    time_step,
)
from chunkfs.formats.nd2 import experiment, records, variants
from chunkfs.formats.nd2.experiment import Loop, Position
from chunkfs.formats.nd2.variants import Variant, text, whole
from chunkfs.formats.nodes import Acquisition, Document, Node, Opener, Pyramid
from chunkfs.formats.volume import Location, Volume, every_cell
from chunkfs.storage import File, Place

_SIGNATURE = b"ND2 FILE SIGNATURE CHUNK NAME01!"
_JPEG_2000_MAGIC = b"\0\0\0\x0cjP  \r\n\x87\n"
_METADATA = {  # the names of the records; in version 3 the gap holds LV
    "attributes": "ImageAttributes{}!",
    "experiment": "ImageMetadata{}!",
    "picture": "ImageMetadataSeq{}|0!",
    "calibration": "ImageCalibration{}|0!",
    "text": "ImageTextInfo{}!",
}
_TIMES = b"CustomData|AcqTimesCache!"
_ZLIB, _LOSSY, _RAW = 0, 1, 2
_TYPES = {8: "u1", 16: "<u2", 32: "<f4"}
_STAMP_BYTES = 8  # a frame starts with its time
_ROOM_FOR_NAME = 16 << 10  # before that. A frame that needs more costs a second read
_MAX_FRAMES = 1 << 40


class _Contents(NamedTuple):
    metadata: dict[str, Variant]
    loops: list[Loop]
    times: NDArray[np.float64]  # of each frame, in seconds
    nbytes: int


def recognise(place: Place, opener: Opener) -> Node | None:
    if (file := place.file()) is None:
        return None
    head = file.read(0, min(file.size, 54))
    if head.startswith(_JPEG_2000_MAGIC) and place.name.lower().endswith(".nd2"):
        raise SourceError("ND2 version 1, made of JPEG 2000, is not supported; save it again in NIS-Elements", file)
    if not head.startswith(records.MAGIC) or head[16:48] != _SIGNATURE:
        return None
    with blame(file):
        contents = file.cached("nd2", _read_contents, file)
        # Only the innermost loop along an axis is that axis. Any other makes series.
        inner = {loop.axis: at for at, loop in enumerate(contents.loops) if loop.axis in ("z", "t") and loop.length > 1}
        turns = [range(1 if at in inner.values() else loop.length) for at, loop in enumerate(contents.loops)]
        check_count("series", math.prod(map(len, turns)), MAX_SERIES)
    image = partial(_pyramid, file, inner, opener.options.allow_missing)
    return as_series(file, "nd2", [partial(image, indices) for indices in itertools.product(*turns)])


def _records(file: File) -> records.Records:
    return file.cached("nd2 map", records.read_map, file)


def _read_contents(file: File) -> _Contents:
    found, metadata, size = _records(file), {}, 0
    for key, pattern in _METADATA.items():
        name = next((each for gap in ("LV", "") if (each := pattern.format(gap).encode()) in found.positions), None)
        data = records.read_record(file, found.positions[name], name) if name else b""
        metadata[key], size = variants.parse(data), size + len(data)
    if not metadata["attributes"]:
        raise SourceError("has no image attributes (is it still being written?)")

    loops = experiment.loops_of(metadata["experiment"])
    planned = math.prod(loop.length for loop in loops)
    check_count("frames", planned, _MAX_FRAMES)
    stored = int(found.frames[-1]) + 1 if len(found.frames) else 0
    if not loops:
        loops = [Loop("t", max(1, stored, whole(metadata["attributes"], "uiSequenceCount")))]
    elif stored > planned:
        if loops[0].axis != "t":
            raise SourceError(f"holds {stored:,} frames, but its experiment describes only {planned:,}")
        loops[0] = loops[0]._replace(length=-(-stored * loops[0].length // planned))  # it ran for longer than planned
    check_count("frames", math.prod(loop.length for loop in loops), _MAX_FRAMES)

    data = records.read_record(file, found.positions[_TIMES], _TIMES) if _TIMES in found.positions else b""
    milliseconds = np.frombuffer(data, "<f8", len(data) // 8)
    with np.errstate(invalid="ignore"):
        return _Contents(metadata, loops, milliseconds / 1000, 5 * size + len(data))


def _pyramid(file: File, inner: dict[str, int], allow_missing: bool, indices: Vector) -> Pyramid:
    """`inner` says which loops are z and t, and `indices` is the turn of each other loop."""
    metadata, loops, times, _ = file.cached("nd2", _read_contents, file)
    attributes, picture = metadata["attributes"], metadata["picture"]
    strides = [math.prod(loop.length for loop in loops[at + 1 :]) for at in range(len(loops))]
    first = sum(map(operator.mul, indices, strides))
    lengths = {"x": whole(attributes, "uiWidth"), "y": whole(attributes, "uiHeight"), "c": whole(attributes, "uiComp")}
    lengths |= {axis: loops[inner[axis]].length if axis in inner else 1 for axis in "zt"}
    frame_strides = dict.fromkeys(lengths, 0) | {axis: strides[at] for axis, at in inner.items()}
    volume = _volume(file, attributes, lengths, first, frame_strides, allow_missing)

    steps = _pixel_size(picture, metadata["calibration"])
    if "z" in inner and (depth := loops[inner["z"]].step):
        steps["z"] = Step(depth, "um")
    if "t" in inner:
        own_times = times[: volume.acquired][first :: frame_strides["t"]][: lengths["t"]]
        if seconds := time_step(loops[inner["t"]].step, own_times):
            steps["t"] = Step(seconds, "s")

    names, stage = [], experiment.stage_position(picture, "d{}Pos")
    for at, (loop, index) in enumerate(zip(loops, indices, strict=True)):
        position = loop.positions[index] if loop.positions else Position(None, {})
        stage |= position.stage_um
        if position.name or (loop.length > 1 and at not in inner.values()):
            names.append(position.name or f"{loop.axis} {index}")
    # The stage position is that of the middle of the frame.
    middle = experiment.along_the_image(stage, picture) if {"x", "y"} <= steps.keys() else {}
    first_centre = {axis: at - steps[axis].size * (lengths[axis] - 1) / 2 for axis, at in middle.items()}

    bits = whole(attributes, "uiBpcSignificant")
    limits = (0, 2**bits - 1) if volume.dtype.kind == "u" and 0 < bits <= 8 * volume.dtype.itemsize else None
    return Pyramid(
        levels=(level_of(file, "nd2", volume, volume.axes, steps, first_centre if any(middle.values()) else {}),),
        name=", ".join(names) or None,
        acquisition=Acquisition(experiment.date_of(picture), text(metadata["text"], "TextInfoItem_5"), stage or None),
        documents=(Document("nd2.json", partial(_as_json, file)),),
        channels=experiment.channels_of(picture, lengths["c"], limits),
    )


def _as_json(file: File) -> bytes:
    metadata = file.cached("nd2", _read_contents, file).metadata
    return json.dumps(metadata, indent=1, default=bytes.hex).encode()


def _pixel_size(picture: Variant, calibration: Variant) -> dict[str, Step]:
    stated = picture if "dCalibration" in picture else calibration
    size = positive(stated.get("dCalibration")) if stated.get("bCalibrated", True) else None
    # In a line scan, the rows or columns may be times or depths.
    in_plane = [axis for axis in "xy" if whole(picture, f"ePicture{axis.upper()}Axis") in (0, 1)]
    return dict.fromkeys(in_plane, Step(size, "um")) if size else {}


def _volume(
    file: File, attributes: Variant, lengths: dict[str, int], first: int, strides: dict[str, int], allow_missing: bool
) -> "_FrameVolume":
    bits, compression = whole(attributes, "uiBpcInMemory"), whole(attributes, "eCompression", _RAW)
    if bits not in _TYPES:
        raise SourceError(f"components of {bits} bits are not supported")
    if compression == _LOSSY:
        raise SourceError("lossy ND2 compression is not supported")
    check_count("channels", lengths["c"], MAX_CHANNELS)
    dtype, axes, row_bytes = np.dtype(_TYPES[bits]), shown_axes(lengths), whole(attributes, "uiWidthBytes")
    if min(lengths.values()) < 1 or not lengths["x"] * lengths["c"] * dtype.itemsize <= row_bytes < 1 << 32:
        shape = " x ".join(str(lengths[axis]) for axis in "xyc")
        raise SourceError(f"its attributes are damaged: frames of {shape} values, in rows of {row_bytes:,} bytes")
    is_banded = compression != _ZLIB and row_bytes * lengths["y"] > LARGE_PLANE_BYTES
    chunk = lengths | {"y": min(band_rows(row_bytes), lengths["y"]) if is_banded else lengths["y"], "z": 1, "t": 1}
    check_size("a frame", row_bytes * chunk["y"], MAX_CHUNK_BYTES)
    return _FrameVolume(
        shape=pick(lengths, axes),
        chunk_shape=pick(chunk, axes),
        dtype=dtype,
        file=file,
        axes=axes,
        first=first,
        frame_strides=pick(strides, axes),
        acquired=max(0, whole(attributes, "uiSequenceCount")) or _MAX_FRAMES,
        row_bytes=row_bytes,
        is_compressed=compression == _ZLIB,
        allows_missing=allow_missing,
    )


@dataclass(frozen=True, kw_only=True)
class _FrameVolume(Volume):
    """A chunk is a whole frame with the head of its record, or else some bare rows of a large one."""

    file: File
    axes: tuple[str, ...]
    first: int  # the number of the frame at index 0
    frame_strides: Vector
    acquired: int  # an experiment that was stopped says so: it has no frames from this number on
    row_bytes: int
    is_compressed: bool
    allows_missing: bool

    def locate(self, cell: Cell) -> Location | None:
        number = self._number(cell)
        if (found := _records(self.file).frame(number)) is None:
            if self._may_be_absent(number):
                return None
            raise MissingError(f"frame {number} is not in the file; --allow-missing shows it as empty", self.file)
        position, end = found
        size = self.row_bytes * self.shape[1]
        if self.chunk_shape[1] == self.shape[1]:
            return Location(self.file, position, min(end, position + size + _ROOM_FOR_NAME), (number,))
        with blame(self.file):
            name = records.frame_name(number)
            start, stop = self.file.cached(("nd2", number), records.read_head, self.file, position, name)
            self._check_size(stop - start - _STAMP_BYTES)
        box, pixels = self.box(cell), position + start + _STAMP_BYTES
        return Location(self.file, pixels + box.start[1] * self.row_bytes, pixels + box.stop[1] * self.row_bytes)

    def decode(self, cell: Cell, location: Location, data: Bytes) -> NDArray[Any]:
        itemsize, row_bytes = self.dtype.itemsize, self.row_bytes
        pixel_bytes = itemsize * (self.shape[-1] if "c" in self.axes else 1)
        if location.detail is not None:
            data = self._pixels(location, data)
            if self.is_compressed and len(data) == pixel_bytes * self.shape[0] * self.shape[1]:
                row_bytes = pixel_bytes * self.shape[0]  # the padding was not compressed with them
            else:
                self._check_size(len(data))
        strides = {"x": pixel_bytes, "y": row_bytes, "z": 0, "t": 0, "c": itemsize}
        return np.ndarray(self.shape_of(cell), self.dtype, data, 0, pick(strides, self.axes))

    def plain_start(self, cell: Cell, location: Location) -> int | None:
        if self.is_compressed or self.row_bytes != self.shape[0] * self.dtype.itemsize:
            return None
        if location.detail is None:
            return location.start
        with blame(self.file):
            start, stop = records.read_head(self.file, location.start, records.frame_name(self._number(cell)))
            self._check_size(stop - start - _STAMP_BYTES)
        return location.start + start + _STAMP_BYTES

    def scan(self, cells: Box) -> Iterator[list[Cell]]:
        found = _records(self.file)
        end = max(int(found.frames[-1]) + 1 if len(found.frames) else 0, 0 if self.allows_missing else self.acquired)
        reach = (
            -(-(end - self.first) // stride) if stride else count
            for stride, count in zip(self.frame_strides, self.grid.stop, strict=True)
        )
        for batch in every_cell(cells.intersect(self.grid).intersect(Box.of(tuple(reach)))):
            numbers = map(self._number, batch)
            yield [
                cell for cell, at in zip(batch, numbers, strict=True) if not self._may_be_absent(at) or found.frame(at)
            ]

    def describe(self, cell: Cell | None = None) -> dict[str, str | int]:
        encoding = "zlib" if self.is_compressed else "raw"
        return {"encoding": encoding} if cell is None else {"encoding": encoding, "frame": self._number(cell)}

    def key_parts(self) -> tuple[object, ...]:
        return "nd2", self.axes, self.row_bytes, self.is_compressed

    def _number(self, cell: Cell) -> int:
        return self.first + int(sum(map(operator.mul, cell, self.frame_strides)))

    def _may_be_absent(self, number: int) -> bool:
        return self.allows_missing or number >= self.acquired

    def _pixels(self, location: Location, record: Bytes) -> Bytes:
        [number], size = cast(tuple[int], location.detail), self.row_bytes * self.shape[1]
        start, stop = records.parse_head(record, records.frame_name(number))
        if stop > len(record):
            check_size("a frame", stop, 2 * size + (16 << 20))
            record = self.file.read(location.start, location.start + stop, "a frame")
        stored = memoryview(record)[start + _STAMP_BYTES : stop]
        return decompress("zlib", stored, size) if self.is_compressed else stored

    def _check_size(self, found: int) -> None:
        if found < (size := self.row_bytes * self.shape[1]):
            raise SourceError(f"a frame holds {max(0, found):,} bytes of pixels, but should hold {size:,}")
