"""Running calls that mostly wait, many at a time."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


class Workers:
    """Up to `count` threads, started on demand. They are daemons, so that a stalled server cannot hold up an exit."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._tasks: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0
        self._unfinished = 0
        self._closed = False

    def map(self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """Results in order, with at most `count` calls ahead of the consumer. `function` may call `map` itself."""
        submitted = ((self._submit(function, item), item) for item in items)
        pending = deque(islice(submitted, self._count))
        try:
            while pending:
                future, item = pending.popleft()
                # Never wait for a call that has not begun: every thread may be in here, waiting likewise.
                yield function(item) if future.cancel() else future.result()
                pending.extend(islice(submitted, 1))
        finally:
            for future, _ in pending:
                future.cancel()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._tasks.put(None)

    def _submit(self, function: Callable[[T], U], item: T) -> Future[U]:
        future: Future[U] = Future()
        with self._lock:
            if self._closed:
                return future
            if self._started <= min(self._unfinished, self._count - 1):
                with suppress(RuntimeError):  # the job may have no more threads; `map` then makes the call itself
                    threading.Thread(target=self._work, name="chunkfs-request", daemon=True).start()
                    self._started += 1
            if self._started:
                self._tasks.put((future, function, item))
                self._unfinished += 1
        return future

    def _work(self) -> None:
        while task := self._tasks.get():
            _run(*task)
            del task  # an idle thread must not keep a result alive
            with self._lock:
                self._unfinished -= 1


def _run(future: Future[U], function: Callable[[T], U], item: T) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function(item))
        except BaseException as error:
            future.set_exception(error)
