"""The only module that imports a FUSE binding, or picks an errno for a failure of the source.

fusepy (libfuse 2) and mfusepy (libfuse 3) describe libfuse's structures and its table of callbacks. We fill in that
table ourselves, without their `FUSE` class: that halves the Python steps of a request, and keeps paths that are not
UTF-8 intact. Callbacks that we leave out never reach Python, and the kernel soon stops sending them.
"""

import contextlib
import ctypes
import errno
import functools
import importlib
import logging
import os
import stat
import struct
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar

from chunkfs.core.errors import AccessDeniedError, ChunkfsError, SourceChangedError, out_of_memory, printable
from chunkfs.engine.request_threads import MOST_THREADS, RequestThreads
from chunkfs.layouts.entries import FileEntry
from chunkfs.mount.fuse.files import BYPASS_PAGES, Add, Listings, LookAgainError, OpenFiles
from chunkfs.mount.fuse.session import Pruner, Refusal, Session
from chunkfs.mount.table import STATUS_FILE, mount_at
from chunkfs.tree import PathTree

log = logging.getLogger(__name__)

# With the owner's write bit, or `cp -r` would make a copy that cannot be deleted. The kernel refuses writes anyway.
_FILE, FOLDER = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755
_ENCODING = sys.getfilesystemencoding()
_BLOCK_BYTES = 4096
_READ_AHEAD_KIB = 1024
STATUS_PATH = os.fsencode(f"/{STATUS_FILE}")
_STATUS_SIZE = 16 << 10
_STATUS_HANDLE = 0

# The callbacks for each file take their pointers as plain numbers, since ctypes is slow to make an object of each.
MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")
HANDLE = struct.Struct("=Q")


def load_binding(session: Session) -> Any:
    os.environ["FUSE_LIBRARY_PATH"] = session.library_name
    return importlib.import_module("mfusepy" if session.version == 3 else "fuse")


class Filesystem:
    """The callbacks. Each returns 0, a byte count or a negated errno."""

    is_writable = False
    # With their arguments, where those differ from the binding's.
    CALLBACKS: ClassVar[dict[str, tuple[Any, ...] | None]] = {
        "getattr": (c_char_p, c_void_p, c_void_p),  # libfuse 2 passes the first two
        "fgetattr": (c_char_p, c_void_p, c_void_p),  # only libfuse 2 has it
        "open": (c_char_p, c_void_p),
        "read": (c_void_p, c_void_p, c_size_t, c_int64, c_void_p),
        "release": (c_void_p, c_void_p),
        "statfs": None,
    }

    def __init__(self, tree: PathTree, binding: Any, pruner: Pruner, status: Callable[[], bytes]) -> None:
        self.engine, self.binding = tree.engine, binding
        self._handle_offset: int = binding.fuse_file_info.fh.offset
        self._stat = functools.lru_cache(256)(functools.partial(_stat, binding.c_stat))  # neighbours are mostly alike
        self._tree = tree
        self._files = OpenFiles(tree)
        self._listings = Listings(tree.children, lambda path: tree.folder(path).is_vast)
        self._pruner = pruner
        self._status = status

    def has_one_reader(self) -> bool:
        """Never with an overlay, whose files are opened and written without `OpenFiles` knowing."""
        return not self.is_writable and self._files.has_one_reader()

    def getattr(self, path: bytes, result: int, info: int | None = None) -> int:
        try:
            entry = None if path == STATUS_PATH else self._files.stat(path)
        except Exception as error:
            return self._fail(error)
        if isinstance(entry, FileEntry):
            mode, size, mtime = _FILE, entry.size, entry.mtime
        elif entry is not None:
            mode, size, mtime = FOLDER, 0, entry.mtime
        elif path == STATUS_PATH:
            mode, size, mtime = _FILE, _STATUS_SIZE, 0.0
        else:
            return -errno.ESTALE if info else -errno.ENOENT
        self._pruner.count(path, mode == FOLDER)
        found = self._stat(mode, size, mtime)
        MEMORY[result : result + len(found)] = found
        return 0

    def open(self, path: bytes, info: int) -> int:
        try:
            handle, flag = (_STATUS_HANDLE, BYPASS_PAGES) if path == STATUS_PATH else self._files.open(path)
        except LookAgainError:
            return -errno.ESTALE  # the kernel then looks the path up again by itself, once
        except Exception as error:
            return self._fail(error)
        HANDLE.pack_into(MEMORY, info + self._handle_offset, handle)
        if flag:
            setattr(self.binding.fuse_file_info.from_address(info), flag, 1)
        return 0

    def read(self, path: object, buffer: int, size: int, offset: int, info: int) -> int:
        (handle,) = HANDLE.unpack_from(MEMORY, info + self._handle_offset)
        reply, done = MEMORY[buffer : buffer + size], 0
        try:
            if handle == _STATUS_HANDLE:
                pieces: Any = [self._status().ljust(_STATUS_SIZE)[offset : offset + size]]
            else:
                pieces = self._files.read(handle, offset, size)
            for piece in pieces:
                start, done = done, done + len(piece)
                reply[start:done] = piece
        except Exception as error:
            return self._fail(error)
        return done

    def release(self, path: object, info: int) -> int:
        (handle,) = HANDLE.unpack_from(MEMORY, info + self._handle_offset)
        if handle != _STATUS_HANDLE:
            self._files.release(handle)
        return 0

    def readdir(self, path: bytes, offset: int, add: Add) -> int:
        try:
            self._listings.fill(os.fsdecode(path[1:]), offset, add)
        except (FileNotFoundError, NotADirectoryError):
            return -errno.ESTALE
        except MemoryError:
            return -errno.ENOMEM
        except Exception as error:
            return self._fail(error)
        return 0

    def statfs(self, path: bytes, result: Any) -> int:
        """A disk that is full of the decoded voxels, so that `df` tells what a raw copy would take."""
        found = result[0]
        found.f_bsize = found.f_frsize = _BLOCK_BYTES
        found.f_blocks, found.f_namemax = max(1, -(-self._tree.decoded_bytes // _BLOCK_BYTES)), 255
        return 0

    def _fail(self, error: Exception) -> int:
        """Never ENOENT: readers take that for an empty chunk."""
        if isinstance(error, MemoryError):
            error = ChunkfsError(out_of_memory(error))
        elif not isinstance(error, ChunkfsError):
            log.error("internal error; please report it", exc_info=error)
            error = ChunkfsError(repr(error))
        self._tree.report(error)
        if isinstance(error, AccessDeniedError):
            return -errno.EACCES
        return -errno.ESTALE if isinstance(error, SourceChangedError) else -errno.EIO


def _stat(structure: Callable[[], Any], mode: int, size: int, mtime: float) -> bytes:
    found = structure()
    found.st_mode, found.st_size, found.st_blocks = mode, size, (size + 511) >> 9
    found.st_nlink = 1  # for a folder: "do not guess the number of subfolders from this"
    found.st_uid, found.st_gid = os.getuid(), os.getgid()
    found.st_atimespec = found.st_mtimespec = found.st_ctimespec = (int(mtime // 1), int(mtime % 1 * 1e9))
    return bytes(found)


def serve(
    filesystem: Filesystem,
    session: Session,
    mountpoint: str,
    name: str,
    ttl: float,
    options: list[str],
    on_ready: Callable[[], None],
) -> Refusal | None:
    """Mount, and answer requests until unmounted. If libfuse refuses, it says why on standard error."""
    version, binding = session.version, filesystem.binding
    kinds = {None: binding.c_stat(), False: binding.c_stat(st_mode=_FILE), True: binding.c_stat(st_mode=FOLDER)}
    flags = (0,) if version == 3 else ()

    def readdir(path: bytes, buffer: Any, fill: Any, offset: int, *unused: Any) -> int:
        def add(name: str, is_folder: bool | None, following: int) -> bool:
            return not fill(buffer, name.encode(_ENCODING, "surrogateescape"), kinds[is_folder], following, *flags)

        return filesystem.readdir(path, offset, add)

    def init(connection: Any, *config: Any) -> None:
        if version == 3:
            connection[0].max_background = connection[0].congestion_threshold = MOST_THREADS
            for option in options:  # libfuse 3 refuses every request unless it is told this one twice
                if option.startswith("max_read="):
                    connection[0].max_read = int(option.partition("=")[2])

    callbacks: dict[str, Callable[..., Any]] = {"fgetattr": filesystem.getattr, "readdir": readdir, "init": init}
    callbacks |= {each: getattr(filesystem, each) for each in filesystem.CALLBACKS if each not in callbacks}
    first_loop = None if filesystem.is_writable else session.answer_all  # in which `opcode` is unknown
    threads = RequestThreads(session, filesystem.engine, first_loop, filesystem.has_one_reader)
    operations = binding.fuse_operations()
    for operation, prototype, *_ in operations._fields_:
        if operation in callbacks:
            # After an exception, ctypes would return an arbitrary number, which could pass for success.
            callback = init if operation == "init" else threads.answering(callbacks[operation], -errno.EIO)
            arguments = (filesystem.CALLBACKS.get(operation) or prototype._argtypes_)[: len(prototype._argtypes_)]
            ours = ctypes.CFUNCTYPE(prototype._restype_, *arguments)
            setattr(operations, operation, ctypes.cast(ours(callback), prototype))

    label = printable(name)[:255].replace("\\", "\\\\").replace(",", "\\,")  # one option, whatever the source's name
    options = [
        "rw" if filesystem.is_writable else "ro",
        "nosuid",
        "nodev",
        "subtype=chunkfs",
        f"fsname={label}",
        *options,
    ]
    options += [f"{kind}_timeout={ttl:f}" for kind in ("attr", "entry", "negative")]
    if version == 2:  # by default the kernel has 12 reads in flight, and a few stalled ones would use those up
        options += [f"max_background={MOST_THREADS}", f"congestion_threshold={MOST_THREADS}"]
    if filesystem.is_writable and not {"allow_other", "allow_root"}.isdisjoint(options):
        options.append("default_permissions")  # or others could write with our rights
    if (refusal := session.mount(mountpoint, options, operations)) is None and session.shake_hands():
        if version == 3:  # libfuse 2 takes no larger requests
            _widen_read_ahead(mountpoint)
        on_ready()
        threads.run()
    return refusal


def _widen_read_ahead(mountpoint: str) -> None:
    """The kernel asks for a file in pieces of 128 KiB, each a round trip. Only root can raise that."""
    with contextlib.suppress(OSError):
        if (mount := mount_at(mountpoint)) is not None and mount.is_ours:
            with open(f"/sys/class/bdi/{mount.device}/read_ahead_kb", "w") as setting:
                setting.write(str(_READ_AHEAD_KIB))
