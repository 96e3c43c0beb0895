"""Stopping long work once nobody waits for it."""

import threading
from collections.abc import Callable

from chunkfs.errors import AbandonedError


class _Client(threading.local):
    """Whoever the calling thread works for. The mount and the server set `is_gone` on the threads that answer."""

    is_gone: Callable[[], bool] | None = None

    def check(self) -> None:
        """Call it between the steps of long work."""
        if self.is_gone is not None and self.is_gone():
            raise AbandonedError("the reader has gone away")


client = _Client()
