"""Ending on time. Python waits for its threads before it exits, and one may be waiting for a stalled source."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED = 128 + signal.SIGINT

_GRACE_SECONDS = 1


def exit_soon(code: int) -> None:
    """Leave a moment for an orderly exit, and then do without it."""
    watchdog = threading.Timer(_GRACE_SECONDS, os._exit, [code])
    watchdog.daemon = True
    watchdog.start()


@contextmanager
def prompt_interrupts() -> Iterator[None]:
    """For work that may be cut off at any point."""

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
