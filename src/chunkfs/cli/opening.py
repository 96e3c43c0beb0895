"""Opening the tree for a command, and ending that command promptly on Ctrl-C.

Python waits for its threads before it exits, and one of them may be waiting for a stalled source.
"""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from chunkfs.core.errors import ChunkfsError, printable
from chunkfs.options import TreeSpec

if TYPE_CHECKING:
    from chunkfs.tree import PathTree

INTERRUPTED = 128 + signal.SIGINT

_GRACE_SECONDS = 1


def exit_soon(code: int) -> None:
    """Give the process a moment to exit in order, and then end it by force."""
    watchdog = threading.Timer(_GRACE_SECONDS, os._exit, [code])
    watchdog.daemon = True
    watchdog.start()


@contextmanager
def prompt_interrupts() -> Iterator[None]:
    """Make Ctrl-C end the process within a second. Use it only around work that may be cut off at any point."""

    def interrupt(*details: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second one would break into the clean-up
        exit_soon(INTERRUPTED)
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a script's background job ignores it
        signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


@contextmanager
def open_tree(spec: TreeSpec, quiet: bool = False) -> Iterator["PathTree"]:
    """`quiet` is for a command that itself reports what the tree would log."""
    from chunkfs.tree import PathTree

    # Warnings wait for the end, so that one which turns out to be the command's error is not said twice.
    held: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        if not quiet:
            held.append(record)
        return False

    log = logging.getLogger("chunkfs.tree")
    log.addFilter(hold)
    try:
        with prompt_interrupts(), closing(PathTree(spec)) as opened:
            yield opened
    except ChunkfsError as error:
        held[:] = [record for record in held if record.getMessage() != printable(str(error))]
        raise
    finally:
        log.removeFilter(hold)
        for record in held:
            log.handle(record)
