"""The version of a box of a computed level: a digest of the versions of the pieces that it is made from."""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from chunkfs.engine.chunks import ChunkSource, Found
from chunkfs.engine.fingerprint import digest, spell_versions
from chunkfs.grid import Cell


class Version(NamedTuple):
    digest: bytes
    mtime: float  # of the newest stored chunk below
    is_lasting: bool  # whether another process can tell it from the next version

    @classmethod
    def of_stored(cls, source: ChunkSource[object], chunks: Sequence[Found]) -> "Version":
        spelled = spell_versions(tuple(chunks))
        mtime = max((source.mtime(version) for _, version in chunks), default=0.0)
        return cls(digest(spelled or hash(tuple(chunks))), mtime, spelled is not None)

    @classmethod
    def of_pieces(cls, pieces: Sequence[tuple[Cell, "Version"]]) -> "Version":
        versions = [version for _, version in pieces]
        return cls(
            digest([(cell, version.digest) for cell, version in pieces]),
            max(version.mtime for version in versions),
            all(version.is_lasting for version in versions),
        )


class Deferred:
    """Stands for a version that takes many look-ups, which `stat` should not wait for.

    It equals only itself and never changes its answer, so equal versions still hold equal voxels.
    """

    def __init__(self, survey: Callable[[], Version | None], estimate_mtime: Callable[[], float]) -> None:
        self._survey, self._estimate_mtime = survey, estimate_mtime
        self._lock = threading.Lock()
        self._answers: list[Version | None] = []
        self._mtime: float | None = None

    def exact(self) -> Version | None:
        with self._lock:
            if not self._answers:
                self._answers.append(self._survey())
            return self._answers[0]

    @property
    def mtime(self) -> float:
        if self._mtime is None:
            self._mtime = self._estimate_mtime()
        return self._mtime
