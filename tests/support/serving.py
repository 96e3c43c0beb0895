"""`chunkfs serve` on loopback, started as a user starts it."""

import http.client
import json
import re
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

from support.mounts import CHUNKFS


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    link: str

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
def serving(source, *flags):
    command = [CHUNKFS, "serve", source, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://\S+", process.stdout.readline())
            assert address, process.stderr.read()
            yield Served(process, address[0], process.stdout.readline().removeprefix("Neuroglancer: ").strip())
        finally:
            process.kill()


def layers_of(link):
    return json.loads(unquote(link.partition("#!")[2]))["layers"]
