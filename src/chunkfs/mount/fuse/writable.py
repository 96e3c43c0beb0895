"""The callbacks of a mount with an overlay. What the changes do not hold is left to the read-only ones.

Locks never reach us: the kernel keeps them among the programs of this machine, which are all that see the mount.
"""

import ctypes
import errno
import functools
import os
import re
import stat
from collections.abc import Callable
from ctypes import c_char_p, c_int64, c_size_t, c_void_p
from typing import Any, ClassVar, Concatenate, ParamSpec
from weakref import WeakValueDictionary, finalize

from chunkfs.mount.fuse.adapter import FOLDER, HANDLE, MEMORY, STATUS_PATH, Filesystem
from chunkfs.mount.fuse.files import Listings
from chunkfs.mount.fuse.session import Pruner, Session
from chunkfs.mount.overlay.merged import Overlay
from chunkfs.mount.overlay.upkeep import Upkeep

P = ParamSpec("P")

_DESCRIPTOR = 1 << 62  # a handle with this bit is a descriptor of a file among the changes
_PASSED_FLAGS = os.O_ACCMODE | os.O_TRUNC | os.O_SYNC  # not O_APPEND: the kernel says where to write
_UNLINK, _RENAME, _RENAME2 = 10, 12, 45  # the kernel's opcodes
_RENAME_NOREPLACE = 1  # the kernel has already checked it
_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_ASIDE = re.compile(rb"/\.fuse_hidden([0-9a-f]{16})$")

_libc = ctypes.CDLL(None, use_errno=True)


class _Aside:
    """A file that is open but has lost its name. One among the changes has a `place` for as long as this lives."""

    def __init__(self, path: bytes, place: str | None) -> None:
        self.path = path
        self.place: str | None = None
        if place is not None:
            descriptor = os.open(place, os.O_PATH)
            self.place = f"/proc/self/fd/{descriptor}"
            finalize(self, os.close, descriptor)


def _answer(
    method: Callable[Concatenate["WritableFilesystem", P], int | None],
) -> Callable[Concatenate["WritableFilesystem", P], int]:
    """Passes on what the overlay's disk says, such as that it is full."""

    @functools.wraps(method)
    def answer(self: "WritableFilesystem", /, *arguments: P.args, **keywords: P.kwargs) -> int:
        if self._replaced is not None:
            self._replaced.let_libfuse_reply()
        try:
            return method(self, *arguments, **keywords) or 0
        except OSError as error:
            return -(error.errno or errno.EIO)
        except Exception as error:
            return self._fail(error)

    return answer


class WritableFilesystem(Filesystem):
    is_writable = True
    CALLBACKS: ClassVar = Filesystem.CALLBACKS | {
        "read": (c_char_p, c_void_p, c_size_t, c_int64, c_void_p),
        "write": (c_char_p, c_void_p, c_size_t, c_int64, c_void_p),
        "create": (c_char_p, ctypes.c_uint, c_void_p),
        "release": (c_char_p, c_void_p),
        "flush": (c_char_p, c_void_p),
        "fsync": (c_void_p, ctypes.c_int, c_void_p),
        "fsyncdir": (c_char_p, ctypes.c_int, c_void_p),
        "truncate": (c_char_p, c_int64, c_void_p),
        "readlink": (c_char_p, c_void_p, c_size_t),
        "utimens": (c_char_p, c_void_p, c_void_p),
        **dict.fromkeys(("mkdir", "rmdir", "unlink", "rename", "link", "symlink", "chmod", "chown")),
    }

    def __init__(
        self,
        overlay: Overlay,
        session: Session,
        binding: Any,
        pruner: Pruner,
        status: Callable[[], bytes],
    ) -> None:
        super().__init__(overlay.tree, binding, pruner, status)
        self._overlay, self._upkeep, self._session = overlay, Upkeep(overlay), session
        self._replaced = session.guard_replaced_files()
        self._listings = Listings(overlay.children, overlay.is_vast)
        self._written: set[int] = set()  # descriptors, since they were last flushed
        self._aside: WeakValueDictionary[bytes, _Aside] = WeakValueDictionary()
        # What keeps each of those: its hidden name, and any handle that was opened under that name.
        self._keeping: dict[bytes | int, _Aside] = {}

    @_answer
    def getattr(self, path: bytes | None, result: int, info: int | None = None) -> int:
        if (descriptor := self._descriptor(info)) is not None:
            return self._report(os.fstat(descriptor), result)
        if path is None:
            return -errno.ESTALE
        if aside := self._set_aside(path):
            return self._report(os.stat(aside.place), result) if aside.place else super().getattr(aside.path, result)
        if _ASIDE.search(path):  # either libfuse is looking for a free name, or the kernel must look the file up again
            return -errno.ENOENT if self._session.opcode() in (_UNLINK, _RENAME, _RENAME2) else -errno.ESTALE
        if found := self._overlay.changed(_text(path)):
            self._pruner.count(path, stat.S_ISDIR(found.st_mode))
            return self._report(found, result, FOLDER if path == b"/" else found.st_mode)
        return super().getattr(path, result, info) if self._overlay.shows_tree(_text(path)) else -errno.ENOENT

    @_answer
    def open(self, path: bytes, info: int) -> int:
        opening = self.binding.fuse_file_info.from_address(info)
        flags = opening.flags & _PASSED_FLAGS
        is_reading = not flags & (os.O_ACCMODE | os.O_TRUNC)
        opening.noflush = is_reading  # saves a request for each file
        if path == STATUS_PATH:
            return super().open(path, info) if is_reading else -errno.EACCES
        if _ASIDE.search(path):  # it lost its name between the kernel's look-up and this request
            aside = self._set_aside(path)
            if aside is None or not (aside.place or is_reading):
                return -errno.ESTALE
            if aside.place:
                opening.fh = _DESCRIPTOR | os.open(aside.place, flags)
            elif failure := super().open(aside.path, info):
                return failure
            self._keeping[opening.fh] = aside
            return 0
        if is_reading and not self._overlay.changed(_text(path)):
            return super().open(path, info) if self._overlay.shows_tree(_text(path)) else -errno.ENOENT
        opening.fh = _DESCRIPTOR | self._upkeep.open(_text(path), flags)
        return 0

    @_answer
    def create(self, path: bytes, mode: int, info: int) -> None:
        opening = self.binding.fuse_file_info.from_address(info)
        text, flags = _text(path), opening.flags & (_PASSED_FLAGS | os.O_EXCL)
        # The kernel may remember an absence, though the source has the chunk by now.
        if not flags & (os.O_TRUNC | os.O_EXCL) and self._overlay.shows_tree(text) and self._tree.lookup(text):
            self._overlay.own(text)
        opening.fh = _DESCRIPTOR | self._upkeep.open(text, flags | os.O_CREAT, stat.S_IMODE(mode))

    @_answer
    def read(self, path: Any, buffer: int, size: int, offset: int, info: int) -> int:
        reply = [MEMORY[buffer : buffer + size]]
        if (descriptor := self._descriptor(info)) is not None:
            return os.preadv(descriptor, reply, offset)
        # A file that was opened in the tree may have been changed since, and its readers share their pages.
        if path is not None and (place := self._place_if_changed(path)):
            with open(place, "rb", buffering=0) as file:
                return os.preadv(file.fileno(), reply, offset)
        return super().read(path, buffer, size, offset, info)

    @_answer
    def write(self, path: bytes | None, buffer: int, size: int, offset: int, info: int) -> int:
        descriptor, done = self._descriptor(info), 0
        if descriptor is None:
            return -errno.EBADF
        self._written.add(descriptor)
        while done < size:  # a disk that fills takes a part, and only then says why
            done += os.pwrite(descriptor, MEMORY[buffer + done : buffer + size], offset + done)
        return done

    @_answer
    def flush(self, path: bytes | None, info: int) -> None:
        if (descriptor := self._descriptor(info)) is not None and descriptor in self._written:
            self._written.discard(descriptor)
            os.close(os.dup(descriptor))  # only then does NFS say that it is full
            if path is not None and not _ASIDE.search(path):
                self._invalidate(self._upkeep.written(_text(path), self._overlay.place(_text(path))))

    @_answer
    def release(self, path: Any, info: int) -> int:
        if self._keeping:
            self._keeping.pop(self.binding.fuse_file_info.from_address(info).fh, None)
        if (descriptor := self._descriptor(info)) is None:
            return super().release(path, info)
        self.flush(path, info)  # a mapping can be written after the last `close`
        try:
            self._invalidate(self._upkeep.closing(descriptor))
        finally:
            os.close(descriptor)
        return 0

    @_answer
    def fsync(self, path: object, only_data: int, info: int) -> None:
        if (descriptor := self._descriptor(info)) is not None:
            (os.fdatasync if only_data else os.fsync)(descriptor)

    @_answer
    def fsyncdir(self, path: bytes, *unused: object) -> None:
        if place := self._place_if_changed(path):
            descriptor = os.open(place, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @_answer
    def truncate(self, path: bytes, size: int, info: int | None) -> None:
        if (descriptor := self._descriptor(info)) is not None:
            os.ftruncate(descriptor, size)
        elif size:
            os.truncate(self._own(path), size)
        else:
            os.close(self._overlay.open(_text(path), os.O_WRONLY | os.O_TRUNC))

    @_answer
    def mkdir(self, path: bytes, mode: int) -> None:
        self._overlay.mkdir(_text(path), stat.S_IMODE(mode))

    @_answer
    def rmdir(self, path: bytes) -> None:
        self._overlay.rmdir(_text(path))

    @_answer
    def unlink(self, path: bytes) -> None:
        if match := _ASIDE.search(path):
            self._keeping.pop(match[1], None)
        else:
            self._overlay.unlink(_text(path))

    @_answer
    def rename(self, old: bytes, new: bytes, flags: int) -> int:
        if flags & ~_RENAME_NOREPLACE:
            return -errno.EINVAL
        if match := _ASIDE.search(new):
            self._put_aside(old, match[1])
            return 0
        self._invalidate(self._upkeep.rename(_text(old), _text(new)))
        return 0

    @_answer
    def link(self, old: bytes, new: bytes) -> None:
        self._invalidate(self._upkeep.written(_text(new), self._own(old)))
        self._overlay.link(_text(old), _text(new))

    @_answer
    def symlink(self, target: bytes, path: bytes) -> None:
        self._overlay.symlink(os.fsdecode(target), _text(path))

    @_answer
    def readlink(self, path: bytes, buffer: int, size: int) -> None:
        target = os.fsencode(os.readlink(self._overlay.place(_text(path))))[: size - 1] + b"\0"
        MEMORY[buffer : buffer + len(target)] = target

    @_answer
    def chmod(self, path: bytes, mode: int, *unused: object) -> None:
        if path != b"/":  # the top folder of the changes stays private
            os.chmod(self._own(path), stat.S_IMODE(mode))

    @_answer
    def chown(self, path: bytes, user: int, group: int, *unused: object) -> None:
        os.chown(self._own(path), user, group, follow_symlinks=self._set_aside(path) is not None)

    @_answer
    def utimens(self, path: bytes, times: int, *unused: object) -> int:
        flags = _AT_SYMLINK_NOFOLLOW if self._set_aside(path) is None else 0
        # os.utime cannot take "now" for one time and "as it is" for the other.
        failed = _libc.utimensat(_AT_FDCWD, os.fsencode(self._own(path)), c_void_p(times), flags)
        return -ctypes.get_errno() if failed else 0

    @_answer
    def statfs(self, path: bytes, result: Any) -> None:
        """The overlay's disk, so that a writer can tell how much room it has."""
        disk = os.statvfs(self._overlay.place(""))
        for name in ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail", "namemax"):
            setattr(result[0], f"f_{name}", getattr(disk, f"f_{name}"))

    def _put_aside(self, path: bytes, key: bytes) -> None:
        """libfuse renames a file that is open before it unlinks or replaces it, so that `fstat` still finds it.

        On the disk, that would leave a moment with no chunk at `path`, and for good if we were killed in it.
        """
        aside = _Aside(path, self._place_if_changed(path))
        if self._session.opcode() == _UNLINK:
            self._overlay.unlink(_text(path))
        self._aside[key] = self._keeping[key] = aside

    def _set_aside(self, path: bytes) -> _Aside | None:
        return self._aside.get(match[1]) if (match := _ASIDE.search(path)) else None

    def _place_if_changed(self, path: bytes) -> str | None:
        if aside := self._set_aside(path):
            return aside.place
        return self._overlay.place(_text(path)) if self._overlay.changed(_text(path)) else None

    def _own(self, path: bytes) -> str:
        return self._place_if_changed(path) or self._overlay.own(_text(path))

    def _descriptor(self, info: int | None) -> int | None:
        handle: int = HANDLE.unpack_from(MEMORY, info + self._handle_offset)[0] if info else 0
        return handle ^ _DESCRIPTOR if handle & _DESCRIPTOR else None

    def _invalidate(self, rewritten: list[str]) -> None:
        for path in rewritten:
            self._session.invalidate_file(os.fsencode(f"/{path}"))

    def _report(self, found: os.stat_result, result: int, mode: int | None = None) -> int:
        shown = self.binding.c_stat.from_address(result)
        shown.st_mode, shown.st_size, shown.st_blocks = mode or found.st_mode, found.st_size, found.st_blocks
        shown.st_nlink = 1 if stat.S_ISDIR(found.st_mode) else found.st_nlink
        shown.st_uid, shown.st_gid = found.st_uid, found.st_gid
        shown.st_atimespec, shown.st_mtimespec = divmod(found.st_atime_ns, 10**9), divmod(found.st_mtime_ns, 10**9)
        shown.st_ctimespec = divmod(found.st_ctime_ns, 10**9)
        return 0


def _text(path: bytes) -> str:
    return os.fsdecode(path[1:])
