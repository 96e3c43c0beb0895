"""The one byte-bounded cache behind a tree: file stamps, indexes and decoded chunks."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")

# A key, a small value and their place in the table. Counting it bounds a flood of tiny entries too.
_ENTRY_OVERHEAD = 700


class _Flight:
    """A load in progress, which other threads wait for instead of repeating."""

    __slots__ = ("done", "error", "value")

    def __init__(self) -> None:
        self.done = threading.Lock()
        self.done.acquire()
        self.value: Any = None
        self.error: BaseException | None = None


class Cache:
    """Thread-safe LRU cache in which concurrent misses of one key share one load. Failures are not kept.

    A value weighs its `nbytes` attribute, or its length if it is bytes; anything else counts as small.
    """

    def __init__(self, capacity: int, ttl: float = math.inf) -> None:
        self.capacity = capacity
        self.used = 0
        self._ttl = ttl
        self._born = time.monotonic()
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._flights: dict[Hashable, _Flight] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries or key in self._flights

    def epoch(self) -> float:
        """A number that changes every `ttl` seconds. What can go out of date is keyed by it.

        Everything then expires at once, so an answer built from other cached answers is no older than they are.
        """
        age = time.monotonic() - self._born
        return age // self._ttl if self._ttl else age

    def get(self, key: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """The value under `key`, from `load(*arguments)` if it is not here."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
                return entry[0]  # type: ignore[no-any-return]
            running = self._flights.get(key)
            if running is None:
                flight = self._flights[key] = _Flight()
        if running is not None:
            with running.done:
                if running.error is not None:
                    raise running.error
                return running.value  # type: ignore[no-any-return]
        try:
            value = flight.value = load(*arguments)
            self.put(key, value)
            return value
        except BaseException as error:
            flight.error = error
            raise
        finally:
            with self._lock:
                del self._flights[key]
            flight.done.release()

    def put(self, key: Hashable, value: object) -> None:
        weight = _ENTRY_OVERHEAD + (len(value) if isinstance(value, bytes | bytearray) else getattr(value, "nbytes", 0))
        if weight > self.capacity:
            return
        with self._lock:
            self.used += weight - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = (value, weight)
            while self.used > self.capacity:
                self.used -= self._entries.popitem(last=False)[1][1]

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self.used -= self._entries.pop(key, (None, 0))[1]

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self.used = 0
