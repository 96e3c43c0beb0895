"""Finding out whether, and with which libfuse, this machine can mount."""

import ctypes
import os
import shutil
import sys

from chunkfs.errors import FuseUnavailableError

DEVICE = "/dev/fuse"
WITHOUT_FUSE = "`chunkfs serve`, `export` and the Python API work without FUSE"

_LIBRARIES = {3: ("libfuse3.so.4", "libfuse3.so.3"), 2: ("libfuse.so.2",)}
_HELPERS = {3: "fusermount3", 2: "fusermount"}
_INSTALL = {
    3: "`sudo apt-get install fuse3` or `sudo dnf install fuse3 fuse3-libs`",
    2: "`sudo apt-get install libfuse2 fuse3` or `sudo dnf install fuse fuse-libs`",
}


def find(wanted: int | None) -> tuple[int, str]:
    """The major version to use and its library, or an error with the remedy."""
    if sys.platform != "linux":
        raise FuseUnavailableError(f"mounting needs Linux; {WITHOUT_FUSE}")
    problems = []
    for version in [wanted] if wanted else [3, 2]:
        library = _library(version)
        if library is None:
            problems.append(f"libfuse {version} is not installed")
        elif os.geteuid() != 0 and shutil.which(_HELPERS[version]) is None:
            problems.append(f"{_HELPERS[version]} is not installed")
        else:
            _check_device()
            return version, library
    raise FuseUnavailableError(f"{' and '.join(problems)}; run {_INSTALL[wanted or 3]}. {WITHOUT_FUSE}")


def unmount_command(mountpoint: str, lazy: bool) -> list[str]:
    helper = next(filter(None, map(shutil.which, _HELPERS.values())), None)
    if helper is None:
        return ["umount", *(["-l"] if lazy else []), mountpoint]
    return [helper, "-uz" if lazy else "-u", mountpoint]


def _library(version: int) -> str | None:
    # Both bindings take a library in an unusual place from this variable.
    chosen = os.environ.get("FUSE_LIBRARY_PATH")
    for name in [chosen] if chosen else _LIBRARIES[version]:
        try:
            if ctypes.CDLL(name).fuse_version() // 10 in ((3, *range(30, 40)) if version == 3 else (2,)):
                return name
        except (OSError, AttributeError):
            continue
    return None


def _check_device() -> None:
    if not os.path.exists(DEVICE):
        remedy = "run `sudo modprobe fuse`, or start the container with `--device /dev/fuse --cap-add SYS_ADMIN`"
        raise FuseUnavailableError(f"{DEVICE} does not exist; {remedy}. {WITHOUT_FUSE}")
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        raise FuseUnavailableError(f"you may not open {DEVICE}; ask for `sudo chmod 666 {DEVICE}`. {WITHOUT_FUSE}")
