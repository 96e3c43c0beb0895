"""The codecs that turn bytes into other bytes: compressors, checksums, and the filters of numcodecs."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from chunkfs.codecs import Bytes
from chunkfs.codecs.compression import decompress
from chunkfs.errors import SourceError
from chunkfs.formats.metadata import integer, number, optional, required, text
from chunkfs.formats.zarr.datatypes import dtype_v2

_COMPRESSORS = {
    "blosc": "blosc",
    "bz2": "bzip2",
    "gzip": "gzip",
    "lz4": "lz4-sized",
    "lzma": "xz",
    "zlib": "zlib",
    "zstd": "zstd",
}
_CHECKSUM_PLACES = {"adler32": "start", "crc32": "start", "crc32c": "end", "fletcher32": "end"}
_LZMA_RAW = 3

# In Zarr 3 these work on the array, so they come before it is turned into bytes.
FILTERS = frozenset({"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize"})


@dataclass(frozen=True)
class Step(ABC):
    """One codec, at a point in the chain where the decoded data has at most `size` bytes."""

    name: str
    size: int

    @property
    @abstractmethod
    def encoded_size(self) -> int:
        """The most bytes that the encoded data can have."""

    @abstractmethod
    def decode(self, data: Bytes) -> Bytes: ...


@dataclass(frozen=True)
class Compressor(Step):
    @property
    def encoded_size(self) -> int:
        return self.size + self.size // 4 + (64 << 10)  # noise grows a little, and headers may hold comments

    def decode(self, data: Bytes) -> Bytes:
        return decompress(_COMPRESSORS[self.name], data, self.size)


@dataclass(frozen=True)
class Checksum(Step):
    at_start: bool

    @property
    def encoded_size(self) -> int:
        return self.size + 4

    def decode(self, data: Bytes) -> Bytes:
        view = memoryview(data)
        stored, content = (view[:4], view[4:]) if self.at_start else (view[-4:], view[:-4])
        if len(stored) < 4 or int.from_bytes(stored, "little") != self._compute(content):
            raise SourceError(f"fails its {self.name} checksum (damaged or incomplete copy?)")
        return content

    def _compute(self, content: memoryview) -> int:
        if self.name == "crc32c":
            import google_crc32c

            return int(google_crc32c.value(bytes(content)))
        if self.name == "fletcher32":
            import imagecodecs

            return int(imagecodecs.h5checksum_fletcher32(bytes(content)))
        return zlib.crc32(content) if self.name == "crc32" else zlib.adler32(content)


@dataclass(frozen=True)
class Shuffle(Step):
    item_size: int

    @property
    def encoded_size(self) -> int:
        return self.size

    def decode(self, data: Bytes) -> Bytes:
        return _items(data, np.dtype("u1"), self.item_size).reshape(self.item_size, -1).T.tobytes()


@dataclass(frozen=True)
class PackedBits(Step):
    @property
    def encoded_size(self) -> int:
        return 1 + -(-self.size // 8)

    def decode(self, data: Bytes) -> Bytes:
        if len(data) != self.encoded_size or data[0] != -self.size % 8:
            raise SourceError(f"does not hold the {self.size:,} packed bits expected")
        return np.unpackbits(np.frombuffer(data, np.uint8, offset=1), count=self.size).data


@dataclass(frozen=True)
class Conversion(Step):
    """Items of type `stored` that become items of type `dtype`, by the same arithmetic as in numcodecs."""

    dtype: np.dtype[Any]
    stored: np.dtype[Any]
    scale: float = 1
    offset: float = 0

    def __post_init__(self) -> None:
        kinds = self.stored.kind + self.dtype.kind
        is_sum_of_times = set(kinds) & set("mM") and self.name != "astype" and (self.name, kinds) != ("delta", "mm")
        if is_sum_of_times or (self.stored.kind == "c" and self.dtype.kind != "c"):
            raise SourceError(f'the filter "{self.name}" cannot make {self.dtype} of {self.stored}')

    @property
    def encoded_size(self) -> int:
        return self.size // self.dtype.itemsize * self.stored.itemsize

    def decode(self, data: Bytes) -> Bytes:
        if len(data) > self.encoded_size:
            raise SourceError(f"holds {len(data):,} bytes, more than the {self.encoded_size:,} expected")
        items = _items(data, self.stored, self.stored.itemsize)
        with np.errstate(all="ignore"):
            if self.name == "delta":
                items = np.cumsum(items, out=np.empty(len(items), self.dtype))
            elif self.name == "fixedscaleoffset":
                items = items / self.scale + self.offset
            return items.astype(self.dtype, copy=False).view(np.uint8).data


def parse_step(name: str, configuration: Mapping[str, Any], size: int, dtype: np.dtype[Any]) -> Step:
    """The codec `name`, applied to at most `size` bytes of an array of `dtype`."""
    codec = name.removeprefix("numcodecs.")
    if codec == "lzma" and configuration.get("format") == _LZMA_RAW:
        raise SourceError(f'the codec "{name}" is not supported in its raw format, which has no header')
    if codec in _COMPRESSORS:
        return Compressor(codec, size)
    if codec in _CHECKSUM_PLACES:
        return Checksum(codec, size, (optional(configuration, "location", text) or _CHECKSUM_PLACES[codec]) == "start")
    match codec:
        case "shuffle":
            item_size = optional(configuration, "elementsize", integer)
            return Shuffle(codec, size, 4 if item_size is None else max(1, item_size))
        case "bitround":  # only the writer rounds
            return Shuffle(codec, size, 1)
        case "packbits":
            return PackedBits(codec, size)
        case "astype":
            stored = required(configuration, "encode_dtype", _number_type)
            return Conversion(codec, size, optional(configuration, "decode_dtype", _number_type) or dtype, stored)
        case "delta" | "quantize" | "fixedscaleoffset":
            dtype = optional(configuration, "dtype", _number_type) or dtype
            stored = optional(configuration, "astype", _number_type) or dtype
            if codec != "fixedscaleoffset":
                return Conversion(codec, size, dtype, stored)
            scale, offset = required(configuration, "scale", number), required(configuration, "offset", number)
            if not scale:
                raise SourceError(f'the codec "{name}" needs a "scale" other than 0')
            return Conversion(codec, size, dtype, stored, scale, offset)
    raise SourceError(f'the codec "{name:.60}" is not supported')


def _number_type(value: Any) -> np.dtype[Any]:
    dtype = dtype_v2(value)
    if dtype.kind not in "biufcmM":
        raise SourceError(f"a filter on items of type {dtype} is not supported")
    return dtype


def _items(data: Bytes, dtype: np.dtype[Any], multiple: int) -> np.ndarray[Any, Any]:
    if len(data) % multiple:
        raise SourceError(f"holds {len(data):,} bytes, which is not a whole number of {multiple}-byte items")
    return np.frombuffer(data, dtype)
