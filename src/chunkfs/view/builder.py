"""From the nodes that formats yield to N5 groups and datasets."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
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
from chunkfs.view.components import Component, components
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
from chunkfs.view.layout import CHANNEL, Layout, axis_names, extent_of, plan, pyramid_axes
from chunkfs.view.prefetch import SweepWatcher


@dataclass(frozen=True)
class Builder:
    options: ViewOptions
    decoder: Decoder
    watcher: SweepWatcher
    # In a folder of many containers, an option only supplies what a container lacks. Given for one, it overrides.
    is_among_others: bool = False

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
            return GroupFolder(node, replace(self, is_among_others=True) if node.format is None else self)
        folder = self._pyramid(node, name) if isinstance(node, Pyramid) else self._array(node, name)
        level = node.levels[0] if isinstance(node, Pyramid) else node.level
        folder.format, folder.is_container = level.format, True
        folder.warnings += tuple(text for text in node.warnings if not (self.options.dtype and "--dtype" in text))
        return folder

    @property
    def recalibrates(self) -> bool:
        options = self.options
        return bool(options.crop or options.resolution or options.unit is not None or options.dialect != "all")

    def _pyramid(self, pyramid: Pyramid, name: str) -> FolderEntry:
        finest = pyramid.levels[0]
        folder = self._by_component(finest, name, partial(self._channels, pyramid))
        folder.related = pyramid.related
        if pyramid.beside is not None:
            folder = JoinedFolder(folder, GroupFolder(pyramid.beside, self))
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
        if self.options.dtype is None or (self.is_among_others and not level.dtype_is_guess):
            return stored
        asked = np.dtype(self.options.dtype)
        if asked.itemsize != stored.itemsize:
            raise OptionError(
                f"--dtype {asked} has {asked.itemsize}-byte items, but these have {stored.itemsize} bytes"
            )
        if not level.dtype_is_guess and asked.newbyteorder("=") != stored.newbyteorder("="):
            raise OptionError(f"--dtype is for sources that record no type, but this one records {stored.name}")
        return asked if level.dtype_is_guess else stored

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
        group, each = n5.pyramid_attributes(calibrations, self.options.dialect, name)
        max_id = self.max_id(pyramid.max_id, pyramid.is_labels, component.dtype, has_size=finest.units is not None)
        levels: dict[str, Entry] = {}
        for index, parts in enumerate(zip(pyramid.levels, layouts, calibrations, each, strict=True)):
            level, layout, calibration, attributes = parts
            attributes = {**attributes, **max_id, **_provenance(level, calibration)}
            levels[f"s{index}"] = self._dataset(level, layout, calibration, attributes, pyramid.is_labels)
        folder = FixedFolder(levels, finest.mtime)
        folder.attributes = {**group, **max_id}
        folder.nbytes = DatasetFolder.nbytes * len(levels)
        return folder

    def _matching(self, component: Component, level: Level) -> Component:
        """The same part of another level's items, which may be stored in another byte order."""
        return next((part for part in components(self._item_dtype(level)) if part.steps == component.steps), component)

    def _array(self, array: Array, name: str) -> FolderEntry:
        def build(component: Component, name: str) -> FolderEntry:
            layout, calibration = self.place_array(array, component)
            level, attributes = array.level, dict(array.attributes)
            attributes.pop("compressionType", None)
            if self.recalibrates or level.format != "n5":
                stale = n5.POSITION_KEYS if calibration.units is None and level.format != "n5" else n5.CALIBRATION_KEYS
                attributes = {key: value for key, value in attributes.items() if key not in stale}
                attributes |= n5.array_attributes(calibration, self.options.dialect) | _provenance(level, calibration)
            attributes |= self.max_id(attributes.get("maxId"), False, component.dtype)
            return self._dataset(level, layout, calibration, attributes, "maxId" in attributes)

        return self._by_component(array.level, name, build)

    def place_array(self, array: Array, component: Component) -> tuple[Layout, Calibration]:
        level = array.level
        layout = plan(level, level, tuple(range(len(level.volume.shape))), component, self.options)
        return layout, calibrate(level, level, layout, self.options, override=not self.is_among_others)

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
        storage = n5.storage_attributes(layout)
        dataset = Dataset(layout, self.decoder)
        return DatasetFolder(dataset, self.watcher, level, calibration, storage | attributes | storage, is_labels)


class GroupFolder(FolderEntry):
    def __init__(self, group: Group, builder: Builder) -> None:
        self.mtime, self.format, self.warnings = group.mtime, group.format, group.warnings
        self.may_hold_datasets = not group.holds_only_files
        self.is_container = isinstance(group, FixedGroup) or group.holds_only_files
        self._group = group
        self._builder = builder

    @cached_property
    def attributes(self) -> Mapping[str, Any] | None:  # type: ignore[override]
        """The source's own, unless the options have outdated them."""
        own, builder = self._group.attributes, self._builder
        if not self.may_hold_datasets or self.format is None:
            return own
        if not builder.recalibrates and builder.options.max_id is None:
            return own
        found = (self.child(f"s{index}") for index in itertools.count())
        opened = (entry.open() if isinstance(entry, UnopenedEntry) else entry for entry in found)
        levels: list[Any] = list(itertools.takewhile(lambda entry: isinstance(entry, DatasetFolder), opened))
        attributes = dict(own or {})
        if builder.recalibrates:
            stale = n5.CALIBRATION_KEYS if levels or builder.options.resolution else n5.POSITION_KEYS
            attributes = {key: value for key, value in attributes.items() if key not in stale}
            if levels and len({len(level.calibration.axes) for level in levels}) == 1:
                attributes |= n5.group_attributes([level.calibration for level in levels], builder.options.dialect)
        if levels:
            attributes |= builder.max_id(attributes.get("maxId"), False, levels[0].dataset.dtype)
        return attributes if attributes or own is not None else None

    def children(self) -> Iterable[Child]:
        return self._group.children()

    def child(self, name: str) -> Entry | None:
        return self._builder.entry(partial(self._group.child, name), name, self.mtime)


def _provenance(level: Level, calibration: Calibration) -> n5.Attributes:
    ours = {"format": level.format, "level": level.name, "voxelOffset": calibration.voxel_offset}
    return {"chunkfs": ours | dict(level.metadata) | ours}


def _folder_name(field: str) -> str:
    """A field may be called anything; a folder may not."""
    if is_valid_name(field) and field != ATTRIBUTES and "%" not in field:
        return field
    encoded = field.encode(errors="surrogatepass")
    return "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"%{byte:02X}" for byte in encoded)
