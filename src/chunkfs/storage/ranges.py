"""Reading many byte ranges with few requests."""

from collections.abc import Sequence
from typing import NamedTuple

from chunkfs.storage.base import File

# Skipping this much costs more than reading it: a system call locally, a round trip to a server.
_LOCAL_GAP = 16 << 10
_REMOTE_GAP = 128 << 10
_MAX_REQUEST = 4 << 20


class Span(NamedTuple):
    file: File
    start: int
    stop: int


def merge(spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """Join neighbours in a file. Gives each request with the positions in `spans` of the ranges it covers."""
    by_file: dict[File, list[tuple[int, int, int]]] = {}
    for position, (file, start, stop) in enumerate(spans):
        by_file.setdefault(file, []).append((start, stop, position))
    requests = []
    for file, ranges in by_file.items():
        gap = _REMOTE_GAP if file.place.store.is_remote else _LOCAL_GAP
        ranges.sort()
        first, end, _ = ranges[0]
        members: list[int] = []
        for start, stop, position in ranges:
            if members and (start > end + gap or stop - first > _MAX_REQUEST):
                requests.append((Span(file, first, end), members))
                first, end, members = start, stop, []
            end = max(end, stop)
            members.append(position)
        requests.append((Span(file, first, end), members))
    return [part for request in requests for part in _without_needless_gaps(*request, spans)]


def _without_needless_gaps(whole: Span, members: list[int], spans: Sequence[Span]) -> list[tuple[Span, list[int]]]:
    """If the disk cache has every range, the gaps between them must not be the cause of a request."""
    file = whole.file
    if all(file.is_on_disk(*spans[member][1:]) for member in members) and not file.is_on_disk(*whole[1:]):
        return [(spans[member], [member]) for member in members]
    return [(whole, members)]
