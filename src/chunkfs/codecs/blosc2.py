"""Single Blosc2 chunks. Nothing reaches the C library until its header has been checked here.

There are two builds of that library. The one in imagecodecs loads in milliseconds and takes ordinary chunks. The blosc2
package is newer and has the plugins, but takes half a second to import, so it gets only the rest.
"""

import itertools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from chunkfs.codecs import Bytes
from chunkfs.core.errors import SourceError
from chunkfs.core.grid import Vector

HEADER_BYTES = 32
ZEROS, NANS, REPEAT, UNINITIALISED = 1, 2, 3, 4  # the kinds of run, which stand for a whole chunk

# To find any other id, the C library would load a plugin and start a shell.
CODECS = {0: "blosclz", 1: "lz4", 2: "lz4hc", 4: "zlib", 5: "zstd", 32: "ndlz", 33: "zfp", 34: "zfp", 35: "zfp"}
FILTERS = {1: "shuffle", 2: "bitshuffle", 3: "delta", 4: "trunc_prec"}
FILTERS |= {32: "ndcell", 33: "ndmean", 34: "bytedelta", 35: "bytedelta", 36: "int_trunc"}
_UNSUPPORTED_CODECS = {36: "openhtj2k", 37: "grok", 38: "openzl", 39: "j2k", 40: "htj2k"}
_CODEC_OF_FLAGS = {0: 0, 1: 1, 3: 4, 4: 5}
_OTHER_CODEC = 6
_LATEST_VERSION = 6

_ORDINARY_FILTERS = {("shuffle", 0), ("bitshuffle", 0)}


class ChunkError(SourceError):
    """What is wrong with a chunk, as the rest of a sentence whose subject the caller supplies."""


class ChunkHeader(NamedTuple):
    length: int  # of the header itself
    size: int  # decoded
    stored: int  # header included
    block_size: int
    typesize: int  # 1 if the real one is above 255
    run: int = 0
    is_copy: bool = False  # stored without compression
    codec: str = ""
    filters: tuple[tuple[str, int], ...] = ()  # each with its parameter
    is_split: bool = False  # each byte of an item has a stream of its own
    has_dictionary: bool = False
    has_variable_blocks: bool = False

    @property
    def blocks(self) -> int:
        # With variable blocks, the field holds their number.
        return self.block_size if self.has_variable_blocks else -(-self.size // self.block_size)

    @property
    def is_divisible(self) -> bool:
        """Whether a part can be decoded without the rest."""
        return not (self.has_dictionary or self.has_variable_blocks or "delta" in dict(self.filters))


def parse_header(data: Bytes) -> ChunkHeader:
    """`data` is the first `HEADER_BYTES` of a chunk, or all of it if it is shorter."""
    length = HEADER_BYTES if len(data) < 16 or data[2] & 0b101 == 0b101 else 16  # the short one is Blosc1's
    if len(data) < length:
        raise ChunkError(f"has {len(data)} bytes, too few for a chunk header (incomplete copy?)")
    version, flags, typesize, size, block_size, stored = struct.unpack_from("<BxBBiii", data)
    extension = bytes(data[16:length]).ljust(16, b"\0")
    if not 1 <= version <= _LATEST_VERSION:
        raise ChunkError(f"is damaged, or in the unknown chunk format {version}")
    if size < 0 or stored < length or extension[15] & 0x88:  # those flags mark chunks that hold no data
        raise _damaged("impossible sizes or flags")
    if run := extension[15] >> 4 & 7:
        # Without the second test, one flipped bit would turn any chunk into zeros.
        if run > UNINITIALISED or (stored > length) != (run == REPEAT):
            raise _damaged("a run of one value that also holds data")
        return ChunkHeader(length, size, stored, 1, typesize, run=run)
    if flags & 0b10 or not size:
        if stored != length + size:
            raise _damaged(f"{stored - length:,} uncompressed bytes for {size:,}")
        return ChunkHeader(length, size, stored, 1, typesize, is_copy=True)

    if flags >> 5 != _OTHER_CODEC and flags >> 5 not in _CODEC_OF_FLAGS:
        raise ChunkError(f"is damaged, or uses a codec that Blosc2 has dropped (format {flags >> 5})")
    ids = extension[:6] if length == HEADER_BYTES else (flags & 1, flags >> 1 & 2, 3 if flags & 8 else 0)
    header = ChunkHeader(
        length,
        size,
        stored,
        min(block_size, size),
        typesize,
        codec=_codec_name(_CODEC_OF_FLAGS.get(flags >> 5, extension[6])),
        filters=tuple([(_filter_name(number), extension[8 + slot]) for slot, number in enumerate(ids) if number]),
        is_split=not flags & 0x10,
        has_dictionary=bool(extension[15] & 1),
        has_variable_blocks=bool(extension[14] & 1),
    )
    if block_size < 1 or not typesize or length + 4 * header.blocks > stored:
        raise _damaged("more blocks than it has room for")
    if header.is_split and header.block_size % typesize and not header.has_variable_blocks:
        raise _damaged("blocks that do not hold whole items")  # the library would leave the remainder unwritten
    return header


def _assemble(head: Bytes, size: int, starts: Any, blocks: bytes) -> bytes:
    """A chunk like the one that `head` is the header of, with other blocks. `starts` count from the first of them."""
    table_end = len(head) + 4 * len(starts)
    sizes = struct.pack("<i4si", size, bytes(head[8:12]), table_end + len(blocks))
    return b"".join([head[:4], sizes, head[16:], (starts + table_end).astype("<i4").tobytes(), blocks])


def _damaged(claim: str) -> ChunkError:
    return ChunkError(f"is damaged: its header describes {claim}")


def _codec_name(number: int) -> str:
    if number not in CODECS:
        name = f"the {_UNSUPPORTED_CODECS[number]} codec" if number in _UNSUPPORTED_CODECS else f"codec {number}"
        raise ChunkError(f"uses {name}, a plugin that chunkfs does not load; save it with a built-in codec")
    return CODECS[number]


def _filter_name(number: int) -> str:
    if number not in FILTERS:
        raise ChunkError(f"uses filter {number}, a plugin that chunkfs does not load; save it with built-in filters")
    return FILTERS[number]


def decompress(header: ChunkHeader, data: Bytes, typesize: int, block_shape: Vector | None = None) -> Bytes:
    """Exactly `header.size` bytes, which the caller has checked. Some plugins need the frame's C-order block shape."""
    if len(data) < header.stored:
        raise ChunkError(f"should have {header.stored:,} bytes but has {len(data):,} (incomplete copy?)")
    data = memoryview(data)[: header.stored]
    if header.run:
        return repeat(run_item(header.run, typesize, data[header.length :], header.typesize), 0, header.size)
    if header.is_copy:
        return data[header.length :]
    if not any(data[-4:]) and not _has_whole_last_block(header, data):
        raise ChunkError("ends in zeros where its blocks should be (incomplete copy?)")
    return _decode(header, data, typesize, block_shape)


def _decode(header: ChunkHeader, data: Bytes, typesize: int, block_shape: Vector | None) -> Bytes:
    try:
        if _is_ordinary(header):
            result = _decode_ordinary(header, data)
        else:
            result = _decode_with_package(header, data, typesize, block_shape)
    except (SourceError, MemoryError):
        raise
    except Exception as error:  # each build has error types of its own, and neither says more than this
        raise ChunkError(f"holds damaged {header.codec} data") from error
    if len(result) != header.size:
        raise ChunkError(f"holds damaged {header.codec} data")
    return result


def without_needless_shuffle(header: ChunkHeader, data: Bytes) -> Bytes:
    """Shuffling single bytes changes nothing, yet imagecodecs takes as long over it as over zstd."""
    if header.typesize > 1 or header.length < HEADER_BYTES or header.filters != (("shuffle", 0),):
        return data
    return b"".join([data[:16], bytes(6), data[22:]])


def run_item(run: int, typesize: int, value: Bytes = b"", own_typesize: int = 0) -> bytes:
    """The bytes that a run repeats."""
    if run == REPEAT:
        if len(value) not in (typesize, own_typesize):
            raise _damaged(f"a repeated value of {len(value):,} bytes")
        return bytes(value)
    if run == NANS:
        if typesize not in (4, 8):
            raise ChunkError(f"is a run of NaN, which items of {typesize} bytes cannot hold")
        return struct.pack("<f" if typesize == 4 else "<d", math.nan)
    return b"\0"  # for an uninitialised chunk, the library would hand out whatever was in memory


def repeat(item: bytes, start: int, stop: int) -> bytes:
    """The bytes from `start` to `stop` of `item` repeated without end."""
    turn, size = start % len(item), stop - start
    return ((item[turn:] + item[:turn]) * -(-size // len(item)))[:size]


def _has_whole_last_block(header: ChunkHeader, data: Bytes) -> bool:
    """The library takes a stream whose length is 0 for a run of zeros, and ignores any bytes that are left over."""
    if header.has_variable_blocks:
        return True
    starts = np.frombuffer(data[header.length : header.length + 4 * header.blocks], "<i4")
    last = int(starts.argmax())
    is_short = (last + 1) * header.block_size > header.size
    return _is_one_block(data[starts.item(last) :], header.typesize if header.is_split and not is_short else 1)


def _is_ordinary(header: ChunkHeader) -> bool:
    """Whether both builds read it alike. They disagree on what a shuffle's parameter means."""
    return (
        header.codec not in ("ndlz", "zfp")
        and not (header.has_dictionary or header.has_variable_blocks)
        and _ORDINARY_FILTERS.issuperset(header.filters)
    )


def _decode_ordinary(header: ChunkHeader, data: Bytes) -> Bytes:
    import imagecodecs

    decode: Callable[..., Any] = imagecodecs.blosc2_decode  # takes any buffer, whatever its annotations say
    return memoryview(decode(without_needless_shuffle(header, data), numthreads=1, out=np.empty(header.size, np.uint8)))


def decompress_part(
    header: ChunkHeader, read: Callable[[int, int], bytes], start: int, stop: int, typesize: int
) -> Bytes:
    """Decode only the blocks from byte `start` to `stop` of a divisible chunk, which `read` fetches in ranges."""
    if header.is_copy:
        return read(header.length + start, header.length + stop)
    if header.run:
        item = run_item(header.run, typesize, read(header.length, header.stored), header.typesize)
        return repeat(item, start, stop)
    first, last = start // header.block_size, -(-stop // header.block_size)
    if stop - start < header.block_size and first:
        first -= 1  # alone, a short last block would be taken for a whole one, which is laid out differently
    head = read(0, header.length + 4 * header.blocks)
    starts = np.frombuffer(head, "<i4", offset=header.length).astype(np.int64)
    wanted = starts[first:last]
    begin, end = int(wanted.min()), int(starts[starts > wanted.max()].min(initial=header.stored))
    if not len(head) <= begin <= wanted.max() < end:
        raise _damaged("blocks that lie outside it")
    part = _assemble(head[: header.length], stop - first * header.block_size, wanted - begin, read(begin, end))
    return memoryview(decompress(parse_header(part), part, typesize))[start - first * header.block_size :]


def decompress_blocks(
    header: ChunkHeader, head: bytes, blocks: Sequence[Bytes], typesize: int, block_shape: Vector
) -> Bytes | None:
    """Decode whole blocks of the divisible chunk that starts with `head`. None if one is not exactly a block."""
    streams = header.typesize if header.is_split else 1
    if not all(map(_is_one_block, blocks, itertools.repeat(streams))):
        return None
    *starts, stored = itertools.accumulate(map(len, blocks), initial=len(head) + 4 * len(blocks))
    size = header.block_size * len(blocks)
    fields = struct.pack(
        f"<4s3i{len(head) - 16}s{len(starts)}i", head, size, header.block_size, stored, head[16:], *starts
    )
    part = ChunkHeader(header.length, size, stored, *header[3:])
    return _decode(part, b"".join([fields, *blocks]), typesize, block_shape)


def _is_one_block(data: Bytes, streams: int) -> bool:
    """Whether the lengths of its streams add up. If they claim more, the library would read into the next block."""
    at = 0
    for _ in range(streams):
        length = int.from_bytes(data[at : at + 4], "little", signed=True)
        at += 4 + (length if length >= 0 else 1)  # a negative length is a run, with one byte to say so
    return at == len(data)


class _WithoutGil:
    """The package's switch belongs to the whole program, so it is on only while one of our threads decodes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._was_on = False

    def __enter__(self) -> None:
        import blosc2

        with self._lock:
            if not self._users:
                self._was_on = blosc2.set_releasegil(True)
            self._users += 1

    def __exit__(self, *failure: object) -> None:
        import blosc2

        with self._lock:
            self._users -= 1
            if not self._users:
                blosc2.set_releasegil(self._was_on)


_WITHOUT_GIL = _WithoutGil()


def _decode_with_package(header: ChunkHeader, data: Bytes, typesize: int, block_shape: Vector | None) -> Bytes:
    import blosc2

    if ("bytedelta", 0) in header.filters:
        data = _with_bytedelta_width(data, typesize)
    if header.codec == "zfp" or any(name in ("ndcell", "ndmean") for name, _ in header.filters):
        block_shape = _checked_block_shape(header, typesize, block_shape)
    else:
        block_shape = None
    if header.codec in ("ndlz", "zfp"):
        data = _with_margins(header, data, block_shape)
    output = np.zeros(header.size, np.uint8)  # the package does not say how much it wrote
    if block_shape is None:
        with _WITHOUT_GIL:
            blosc2.decompress2(data, dst=output, nthreads=1)
    else:
        # These plugins look the block shape up in the array that the chunk belongs to, so make it one.
        shape = (block_shape[0] * header.blocks, *block_shape[1:])
        threads = {"cparams": {"nthreads": 1}, "dparams": {"nthreads": 1}}
        array = blosc2.empty(shape, f"V{typesize}", chunks=shape, blocks=block_shape, **threads)
        array.schunk.update_chunk(0, bytes(data))
        array.schunk.decompress_chunk(0, output)
    return output.data


def _checked_block_shape(header: ChunkHeader, typesize: int, shape: Vector | None) -> Vector:
    """The plugins write a whole block of this shape, whatever room there is, and divide by their parameter."""
    if shape is None or not 1 <= len(shape) <= (4 if header.codec == "zfp" else 8):
        raise _damaged("a codec or filter that needs an array of another rank")
    whole = header.block_size == math.prod(shape) * typesize and not header.size % header.block_size
    if not whole or header.has_variable_blocks or (header.codec == "zfp" and header.is_split):
        raise _damaged("other blocks than the array has")
    if any(name in ("ndcell", "ndmean") and not 0 < side < 128 for name, side in header.filters):
        raise _damaged("an impossible cell size")
    return shape


def _with_bytedelta_width(data: Bytes, typesize: int) -> Bytes:
    """A parameter of 0 stands for the frame's typesize, which a lone chunk does not know."""
    if typesize > 255:
        raise ChunkError("uses bytedelta on items of more than 255 bytes, which is not supported")
    patched = bytearray(data)
    for slot in range(6):
        if FILTERS.get(patched[16 + slot]) == "bytedelta" and not patched[24 + slot]:
            patched[24 + slot] = typesize
    return patched


def _with_margins(header: ChunkHeader, data: Bytes, block_shape: Vector | None) -> bytes:
    """Given damaged data, zfp reads on past the end and ndlz up to 64 KiB before the start. Let them find zeros."""
    if header.has_dictionary or header.has_variable_blocks:
        raise _damaged(f"flags that {header.codec} does not have")
    table_end = header.length + 4 * header.blocks
    starts = np.frombuffer(data[header.length : table_end], "<i4").astype(np.int64)
    if starts.min() < table_end or starts.max() >= header.stored:
        raise _damaged("blocks that lie outside it")
    before = 0 if header.codec == "zfp" else (1 << 16) + 64
    after = 64 + (12 * math.prod(side + 3 for side in block_shape) if block_shape else 0)  # zfp pads to cells of 4
    blocks = b"".join([bytes(before), data[table_end:], bytes(after)])
    return _assemble(data[: header.length], header.size, starts - table_end + before, blocks)
