"""As few threads answer requests as will keep up.

libfuse's own loop starts a thread for each request in flight. Most requests are a few dozen microseconds of Python,
and threads that pass the GIL around at that pace spend more on waking each other than on the work. So one thread
answers, and others join it only while requests queue up behind something that does not need the GIL.
"""

import select
import threading
import time
from collections.abc import Callable

from chunkfs.mount.session import Session
from chunkfs.tuning import set_patient

MOST_THREADS = 128
_TICK = 0.004  # seconds; a stalled read holds up the others for one or two of these
_TICKS_TO_CALM_DOWN = 50
# Shares of one core. While requests queue up, a process that uses little is waiting for its source.
_WAITING, _BUSY = 0.5, 0.75


class Crew:
    """`decoding_threads` says how many threads the chunks now being decoded would keep busy, or 0 if there are none."""

    def __init__(self, session: Session, decoding_threads: Callable[[], int]) -> None:
        self._session = session
        self._decoding_threads = decoding_threads
        self._is_patient = False
        self._thread_ids: list[int] = []
        self._change = threading.Condition()
        self._answered: list[int] = []  # by each thread
        self._size = 0  # the threads that are numbered from here on rest

    def run(self) -> None:
        """Returns once unmounted, even if threads are still stuck in requests."""
        device = select.poll()
        device.register(self._session.descriptor, select.POLLIN)
        self._resize(1)
        if not self._answered:  # the job may not have even one more thread
            self._answered.append(0)
            self._work(0)
            return
        load, for_waiting, calm_ticks = 1.0, 0, 0
        while True:
            before, cpu, start = self._answered.copy(), time.process_time(), time.monotonic()
            time.sleep(_TICK)
            events = sum(event for _, event in device.poll(0))
            if events & ~select.POLLIN:
                return
            # Readers of the kernel's cache only open and close, and displacing them for that costs more than it gains.
            self._set_patient(not self._decoding_threads())
            decoding_threads = self._decoding_threads() or 1
            if events:  # no thread is free
                load += ((time.process_time() - cpu) / (time.monotonic() - start) - load) / 4
                if load < _WAITING:
                    for_waiting = min(for_waiting + 1 + for_waiting // 2, MOST_THREADS)
                elif load > _BUSY:
                    for_waiting = for_waiting * 3 // 4
                self._resize(self._size_with(decoding_threads + for_waiting, before))
                calm_ticks = 0
            elif (calm_ticks := calm_ticks + 1) >= _TICKS_TO_CALM_DOWN:
                for_waiting, calm_ticks = for_waiting * 3 // 4, 0
                self._resize(min(self._size, decoding_threads + for_waiting))
                if before == self._answered:
                    device.poll()  # an idle mount does not tick

    def _size_with(self, wanted: int, before: list[int]) -> int:
        """The size at which `wanted` threads are not stuck in one request."""
        size = wanted
        for number in range(min(self._size, len(before))):
            size += number < size and self._answered[number] == before[number]
        return min(size, MOST_THREADS)

    def _set_patient(self, is_patient: bool) -> None:
        if is_patient != self._is_patient:
            self._is_patient = is_patient
            for thread in self._thread_ids:
                set_patient(thread, is_patient)

    def _resize(self, size: int) -> None:
        with self._change:
            while (number := len(self._answered)) < size:
                self._answered.append(0)
                try:
                    threading.Thread(target=self._work, args=(number,), daemon=True).start()
                except RuntimeError:  # the job may have no more threads
                    self._answered.pop()
                    break
            if size > self._size:
                self._change.notify_all()
            self._size = size

    def _work(self, number: int) -> None:
        self._thread_ids.append(threading.get_native_id())
        set_patient(0, self._is_patient)
        buffer = self._session.new_buffer()
        while True:
            if number >= self._size:
                with self._change:
                    self._change.wait_for(lambda: number < self._size)
            if not self._session.answer(buffer):
                return
            self._answered[number] += 1
