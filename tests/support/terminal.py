"""Running a program as a person would, on a terminal."""

import contextlib
import os
import subprocess


def on_terminal(command, streams=("stdout", "stderr"), columns=80):
    """What `streams` showed on a terminal, and what standard output sent to a pipe if it was not among them."""
    screen, terminal = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": str(columns), "NO_COLOR": "1"}
    targets = {"stdout": subprocess.PIPE} | dict.fromkeys(streams, terminal)
    with (
        subprocess.Popen(list(map(str, command)), env=environment, **targets) as process,
        open(screen, "rb", 0) as file,
    ):
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # how a terminal says that the other side has closed
            while part := file.read(4096):
                shown += part
        return shown.decode(), process.communicate()[0]
