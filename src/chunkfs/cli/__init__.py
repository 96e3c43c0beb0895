"""The `chunkfs` command. Commands import what they need when they run, so that --help answers at once."""

import gc
import logging
import os
import signal
import sys
import traceback
from typing import NoReturn

import click

from chunkfs.cli import caching, converting, inspecting, mounting, previewing, serving
from chunkfs.cli.flags import debug_flag, is_debugging
from chunkfs.cli.help import help_command
from chunkfs.cli.opening import INTERRUPTED
from chunkfs.core.errors import ChunkfsError, FuseUnavailableError, OptionError, out_of_memory, printable
from chunkfs.core.tuning import tune_process


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="chunkfs", message="%(prog)s %(version)s")
@debug_flag
def chunkfs() -> None:
    """Show big imaging volumes in the format that your software reads, without converting them.

    Reads precomputed, WKW, Blosc2, Zarr, N5, TIFF, HDF5, CZI, ND2, LIF, MRC, NIfTI and more, also as slices or tiles.
    Shows them as N5, OME-Zarr, precomputed, BigDataViewer's N5 or TIFF slices.

    \b
    Examples:
      chunkfs info /data/em
      chunkfs view /data/em
      chunkfs mount /data/em ~/em.n5
      chunkfs mount 'scan/*.tif' ~/scan.ome.zarr --layout zarr3
      chunkfs unmount ~/em.n5

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_CHUNKFS_COMPLETE=bash_source chunkfs)"

    Exit codes: 0 success, 1 a bad source or damage found, 2 usage, 3 FUSE unavailable.
    """


for _module in (mounting, inspecting, previewing, converting, serving, caching):
    for _command in _module.COMMANDS:
        chunkfs.add_command(_command)
chunkfs.add_command(help_command)


def main() -> NoReturn:
    tune_process()
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by the caller, so a file that we write could take its descriptor
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    arguments = sys.argv[1:]
    # For an fstab line, mount(8) runs `chunkfs SOURCE MOUNTPOINT -o OPTIONS`.
    if arguments[2:3] == ["-o"] and arguments[0] not in chunkfs.commands and not arguments[0].startswith("-"):
        arguments.insert(0, "mount")
    logging.basicConfig(format="chunkfs: warning: %(message)s")
    logging.getLogger().handlers[0].addFilter(logging.Filter("chunkfs"))  # libraries' chatter may hold URLs with tokens
    try:
        code = _run(arguments)
        sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        code = error.exit_code
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 128 + signal.SIGPIPE
    except Exception as error:
        if is_debugging():
            traceback.print_exc()
        click.echo(f"chunkfs: {printable(_message(error))}", err=True)
        code = 3 if isinstance(error, FuseUnavailableError) else 2 if isinstance(error, OptionError) else 1
    gc.freeze()  # spares the interpreter a last collection of everything
    sys.exit(code or 0)


def _run(arguments: list[str]) -> int | None:
    try:
        code: int | None = chunkfs.main(arguments, "chunkfs", standalone_mode=False)
    except click.Abort as abort:  # click takes any EOFError for the user's Ctrl-D
        raise abort.__context__ or KeyboardInterrupt from None
    return code


def _message(error: Exception) -> str:
    if isinstance(error, ChunkfsError):
        return str(error)
    if isinstance(error, MemoryError):
        return out_of_memory(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror if error.filename is None else f"{error.filename}: {error.strerror}"
    return f"internal error: {error!r}; --debug shows where"
