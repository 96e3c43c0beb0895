"""serve."""

import logging
from contextlib import closing
from dataclasses import replace

import click

from chunkfs.cli.ending import exit_soon
from chunkfs.cli.flags import source_command
from chunkfs.options import TreeSpec
from chunkfs.tuning import tune_process

log = logging.getLogger("chunkfs")


@source_command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS", help="Where to listen.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0 takes any free port.")
@click.option("--allow-origin", "origins", metavar="ORIGIN", multiple=True, help="Let pages from here read the tree.")
@click.option("--allow-host", "hosts", metavar="NAME", multiple=True, help="Also answer to this host name.")
def serve(spec: TreeSpec, host: str, port: int, origins: tuple[str, ...], hosts: tuple[str, ...]) -> None:
    """Serve SOURCE as an N5 tree over HTTP, until Ctrl-C.

    Prints the address and a Neuroglancer link. Needs no FUSE. There is no password: anyone who can reach the port
    can read the tree.

    \b
    Examples:
      chunkfs serve /data/wk-dataset --block-size 64
      chunkfs serve /data/em --port 0 --allow-origin https://viewer.example.org
    """
    tune_process()

    from chunkfs.tools.serve.link import neuroglancer_link
    from chunkfs.tools.serve.server import Server
    from chunkfs.tree import Tree

    spec = replace(spec, access=replace(spec.access, shared=True))
    with Server(host, port, origins, hosts) as server, closing(Tree(spec)) as tree:
        if server.is_public:
            log.warning("listening on %s: anyone who can reach this machine can read the tree", host)
        link = neuroglancer_link(tree, server.url) or "found no volume that it can show near the top of the tree"
        server.run(tree, lambda: click.echo(f"Serving at {server.url} (Ctrl-C stops)\nNeuroglancer: {link}"))
    exit_soon(0)


COMMANDS = (serve,)
