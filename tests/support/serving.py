"""`chunkfs serve` and `chunkfs view` on loopback, started as a user starts it."""

import http.client
import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from support.mounts import CHUNKFS

LABELS = ("Neuroglancer: ", "Start page: ")


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    link: str
    start_page: str

    def connect(self):
        return closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=30))

    def request(self, path, method="GET", **headers):
        """The response, with its `body`. Underscores in header names stand for hyphens."""
        with self.connect() as connection:
            connection.request(method, path, headers={name.replace("_", "-"): text for name, text in headers.items()})
            response = connection.getresponse()
            response.body = response.read()
            return response

    def stop(self):
        """End the server, and give its log."""
        self.process.terminate()
        return self.process.communicate(timeout=30)[1]


@contextmanager
def serving(*arguments, command="serve", environment=None):
    """With no display, unless `environment` gives one."""
    kept = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")}
    words = [CHUNKFS, command, *arguments, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, env=kept | (environment or {}), **pipes) as process:
        try:
            address = re.match(r"Serving at (http://\S+)", process.stdout.readline())
            assert address, process.stderr.read()
            link, page = (process.stdout.readline().removeprefix(label).strip() for label in LABELS)
            yield Served(process, address[1], link, page)
        finally:
            process.kill()


def viewing(*arguments, **options):
    return serving(*arguments, command="view", **options)


def layers_of(link):
    return json.loads(unquote(link.partition("#!")[2]))["layers"]
