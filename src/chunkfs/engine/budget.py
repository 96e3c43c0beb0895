"""The memory that chunks take outside the cache: while they are fetched, decoded and read."""

import threading
import time
from collections import deque
from collections.abc import Callable

UNCOUNTED_BYTES = 1 << 20  # smaller work is bounded by the number of threads, and counting it would slow it down

# A reader may leave thousands of files open and half read, or read one slowly while others wait.
_IDLE_BYTES = 32 << 20
_IDLE_SECONDS = 0.5
_TURN_SECONDS = 5.0


class Lease:
    """Leaving its `with` block returns the memory."""

    __slots__ = ("_budget", "drop", "is_large", "kept_at", "nbytes", "used_at")

    def __init__(self, budget: "Budget", nbytes: int) -> None:
        self._budget = budget
        self.nbytes = nbytes
        self.is_large = nbytes > budget.capacity
        self.drop: Callable[[], None] | None = None
        self.kept_at = self.used_at = 0.0

    def keep(self, nbytes: int, drop: Callable[[], None]) -> None:
        """Go on holding only the result. `drop` is called to let go of it if the room is needed."""
        self._budget.shrink(self, nbytes, drop)

    def touch(self) -> None:
        self.used_at = time.monotonic()

    def end(self) -> None:
        self._budget.release(self)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self.end()


class Budget:
    """Work waits its turn for room. Of work that is larger than the whole capacity, one piece at a time runs beside it.

    Whoever holds a lease that is not yet kept must not ask for another, or two could wait for each other.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._change = threading.Condition()
        self._leases: set[Lease] = set()
        self._queues: dict[bool, deque[Lease]] = {False: deque(), True: deque()}  # by `is_large`

    def take(self, nbytes: int) -> Lease:
        lease = Lease(self, nbytes)
        if nbytes <= UNCOUNTED_BYTES:
            return lease
        queue = self._queues[lease.is_large]
        with self._change:
            queue.append(lease)
            try:
                while not (queue[0] is lease and self._make_room(lease)):
                    self._change.wait(_IDLE_SECONDS / 4 if queue[0] is lease else None)
                self._leases.add(lease)
            finally:
                queue.remove(lease)
                self._change.notify_all()
        return lease

    def take_if_spare(self, nbytes: int) -> Lease | None:
        """For work that nobody waits for."""
        lease = Lease(self, nbytes)
        with self._change:
            if self._queues[False] or lease.is_large or not self._fits(lease):
                return None
            self._leases.add(lease)
        return lease

    def shrink(self, lease: Lease, nbytes: int, drop: Callable[[], None]) -> None:
        with self._change:
            lease.nbytes, lease.drop = nbytes, drop
            lease.is_large &= nbytes > self.capacity // 2
            lease.kept_at = lease.used_at = time.monotonic()
            self._leases.add(lease)
            self._change.notify_all()

    def release(self, lease: Lease) -> None:
        if lease in self._leases:
            with self._change:
                self._leases.discard(lease)
                self._change.notify_all()

    def _fits(self, wanted: Lease) -> bool:
        alike = [lease.nbytes for lease in self._leases if lease.is_large == wanted.is_large]
        return not alike if wanted.is_large else sum(alike) + wanted.nbytes <= self.capacity

    def _make_room(self, wanted: Lease) -> bool:
        now = time.monotonic()
        kept = sorted((lease for lease in self._leases if lease.drop), key=lambda lease: lease.used_at)
        idle_bytes = sum(lease.nbytes for lease in kept if now - lease.used_at > _IDLE_SECONDS)
        for lease in kept:
            is_idle = now - lease.used_at > _IDLE_SECONDS
            is_in_the_way = lease.is_large == wanted.is_large and not self._fits(wanted)
            is_overdue = is_idle or now - lease.kept_at > _TURN_SECONDS
            if lease.drop and ((is_idle and idle_bytes > _IDLE_BYTES) or (is_in_the_way and is_overdue)):
                idle_bytes -= lease.nbytes * is_idle
                self._leases.remove(lease)
                lease.drop()
        return self._fits(wanted)
