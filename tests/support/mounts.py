"""Real mounts, made as a user makes them. They fail, never skip, where FUSE is missing."""

import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from chunkfs.mount.table import mount_at

CHUNKFS = str(Path(sys.executable).with_name("chunkfs"))


def chunkfs_command(*arguments, check=True, **keywords):
    """Run the installed command and capture its output."""
    keywords = {"text": True, "errors": "surrogateescape", "timeout": 60, **keywords}
    if not keywords["text"]:
        del keywords["errors"]
    done = subprocess.run([CHUNKFS, *map(str, arguments)], capture_output=True, **keywords)
    assert not check or done.returncode == 0, done.stderr
    return done


def status_of(mountpoint):
    (status,) = json.loads(chunkfs_command("status", mountpoint, "--json").stdout)
    return status


@pytest.fixture
def mount(tmp_path_factory):
    """`mount(source, *flags)` gives the mount point. The log is the file `log` beside it."""
    mountpoints = []

    def mount(source, *flags, at=None):
        folder = tmp_path_factory.mktemp("mount")
        mountpoints.append(at or folder / "tree.n5")
        chunkfs_command("mount", source, mountpoints[-1], "--log-file", folder / "log", *flags)
        return mountpoints[-1]

    yield mount
    for mountpoint in reversed(mountpoints):
        chunkfs_command("unmount", "--lazy", mountpoint, check=False)
        assert not is_mounted(mountpoint)


def eventually(condition, seconds=20):
    """Wait for something that happens in another process. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def is_mounted(path):
    """Also true of a dead mount, unlike `os.path.ismount`."""
    return mount_at(str(path)) is not None


def has_exited(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def errno_of_reading(path):
    with pytest.raises(OSError) as caught:  # noqa: PT011
        path.read_bytes()
    return caught.value.errno
