"""libfuse without its pool of threads, so that `RequestThreads` can decide how many answer."""

import contextlib
import ctypes
import errno
import os
import select
import struct
import subprocess
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import Enum, auto
from functools import partial
from typing import Any, ClassVar

from chunkfs.core.scheduler import start_thread
from chunkfs.engine.request_threads import client

_ROOT_NODE = 1
_RETURN_POINTERS = ("fuse_new", "fuse_new_31", "fuse_get_session", "fuse_read_cmd", "fuse_get_context")

FIRST_TO_SAY_STALE = 311  # libfuse 3.11; see `ReplacedFiles`

# In the reply to the kernel's first request: where its flags lie, and FUSE_PARALLEL_DIROPS.
_FLAGS_AT, _PARALLEL_LOOKUPS = 28, 1 << 18

LOOKUPS_BETWEEN_PRUNES = 200_000  # some 40 MB of nodes


class Refusal(Enum):
    """Why libfuse did not mount."""

    OF_AN_OPTION = auto()
    BY_THE_SYSTEM = auto()


class _Arguments(ctypes.Structure):
    _fields_ = (("count", c_int), ("values", ctypes.POINTER(c_char_p)), ("is_allocated", c_int))


class _Request(ctypes.Structure):
    """The start of libfuse's `fuse_req`. It is private, but the releases in which we use it no longer change."""

    _fields_ = (("session", c_void_p), ("number", c_uint64))


class _Context(ctypes.Structure):
    _fields_ = (
        *(("fuse", c_void_p), ("uid", c_uint), ("gid", c_uint), ("pid", c_int), ("data", c_void_p), ("umask", c_uint)),
        ("request", ctypes.POINTER(_Request)),  # libfuse's own, behind the public members
    )


class _Header(ctypes.Structure):
    """Of a request from the kernel."""

    _fields_ = (("length", c_uint), ("opcode", c_uint), ("number", c_uint64))


class ReplacedFiles(threading.local):
    """Keeps libfuse 3.2 to 3.10 from calling a chunk absent, which means zeros, as a rename replaces it.

    A request may come for a file that has just lost its name. Those releases then reply ENOENT without asking us.
    Later ones reply ESTALE, on which the kernel looks the path up again.

    So such a request is given a number that the kernel does not know, which makes it ignore the reply. If libfuse
    does ask us, the true number is put back in time. Otherwise we reply ourselves.
    """

    _UNKNOWN = 1 << 62
    # By opcode: getattr, setattr, readlink, link and open. And access, which has no callback.
    _ERRORS: ClassVar = dict.fromkeys((3, 4, 5, 13, 14), errno.ESTALE) | {34: errno.ENOSYS}
    _REPLY = struct.Struct("=IiQ")

    _withheld: int | None = None

    def __init__(self, context: Callable[[], _Context]) -> None:
        self._context = context

    def answer(self, header: _Header, process: Callable[[], object], device: int) -> None:
        if (error := self._ERRORS.get(header.opcode)) is not None:
            self._withheld, header.number = header.number, header.number ^ self._UNKNOWN
        process()
        if error is not None and (number := self._withheld) is not None:
            self._withheld = None
            with contextlib.suppress(OSError):  # the kernel no longer waits for it
                os.write(device, self._REPLY.pack(self._REPLY.size, -error, number))

    def let_libfuse_reply(self) -> None:
        """Every callback calls this first."""
        if (
            self._withheld is not None
            and (request := self._context().request[0]).number ^ self._UNKNOWN == self._withheld
        ):
            request.number, self._withheld = self._withheld, None


class Session:
    """It is never torn down, since a thread may be stuck in a request: the process exits instead."""

    descriptor: int  # readable while a request is waiting

    def __init__(self, version: int, library: str) -> None:
        self.version = version
        self.library_name = library
        self._library = ctypes.CDLL(library)
        self._current = threading.local()
        self._replaced: ReplacedFiles | None = None
        for name in _RETURN_POINTERS:
            if hasattr(self._library, name):
                getattr(self._library, name).restype = c_void_p
        if version == 2:
            self._library.fuse_mount.restype = c_void_p

    def mount(self, mountpoint: str, options: Sequence[str], callbacks: ctypes.Structure) -> Refusal | None:
        """If it fails, libfuse says why on standard error."""
        library, path = self._library, os.fsencode(mountpoint)
        self._callbacks = callbacks  # threads may call them until the process exits
        operations = byref(callbacks), c_size_t(ctypes.sizeof(callbacks)), None
        arguments = byref(_Arguments(3, (c_char_p * 4)(b"chunkfs", b"-o", os.fsencode(",".join(options))), 0))
        if self.version == 2:  # it mounts first, and reads its own options afterwards
            self._channel = c_void_p(library.fuse_mount(path, arguments))
            if not self._channel:
                return Refusal.BY_THE_SYSTEM
            self._fuse = c_void_p(_fuse_new_of_libfuse_2(library)(self._channel, arguments, *operations))
            if not self._fuse:
                library.fuse_unmount(path, self._channel)
                return Refusal.OF_AN_OPTION
            self._session = c_void_p(library.fuse_get_session(self._fuse))
            self.descriptor = library.fuse_chan_fd(self._channel)
            return None
        new = getattr(library, "fuse_new_31", None) or library.fuse_new  # one function, which releases name differently
        self._fuse = c_void_p(new(arguments, *operations))
        if not self._fuse:
            return Refusal.OF_AN_OPTION
        if library.fuse_mount(self._fuse, path):
            return Refusal.BY_THE_SYSTEM
        self._channel = self._session = c_void_p(library.fuse_get_session(self._fuse))
        self.descriptor = library.fuse_session_fd(self._channel)
        return None

    def shake_hands(self) -> bool:
        """Answer the kernel's first request, before any other thread uses the session. False if it has ended.

        Unless told otherwise, the kernel looks up one name at a time in each folder, so that readers would wait for
        a server in turns. Only the newest libfuse can tell it, so we catch libfuse's reply in a pipe and add the flag.
        """
        if (answer := self.receiver()()) is None:
            return False
        device, (outlet, inlet) = os.dup(self.descriptor), os.pipe()
        os.dup2(inlet, self.descriptor, inheritable=False)
        answer()
        os.dup2(device, self.descriptor, inheritable=False)
        os.close(device)
        os.close(inlet)
        with open(outlet, "rb") as pipe:
            reply = bytearray(pipe.read())
        if len(reply) > _FLAGS_AT:  # a refusal has no flags
            c_uint.from_buffer(reply, _FLAGS_AT).value |= _PARALLEL_LOOKUPS
        try:
            os.write(self.descriptor, reply)
        except OSError:  # unmounted just now
            return False
        return len(reply) > _FLAGS_AT

    def answer_all(self) -> None:
        """libfuse's own loop, which saves two calls from Python for each request but cannot be paused."""
        self._library.fuse_session_loop(self._session)

    def receiver(self) -> Callable[[], Callable[[], object] | None]:
        """See `Requests`. They end when the filesystem is unmounted."""
        library, channel = self._library, self._channel
        client.is_gone, client.bind = lambda: _is_gone(self._caller()), lambda: partial(_is_gone, self._caller())
        buffer = (c_void_p * 16)()  # room for a `fuse_buf` of any release, which libfuse fills in

        def receive_2() -> Callable[[], object] | None:
            while not (request := library.fuse_read_cmd(self._fuse)):
                if library.fuse_exited(self._fuse):
                    return None
            return partial(library.fuse_process_cmd, self._fuse, c_void_p(request))

        if self.version == 2:
            return receive_2
        self._current.request = c_void_p.from_buffer(buffer, 2 * ctypes.sizeof(c_void_p))  # its member `mem`
        wait, process = library.fuse_session_receive_buf, partial(library.fuse_session_process_buf, channel, buffer)
        replaced = self._replaced
        answer = process if replaced is None else lambda: replaced.answer(self._header(), process, self.descriptor)

        def receive_3() -> Callable[[], object] | None:
            while (received := wait(channel, buffer)) == -errno.EINTR:
                pass
            return answer if received > 0 else None

        return receive_3

    def are_queued(self, wait: bool) -> bool | None:
        """Whether a request is waiting for a thread. None once unmounted."""
        device = select.poll()
        device.register(self.descriptor, select.POLLIN)
        events = sum(event for _, event in device.poll(None if wait else 0))
        return None if events & ~select.POLLIN else bool(events)

    def _caller(self) -> int:
        """The process whose request this thread is answering."""
        return int(self._context().pid)

    def _context(self) -> _Context:
        return _Context.from_address(self._library.fuse_get_context())

    def _header(self) -> _Header:
        return _Header.from_address(self._current.request.value)

    def guard_replaced_files(self) -> ReplacedFiles | None:
        """Call it before any `receiver`. None if libfuse does that by itself. Only in libfuse 3."""
        if self._library.fuse_version() < FIRST_TO_SAY_STALE:
            self._replaced = ReplacedFiles(self._context)
        return self._replaced

    def opcode(self) -> int:
        """The kernel's number for the kind of request that this thread has from its `receiver`. Only in libfuse 3."""
        return int(self._header().opcode)

    def invalidate_file(self, path: bytes) -> None:
        """Have the kernel forget a file's size and pages. Only in libfuse 3."""
        self._library.fuse_invalidate_path(self._fuse, path)

    def invalidate(self, name: bytes) -> None:
        """Have the kernel forget a top-level name, and all below it that is not in use."""
        self._library.fuse_lowlevel_notify_inval_entry(self._channel, c_uint64(_ROOT_NODE), name, c_size_t(len(name)))


def _fuse_new_of_libfuse_2(library: ctypes.CDLL) -> Any:
    """By its name alone, glibc finds an ancient function that takes other arguments."""
    if (find := getattr(ctypes.CDLL(None), "dlvsym", None)) is None:
        return library.fuse_new
    find.restype = c_void_p
    return ctypes.CFUNCTYPE(c_void_p)(find(c_void_p(library._handle), b"fuse_new", b"FUSE_2.6"))


def _is_gone(pid: int) -> bool:
    """The kernel does not take back a read when its process ends."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] == b"Z"
    except OSError:  # unless we merely cannot see it, as in another namespace or with hidepid
        return pid > 0 and not _exists(pid)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


class Pruner:
    """Bounds libfuse's table of paths.

    libfuse keeps a node for each path that the kernel remembers, and the kernel forgets only when the whole machine
    runs short of memory. So after many look-ups we ask it to drop all that is not in use.
    """

    def __init__(self, mountpoint: str, session: Session) -> None:
        self._mountpoint = os.fsencode(mountpoint)
        self._session = session
        self._lookups = 0
        self._top_level: dict[bytes, bool] = {}  # path: whether it is a folder

    def count(self, path: bytes, is_folder: bool) -> None:
        """A look-up has found `path`."""
        if path.rfind(b"/") == 0 and path != b"/":
            self._top_level[path] = is_folder
        self._lookups += 1
        if self._lookups >= LOOKUPS_BETWEEN_PRUNES:
            paths, self._top_level, self._lookups = self._top_level, {}, 0
            # Not in this thread: the kernel would wait for the very request that we are answering. If no other can
            # start, the next prune makes up for it.
            start_thread(partial(self._prune, paths.copy()), "prune")

    def _prune(self, paths: dict[bytes, bool]) -> None:
        for path in paths:
            self._session.invalidate(path[1:])
        # Until it is looked up again, a folder that someone stands in counts as deleted. Another process must do
        # that: a daemon that is killed while it waits for its own answer never exits.
        folders = b"\0".join(self._mountpoint + path for path, is_folder in paths.items() if is_folder)
        with contextlib.suppress(OSError):
            subprocess.run(["xargs", "-0", "ls", "-d"], input=folders, capture_output=True)
