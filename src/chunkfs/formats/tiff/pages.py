"""A page as plain values, checked: what tifffile finds in a directory, without its guesses."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chunkfs.errors import SourceError
from chunkfs.formats.contiguous import check_length
from chunkfs.formats.tiff.chain import directory_at
from chunkfs.formats.tiff.library import parsed
from chunkfs.formats.tiff.segments import COMPRESSIONS, FLOAT_DIFFERENCES, IMAGE_CODECS, NO_PREDICTOR, Encoding
from chunkfs.grid import Vector, grid_shape
from chunkfs.limits import MAX_CHUNK_BYTES, check_size
from chunkfs.storage import File

WHITE_IS_ZERO, RGB, PALETTE, CMYK, YCBCR = 0, 2, 3, 5, 6  # photometric interpretations

_MOST_NUMBERS = 1 << 22  # in the tags of one page. tifffile makes an object of each
_BYTE_TYPES = (1, 2, 7)
# Without one of these, the voxels would be wrong or in the wrong place. tifffile drops a tag that it cannot read.
_NEEDED_TAGS = frozenset({
    254, 256, 257, 258, 259, 262, 266, 270, 273, 277, 278, 279, 284, 292, 317, 322, 323, 324, 325, 330, 339, 347, 530,
    32997, 32998, 33628, 33629, 34412,
})  # fmt: skip
_VENDORS = ("lsm", "fluoview", "stk", "sis", "svs", "scn", "qpi", "bif", "scanimage")
_REFUSED = {"ndpi": "Hamamatsu NDPI", "philips": "Philips DP", "mdgel": "MD Gel", "dng": "DNG"}


class Notes(NamedTuple):
    """What a page says besides where its voxels are."""

    descriptions: tuple[str, ...] = ()
    vendor: str | None = None  # whose own metadata arranges the pages, as tifffile calls it
    is_reduced: bool = False  # a level or a thumbnail
    is_mask: bool = False
    is_tiled: bool = False
    photometric: int = 1
    orientation: int = 1
    pixel_size: tuple[float | None, float | None] = (None, None)  # in a unit that only a description can give
    colour: str | None = None  # of a palette that is a ramp from black
    imagej_ranges: tuple[float, ...] = ()
    imagej_colours: tuple[str | None, ...] = ()


@dataclass(frozen=True, eq=False)
class Page:
    """Vectors are x, y, z, sample. Segments are numbered in that order too, x fastest."""

    shape: Vector
    segment_shape: Vector
    encoding: Encoding
    offsets: NDArray[np.uint64]
    counts: NDArray[np.uint64]
    fill: float = 0  # the value of a segment that is left out
    subifds: tuple[int, ...] = ()
    notes: Notes = field(default_factory=Notes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.encoding.dtype.newbyteorder("=")

    @property
    def stored_bytes(self) -> int:
        """Of all segments, were they not compressed or padded."""
        segments = grid_shape(self.shape, self.segment_shape)[3]
        return self.encoding.row_bytes(self.segment_shape) * self.shape[1] * self.shape[2] * segments

    @property
    def is_one_piece(self) -> bool:
        """Whether it is uncompressed and without gaps, so that more planes may follow with no directory."""
        if self.encoding.codec != "raw" or self.notes.is_tiled or not self.offsets[0]:
            return False
        steps = np.arange(len(self.offsets), dtype=np.uint64) * np.uint64(self.stored_bytes // len(self.offsets))
        return self.segment_shape[1] == self.shape[1] and bool((self.offsets == self.offsets[0] + steps).all())

    @property
    def nbytes(self) -> int:
        texts = (*self.notes.descriptions, *(value for _, value in self.encoding.options if isinstance(value, bytes)))
        numbers = len(self.subifds) + len(self.notes.imagej_ranges) + len(self.notes.imagej_colours)
        return 1200 + 2 * self.offsets.nbytes + 64 * numbers + sum(text.__sizeof__() for text in texts)

    def __str__(self) -> str:
        size = " x ".join(map(str, self.shape[: 2 + (self.shape[2] > 1)]))
        return f"{size} pixels of {self.shape[3]} {self.dtype.name} sample(s)"


def read_page(file: File, offset: int) -> Page:
    return file.cached(("tiff page", offset), _read_page, file, offset)


def _read_page(file: File, offset: int) -> Page:
    entries = directory_at(file, offset).entries
    numbers = sum(count for _, kind, count, _ in entries if kind not in _BYTE_TYPES and count < file.size)
    if numbers > _MOST_NUMBERS:
        raise SourceError(f"a directory claims {numbers:,} values, but the limit is {_MOST_NUMBERS:,}", file)
    with parsed(file, offset) as (tiff, _):
        page = tiff.pages.first
        for flag, name in _REFUSED.items():
            if getattr(page, f"is_{flag}"):
                raise SourceError(f"{name} files are not supported")
        if lost := [tag for tag, *_ in entries if tag in _NEEDED_TAGS and tag not in page.tags]:
            raise SourceError(f"tag {lost[0]} of the directory at byte {offset:,} cannot be read (incomplete copy?)")
        return convert(file, page, page, _notes(page))


def convert(file: File, frame: Any, page: Any, notes: Notes) -> Page:
    """From tifffile's objects: `frame` has the segments, and `page` the tags that they share."""
    encoding = _encoding(page, frame.jpegtables)
    planar, depth, height, width, interleaved = map(int, page.shaped)
    shape = (width, height, depth, planar * interleaved)
    segment = (page.tilewidth, page.tilelength, page.tiledepth) if page.is_tiled else (width, page.rowsperstrip, 1)
    segment_shape = (*map(int, segment), interleaved)
    if min(shape + segment_shape) < 1:
        raise SourceError(f"a page has the shape {list(shape)} and strips or tiles of {list(segment_shape)}")
    grid = grid_shape(shape, segment_shape)
    offsets, counts = (np.array(values, np.uint64, ndmin=1) for values in (frame.dataoffsets, frame.databytecounts))
    if encoding.codec == "raw" and not page.is_tiled and 279 not in page.tags and len(offsets) == math.prod(grid):
        counts = np.full(len(offsets), encoding.row_bytes(segment_shape) * segment_shape[1], np.uint64)
    if not len(offsets) == len(counts) == math.prod(grid) or not any(tag in page.tags for tag in (273, 324)):
        found = min(len(offsets), len(counts))
        raise SourceError(f"a page lists {found:,} strips or tiles, but its shape needs {math.prod(grid):,}")

    if encoding.codec != "raw" or page.is_tiled:
        check_size("a strip or tile", math.prod(segment_shape) * encoding.dtype.itemsize, MAX_CHUNK_BYTES)
    elif offsets.all():
        row_bytes = encoding.row_bytes(segment_shape)
        check_length(file, row_bytes * height * depth * planar)
        starts = np.arange(0, height, segment_shape[1], dtype=np.uint64)
        sizes = np.minimum(segment_shape[1], height - starts) * row_bytes
        strips = offsets.reshape(-1, len(starts))
        if (strips == strips[:, :1] + starts * row_bytes).all() and (counts.reshape(strips.shape) >= sizes).all():
            # Strips that follow each other are as good as one, which can be cut at any row.
            segment_shape = (width, height, 1, interleaved)
            offsets, counts = strips[:, 0].copy(), np.full(len(strips), height * row_bytes, np.uint64)
    return Page(shape, segment_shape, encoding, offsets, counts, page.nodata, tuple(page.subifds or ()), notes)


def _encoding(page: Any, tables: bytes | None) -> Encoding:
    codec, bits, predictor = COMPRESSIONS.get(page.compression), page.bitspersample, int(page.predictor)
    if codec is None:
        raise SourceError(f"the compression {getattr(page.compression, 'name', page.compression)} is not supported")
    is_complex_integer = page.sampleformat == 5
    is_odd = not isinstance(bits, int) or bits == 24 or is_complex_integer
    if page.dtype is None or is_odd:
        kind = getattr(page.sampleformat, "name", page.sampleformat)
        raise SourceError(f"samples of {bits} bits in the format {kind} are not supported")
    dtype = np.dtype("u1" if bits == 1 else page.dtype).newbyteorder(page.parent.byteorder)
    if page.photometric == YCBCR and page.is_subsampled and (codec not in IMAGE_CODECS or page.planarconfig != 1):
        raise SourceError("subsampled YCbCr is supported only in interleaved JPEG")

    options: dict[str, Any] = {}
    if codec == "jpeg":
        options["tables"] = tables
        if page.planarconfig == 1 and not page.extrasamples:
            if page.photometric == RGB and not page.is_jfif:  # libjpeg would take it for YCbCr
                options["colorspace"] = "RGB"
            options["outcolorspace"] = {RGB: "RGB", YCBCR: "RGB", CMYK: "CMYK"}.get(page.photometric)
    elif codec == "webp":
        options["hasalpha"] = page.samplesperpixel == 4
    elif codec == "ccittfax3":
        options["t4options"] = int(page.tags.valueof(292, 0))
    if codec in IMAGE_CODECS:
        return Encoding(codec, dtype, bits, options=tuple(options.items()))

    is_whole = bits == 8 * dtype.itemsize and dtype.kind in ("f" if predictor == FLOAT_DIFFERENCES else "uif")
    if predictor > FLOAT_DIFFERENCES or (predictor > NO_PREDICTOR and not is_whole):
        raise SourceError(f"predictor {predictor} is not supported for {bits}-bit {dtype.name} samples")
    return Encoding(codec, dtype, bits, max(predictor, NO_PREDICTOR), page.fillorder == 2, tuple(options.items()))


def _notes(page: Any) -> Notes:
    imagej = page.tags.valueof(50839)
    imagej = imagej if isinstance(imagej, dict) else {}
    tables = imagej.get("LUTs", [])
    orientation = page.tags.valueof(274, 1)
    is_converted = page.photometric == YCBCR and COMPRESSIONS.get(page.compression) in IMAGE_CODECS
    return Notes(
        descriptions=tuple(filter(None, (page.description, page.description1))),
        vendor=next((name for name in _VENDORS if getattr(page, f"is_{name}")), None),
        is_reduced=bool(page.is_reduced),
        is_mask=bool(page.is_mask),
        is_tiled=bool(page.is_tiled),
        photometric=RGB if is_converted else int(page.photometric),
        orientation=int(orientation) if isinstance(orientation, int) else 1,
        pixel_size=(_inverse(page.tags.valueof(282)), _inverse(page.tags.valueof(283))),
        colour=_ramp_colour(page.colormap) if page.photometric == PALETTE else None,
        imagej_ranges=tuple(ranges) if isinstance(ranges := imagej.get("Ranges"), tuple) else (),
        imagej_colours=tuple(map(_ramp_colour, tables if isinstance(tables, list) else [tables])),
    )


def _inverse(rational: object) -> float | None:
    if isinstance(rational, tuple) and len(rational) == 2 and min(rational) > 0:
        return float(rational[1] / rational[0])
    return None


def _ramp_colour(table: Any) -> str | None:
    """The colour to which a table of red, green and blue rises evenly from black, if it does."""
    if not isinstance(table, np.ndarray) or table.ndim != 2 or len(table) != 3 or not table.size:
        return None
    levels = table >> 8 if table.max() > 255 else table
    ramp = levels[:, -1:] * np.linspace(0, 1, levels.shape[1])
    return bytes(levels[:, -1].tolist()).hex().upper() if levels.any() and np.abs(levels - ramp).max() < 2 else None
