"""The socket, and a Site behind uvicorn. The event loop only moves bytes; threads read and decode."""

import asyncio
import contextlib
import errno
import ipaddress
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from chunkfs.addresses import is_url
from chunkfs.errors import ChunkfsError, OptionError
from chunkfs.tools.serve.messages import Request, Response
from chunkfs.tools.serve.policy import Policy
from chunkfs.tools.serve.site import Site
from chunkfs.view.tree import Tree

Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_MOST_THREADS = 64
_TICK_SECONDS = 0.008
_LONGEST_QUEUE_SECONDS = 0.1
_WAITING = 0.5  # of one core; a process that uses less while requests queue up is waiting for its source
_MOST_HEADER_BYTES = 64 << 10
_IDLE_SECONDS = 75
_GRACE_SECONDS = 2
_REMEDIES = {
    errno.EADDRINUSE: "choose another with --port, or any free one with --port 0",
    errno.EACCES: "choose a --port above 1023",
    errno.EADDRNOTAVAIL: "--host must be an address of this machine",
}


class Server:
    """Listens from the start, so that its address is known before it runs. A context manager."""

    def __init__(self, host: str, port: int, origins: Iterable[str] = (), hosts: Iterable[str] = ()) -> None:
        family, address = _resolve(host, port)
        bound = ipaddress.ip_address(address[0])
        self.is_public = not bound.is_loopback
        name = f"[{address[0]}]" if ":" in host else host.encode("idna").decode()
        own_names = [name, *[socket.gethostname(), socket.gethostname().partition(".")[0]] * self.is_public]
        self._policy = Policy(origins, [*hosts, *own_names], is_public=self.is_public)
        self._socket = _listen(family, address, f"{name}:{port}")
        if bound.is_unspecified:
            name = "[::1]" if family == socket.AF_INET6 else "127.0.0.1"
        self.url = f"http://{name}:{self._socket.getsockname()[1]}/"

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *details: object) -> None:
        self._socket.close()

    def run(self, tree: Tree, on_ready: Callable[[], None]) -> None:
        """Answer until SIGINT or SIGTERM."""
        many = ThreadPoolExecutor(_MOST_THREADS, "chunkfs-serve")
        few = many if is_url(tree.spec.source) else ThreadPoolExecutor(tree.decoder.threads, "chunkfs-serve")
        for threads in (few, many):
            threads.submit(int)  # so that each has a thread, should the job reach its limit later
        config = uvicorn.Config(
            _Application(Site(tree, self._policy), few, many),
            interface="asgi3",
            http=_Protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=_GRACE_SECONDS,
        )
        config.load()  # imports what the first request would otherwise wait for
        server = uvicorn.Server(config)
        # uvicorn raises the signal again when it is done. With these in place, that is a normal end.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        try:
            on_ready()
            server.run([self._socket])
        finally:
            for threads in (few, many):
                threads.shutdown(wait=False, cancel_futures=True)


class _Protocol(HttpToolsProtocol):
    """uvicorn's own would keep the head of a request in memory however long it grew."""

    _head_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)  # no method that we answer has a body
        super().data_received(data)
        if self._head_bytes > _MOST_HEADER_BYTES:
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()


class _Application:
    """A Site as ASGI."""

    def __init__(self, site: Site, few: ThreadPoolExecutor, many: ThreadPoolExecutor) -> None:
        self._site = site
        self._few = few
        self._many = many
        self._queued: dict[Callable[[], None], float] = {}  # since when; whoever pops one sees that it is done
        self._watcher: asyncio.Task[None] | None = None

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        asked: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1").strip()
            asked[name] = f"{asked[name]}, {value}" if name in asked else value
        request = Request(scope["method"], scope["raw_path"], asked)
        response = await self._answer(request)
        headers = [(name.encode(), value.encode("latin-1")) for name, value in response.headers.items()]
        await send({"type": "http.response.start", "status": response.status.value, "headers": headers})
        await send({"type": "http.response.body", "body": response.body, "more_body": response.rest is not None})
        if response.rest is not None:
            await self._stream(response.rest, receive, send)

    async def _answer(self, request: Request) -> Response:
        """More threads than processors would only fight for the GIL, so the others wait until the few are stuck."""
        loop = asyncio.get_running_loop()
        response: asyncio.Future[Response] = loop.create_future()

        def work() -> None:
            result = self._site.answer(request)
            loop.call_soon_threadsafe(lambda: None if response.cancelled() else response.set_result(result))

        self._queued[work] = time.monotonic()
        _offer(self._few, lambda: work() if self._queued.pop(work, 0) else None)
        if self._watcher is None or self._watcher.done():
            self._watcher = loop.create_task(self._watch_queue())
        return await response

    async def _watch_queue(self) -> None:
        while self._queued:
            start, cpu = time.monotonic(), time.process_time()
            await asyncio.sleep(_TICK_SECONDS)
            now = time.monotonic()
            is_waiting = time.process_time() - cpu < _WAITING * (now - start)
            for work, since in self._queued.copy().items():
                if (is_waiting or now - since > _LONGEST_QUEUE_SECONDS) and self._queued.pop(work, 0):
                    _offer(self._many, work)

    async def _stream(self, pieces: Iterator[bytes], receive: Receive, send: Send) -> None:
        """`send` waits for a slow client, but says nothing about one that has left."""
        loop = asyncio.get_running_loop()
        departure = asyncio.create_task(_departure(receive))
        try:
            while not departure.done():
                piece = await loop.run_in_executor(self._many, next, pieces, b"")
                await send({"type": "http.response.body", "body": piece, "more_body": bool(piece)})
                if not piece:
                    break
        except ChunkfsError:
            pass  # uvicorn cuts the connection of an unfinished answer, which a client takes for an error
        finally:
            departure.cancel()


def _offer(threads: ThreadPoolExecutor, work: Callable[[], object]) -> None:
    with contextlib.suppress(RuntimeError):  # the job may have no more threads; the work is queued for those it has
        threads.submit(work)


async def _departure(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise OptionError(f"--host must be a name or address of this machine, not {host!r}") from None
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def _listen(family: socket.AddressFamily, address: tuple[Any, ...], name: str) -> socket.socket:
    # asyncio turns off Nagle's delay, 40 ms for each small answer, only if the socket names its protocol.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        remedy = f"; {_REMEDIES[error.errno]}" if error.errno in _REMEDIES else ""
        raise ChunkfsError(f"cannot listen on {name}: {error.strerror}{remedy}") from None
    return listener
