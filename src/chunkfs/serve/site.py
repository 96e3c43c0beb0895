"""The routes that are ours and not the tree's: the start page, Neuroglancer, and what those two ask for."""

import importlib.util
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from chunkfs.core.errors import SourceError, printable
from chunkfs.core.grid import parse_index
from chunkfs.formats.nodes import Blob
from chunkfs.layouts.entries import FileEntry, PlainFile
from chunkfs.serve.messages import SITE, Request, Response, file_response, parse_path
from chunkfs.serve.policy import NEUROGLANCER
from chunkfs.tree import PathTree
from chunkfs.viewer.page import CARDS_AT_A_TIME, STATIC, StartPage
from chunkfs.viewer.scene import overview_progress, scene
from chunkfs.viewer.volumes import QUICK, STORED, Volumes, path_of

_OUR_ROOT = f"/{SITE}".encode()
_NEUROGLANCER_PAGE = "v/neuroglancer/"  # the build in its Python package starts only below /v/NAME
_OUR_PART = (
    b'<link rel="icon" href="../../static/icon.svg"><link rel="stylesheet" href="../../static/neuroglancer.css">'
    b'<script src="../../static/neuroglancer.js"></script>'
)
_HTML = "text/html; charset=utf-8"
_CONTENT_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".wasm": "application/wasm",
}
# 'self' lets no file of the source run: those are sent with `nosniff`, and never with the type of a script.
_COMMON_POLICY = "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
_PAGE_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; {_COMMON_POLICY}"
)
# Neuroglancer compiles code of its own, and its user may add layers from any server.
_NEUROGLANCER_POLICY = f"script-src 'self' 'unsafe-eval'; object-src 'none'; {_COMMON_POLICY}"


class OwnRoutes:
    """Thread-safe."""

    def __init__(self, tree: PathTree, salt: bytes, root: str) -> None:
        self._salt, self._root = salt, root
        self._volumes = Volumes(tree)
        self._start_page = StartPage(self._volumes)
        self._neuroglancer = neuroglancer_folder()
        self._failures: dict[str, Any] = {"count": 0, "latest": ""}  # of chunks that Neuroglancer has left blank

    def answer(self, request: Request) -> Response | None:
        """None for what is not one of our routes, and so is the tree's."""
        if request.target == _OUR_ROOT[:-1]:
            return Response.of_text(HTTPStatus.FOUND, "the start page has a final slash", {"Location": f"./{SITE}"})
        if not request.target.startswith(_OUR_ROOT):
            return None
        route = parse_path(request.target).split("/")[1:]
        query = dict(parse_qsl(os.fsdecode(request.query)))
        try:
            return self._by_route(request, route, query)
        except (FileNotFoundError, NotADirectoryError):
            return Response.of_text(HTTPStatus.NOT_FOUND, "there is no such image")

    def _by_route(self, request: Request, route: list[str], query: dict[str, str]) -> Response | None:
        path = _path(query.get("of", ""))
        match route:
            case []:
                root = f"http://{request.headers['host']}{self._root}"
                words, count = query.get("filter", ""), parse_index(query.get("count", "")) or CARDS_AT_A_TIME
                page = self._start_page.render(root, root + SITE, words, count, is_update="update" in query)
                return self._response(request, page.encode(), _HTML, _PAGE_POLICY)
            case ["thumbnail"]:
                return self._response(request, self._volumes.look(path).thumbnail, "image/png")
            case ["remarks"]:
                look = self._volumes.look(path)
                damage = list(map(printable, look.damage))
                return self._json(request, {"remark": look.remark, "damage": damage, "isLabels": look.is_labels})
            case ["view"] if not request.target.endswith(b"/"):
                return self._response(request, (STATIC / "launch.html").read_bytes(), _HTML, _PAGE_POLICY)
            case ["overview"]:
                return self._json(request, overview_progress(self._volumes, path, is_first="first" in query))
            case ["scene"]:
                viewer = _NEUROGLANCER_PAGE if self._neuroglancer else f"{NEUROGLANCER}/"
                form = next((form for form in (STORED, QUICK) if form in query), "")
                return self._json(request, scene(self._volumes, path, form) | {"viewer": viewer})
            case ["failures"]:
                return self._json(request, self._failures)
            case ["volumes", key, *steps] if key.startswith("~"):
                return self._volume_file(request, _path(key), steps)
            case ["static", name]:
                return self._asset(request, STATIC / name, _PAGE_POLICY)
            case ["v", "neuroglancer"] if self._neuroglancer and request.target.endswith(b"/"):
                html = (self._neuroglancer / "index.html").read_bytes().replace(b"<head>", b"<head>" + _OUR_PART, 1)
                return self._response(request, html, _HTML, _NEUROGLANCER_POLICY)
            case ["v", "neuroglancer", name] if self._neuroglancer:  # a worker obeys its own script's policy
                return self._asset(request, self._neuroglancer / name, _NEUROGLANCER_POLICY)
        return None

    def _volume_file(self, request: Request, path: str, steps: list[str]) -> Response:
        try:
            if isinstance(entry := self._volumes.file(path, steps), FileEntry):
                return file_response(request, entry, self._salt)
        except SourceError as error:
            self._failures = {"count": self._failures["count"] + 1, "latest": printable(error)}
            raise
        return Response.of_text(HTTPStatus.NOT_FOUND, "not found")

    def _json(self, request: Request, value: object) -> Response:
        return self._response(request, json.dumps(value).encode(), "application/json")

    def _asset(self, request: Request, file: Path, policy: str) -> Response | None:
        if file.suffix not in _CONTENT_TYPES or not os.path.isfile(file):
            return None
        return self._response(request, file.read_bytes(), _CONTENT_TYPES[file.suffix], policy)

    def _response(self, request: Request, data: bytes, kind: str, policy: str | None = None) -> Response:
        response = file_response(request, PlainFile(Blob.of_bytes(data, 0.0)), self._salt, kind)
        if policy:
            response.headers["Content-Security-Policy"] = policy
        return response


def neuroglancer_folder() -> Path | None:
    """The folder of Neuroglancer's pages, or None without the `view` extra.

    Importing its Python package would take seconds.
    """
    spec = importlib.util.find_spec("neuroglancer")
    folders = [Path(package, "static", "client") for package in (spec and spec.submodule_search_locations) or ()]
    return next((folder for folder in folders if (folder / "index.html").is_file()), None)


def _path(key: str) -> str:
    return parse_path(b"/" + os.fsencode(path_of(key)).replace(b"%", b"%25"))
