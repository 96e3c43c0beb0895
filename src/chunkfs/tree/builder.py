"""From the nodes that formats yield to folders. Groups, fields and channels have the same paths in every layout."""

import itertools
import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from chunkfs.formats.nodes import Array, Blob, Group, Level, Node, Pyramid, Unopened, is_valid_name
from chunkfs.images.axes import counted_in
from chunkfs.images.components import Component
from chunkfs.images.image import Image
from chunkfs.images.planner import Planner
from chunkfs.layouts.base import Layout
from chunkfs.layouts.entries import Entry, FilesFolder, FixedFolder, FolderEntry, PlainFile, UnopenedEntry
from chunkfs.tree.folders import JoinedFolder, NumberedFolder
from chunkfs.tree.groups import GroupFolder, name_after_last_level, numbered_arrays
from chunkfs.tree.history import History
from chunkfs.tree.paths import join


@dataclass(frozen=True)
class Builder:
    layout: Layout
    planner: Planner
    history: History
    largest_ids: Mapping[str, int]  # that have been found in the images at these paths
    labelled: Level | None = None  # the finest level of the image that these pyramids label
    labelled_path: str | None = None  # of that image, unless it has been split into several
    is_listed: bool = False  # the metadata of the group above says that these are images
    said: set[str] = field(default_factory=set)  # the warnings that a listing has brought up

    def entry(self, node: Node, path: str) -> Entry:
        if isinstance(node, Blob):
            return PlainFile(node)
        if isinstance(node, Unopened):
            return UnopenedEntry(lambda: self.folder(node.open(), path), node.mtime)
        return self.folder(node, path)

    def folder(self, node: Node, path: str) -> FolderEntry:
        if isinstance(node, Unopened):
            return self.folder(node.open(), path)
        if isinstance(node, Blob):  # a file has just taken a folder's place
            return FixedFolder({}, node.mtime)
        if isinstance(node, Group):
            return self._files(node) if node.holds_only_files else self._group(node, path)
        if isinstance(node, Array) and self.layout.form.keeps_arrays and not self.planner.options.levels:
            folder = self._by_component(
                node.level, path, lambda part, at: self._image(self.planner.array(node, part), at)
            )
            folder.warnings += node.warnings
            return folder
        if isinstance(node, Array) and node.attributes and self.planner.options.levels:  # it would have kept them
            level = replace(node.level, metadata={**node.level.metadata, "n5Attributes": node.attributes})
            return self._pyramid(_pyramid_of([replace(node, level=level)]), path)
        return self._pyramid(node if isinstance(node, Pyramid) else _pyramid_of([node]), path)

    def for_members_of(self, group: Group) -> "Builder":
        is_among_others = self.planner.is_among_others or group.format is None
        planner = replace(self.planner, is_among_others=is_among_others, is_only_image=False)
        return replace(self, planner=planner, is_listed=group.lists_images and self.layout.form.keeps_image_lists)

    def _files(self, group: Group) -> FolderEntry:
        folder = FilesFolder(group)
        if group.opaque_rank is not None:
            folder.documents = self.layout.opaque_array(group)
            folder.opaque_array, folder.depth = group.attributes, group.opaque_rank
            if self.planner.is_recalibrating or self.planner.options.block_size or self.planner.options.levels:
                folder.warnings += ("passes through byte for byte, so the view options do not apply to it",)
        return folder

    def _group(self, group: Group, path: str) -> FolderEntry:
        """One that holds arrays s0, s1, ... is a pyramid. Looking costs reads, so it waits until it matters."""
        options = self.planner.options
        if options.levels and (taken := name_after_last_level(group)):
            planner = replace(self.planner, options=replace(options, levels=None))
            plain = replace(self, planner=planner)._group(group, path)
            plain.warnings += (f"gets no computed levels, because they would hide its own {taken}",)
            return plain
        folder = GroupFolder(group, self, path)
        if self.layout.form.native is None:
            arrays = numbered_arrays(group)
            if not arrays or arrays[0].level.format != "n5":  # only N5 has conventions that place such levels
                return folder
            pyramid = replace(_pyramid_of(arrays), max_id=arrays[0].max_id if group.max_id is None else group.max_id)
            folder.hidden |= {f"s{index}" for index in range(len(arrays))}
            return JoinedFolder(
                self._pyramid(replace(pyramid, is_labels=pyramid.max_id is not None or None), path), folder
            )
        is_changed = (
            self.planner.is_recalibrating or options.max_id is not None or options.levels or path in self.largest_ids
        )
        return JoinedFolder(self._image(folder.image, path), folder) if is_changed and folder.image else folder

    def _pyramid(self, pyramid: Pyramid, path: str) -> FolderEntry:
        pyramid = self.history.with_the_same_numbers(path, pyramid)
        if self.labelled is not None:
            pyramid = replace(pyramid, levels=tuple(counted_in(self.labelled, level) for level in pyramid.levels))
        finest = pyramid.levels[0]
        folder = self._by_component(finest, path, partial(self._by_axis, pyramid, {}))
        folder.warnings += pyramid.warnings
        if self.is_listed and folder.image is None:
            is_split = self.planner.split_axes(finest)
            cause = "--channels split" if is_split else "its complex or structured type"
            folder.warnings += (f"is listed as an image, but {cause} makes it a group, which OME-Zarr readers refuse",)
        if pyramid.beside is not None:
            for_labels = replace(self, labelled=finest, labelled_path=path if folder.image else None)
            folder = JoinedFolder(folder, GroupFolder(pyramid.beside, for_labels, path))
        return folder

    def _by_component(self, level: Level, path: str, build: Callable[[Component, str], FolderEntry]) -> FolderEntry:
        """One folder for a plain type; for a complex or structured one, a group with a folder for each part."""

        def nest(parts: list[Component], depth: int, path: str) -> FolderEntry:
            if len(parts) == 1 and len(parts[0].path) == depth:
                return build(parts[0], path)
            groups = itertools.groupby(parts, lambda part: self._folder_name(part.path[depth]))
            inner = {step: nest(list(alike), depth + 1, join(path, step)) for step, alike in groups}
            folder = FixedFolder(inner, level.mtime, self.layout.group(None))
            folder.format = level.format
            return folder

        return nest(self.planner.components(level), 0, path)

    def _by_axis(self, pyramid: Pyramid, at: dict[str, int], component: Component, path: str) -> FolderEntry:
        """c0, c1, ... for the next of the axes that are split."""
        finest = pyramid.levels[0]
        name, count = next((axis for axis in self.planner.split_axes(finest).items() if axis[0] not in at), ("", 0))
        if not name:
            return self._image(self.planner.pyramid(pyramid, component, at), path)

        def open_one(index: int) -> FolderEntry:
            return self._by_axis(pyramid, at | {name: index}, component, join(path, f"{name}{index}"))

        open_one(0)  # now, to check the options
        folder = NumberedFolder(name, count, open_one, finest.mtime)
        folder.documents, folder.format = self.layout.group(None), finest.format
        return folder

    def _image(self, image: Image, path: str) -> FolderEntry:
        if path in self.largest_ids:
            image = replace(image, max_id=max(self.largest_ids[path], image.max_id or 0))
        if (source := image.image_label.get("source")) and not self._leads_to_labelled(path, source["image"]):
            image = replace(image, image_label={key: it for key, it in image.image_label.items() if key != "source"})
        return self.layout.image(image, path.rpartition("/")[2]).shows(image)

    def _leads_to_labelled(self, path: str, way: str) -> bool:
        return self.labelled_path is not None and posixpath.normpath(f"{path}/{way}") == (self.labelled_path or ".")

    def _folder_name(self, field: str) -> str:
        """A field may be called anything; a folder may not."""
        if is_valid_name(field) and field not in self.layout.reserved and "%" not in field:
            return field
        encoded = field.encode(errors="surrogatepass")
        return "".join(chr(byte) if chr(byte).isalnum() and byte < 128 else f"%{byte:02X}" for byte in encoded)


def _pyramid_of(arrays: list[Array]) -> Pyramid:
    levels, warnings = tuple(array.level for array in arrays), sum((array.warnings for array in arrays), ())
    return Pyramid(levels=levels, is_labels=arrays[0].is_labels, max_id=arrays[0].max_id, warnings=warnings)
