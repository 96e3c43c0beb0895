"""The only module that imports a FUSE binding or picks an errno.

fusepy (libfuse 2) and mfusepy (libfuse 3) each have a `FUSE` class that converts between C and an `Operations`
object. We replace its few conversion methods instead: that halves the Python steps of a request, and keeps paths
that are not UTF-8 intact. Callbacks that we leave out never reach Python, and the kernel soon stops sending them.
"""

import ctypes
import errno
import importlib
import logging
import os
import stat
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from chunkfs.errors import AccessDeniedError, ChunkfsError, SourceChangedError, printable
from chunkfs.mount.files import LookAgainError, OpenFiles, Pages
from chunkfs.mount.pruning import Pruner
from chunkfs.mount.status import STATUS_FILE
from chunkfs.view.entries import FileEntry
from chunkfs.view.tree import Tree

log = logging.getLogger(__name__)

_FILE, _FOLDER = stat.S_IFREG | 0o444, stat.S_IFDIR | 0o555
_STATUS_PATH = os.fsencode(f"/{STATUS_FILE}")
_STATUS_SIZE = 16 << 10
_STATUS_HANDLE = 0
_Window = ctypes.c_ubyte * (1 << 30)  # laid over a reply buffer of any size

# A request that waits for a slow source holds a thread and a slot, and the defaults (10 and 12) soon run out.
_MOST_REQUESTS = 128


class Filesystem:
    """The callbacks. Each returns 0, a byte count or a negated errno, and never raises."""

    def __init__(self, tree: Tree, pruner: Pruner, status: Callable[[], bytes], on_ready: Callable[[], None]) -> None:
        self._tree = tree
        self._files = OpenFiles(tree)
        self._pruner = pruner
        self._status = status
        self._on_ready = on_ready
        self._owner = os.getuid(), os.getgid()
        self._thread = threading.local()
        self._kept_threads = 0

    def getattr(self, path: bytes, result: Any, info: Any = None) -> int:
        self._keep_thread()
        try:
            entry = self._files.stat(os.fsdecode(path)[1:])
        except Exception as error:
            return self._fail(error)
        if isinstance(entry, FileEntry):
            mode, size, mtime = _FILE, entry.size, entry.mtime
        elif entry is not None:
            mode, size, mtime = _FOLDER, 0, entry.mtime
        elif path == _STATUS_PATH:
            mode, size, mtime = _FILE, _STATUS_SIZE, 0.0
        else:
            return -errno.ESTALE if info else -errno.ENOENT
        self._pruner.count(path, mode == _FOLDER)
        found = result[0]
        found.st_mode, found.st_size, found.st_blocks = mode, size, (size + 511) >> 9
        found.st_nlink = 1  # for a folder: "do not guess the number of subfolders from this"
        found.st_uid, found.st_gid = self._owner
        found.st_atimespec = found.st_mtimespec = found.st_ctimespec = (int(mtime // 1), int(mtime % 1 * 1e9))
        return 0

    def open(self, path: bytes, info: Any) -> int:
        flags = info[0]
        if path == _STATUS_PATH:
            flags.fh, flags.direct_io = _STATUS_HANDLE, 1
            return 0
        try:
            flags.fh, pages = self._files.open(os.fsdecode(path)[1:])
        except LookAgainError:
            return -errno.ESTALE  # the kernel does so by itself, once
        except Exception as error:
            return self._fail(error)
        if pages is Pages.BYPASS:
            flags.direct_io = 1
        elif pages is Pages.KEEP:
            flags.keep_cache = 1
        return 0

    def read(self, path: bytes | None, buffer: Any, size: int, offset: int, info: Any) -> int:
        self._keep_thread()
        handle, done = info[0].fh, 0
        try:
            if handle == _STATUS_HANDLE:
                pieces: Any = [self._status().ljust(_STATUS_SIZE)[offset : offset + size]]
            else:
                pieces = self._files.read(handle, offset, size)
            reply = memoryview(_Window.from_address(ctypes.addressof(buffer.contents))).cast("B")[:size]
            for piece in pieces:
                reply[done : done + len(piece)] = piece
                done += len(piece)
        except Exception as error:
            return self._fail(error)
        return done

    def release(self, path: bytes | None, info: Any) -> int:
        if (handle := info[0].fh) != _STATUS_HANDLE:
            self._files.release(handle)
        return 0

    def readdir(self, path: bytes, add: Callable[[bytes, int], int]) -> int:
        try:
            add(b".", _FOLDER)
            add(b"..", _FOLDER)
            for name, is_folder in self._tree.children(os.fsdecode(path)):
                if add(os.fsencode(name), 0 if is_folder is None else _FOLDER if is_folder else _FILE):
                    return -errno.ENOMEM
        except (FileNotFoundError, NotADirectoryError):
            return -errno.ESTALE
        except Exception as error:
            return self._fail(error)
        return 0

    def init(self) -> None:
        self._on_ready()

    def _fail(self, error: Exception) -> int:
        """Never ENOENT: readers take that for an empty chunk."""
        if not isinstance(error, ChunkfsError):
            log.error("internal error; please report it", exc_info=error)
            error = ChunkfsError(repr(error))
        self._tree.report(error)
        if isinstance(error, AccessDeniedError):
            return -errno.EACCES
        return -errno.ESTALE if isinstance(error, SourceChangedError) else -errno.EIO

    def _keep_thread(self) -> None:
        """Stop Python from building and tearing down its state for libfuse's thread on every request."""
        # The state outlives a thread that libfuse ends, so only so many are kept.
        if not self._thread.__dict__ and self._kept_threads < 4 * _MOST_REQUESTS:
            self._thread.is_kept = True
            self._kept_threads += 1
            ctypes.pythonapi.PyGILState_Ensure()


def serve(
    filesystem: Filesystem, mountpoint: str, libfuse: tuple[int, str], name: str, ttl: float, options: list[str]
) -> None:
    """Mount, and answer requests until unmounted. Raises RuntimeError if libfuse fails, which says why on stderr."""
    version, os.environ["FUSE_LIBRARY_PATH"] = libfuse
    binding = importlib.import_module("mfusepy" if version == 3 else "fuse")

    def readdir(path: bytes, buffer: Any, fill: Any, *unused: Any) -> int:
        def add(name: bytes, mode: int) -> int:
            kind.st_mode = mode
            return int(fill(buffer, name, kind, *(0, 0)[: version - 1]))

        kind = binding.c_stat()
        return filesystem.readdir(path, add)

    def init(connection: Any, *config: Any) -> None:
        if version == 3:
            connection[0].max_background = connection[0].congestion_threshold = _MOST_REQUESTS
        filesystem.init()

    suffix = "_fuse_3" if version == 3 else ""
    callbacks: dict[str, Callable[..., int | None]] = {
        f"getattr{suffix}": filesystem.getattr,
        "fgetattr": filesystem.getattr,
        "open": filesystem.open,
        "read": filesystem.read,
        "release": filesystem.release,
        f"readdir{suffix}": readdir,
        f"init{suffix}": init,
    }
    driver = type("Driver", (binding.FUSE,), {name: staticmethod(call) for name, call in callbacks.items()})
    wanted = SimpleNamespace(use_ns=True, getattr=True, open=True, read=True, release=True, readdir=True, init=True)

    options = ["ro", "nosuid", "nodev", "subtype=chunkfs", *options]
    options += [f"{kind}_timeout={ttl:f}" for kind in ("attr", "entry", "negative")]
    if version == 2:
        options += [f"max_background={_MOST_REQUESTS}", f"congestion_threshold={_MOST_REQUESTS}"]
    else:
        options += [f"max_idle_threads={_MOST_REQUESTS}"]
        options += [f"max_threads={_MOST_REQUESTS}"] if binding.fuse_version_minor >= 12 else []
    label = printable(name)[:255].replace("\\", "\\\\").replace(",", "\\,")  # one option, whatever the source's name
    given = {_raw(",".join(options)): True}  # as one keyword, so that none can be taken for the binding's own
    driver(wanted, _raw(mountpoint), encoding="latin-1", foreground=True, fsname=_raw(label), **given)


def _raw(text: str) -> str:
    """The bindings encode strictly. Through Latin-1, any bytes pass unchanged."""
    return os.fsencode(text).decode("latin-1")
