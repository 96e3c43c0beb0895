"""Servers on loopback, as context managers and as fixtures. They fail, never skip, where a program is missing.

To use the fixtures, import them in a conftest.py.
"""

import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

import pytest

NGINX_CONFIGURATION = """
daemon off; master_process off; pid {work}/pid; error_log {work}/errors;
events {{ worker_connections 1024; }}
http {{
    access_log off; default_type application/octet-stream; keepalive_requests 1000000;
    client_body_temp_path {work}; proxy_temp_path {work}; fastcgi_temp_path {work};
    uwsgi_temp_path {work}; scgi_temp_path {work};
    server {{ listen 127.0.0.1:{port} {ssl}; root "{root}"; {directives} }}
}}
"""


@contextmanager
def reserved_port():
    """The kernel gives it to nobody else. It refuses connections until a server that is told its number listens."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def listening(command, port):
    """Run a server, from the moment that it accepts connections."""
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            for _ in range(6000):
                assert process.poll() is None, os.pread(log.fileno(), 10_000, 0)
                with suppress(ConnectionRefusedError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            else:
                raise TimeoutError(f"{command[0]} did not start")
            yield
        finally:
            process.kill()


@contextmanager
def nginx(root, directives=""):
    """nginx over the folder `root`; gives its URL. It speaks TLS if the directives name a certificate."""
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin:/usr/local/sbin")
    assert program, "these tests need nginx"
    ssl = "ssl" if "ssl_certificate" in directives else ""
    with reserved_port() as port, tempfile.TemporaryDirectory() as work:
        configuration = Path(work, "nginx.conf")
        configuration.write_text(
            NGINX_CONFIGURATION.format(work=work, port=port, ssl=ssl, root=root, directives=directives)
        )
        with listening([program, "-p", work, "-c", configuration], port):
            yield f"{'https' if ssl else 'http'}://127.0.0.1:{port}"


@contextmanager
def delayed_server(root, delay):
    """For benchmarks: a process that serves `root` and adds `delay` seconds to each request. Gives its URL."""
    command = [sys.executable, Path(__file__).with_name("delay_server.py"), root, str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


class S3:
    """An S3-compatible server, filled through boto3. It checks that private objects are asked for with a signature."""

    KEY, SECRET = "dummy-key-id", "dummy-secret"

    def __init__(self, endpoint):
        import boto3

        self.endpoint = endpoint
        session = boto3.Session(self.KEY, self.SECRET, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=endpoint)

    def bucket(self, folder=None, prefix="", public=True):
        """The name of a new bucket, which holds a copy of `folder`."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name, ACL="public-read" if public else "private")
        for path in Path(folder).rglob("*") if folder else ():
            if path.is_file():
                self.put(name, f"{prefix}{path.relative_to(folder)}", path.read_bytes(), public)
        return name

    def put(self, bucket, key, data, public=True, **extra):
        self.client.put_object(Bucket=bucket, Key=key, Body=data, ACL="public-read" if public else "private", **extra)


@contextmanager
def s3_server():
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p"]
    with reserved_port() as port, listening([*command, str(port)], port):
        yield S3(f"http://127.0.0.1:{port}")


@dataclass
class Exchange:
    """A request to the faulty server, and the correct answer, which a fault may change before it is sent."""

    method: str
    path: str
    query: str
    asked: Message
    status: int = 404
    headers: dict = None
    body: bytes = b""
    cut: int | None = None  # reset the connection after this many bytes of the body; -1 for before the headers

    def answer(self, status, body=b"", headers=()):
        self.status, self.body, self.headers = status, body, {"Content-Length": len(body), **dict(headers)}


class FaultyServer(ThreadingHTTPServer):
    """Serves `root` correctly, unless `fault(exchange)` interferes. Keeps every exchange in `log`."""

    request_queue_size = 256

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda exchange: None
        self.ranges = True
        self.log = []
        self.connections = 0
        self.released = threading.Event()

    def stall(self, exchange=None):
        """A fault: no answer until `released` is set."""
        self.released.wait(100)

    def asked_for(self, ending, method=None):
        return [each for each in self.log if each.path.endswith(ending) and method in (None, each.method)]

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        super().setup()
        self.server.connections += 1

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        exchange = Exchange(self.command, unquote(path), query, self.headers)
        self.server.log.append(exchange)
        self.look_up(exchange)
        self.server.fault(exchange)
        if exchange.cut != -1:
            self.send_response_only(exchange.status)
            for name, value in exchange.headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else exchange.body[: exchange.cut])
        if exchange.cut is not None:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
        if exchange.cut is not None or "Content-Length" not in exchange.headers:
            self.close_connection = True

    do_HEAD = do_POST = do_PUT = do_GET

    def look_up(self, exchange):
        path = os.path.normpath(f"{self.server.root}/{exchange.path}")
        if exchange.path.endswith("/") or not (Path(path).is_relative_to(self.server.root) and os.path.isfile(path)):
            return exchange.answer(404)
        data, stat = Path(path).read_bytes(), os.stat(path)
        headers = {"ETag": f'"{hash(data):x}"', "Last-Modified": formatdate(stat.st_mtime, usegmt=True)}
        wanted = self.server.ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not wanted:
            return exchange.answer(200, data, headers)
        start, stop = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
        if start >= stop:
            return exchange.answer(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return exchange.answer(206, data[start:stop], headers)

    def log_message(self, *arguments):
        pass


@contextmanager
def faulty_server(root):
    with FaultyServer(root) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()


@pytest.fixture(scope="session")
def closed_port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def web(tmp_path):
    """The URL at which nginx serves `tmp_path`."""
    with nginx(tmp_path) as url:
        yield url


@pytest.fixture
def faulty(tmp_path):
    """A FaultyServer over `tmp_path`."""
    with faulty_server(tmp_path) as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with s3_server() as server:
        yield server
