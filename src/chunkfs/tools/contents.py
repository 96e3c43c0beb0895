"""The plain files in a tree, and how the tools read them."""

from collections.abc import Container, Iterator
from contextlib import closing

from chunkfs.errors import ChunkfsError, SourceChangedError, SourceError
from chunkfs.layouts.entries import Entry, FileEntry, FolderEntry
from chunkfs.tree import join

PIECE_BYTES = 4 << 20


def plain_files(folder: FolderEntry, besides: Container[str] = (), path: str = "") -> Iterator[list[str] | SourceError]:
    """The files in a folder and in those below it that `Tree.walk` does not enter, or the errors that hide them.

    Paths start from `folder`. Each is a batch of its own, for `pack`.
    """
    try:
        for name, is_folder in folder.children():
            if name in besides or (is_folder and folder.may_hold_datasets):
                continue
            entry = None if is_folder is False else folder.child(name)
            if not isinstance(entry, Entry) or isinstance(entry, FileEntry):  # one that has gone fails when it is read
                yield [join(path, name)]
            elif isinstance(entry, FolderEntry) and not folder.may_hold_datasets:
                yield from plain_files(entry, (), join(path, name))
    except ChunkfsError as error:
        yield error if isinstance(error, SourceError) else SourceError(str(error))


def listed_file(folder: FolderEntry, path: str) -> FileEntry:
    """One of the `plain_files`."""
    entry: Entry | None = folder
    for name in path.split("/"):
        entry = entry.child(name) if isinstance(entry, FolderEntry) else None
    if not isinstance(entry, FileEntry):
        raise SourceChangedError("is listed, but is no file that can be read", path)
    return entry


def pieces(entry: FileEntry) -> Iterator[bytes]:
    """One version of a file, without ever holding much of it."""
    with closing(entry.open()) as content:
        for start in range(0, entry.size, PIECE_BYTES):
            yield b"".join(content.read(start, min(entry.size, start + PIECE_BYTES)))
