"""What a tree holds, in the terms that the tools share: paths, plain files, and the source cells under a dataset."""

from collections.abc import Iterator

from chunkfs.errors import SourceError
from chunkfs.grid import Box, Cell, negate
from chunkfs.view.entries import ATTRIBUTES, FileEntry, FolderEntry
from chunkfs.view.layout import Layout
from chunkfs.view.tree import Tree

PIECE_BYTES = 4 << 20


def join(*steps: object) -> str:
    """A tree path. The root, "", is no step."""
    return "/".join(filter(None, map(str, steps)))


def plain_files(tree: Tree, path: str, folder: FolderEntry) -> Iterator[list[str] | SourceError]:
    """The files in a folder and in those below it that `Tree.walk` does not enter, or the errors that hide them.

    Each is a batch of its own, for `pack`. The attributes.json that the tree makes for `folder` is not among them.
    """
    try:
        for name, is_folder in tree.children(path):
            inner = join(path, name)
            if name == ATTRIBUTES and (folder.attributes is not None or not path):
                continue
            if is_folder is False or (is_folder is None and isinstance(tree.lookup(inner), FileEntry)):
                yield [inner]
            elif not folder.may_hold_datasets:
                yield from plain_files(tree, inner, tree.folder(inner))
    except SourceError as error:
        yield error


def pieces(entry: FileEntry) -> Iterator[bytes]:
    """One version of a file, without ever holding much of it."""
    content = entry.open()
    for start in range(0, entry.size, PIECE_BYTES):
        yield b"".join(content.read(start, min(entry.size, start + PIECE_BYTES)))


def source_cells(layout: Layout) -> Box:
    """The source cells that a dataset draws on. Its sibling channels and fields draw on the same or on none of them."""
    return layout.window.intersect(Box.of(layout.volume.shape)).cells(layout.volume.chunk_shape)


def voxels_over(layout: Layout, source_cell: Cell) -> Box:
    """Where a source chunk shows, in the dataset's indices."""
    start, stop = layout.volume.box(source_cell).intersect(layout.window).shift(negate(layout.corner))
    items = layout.component.item_shape
    return Box((0,) * len(items) + layout.pick(start), items + layout.pick(stop))
