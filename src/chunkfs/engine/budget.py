"""The memory that chunks take outside the cache: while they are fetched, decoded and read."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from chunkfs.codecs import Bytes

UNCOUNTED_BYTES = 1 << 20  # smaller work is bounded by the number of threads, and counting it would slow it down

# A reader may leave thousands of files open and half read, or read one slowly while others wait.
_IDLE_BYTES = 32 << 20
_IDLE_SECONDS = 0.5
_TURN_SECONDS = 5.0
_MOST_UNCOUNTED_HELD = 32


class Lease:
    """Leaving its `with` block returns the memory."""

    __slots__ = ("_budget", "drop", "is_large", "kept_at", "nbytes", "used_at")

    def __init__(self, budget: "Budget", nbytes: int) -> None:
        self._budget = budget
        self.nbytes = nbytes
        self.is_large = nbytes > budget.capacity
        self.drop: Callable[[], None] | None = None
        self.kept_at = self.used_at = 0.0

    def end(self) -> None:
        self._budget.release(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.end()


class Held:
    """Bytes that a reader goes through piece by piece, held so that they are made once even if the cache has no room.

    They count against the budget until they are released, or until the budget drops them because the room is needed.
    Small ones are not counted, and only the latest few of those are held.
    """

    __slots__ = ("_budget", "_held", "_lock")

    def __init__(self, budget: "Budget") -> None:
        self._budget = budget
        self._lock = threading.Lock()
        self._held: tuple[Sequence[Bytes], Lease | None] | None = None

    def get(self, cost: Callable[[], int], make: Callable[[], Sequence[Bytes]]) -> Sequence[Bytes]:
        """`cost` gives the memory that `make` takes."""
        with self._lock:
            if held := self._held:
                result, lease = held
                if lease:
                    lease.used_at = time.monotonic()
                return result
            if (needed := cost()) <= UNCOUNTED_BYTES:
                self._held = (result := make()), None
                self._budget.hold_uncounted(self)
                return result
            lease = self._budget.take(needed)
            try:
                result = make()
            except BaseException:
                lease.end()
                raise
            self._held = result, lease
            self._budget.shrink(lease, sum(map(len, result)), self._drop)
            return result

    def release(self) -> None:
        held, self._held = self._held, None
        if held and held[1]:
            held[1].end()

    def _drop(self) -> None:
        self._held = None


class Budget:
    """Work waits its turn for room. Work that is larger than the whole capacity runs beside it, one piece at a time.

    Do not ask for a lease while working under another, or two threads could each wait for the other's.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.RLock()
        self._change = threading.Condition(self._lock)
        self._leases: set[Lease] = set()
        self._waiting_small: deque[Lease] = deque()
        self._waiting_large: deque[Lease] = deque()
        self._uncounted: deque[Held] = deque()  # oldest first

    def take(self, nbytes: int) -> Lease:
        lease = Lease(self, nbytes)
        if nbytes <= UNCOUNTED_BYTES:
            return lease
        queue = self._waiting_large if lease.is_large else self._waiting_small
        with self._lock:
            queue.append(lease)
            try:
                while not (queue[0] is lease and self._make_room(lease)):
                    self._change.wait(_IDLE_SECONDS / 4 if queue[0] is lease else None)
                self._leases.add(lease)
            finally:
                queue.remove(lease)
                self._wake()
        return lease

    def take_if_spare(self, nbytes: int) -> Lease | None:
        """Like `take`, but None if there is no room now. For prefetch, which must never hold up a reader."""
        lease = Lease(self, nbytes)
        with self._lock:
            if self._waiting_small or lease.is_large or not self._fits(lease):
                return None
            self._leases.add(lease)
        return lease

    def shrink(self, lease: Lease, nbytes: int, drop: Callable[[], None]) -> None:
        """The work is done, and only its result is held. `drop` lets go of that if the room is needed."""
        with self._lock:
            lease.nbytes, lease.drop = nbytes, drop
            lease.is_large = lease.is_large and nbytes > self.capacity // 2
            lease.kept_at = lease.used_at = time.monotonic()
            self._wake()

    def hold_uncounted(self, held: Held) -> None:
        """Small results have no lease, so their number is limited instead: the oldest is released."""
        self._uncounted.append(held)
        if len(self._uncounted) > _MOST_UNCOUNTED_HELD:
            self._uncounted.popleft().release()

    def release(self, lease: Lease) -> None:
        if lease in self._leases:
            with self._lock:
                self._leases.discard(lease)
                self._wake()

    def _wake(self) -> None:
        if self._waiting_small or self._waiting_large:
            self._change.notify_all()

    def _fits(self, wanted: Lease) -> bool:
        alike = [lease.nbytes for lease in self._leases if lease.is_large == wanted.is_large]
        return not alike if wanted.is_large else sum(alike) + wanted.nbytes <= self.capacity

    def _make_room(self, wanted: Lease) -> bool:
        if not self._leases:
            return True
        now = time.monotonic()
        kept = sorted((lease for lease in self._leases if lease.drop), key=lambda lease: lease.used_at)
        idle_bytes = sum(lease.nbytes for lease in kept if now - lease.used_at > _IDLE_SECONDS)
        for lease in kept:
            is_idle = now - lease.used_at > _IDLE_SECONDS
            is_in_the_way = lease.is_large == wanted.is_large and not self._fits(wanted)
            is_overdue = is_idle or now - lease.kept_at > _TURN_SECONDS
            if lease.drop and ((is_idle and idle_bytes > _IDLE_BYTES) or (is_in_the_way and is_overdue)):
                if is_idle:
                    idle_bytes -= lease.nbytes
                self._leases.remove(lease)
                lease.drop()
        return self._fits(wanted)
