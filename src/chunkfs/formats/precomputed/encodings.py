"""A scale's chunk encoding: which volumes it can hold, and how its bytes become voxels."""

import math
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from chunkfs.codecs import Bytes
from chunkfs.codecs.compression import decompress
from chunkfs.codecs.images import decode_jpeg, decode_png
from chunkfs.codecs.npy import decode_npy
from chunkfs.codecs.sandbox import DECODERS, decode_sandboxed
from chunkfs.codecs.segmentation import decode_segmentation, padded_size
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Box, Vector, first_axis_fastest
from chunkfs.formats.contiguous import read_raw
from chunkfs.formats.precomputed.files import MAGIC_BYTES, sniff_compression
from chunkfs.storage.base import Span

INTEGERS = ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
FLOATS = ("float32", "float64")
SEGMENTATION = "compressed_segmentation"

# The data types and channel counts that each encoding can hold. None is any.
_CAPACITIES: dict[str, tuple[tuple[str, ...] | None, tuple[int, ...] | None]] = {
    "raw": (None, None),
    "jpeg": (("uint8",), (1, 3)),
    "png": (("uint8", "uint16"), (1, 2, 3, 4)),
    SEGMENTATION: (("uint32", "uint64"), None),
    "compresso": (INTEGERS, (1,)),
    "crackle": (INTEGERS, (1,)),
    "jxl": (("uint8", "uint16"), (1, 2, 3, 4)),
    "fpzip": (FLOATS, None),
    "kempressed": (FLOATS, None),
    "npz": (None, None),
}

# Blocks may overhang a chunk, but not so far that decoding would take much more memory than the chunk.
_MAX_OVERHANG, _SMALL_CHUNK_VOXELS = 16, 1 << 22


@dataclass(frozen=True)
class Encoding:
    name: str
    block_xyz: Vector = (1, 1, 1)  # of compressed_segmentation

    def check(self, chunk_xyzc: Vector, dtype: np.dtype[Any]) -> None:
        """Refuse what could not be decoded, before any chunk is asked for."""
        if self.name not in _CAPACITIES:
            raise SourceError(f"the encoding {self.name!r} is not supported (these are: {', '.join(_CAPACITIES)})")
        dtypes, channels = _CAPACITIES[self.name]
        if dtypes is not None and dtype.name not in dtypes:
            raise SourceError(f"the encoding {self.name} cannot hold {dtype.name}, only {' or '.join(dtypes)}")
        if channels is not None and chunk_xyzc[3] not in channels:
            raise SourceError(f"the encoding {self.name} cannot hold {chunk_xyzc[3]} channels")
        if self.name in DECODERS and find_spec(DECODERS[self.name][1]) is None:
            raise SourceError(f'the encoding {self.name} needs an extra: run `pip install ".[codecs]"` in a clone')
        most = max(_SMALL_CHUNK_VOXELS, _MAX_OVERHANG * math.prod(chunk_xyzc[:3]))
        if min(self.block_xyz) < 1 or padded_size(chunk_xyzc[:3], self.block_xyz) > most:
            raise SourceError(f"the block size {list(self.block_xyz)} does not suit chunks of {list(chunk_xyzc[:3])}")

    def decode(
        self,
        data: Bytes,
        compression: str | None,
        shape_xyzc: Vector,
        dtype: np.dtype[Any],
        order: Literal["<", ">"] = "<",
    ) -> NDArray[Any]:
        """Undo `compression`, or any that the bytes show signs of, and then the encoding. Indexed (x, y, z, c).

        `order` is the byte order to give where there is a choice.
        """
        if not len(data):
            raise SourceError("is empty, but should hold a chunk (incomplete copy?)")
        size = math.prod(shape_xyzc) * dtype.itemsize
        if compression is None and not (self.name == "raw" and _is_raw(data, size)):
            compression = sniff_compression(data)
        if compression is not None:
            data = decompress(compression, data, size if self.name == "raw" else self._limit(shape_xyzc, dtype))

        x, y, z, c = shape_xyzc
        if self.name == "raw":
            if len(data) != size:
                raise SourceError(f"has {len(data):,} bytes, but {x} x {y} x {z} x {c} of {dtype.name} take {size:,}")
            return np.ndarray(shape_xyzc, dtype, data, order="F")
        if self.name == SEGMENTATION:
            return decode_segmentation(data, shape_xyzc, dtype.newbyteorder(order), self.block_xyz)
        if self.name in ("jpeg", "png"):
            image = decode_jpeg(data, x * y * z, c) if self.name == "jpeg" else decode_png(data, x * y * z, c, dtype)
            return image.reshape(z, y, x, c).transpose(2, 1, 0, 3)
        if self.name == "npz":
            return _fit(decode_npy(decompress("zlib", data, self._limit(shape_xyzc, dtype))), shape_xyzc, dtype)

        return decode_sandboxed(self.name, data, shape_xyzc, dtype.newbyteorder(order))

    def read_part(self, span: Span, shape_xyzc: Vector, dtype: np.dtype[Any], part: Box) -> NDArray[Any] | None:
        """None unless the bytes are plainly raw voxels. `decode` then inflates them, or says what is wrong."""
        file, start, stop = span
        if self.name != "raw" or stop - start != math.prod(shape_xyzc) * dtype.itemsize:
            return None
        if sniff_compression(file.cached((start, "magic"), file.read, start, min(stop, start + MAGIC_BYTES))):
            return None
        return read_raw(file, start, dtype, first_axis_fastest(shape_xyzc, dtype.itemsize), part)

    def _limit(self, shape_xyzc: Vector, dtype: np.dtype[Any]) -> int:
        """More than a chunk of noise takes in this encoding."""
        return padded_size(shape_xyzc[:3], self.block_xyz) * shape_xyzc[3] * (2 * dtype.itemsize + 8) + (1 << 16)


def _is_raw(data: Bytes, size: int) -> bool:
    """Voxels may begin like gzip, and gzip may by chance be as long as its content, but then it ends in that length."""
    return len(data) == size and (size < 18 or int.from_bytes(data[-4:], "little") != size)


def _fit(array: NDArray[Any], shape_xyzc: Vector, dtype: np.dtype[Any]) -> NDArray[Any]:
    if shape_xyzc[3] == 1 and array.shape != shape_xyzc and array.shape == (1, *shape_xyzc[:3]):
        array = array[0, ..., None]  # cloud-volume puts the axis that a 3-D array lacks first
    if array.shape != shape_xyzc or array.dtype.name != dtype.name:
        raise SourceError(f"holds {list(array.shape)} of {array.dtype.name}, not {list(shape_xyzc)} of {dtype.name}")
    return array
