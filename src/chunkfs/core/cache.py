"""The one byte-bounded cache behind a tree: file stamps, indexes and decoded chunks."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from chunkfs.core.errors import SourceError

if TYPE_CHECKING:
    from chunkfs.disk_cache import DiskCache

T = TypeVar("T")

# A key, a small value and their place in the table. Counting it bounds a flood of tiny entries too.
_ENTRY_OVERHEAD = 700
_NOTHING = object()
_BYTES = (bytes, bytearray)


class _Flight:
    """A load in progress, which other threads wait for instead of repeating."""

    __slots__ = ("done", "error", "value")

    def __init__(self) -> None:
        self.done = threading.Lock()
        self.done.acquire()
        self.value: Any = _NOTHING
        self.error: SourceError | None = None


class Cache:
    """Thread-safe LRU cache in which concurrent misses of one key share one load. Failures are not kept.

    A value weighs its `nbytes` attribute, or its length if it is bytes; anything else counts as small. Of the values
    that outweigh the whole capacity, the latest is kept on the side: it is probably being read piece by piece.
    """

    def __init__(self, capacity: int, ttl: float = math.inf, disk: "DiskCache | None" = None) -> None:
        self.disk = disk  # for the stores, which keep remote bytes there
        self.capacity = capacity
        self.used = 0
        self._ttl = ttl
        self._born = time.monotonic()
        self._skipped = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._oversized: dict[Hashable, tuple[Any, int]] = {}
        self._flights: dict[Hashable, _Flight] = {}

    def epoch(self) -> float:
        """A number that changes every `ttl` seconds. What can go out of date is keyed by it.

        Everything then expires at once, so an answer built from other cached answers is no older than they are.
        """
        age = time.monotonic() - self._born
        return self._skipped + (age // self._ttl if self._ttl else age)

    def expire(self) -> None:
        """Start a new epoch now, because the source is known to have changed."""
        self._skipped += 1

    def get(self, key: Hashable, load: Callable[..., T], *arguments: Any) -> T:
        """The value under `key`, from `load(*arguments)` if it is not here."""
        while True:
            with self._lock:
                entry = self._entries.get(key)
                if entry is not None:
                    self._entries.move_to_end(key)
                    return entry[0]  # type: ignore[no-any-return]
                if (entry := self._oversized.get(key)) is not None:
                    return entry[0]  # type: ignore[no-any-return]
                flight = self._flights.get(key)
                if flight is None:
                    flight = self._flights[key] = _Flight()
                    break
            with flight.done:
                if flight.error is not None:
                    raise flight.error.detached()
                if flight.value is not _NOTHING:
                    return flight.value  # type: ignore[no-any-return]
        try:
            value = load(*arguments)
        except BaseException as error:
            # After any other failure, those who wait try for themselves.
            flight.error = error.detached() if isinstance(error, SourceError) else None
            self.release(key)
            raise
        self.fulfil(key, value)
        return value

    def reserve(self, key: Hashable) -> bool:
        """Promise to load `key`, unless it is cached or being loaded. Follow with `fulfil` or `release`."""
        with self._lock:
            if key in self._entries or key in self._oversized or key in self._flights:
                return False
            self._flights[key] = _Flight()
            return True

    def fulfil(self, key: Hashable, value: object) -> None:
        with self._lock:
            flight = self._flights.pop(key)
            flight.value = value
            flight.done.release()
            self._keep(key, value)

    def release(self, key: Hashable) -> None:
        """End a reservation. If it was not fulfilled, those who wait load the value themselves."""
        with self._lock:
            self._flights.pop(key).done.release()

    def peek(self, key: Hashable) -> Any:
        """The value if it is here, else None."""
        return self._entries.get(key, (None, 0))[0]

    def get_if_here(self, key: Hashable) -> Any:
        """Like `peek`, but it counts as a use, so the value stays longer."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries or key in self._oversized

    def is_here_or_coming(self, key: Hashable) -> bool:
        with self._lock:
            return key in self or key in self._flights

    def put(self, key: Hashable, value: object) -> None:
        with self._lock:
            self._keep(key, value)

    def pop(self, key: Hashable) -> Any:
        """Drop the value, and give it if it was here."""
        with self._lock:
            value, weight = self._entries.pop(key, (None, 0))
            self.used -= weight
            return self._oversized.pop(key, (value, 0))[0]

    def take(self, key: Hashable) -> Any:
        """Like `pop`, but first wait for the value if it is on its way."""
        if (flight := self._flights.get(key)) is not None:
            with flight.done:
                pass
        return self.pop(key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._oversized = {}
            self.used = 0

    def _keep(self, key: Hashable, value: object) -> None:
        weight = _ENTRY_OVERHEAD + (len(value) if isinstance(value, _BYTES) else getattr(value, "nbytes", 0))
        if weight > self.capacity:
            self._oversized = {key: (value, weight)}
            return
        self.used += weight - self._entries.pop(key, (None, 0))[1]
        self._entries[key] = (value, weight)
        while self.used > self.capacity:
            self.used -= self._entries.popitem(last=False)[1][1]
