"""What lets trees and arrays be pickled, and survive a fork."""

import os
from typing import Any

from chunkfs import tree as inner
from chunkfs.options import TreeSpec


class Handle:
    """An open tree, which only the process that opened it may use. Others open the source for themselves.

    A forked child inherits the connections, on which it would read the answers to another process's requests.
    """

    def __init__(self, spec: TreeSpec) -> None:
        self.spec = spec
        self._trees = {os.getpid(): inner.Tree(spec)}

    @property
    def tree(self) -> inner.Tree:
        return self._trees.get(os.getpid()) or inner.shared_tree(self.spec)

    def close(self) -> None:
        if own := self._trees.get(os.getpid()):
            own.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trees": {}}
