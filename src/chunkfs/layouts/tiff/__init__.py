"""TIFF: a folder for each level, with an uncompressed file for each slice. There are no metadata files."""

from chunkfs.codecs import Bytes
from chunkfs.core.errors import OptionError, SourceError
from chunkfs.core.grid import Cell
from chunkfs.images.image import Holds, Image, ImageForm, ImageLevel
from chunkfs.layouts import Layout
from chunkfs.layouts.cells import DatasetFolder
from chunkfs.layouts.entries import Content, Entry, FailingFile, FileEntry, FixedFolder, FolderEntry, UnopenedEntry
from chunkfs.layouts.space import Axes
from chunkfs.layouts.tiff.bands import SliceReader
from chunkfs.layouts.tiff.header import Header
from chunkfs.layouts.tiff.slices import TiffSlices, misfit
from chunkfs.options import ExportOptions, ViewOptions

_IN_IMAGEJ = {
    "int8": "takes int8 for uint8",
    "int32": "rounds int32 to float32",
    "uint32": "takes uint32 for int32 and rounds it to float32",
    "int64": "cannot open int64",
    "uint64": "cannot open uint64",
    "float64": "may not open float64",
}

# For a layer of more source chunks, `stat` gives the time of the level's metadata and looks none of them up.
_MOST_TO_LOOK_UP = 1024


class TiffLayout(Layout):
    form = ImageForm(Holds.VOLUMES, channels="split")
    reserved = frozenset()
    word_for_chunk = "slice"

    def __init__(self, options: ViewOptions, export: ExportOptions | None) -> None:
        super().__init__(options, export, ("raw",))
        self._is_export = export is not None

    def image(self, image: Image, name: str) -> FolderEntry:
        axes = Axes.of(image, self.name)
        if all(reasons := [misfit(level, axes) for level in image.levels]):
            raise OptionError(reasons[0])
        levels = {f"s{index}": self._level(image, level, axes) for index, level in enumerate(image.levels)}
        folder = FixedFolder(levels, image.mtime)
        if trouble := _IN_IMAGEJ.get(image.finest.dataset.dtype.name):
            folder.warnings = (f"ImageJ {trouble}; tifffile reads these slices exactly",)
        return folder

    def _level(self, image: Image, level: ImageLevel, axes: Axes) -> Entry:
        """A level that is refused leaves the coarser ones working."""

        def refuse() -> FolderEntry:
            raise OptionError(reason)

        if reason := misfit(level, axes):
            return UnopenedEntry(refuse, level.stored.mtime)
        slices = TiffSlices(level, axes, Header(image, level, axes))
        folder = SliceFolder(slices)
        folder.warnings = tuple(slices.cache_warnings(is_export=self._is_export))
        return folder


def create(options: ViewOptions, export: ExportOptions | None) -> Layout:
    return TiffLayout(options, export)


class SliceFolder(DatasetFolder):
    def __init__(self, slices: TiffSlices) -> None:
        super().__init__(slices, {})
        self._slices = slices

    def child(self, name: str) -> Entry | None:
        slices = self._slices
        if (cell := slices.names.cell((name,))) is None:
            return None
        try:
            mtime = slices.layer(cell).mtime if slices.cells_in_layer <= _MOST_TO_LOOK_UP else self.mtime
        except SourceError as error:
            return FailingFile(error, slices.size(cell), self.mtime)
        return SliceFile(slices, cell, mtime)


class SliceFile(FileEntry):
    __slots__ = ("_cell", "_slices", "mtime", "size")

    def __init__(self, slices: TiffSlices, cell: Cell, mtime: float) -> None:
        self._slices, self._cell, self.size, self.mtime = slices, cell, slices.size(cell), mtime

    def open(self) -> Content:
        return SliceContent(self._slices, self._cell)


class SliceContent(Content):
    def __init__(self, slices: TiffSlices, cell: Cell) -> None:
        z, layer = slices.z(cell), slices.layer(cell)
        self._header = slices.header.of_slice(z)
        self._voxels = SliceReader(slices.bands, layer, z)
        self.stamp = slices.dataset.identity, self._header, layer.stamp

    def read(self, start: int, stop: int) -> list[Bytes]:
        skip = len(self._header)
        header = [self._header[start:stop]] if start < skip else []
        return [*header, *self._voxels.read(max(start - skip, 0), stop - skip)]

    def close(self, *, is_copied: bool = False) -> None:
        self._voxels.close(is_copied)
