"""What the user gave as SOURCE, as the root node."""

from chunkfs.cache import Cache
from chunkfs.errors import SourceError, UnlistableError
from chunkfs.formats import open_node
from chunkfs.formats.nodes import Blob, Node
from chunkfs.options import AccessOptions
from chunkfs.storage import open_source


class Source:
    """Close `place.store` when done."""

    def __init__(self, address: str, cache: Cache, access: AccessOptions) -> None:
        self.place = open_source(address, cache, access)
        self._all_formats = access.all_formats

    def open(self) -> Node:
        """Reads the metadata as it is now. Never a plain file."""
        node = open_node(self.place, self._all_formats or self.place.is_file())
        if isinstance(node, Blob):
            raise SourceError("is not a folder, nor a file in a format that chunkfs reads", self.place)
        return node

    def check_folder(self) -> list[str]:
        """For a source that is a plain folder: refuses one that cannot be shown, and gives what to tell the user."""
        try:
            is_empty = next(self.place.list(), None) is None
        except UnlistableError as error:
            raise SourceError(f"no metadata of a known format was found here: {error.cause}", self.place) from None
        if is_empty and self.place.store.is_remote:
            raise SourceError("nothing is stored here", self.place)
        return []
