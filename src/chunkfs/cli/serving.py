"""serve and view."""

import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import click

from chunkfs.cli.flags import source_command
from chunkfs.cli.opening import exit_soon, open_tree
from chunkfs.core.errors import ChunkfsError, printable
from chunkfs.options import TreeSpec

if TYPE_CHECKING:
    from chunkfs.serve.server import Server

log = logging.getLogger("chunkfs")

_HOST, _PORT = "127.0.0.1", 8000


def _server_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = (
        click.option(
            "--host", metavar="ADDRESS", help=f"Listen here, for anyone who can reach it.  [default: {_HOST}]"
        ),
        click.option(
            "--port", type=click.IntRange(0, 65535), metavar="N", help=f"0 takes any free port.  [default: {_PORT}]"
        ),
        click.option("--allow-other", is_flag=True, help="Let other users of this machine read the tree."),
        click.option(
            "--allow-origin", "origins", metavar="ORIGIN", multiple=True, help="Let pages from here read the tree."
        ),
        click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="Also answer to this host name."),
    )
    for option in reversed(options):
        command = option(command)
    return command


@source_command("serve")
@_server_options
def serve(spec: TreeSpec, **listening: Any) -> None:
    """Serve SOURCE over HTTP, as N5 or in another --layout, until Ctrl-C.

    Prints the address, a Neuroglancer link and the start page. Needs no FUSE. Only your own programs can read it,
    unless you give --allow-other or a --host.

    \b
    Examples:
      chunkfs serve /data/wk-dataset --block-size 64
      chunkfs serve /data/em --port 0 --allow-origin https://viewer.example.org
    """
    from chunkfs.serve.policy import NEUROGLANCER
    from chunkfs.tree import PathTree
    from chunkfs.viewer.scene import link

    with _listen(**listening) as server, closing(PathTree(_shared(spec))) as tree:
        address = link(tree, f"{NEUROGLANCER}/", server.site) or "found no image near the top of the tree"
        server.run(tree, lambda: _announce(server, address))
    exit_soon(0)


@source_command("view")
@click.argument("more", nargs=-1, type=click.Path(readable=False), metavar="[SOURCE]...")
@click.option("--browser/--no-browser", default=None, help="Open a browser.  [default: if there is a display]")
@_server_options
def view(spec: TreeSpec, more: tuple[str, ...], browser: bool | None, **listening: Any) -> None:
    """Look at volumes in the browser, until Ctrl-C.

    Serves them, and opens Neuroglancer with a layer for each image. Without a display it prints the address, which
    also works through an ssh tunnel. Opens the image files or the slices in a folder, and turns on --levels auto and
    --block-size auto where a source needs them.

    \b
    Examples:
      chunkfs view /data/em
      chunkfs view /data/em /data/cells.zarr
      chunkfs view 'scan/*.tif' --resolution 0.5,0.5,2 --unit um
    """
    from chunkfs.core.scheduler import start_thread
    from chunkfs.serve.site import neuroglancer_folder
    from chunkfs.tree import PathTree
    from chunkfs.viewer.needs import browsable
    from chunkfs.viewer.scene import is_crowded

    def on_ready() -> None:
        _announce(server, link := f"{server.site}view")
        if _has_display() if browser is None else browser:
            first = server.site if is_crowded(tree) else link
            start_thread(partial(_open_browser, first), "browser")  # some browsers return only when they close
        elif not server.is_public:
            tunnel = f"ssh -L {urlsplit(link).port}:{urlsplit(link).netloc} {os.uname().nodename}"
            _note(f"open the Neuroglancer address in a browser; from another machine, first run: {tunnel}")

    try:
        server = _listen(**listening)
    except ChunkfsError:
        if listening["port"] is not None:
            raise
        listening["port"] = 0  # another view may be open
        server = _listen(**listening)
    with server, closing(PathTree(browsable(_shared(spec), more, partial(open_tree, quiet=True), _note))) as tree:
        if neuroglancer_folder() is None:
            _note("using Neuroglancer's public site; install chunkfs with the `view` extra to work offline")
        server.run(tree, on_ready)
    exit_soon(0)


def _listen(
    host: str | None, port: int | None, allow_other: bool, origins: Sequence[str], hosts: Sequence[str]
) -> "Server":
    from chunkfs.serve.server import Server

    is_open = allow_other or host is not None
    server = Server(
        _HOST if host is None else host, _PORT if port is None else port, origins, hosts, allow_other=is_open
    )
    if host is not None:
        who = "anyone who can reach this machine" if server.is_public else "any user of this machine"
        log.warning("listening on %s: %s can read the tree", host, who)
    return server


def _shared(spec: TreeSpec) -> TreeSpec:
    return replace(spec, access=replace(spec.access, shared=True))


def _announce(server: "Server", link: str) -> None:
    """Scripts read the first two lines."""
    click.echo(f"Serving at {server.url} (Ctrl-C stops)\nNeuroglancer: {link}\nStart page: {server.site}")


def _has_display() -> bool:
    """An editor's remote session sets BROWSER, and opens the page at the user's end."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))


def _open_browser(link: str) -> None:
    import webbrowser

    if not webbrowser.open(link):
        _note("could not start a browser; open the Neuroglancer address in one")


def _note(text: str) -> None:
    click.echo(f"chunkfs: {printable(text)}", err=True)


COMMANDS = (serve, view)
