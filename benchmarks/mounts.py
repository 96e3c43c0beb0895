"""Fresh mounts and servers, each ended when its block is left."""

import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from support.mounts import CHUNKFS


@contextmanager
def _mounted(command: list[Any], flags: tuple[Any, ...] = ()) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        # subprocess's own time-out would poll, and so round the time to 50 ms.
        subprocess.run(["timeout", "60", *command, folder, *map(str, flags)], check=True)
        try:
            yield Path(folder)
        finally:
            subprocess.run(["fusermount3", "-uz", folder], check=True, timeout=60)


def chunkfs(source: Path | str, *flags: object) -> Any:
    return _mounted([CHUNKFS, "mount", source], ("--log-file", "/dev/null", *flags))


def bindfs(source: Path) -> Any:
    return _mounted(["bindfs", "-r", "--no-allow-other", source])


@contextmanager
def busy_neighbours(count: int = 4) -> Iterator[None]:
    """Processes that want all the processor time that they can get, as on a shared node."""
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen(["timeout", "300", "sh", "-c", "while :; do :; done"]))
            stack.callback(process.terminate)
        yield


@contextmanager
def served(source: Path) -> Iterator[str]:
    command = [CHUNKFS, "serve", source, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield next(found[0] for line in process.stdout or () if (found := re.search(r"http://127[\d.:]+", line)))
        finally:
            process.terminate()


def status(root: Path) -> dict[str, Any]:
    done = subprocess.run([CHUNKFS, "status", root, "--json"], capture_output=True, check=True, timeout=60)
    return dict(json.loads(done.stdout)[0])


def processor_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def memory(root: Path, kind: str = "VmHWM") -> float:
    """The daemon's resident memory in MiB: by default its peak."""
    lines = Path(f"/proc/{status(root)['pid']}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(kind)) / 1024
