"""From the nodes that formats yield to N5 groups and datasets."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from chunkfs.errors import ChunkfsError, OptionError, as_source_error
from chunkfs.formats.nodes import Array, Blob, FixedGroup, Group, Level, Node, Pyramid, Unopened, is_valid_name
from chunkfs.options import ViewOptions
from chunkfs.storage import Child
from chunkfs.view import attributes as n5
from chunkfs.view.broken import BrokenFolder
from chunkfs.view.calibration import Calibration, calibrate
from chunkfs.view.chunks import DatasetFolder
from chunkfs.view.components import Component, components, parse_dtype
from chunkfs.view.dataset import Dataset
from chunkfs.view.decoder import Decoder
from chunkfs.view.entries import (
    ATTRIBUTES,
    ChannelsFolder,
    Entry,
    FixedFolder,
    FolderEntry,
    JoinedFolder,
    PlainFile,
    UnopenedEntry,
)
from chunkfs.view.layout import CHANNEL, Layout, axis_names, counted_in, extent_of, plan, pyramid_axes
from chunkfs.view.prefetch import SweepWatcher


@dataclass(frozen=True)
class Builder:
    options: ViewOptions
    decoder: Decoder
    watcher: SweepWatcher
    # In a folder of many containers, an option only supplies what a container lacks. Given for one, it overrides.
    is_among_others: bool = False
    image: Level | None = None  # the finest level of the image that these pyramids label
    pyramid: tuple[str, Calibration] | None = None  # for the levels of a source's own pyramid: its name and its s0

    def folder(self, open_node: Callable[[], Node], name: str, mtime: float) -> FolderEntry:
        entry = self.entry(open_node, name, mtime)
        if isinstance(entry, UnopenedEntry):
            return entry.open()
        return entry if isinstance(entry, FolderEntry) else FixedFolder({}, mtime)  # a file has just taken its place

    def entry(self, open_node: Callable[[], Node | None], name: str, mtime: float) -> Entry | None:
        """What cannot be opened becomes a folder that says why."""
        try:
            node = open_node()
            return None if node is None else self.convert(node, name)
        except OptionError as error:
            return BrokenFolder(OptionError(f"{name}: {error}") if name else error, mtime)
        except Exception as error:
            return BrokenFolder(error if isinstance(error, ChunkfsError) else as_source_error(error, name), mtime)

    def convert(self, node: Node, name: str) -> Entry:
        if isinstance(node, Blob):
            return PlainFile(node)
        if isinstance(node, Unopened):
            return UnopenedEntry(partial(self.folder, node.open, name, node.mtime), node.mtime)
        if isinstance(node, Group):
            return GroupFolder(node, replace(self, is_among_others=True) if node.format is None else self, name)
        folder = self._pyramid(node, name) if isinstance(node, Pyramid) else self._array(node, name)
        level = node.levels[0] if isinstance(node, Pyramid) else node.level
        folder.format, folder.is_small = level.format, True
        folder.warnings += node.warnings
        if level.type_doubt and self.options.dtype is None and level.volume.grid.size:
            dtype = level.volume.dtype
            shown = dtype.name if dtype.kind in "ui" else f"items of {dtype.itemsize} bytes"
            folder.warnings += (f"{level.type_doubt}, so it is shown as {shown}; pass --dtype if you know its type",)
        return folder

    @property
    def recalibrates(self) -> bool:
        options = self.options
        return bool(options.crop or options.resolution or options.unit is not None or options.dialect != "all")

    def _pyramid(self, pyramid: Pyramid, name: str) -> FolderEntry:
        if self.image is not None:
            pyramid = replace(pyramid, levels=tuple(counted_in(self.image, level) for level in pyramid.levels))
        finest = pyramid.levels[0]
        folder = self._by_component(finest, name, partial(self._channels, pyramid))
        folder.related = tuple(store.name for store in pyramid.related)
        if pyramid.beside is not None:
            folder = JoinedFolder(folder, GroupFolder(pyramid.beside, replace(self, image=finest), name))
        if pyramid.is_labels and pyramid.max_id is None and self.options.max_id is None:
            folder.warnings += ("the labels have no known maxId, which Paintera needs; give it with --max-id",)
        if self.options.resolution and self.options.unit is None and not any(finest.units or ()):
            folder.warnings += ("--resolution has no unit; give it with --unit",)
        return folder

    def _by_component(self, level: Level, name: str, build: Callable[[Component, str], FolderEntry]) -> FolderEntry:
        """One folder for a plain type; for a complex or structured one, a group with a folder for each part."""

        def nest(parts: list[Component], depth: int, name: str) -> FolderEntry:
            if len(parts) == 1 and len(parts[0].path) == depth:
                return build(parts[0], name)
            groups = itertools.groupby(parts, lambda part: _folder_name(part.path[depth]))
            return FixedFolder({step: nest(list(inner), depth + 1, step) for step, inner in groups}, level.mtime)

        return nest(components(self._item_dtype(level)), 0, name)

    def _item_dtype(self, level: Level) -> np.dtype[Any]:
        stored = level.volume.dtype
        if self.options.dtype is None or (self.is_among_others and level.type_doubt is None):
            return stored
        asked = parse_dtype(self.options.dtype)
        if asked.itemsize != stored.itemsize:
            raise OptionError(
                f"--dtype {asked} has {asked.itemsize}-byte items, but these have {stored.itemsize} bytes"
            )
        if level.type_doubt is None and asked.newbyteorder("=") != stored.newbyteorder("="):
            raise OptionError(f"--dtype is for sources that record no type, but this one records {stored.name}")
        return asked if level.type_doubt else stored

    def _channels(self, pyramid: Pyramid, component: Component, name: str) -> FolderEntry:
        finest = pyramid.levels[0]
        names = axis_names(finest)
        is_split = CHANNEL in names and names.index(CHANNEL) not in pyramid_axes(finest, self.options)
        count = extent_of(finest).shape[names.index(CHANNEL)] if is_split else 1
        first = self._levels(pyramid, component, name if count == 1 else "c0", 0)  # now, to check the options
        if count == 1:
            return first
        return ChannelsFolder(count, lambda channel: self._levels(pyramid, component, "", channel), finest.mtime)

    def _levels(self, pyramid: Pyramid, component: Component, name: str, channel: int) -> FolderEntry:
        finest, layouts, calibrations = pyramid.levels[0], [], []
        for level in pyramid.levels:
            part = component if level is finest else self._matching(component, level)
            layout = plan(level, finest, pyramid_axes(level, self.options), part, self.options)
            layouts.append(layout.at(axis_names(level).index(CHANNEL), channel) if channel else layout)
            calibrations.append(calibrate(level, finest, layout, self.options, override=not self.is_among_others))
        dialect = self.options.dialect
        offsets = n5.voxel_offsets(calibrations, calibrations[0].scale, dialect)
        max_id = self.max_id(pyramid.max_id, pyramid.is_labels, component.dtype, has_size=finest.units is not None)
        levels: dict[str, Entry] = {}
        for index, parts in enumerate(zip(pyramid.levels, layouts, calibrations, offsets, strict=True)):
            level, layout, calibration, offset = parts
            attributes = n5.level_attributes(calibration, calibrations[0], dialect, name)
            attributes |= offset | max_id | _provenance(level, calibration)
            levels[f"s{index}"] = self._dataset(level, layout, calibration, attributes, pyramid.is_labels)
        folder = FixedFolder(levels, finest.mtime)
        folder.attributes = n5.group_attributes(calibrations, dialect) | max_id
        folder.nbytes = DatasetFolder.nbytes * len(levels)
        return folder

    def _matching(self, component: Component, level: Level) -> Component:
        """The same part of another level's items, which may be stored in another byte order."""
        return next((part for part in components(self._item_dtype(level)) if part.steps == component.steps), component)

    def _array(self, array: Array, name: str) -> FolderEntry:
        def build(component: Component, name: str) -> FolderEntry:
            level, attributes = array.level, dict(array.attributes)
            layout = plan(level, level, tuple(range(len(level.volume.shape))), component, self.options)
            calibration = calibrate(level, level, layout, self.options, override=not self.is_among_others)
            attributes.pop("compressionType", None)
            if self.recalibrates or level.format != "n5":
                attributes = n5.without_calibration(attributes) | self._array_calibration(calibration)
                attributes |= _provenance(level, calibration)
            attributes |= self.max_id(attributes.get("maxId"), False, component.dtype)
            return self._dataset(level, layout, calibration, attributes, "maxId" in attributes)

        return self._by_component(array.level, name, build)

    def _array_calibration(self, calibration: Calibration) -> n5.Attributes:
        dialect = self.options.dialect
        if self.pyramid is None or len(self.pyramid[1].axes) != len(calibration.axes):
            return n5.array_attributes(calibration, dialect) | n5.voxel_offset(calibration, dialect)
        name, finest = self.pyramid
        return n5.level_attributes(calibration, finest, dialect, name) | n5.voxel_offset(calibration, dialect)

    def max_id(self, known: Any, is_labels: bool, dtype: np.dtype[Any], has_size: bool = False) -> n5.Attributes:
        """Never lower than the source's own: Paintera hands out new ids from there."""
        # Formats that record a voxel size also say what is a label. For others, take the user's word.
        may_be_labels = dtype.kind in "ui" and (dtype.itemsize >= 4 or not (has_size or self.is_among_others))
        given = self.options.max_id if is_labels or may_be_labels else None
        values = [value for value in (known, given) if isinstance(value, int)]
        return {"maxId": max(values)} if values else {}

    def _dataset(
        self, level: Level, layout: Layout, calibration: Calibration, attributes: n5.Attributes, is_labels: bool
    ) -> DatasetFolder:
        attributes = attributes | n5.storage_attributes(layout)
        dataset = Dataset(layout, self.decoder)
        return DatasetFolder(dataset, self.watcher, level, calibration, attributes, is_labels)


class GroupFolder(FolderEntry):
    def __init__(self, group: Group, builder: Builder, name: str) -> None:
        self.mtime, self.format, self.warnings = group.mtime, group.format, group.warnings
        self.attributes = group.attributes
        self.may_hold_datasets = not group.holds_only_files
        self.is_small = isinstance(group, FixedGroup)
        self._group = group
        self._builder = self._level_builder = builder
        if group.holds_only_files and isinstance(dimensions := (group.attributes or {}).get("dimensions"), list):
            self.rank = len(dimensions)
            if builder.recalibrates or builder.options.block_size:
                self.warnings += ("passes through byte for byte, so the view options do not apply to it",)
        elif self.may_hold_datasets and (builder.recalibrates or builder.options.max_id is not None):
            self._update_pyramid(name)

    def children(self) -> Iterable[Child]:
        return self._group.children()

    def child(self, name: str) -> Entry | None:
        builder = self._level_builder if name[:1] == "s" and name[1:].isdigit() else self._builder
        return builder.entry(partial(self._group.child, name), name, self.mtime)

    def _update_pyramid(self, name: str) -> None:
        """If this group of the source holds arrays s0, s1, ..., the options have outdated its attributes too."""
        builder = self._builder
        levels: list[DatasetFolder] = []
        while True:
            entry = self.child(f"s{len(levels)}")
            entry = entry.open() if isinstance(entry, UnopenedEntry) else entry
            if not isinstance(entry, DatasetFolder) or (levels and entry.rank != levels[0].rank):
                break
            levels.append(entry)
        if not levels:
            return
        attributes = dict(self.attributes or {})
        if builder.recalibrates:
            calibrations = [level.calibration for level in levels]
            attributes = n5.without_calibration(attributes) | n5.group_attributes(calibrations, builder.options.dialect)
            self._level_builder = replace(builder, pyramid=(name, calibrations[0]))
        self.attributes = attributes | builder.max_id(attributes.get("maxId"), False, levels[0].dataset.dtype)


def _provenance(level: Level, calibration: Calibration) -> n5.Attributes:
    ours = {"format": level.format, "level": level.name, "voxelOffset": calibration.voxel_offset}
    return {"chunkfs": dict(level.metadata) | ours}


def _folder_name(field: str) -> str:
    """A field may be called anything; a folder may not."""
    if is_valid_name(field) and field != ATTRIBUTES and "%" not in field:
        return field
    encoded = field.encode(errors="surrogatepass")
    return "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"%{byte:02X}" for byte in encoded)
