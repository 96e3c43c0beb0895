"""What writers and copying tools do to files without saying so in `info`: they compress them and leave litter."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chunkfs.codecs import Bytes
from chunkfs.codecs.compression import GZIP_MAGIC
from chunkfs.errors import AccessDeniedError, UnlistableError
from chunkfs.storage import File, Place

# cloud-volume and neuroglancer-scripts append these on a local disk.
SUFFIXES = {"": None, ".gz": "gzip", ".br": "brotli", ".zstd": "zstd", ".xz": "xz", ".bz2": "bzip2"}

_MAGICS = {GZIP_MAGIC + b"\x08": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ\0": "xz", b"BZh": "bzip2"}
_LITTER = re.compile(
    r"\..*|.*\.__lock|.*_\$folder\$|.*:Zone\.Identifier|thumbs\.db|desktop\.ini|@eadir|__macosx|icon\r|lost\+found"
    r"|index\.html.*|readme.*|info|provenance|",
    re.IGNORECASE | re.DOTALL,
)
_SAMPLE_SIZE = 500


class Sample(NamedTuple):
    """The first names in a folder, which is all that can be afforded of one with millions."""

    names: tuple[str, ...]
    is_complete: bool

    @property
    def nbytes(self) -> int:
        return sum(len(name) + 60 for name in self.names)


def sample_names(folder: Place, names: Iterable[str] | None = None) -> Sample:
    """Empty and incomplete if the folder cannot be listed. `names` replaces its plain listing."""
    try:
        first = tuple(itertools.islice(list_names(folder) if names is None else names, _SAMPLE_SIZE))
    except (UnlistableError, AccessDeniedError):
        return Sample((), is_complete=False)
    return Sample(first, len(first) < _SAMPLE_SIZE)


def list_names(folder: Place) -> Iterator[str]:
    return (child.name for child in folder.list() if not _LITTER.fullmatch(child.name))


def split_suffix(name: str) -> tuple[str, str]:
    """A name without its compression suffix, and that suffix."""
    stem, dot, extension = name.rpartition(".")
    return (stem, dot + extension) if stem and dot + extension in SUFFIXES else (name, "")


def sniff_compression(data: Bytes) -> str | None:
    """Buckets keep compression in HTTP headers, so a copy may hold compressed bytes under a plain name."""
    start = bytes(data[:6])
    return next((name for magic, name in _MAGICS.items() if start.startswith(magic)), None)


def compression_of(file: File, suffix: str, data: Bytes) -> str | None:
    """What a suffix says of the bytes read. If a server sends a .gz file as Content-Encoding, they arrive inflated."""
    if suffix == ".gz" and file.place.store.is_remote and data[:2] != GZIP_MAGIC:
        return None
    return SUFFIXES[suffix]
