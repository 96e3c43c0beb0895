"""As few threads answer requests as will keep up.

Most requests are a few dozen microseconds of Python, and threads that pass the GIL around at that pace spend more on
waking each other than on the work. So one thread answers, and others join it only for decoding, which needs no GIL,
or in the place of threads that wait for a disk or a server. A thread that only waits for a processor, as on a busy
node, is not replaced: another would wait too.
"""

import logging
import operator
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from chunkfs.core.errors import AbandonedError
from chunkfs.core.scheduler import start_thread
from chunkfs.engine.engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")
U = TypeVar("U")

MOST_THREADS = 128

_TICK_SECONDS = 0.005
_TICKS_UNTIL_IDLE = 40
_TICKS_BETWEEN_LOOKS = 4
_TICKS_ASLEEP, _TICKS_RUNNING = 2, 12  # after so many in one request, a thread is replaced


class Requests(Protocol):
    def receiver(self) -> Callable[[], Callable[[], object] | None]:
        """Make the function by which one thread waits for a request.

        It returns the call that answers it. None at the end.
        """

    def are_queued(self, wait: bool) -> bool | None:
        """Whether a request is waiting for a thread. None at the end."""


class Busy(NamedTuple):
    """A thread that is answering a request."""

    state: str  # the kernel's: R runs or could, D waits for a disk, S for anything else
    ticks: int  # since the request began

    def is_held_up(self, is_using_a_server: bool) -> bool:
        if self.state == "R":
            return self.ticks >= _TICKS_RUNNING
        # A short sleep is just a wait for the GIL.
        return self.state == "D" or is_using_a_server or self.ticks >= _TICKS_ASLEEP


def next_size(size: int, useful: int, busy: Sequence[Busy], are_queued: bool, is_using_a_server: bool) -> int:
    held_up = sum(thread.is_held_up(is_using_a_server) for thread in busy)
    wanted = min(useful + held_up + held_up // 2, MOST_THREADS)
    if wanted < size:
        return max(wanted, size - 1 - size // 16)
    return wanted if are_queued else size


@dataclass
class _Thread:
    is_first: bool
    native_id: int = 0
    began: int | None = None  # the tick at which its request did, if it has one
    is_resting: bool = False


class RequestThreads:
    """`first_loop` is a quicker way to take requests, for the one thread that never rests. It must use `answering`.

    While `has_one_reader`, queued requests are for pieces of one file, so a second thread would only wait.
    """

    def __init__(
        self,
        requests: Requests,
        engine: Engine,
        first_loop: Callable[[], None] | None = None,
        has_one_reader: Callable[[], bool] = lambda: False,
    ) -> None:
        self._requests = requests
        self._engine = engine
        self._first_loop, self._has_one_reader = first_loop, has_one_reader
        self._current = threading.local()
        self._change = threading.Condition()
        self._threads: list[_Thread] = []
        self._size = self._awake = 0  # how many should take requests, and how many do
        self._tick = self._latest = 0  # now, and when the latest request began

    def run(self) -> None:
        """Returns when the requests end, even if threads are still stuck in some."""
        self._resize(1)
        if not self._threads:  # the job may not have even one more thread
            self._awake = 1
            self._work(_Thread(is_first=True))
            return
        while (are_queued := self._requests.are_queued(self._is_idle())) is not None:
            useful = 1 if self._has_one_reader() else self._engine.useful_threads()
            if self._size > useful or (are_queued and self._may_need_more(useful)):
                busy = [Busy(_state(each), self._tick - at) for each in self._threads if (at := each.began) is not None]
                self._resize(next_size(self._size, useful, busy, are_queued, self._engine.is_using_a_server()))
            time.sleep(_TICK_SECONDS)
            self._tick += 1

    def answering(self, call: Callable[..., T], failure: T) -> Callable[..., T]:
        """Wrap `call` so that the calling thread counts as busy while it runs. It returns `failure` if it raises."""
        current = self._current

        def answer(*arguments: Any) -> T:
            thread = current.thread
            thread.began = self._latest = self._tick
            try:
                return call(*arguments)
            except BaseException:
                with suppress(MemoryError):
                    log.exception("internal error; please report it")
                return failure
            finally:
                thread.began = None

        return answer

    def _may_need_more(self, useful: int) -> bool:
        """Asking the kernel about each thread takes the GIL from them, so it is done seldom while all goes well."""
        if self._size < useful or self._tick % _TICKS_BETWEEN_LOOKS == 0 or self._engine.is_using_a_server():
            return True
        return any((at := each.began) is not None and self._tick - at >= _TICKS_ASLEEP for each in self._threads)

    def _is_idle(self) -> bool:
        return self._tick - self._latest > _TICKS_UNTIL_IDLE

    def _resize(self, size: int) -> None:
        self._size = size
        if self._awake >= size:
            return
        with self._change:
            for thread in self._threads:
                if thread.is_resting and self._awake < size:
                    thread.is_resting = False
                    self._awake += 1
            self._change.notify_all()
            while self._awake < size:
                thread = _Thread(is_first=not self._threads)
                if not start_thread(partial(self._work, thread), "requests"):
                    break
                self._threads.append(thread)
                self._awake += 1

    def _work(self, thread: _Thread) -> None:
        thread.native_id, self._current.thread = threading.get_native_id(), thread
        receive, answer = self._requests.receiver(), self.answering(operator.call, None)
        if thread.is_first and self._first_loop:
            self._first_loop()  # if it gives up before the requests end, the loop below goes on
        while call := receive():
            answer(call)
            del call  # a waiting thread must not keep a request alive
            if self._awake > self._size:
                self._rest(thread)

    def _rest(self, thread: _Thread) -> None:
        with self._change:
            if self._awake > self._size:
                self._awake -= 1
                thread.is_resting = True
                self._change.wait_for(lambda: not thread.is_resting)


def _state(thread: _Thread) -> str:
    try:
        with open(f"/proc/self/task/{thread.native_id}/stat", "rb", buffering=0) as file:
            return chr(file.read(64).rpartition(b") ")[2][0])
    except OSError:  # only Linux tells
        return "S"


class _Client(threading.local):
    """The reader whose request this thread is answering. Long work stops once that reader has gone."""

    is_gone: Callable[[], bool] | None = None
    # Set if `is_gone` works only in this thread. It makes an `is_gone` for the same reader that works in any thread.
    bind: Callable[[], Callable[[], bool]] | None = None

    def check(self) -> None:
        """Call it between the steps of long work."""
        if self.is_gone is not None and self.is_gone():
            raise AbandonedError("the reader has gone away")


client = _Client()


def for_this_client(function: Callable[[T], U]) -> Callable[[T], U]:
    """Wraps `function` so that, in whichever thread it runs, `client` is the reader of the calling thread."""
    is_gone = client.bind() if client.bind else client.is_gone

    def call(item: T) -> U:
        before, client.is_gone = client.is_gone, is_gone
        try:
            return function(item)
        finally:
            client.is_gone = before

    return call
