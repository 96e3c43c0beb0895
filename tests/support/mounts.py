"""Real mounts, made as a user makes them. They fail, never skip, where FUSE is missing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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
        assert not os.path.ismount(mountpoint)
