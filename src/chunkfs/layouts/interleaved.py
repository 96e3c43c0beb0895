"""Files that an export writes side by side, because each holds a little of many source chunks."""

from abc import abstractmethod
from collections.abc import Generator, Iterator, Sequence

from chunkfs.codecs import Bytes
from chunkfs.grid import Cell
from chunkfs.images.dataset import Sources
from chunkfs.layouts.chunks import StoredFiles


class InterleavedFiles(StoredFiles):
    """Every cell has a file. With no metadata to write last, an export names the files only once all are there."""

    @abstractmethod
    def sets(self) -> Iterator[list[Cell]]:
        """All cells, gathered so that those of one set have the same sources."""

    @abstractmethod
    def pieces(self, cells: Sequence[Cell], sources: Sources) -> Generator[tuple[Cell, Bytes], None, None]:
        """The bytes of some files of one set. Each file's come in order, but between those of the others."""
