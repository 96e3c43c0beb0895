"""The temporary names under which copying tools write. A file that has only such a name was never finished."""

import re

from chunkfs.errors import SourceError
from chunkfs.storage import Place

_TEMPORARY_NAMES = re.compile(
    r"([^.].*?)(?:\.[0-9a-f]{8})?\.(?:part|partial|crdownload|download|tmp|filepart)"  # browsers, rclone, WinSCP
    r"|([^.].*)_\.gstmp"  # gsutil
    r"|([^.].*)\.[0-9a-fA-F]{8}"  # the AWS command line
    r"|\.([^_].*)\.[0-9A-Za-z]{6}"  # rsync
)


def is_cheap_to_search(folder: Place) -> bool:
    """Whether a few listings can be spent on each array, as on a disk."""
    return folder.store.request_bytes <= 64 << 10


def real_name(path: str) -> str | None:
    """The path that a temporary file was to have. It is a guess, so check that the result is a name of the format."""
    folder, slash, name = path.rpartition("/")
    match = _TEMPORARY_NAMES.fullmatch(name)
    return match and folder + slash + next(filter(None, match.groups()))


def unfinished(folder: Place, leftover: str) -> SourceError:
    cause = f"is missing, though there is a {leftover.rpartition('/')[2]} (unfinished copy?)"
    return SourceError(cause, folder / (real_name(leftover) or leftover))
