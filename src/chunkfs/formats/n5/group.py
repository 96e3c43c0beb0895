"""An N5 group: a mirrored folder with attributes."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from chunkfs.errors import UnlistableError, printable
from chunkfs.formats.folder import Folder
from chunkfs.formats.n5.dataset import ATTRIBUTES
from chunkfs.formats.nodes import Opener
from chunkfs.storage import Child, Place

log = logging.getLogger(__name__)

# The viewers' conventions number these from 0: levels, channels, and BigDataViewer's two upper tiers.
_SERIES = ("s", "c", "setup", "timepoint")
_LONGEST_SERIES = 1000  # some servers answer every path


class N5Group(Folder):
    def __init__(self, place: Place, opener: Opener, attributes: Mapping[str, Any], mtime: float) -> None:
        super().__init__(place, opener, format="n5", attributes=attributes, hidden=frozenset({ATTRIBUTES}), mtime=mtime)

    def children(self) -> Iterable[Child]:
        """N5 records no names, so on a server without listings only the conventional ones can be found."""
        try:
            return super().children()
        except UnlistableError:
            if names := self._place.recent("n5 children", self._conventional_names):
                return [Child(name, True) for name in names]
            raise

    def _conventional_names(self) -> list[str]:
        series = self._place.store.map(lambda prefix: list(self._series(prefix)), _SERIES)
        if names := list(itertools.chain.from_iterable(series)):
            log.warning(
                "%s: the server gives no listing, so only names such as s0 and c0 are found", printable(self._place)
            )
        return names

    def _series(self, prefix: str) -> Iterator[str]:
        names = (f"{prefix}{number}" for number in range(_LONGEST_SERIES))
        return itertools.takewhile(lambda name: (self._place / name / ATTRIBUTES).is_file(), names)
