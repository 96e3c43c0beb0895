"""Stores for frames inside other files: the members of a zip, and those embedded in another frame.

Two of them are equal if they are views of the same version of a file, so what is cached survives a re-open.
"""

import io
import struct
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from chunkfs.errors import SourceError, blame
from chunkfs.formats.blosc2.header import is_frame
from chunkfs.formats.blosc2.stream import Stream
from chunkfs.formats.nodes import is_valid_name
from chunkfs.limits import MAX_METADATA_BYTES, MAX_METADATA_DEPTH
from chunkfs.storage import Child, File, Stat, Store

T = TypeVar("T")
U = TypeVar("U")

EMBED_NAME = "embed.b2e"
ZIP_MAGIC = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Member(NamedTuple):
    offset: int
    size: int
    refusal: str | None = None  # why it cannot be read


class Members(Store):
    """A fixed set of named byte ranges. A key may be both a member and a folder."""

    def __init__(self, file: File, members: Mapping[str, Member]) -> None:
        super().__init__(file.place.store.cache)
        self.is_remote = file.place.store.is_remote
        self.warnings: list[str] = []
        self._file = file
        self._hash = hash(file)
        self._members: dict[str, Member] = {}
        self._folders: dict[str, dict[str, bool]] = {"/": {}}
        self.nbytes = 0
        for path, member in members.items():
            names = path.removeprefix("/").split("/")
            if len(names) > MAX_METADATA_DEPTH or not all(map(is_valid_name, names)):
                self.warnings.append(f"the key {path[:300]!r} is left out: it cannot be a path")
                continue
            key = ""
            for depth, name in enumerate(names, 1):
                children = self._folders.setdefault(key or "/", {})
                key += f"/{name}"
                self.nbytes += 0 if name in children else 400 + 2 * len(key)
                children[name] = children.get(name, True) and depth < len(names)
            self._members[key] = member

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Members) and type(other) is type(self) and other._file == self._file

    def __hash__(self) -> int:
        return self._hash

    def stat(self, key: str) -> Stat | None:
        stat = self._file.stat
        if key in self._members:
            return Stat(self._members[key].size, stat.mtime, stat.version)
        return Stat(0, stat.mtime, None, is_folder=True) if key in self._folders else None

    def read(self, key: str, stat: Stat, start: int, stop: int | None) -> bytes:
        member = self._members[key]
        if member.refusal:
            raise SourceError(member.refusal, self.describe(key))
        offset = self.offset(key)
        return self._read(offset + start, offset + (member.size if stop is None else stop))

    def list(self, key: str) -> Iterator[Child]:
        return (Child(*child) for child in self._folders.get(key, {}).items())

    def describe(self, key: str) -> str:
        return f"{self._file}{key.rstrip('/')}"

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        return self._file.place.store.map(function, items)

    def offset(self, key: str) -> int:
        """Where a member's bytes start."""
        return self._members[key].offset

    @abstractmethod
    def _read(self, start: int, stop: int) -> bytes: ...


class Embedded(Members):
    """Ranges of a frame's decoded bytes, each of which is a frame."""

    def __init__(self, stream: Stream, size: int, table: object) -> None:
        entries = table.get("embed_map") if isinstance(table, dict) else None
        if not isinstance(entries, dict):
            raise SourceError("the table of its members is damaged")
        super().__init__(stream.frame.file, {str(key): _embedded_member(entry, size) for key, entry in entries.items()})
        self._stream = stream

    def _read(self, start: int, stop: int) -> bytes:
        with blame(self._file):
            return bytes(self._stream.read(start, stop))


class Archive(Members):
    """A zip whose members are stored without compression, and so can be read in place."""

    def offset(self, key: str) -> int:
        return self._file.cached(("blosc2 member", key), self._skip_local_header, key)

    def _skip_local_header(self, key: str) -> int:
        start = super().offset(key)
        length = _local_header_length(self._file.read(start, start + _LOCAL_HEADER.size, "a member's header"))
        if length is None:
            raise SourceError("its header in the zip is damaged", self.describe(key))
        return start + length

    def _read(self, start: int, stop: int) -> bytes:
        return self._file.read(start, stop, "a member")


def open_archive(file: File, head: bytes) -> Archive | None:
    """None if the zip, which starts with `head`, is not a Blosc2 store."""
    import zipfile

    try:
        with zipfile.ZipFile(_ZipReader(file)) as archive:
            entries = archive.infolist()
    except SourceError:
        raise
    except Exception as error:  # zipfile lets several kinds through
        if isinstance(error, _NoStoreError) or not is_frame(head[_local_header_length(head) or 0 :]):
            return None
        raise SourceError(f"the zip's list of members is missing or damaged (incomplete copy?): {error}") from None
    refusal = "is compressed or encrypted inside the zip; unzip the store and mount the folder"
    members = {
        entry.filename: Member(
            entry.header_offset, entry.file_size, refusal if entry.compress_type or entry.flag_bits & 1 else None
        )
        for entry in entries
        if not entry.filename.endswith("/")
    }
    return Archive(file, members) if EMBED_NAME in members else None


def _embedded_member(entry: object, size: int) -> Member:
    # A refused member is not empty, or nobody would try to read it.
    match entry:
        case {"urlbase": str()}:
            return Member(0, 1, "is a reference to a remote array, and holds no data; download the array instead")
        case {"offset": int(offset), "length": int(length)} if 0 <= offset <= offset + length <= size:
            return Member(offset, length)
    return Member(0, 1, "its entry in the store's table of members is damaged")


def _local_header_length(data: bytes) -> int | None:
    if len(data) < _LOCAL_HEADER.size or not data.startswith(ZIP_MAGIC):
        return None
    _, name, extra = _LOCAL_HEADER.unpack_from(data)
    return int(_LOCAL_HEADER.size + name + extra)


class _NoStoreError(Exception):
    """The zip is someone else's."""


class _ZipReader(io.RawIOBase):
    """A file as zipfile wants it. It gives up on other zips before their members, perhaps millions, are parsed."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("cannot seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start = min(self._position, self._file.size)
        self._position = self._file.size if size is None or size < 0 else min(start + size, self._file.size)
        if self._position - start > MAX_METADATA_BYTES:
            raise ValueError(f"it is longer than the limit of {MAX_METADATA_BYTES:,} bytes")
        data = self._file.read(start, self._position)
        if data.startswith(b"PK\1\2") and EMBED_NAME.encode() not in data:
            raise _NoStoreError
        return data
