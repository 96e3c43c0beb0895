"""The process that serves a mount. It never returns: it exits once the filesystem is unmounted.

In the background it is a fresh interpreter, because codec and HTTP libraries do not survive a fork. It then reads
its instructions from standard input, and reports on standard output that it is ready or why it is not.
"""

import contextlib
import gc
import json
import logging.handlers
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, BinaryIO, NoReturn

from chunkfs.core.errors import ChunkfsError, FuseUnavailableError, MountError, OptionError
from chunkfs.core.tuning import tune_process
from chunkfs.mount.fuse import libfuse
from chunkfs.mount.fuse.session import Pruner, Refusal, Session
from chunkfs.mount.lifecycle.control import MountSettings
from chunkfs.mount.lifecycle.mountpoint import Underside, leave_tombstone
from chunkfs.mount.table import Mount, mount_at, status
from chunkfs.options import TreeSpec

if TYPE_CHECKING:
    from chunkfs.mount.overlay.merged import Overlay
    from chunkfs.tree import PathTree

log = logging.getLogger("chunkfs")

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# Schedulers send these to every process of a job, as a warning.
_IGNORED_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT}


class Daemon:
    def __init__(self, spec: TreeSpec, settings: MountSettings, on_ready: Callable[[], None]) -> None:
        self._spec = settings.apply_to(spec)
        self._settings = settings
        self._on_ready = on_ready
        self._mount: Mount | None = None
        self._session: Session
        self._settled = threading.Lock()  # held while it is unclear whether we are mounted

    def run(self) -> NoReturn:
        """Raises ChunkfsError if it cannot mount."""
        # Before any thread starts, so that all inherit it. libfuse's own handlers would wait for stalled reads.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS | _IGNORED_SIGNALS)
        threading.Thread(target=self._await_signal, daemon=True).start()
        self._session = session = Session(*libfuse.find(self._settings.libfuse))
        if self._settings.overlay is not None:
            libfuse.check_writable(session.library_name)

        from chunkfs.mount.fuse import adapter
        from chunkfs.storage.http.urls import redact
        from chunkfs.tree import PathTree

        tree, source = PathTree(self._spec), " and ".join(map(redact, self._spec.sources.values()))
        overlay = self._open_overlay(tree)
        os.chdir("/")  # do not keep the caller's folder busy
        gc.freeze()

        def on_ready() -> None:
            with contextlib.suppress(OSError):  # a log on a full disk must not leave the mount half started
                sys.stderr.write(complaints.end())
            underside.seal()
            self._mount = mount_at(self._settings.mountpoint)
            self._settled.release()
            log.info("mounted %r at %r with libfuse %d", source, self._settings.mountpoint, session.version)
            self._on_ready()

        pruner = Pruner(self._settings.mountpoint, session)
        report = partial(self._status, tree, source, session.version)
        if overlay is None:
            filesystem = adapter.Filesystem(tree, adapter.load_binding(session), pruner, report)
        else:
            from chunkfs.mount.fuse.writable import WritableFilesystem

            filesystem = WritableFilesystem(overlay, session, adapter.load_binding(session), pruner, report)
        options, ttl = list(self._settings.fuse_options), self._spec.access.ttl / 2
        self._settled.acquire()
        complaints = _CapturedStderr()
        underside = Underside(self._settings.mountpoint)
        refusal = adapter.serve(filesystem, session, self._settings.mountpoint, source, ttl, options, on_ready)
        if self._mount is None:
            underside.restore()
            raise _explain(refusal, complaints.end(), self._settings.mountpoint)
        self.stop()

    def stop(self) -> NoReturn:
        mountpoint = self._settings.mountpoint
        with self._settled:
            if self._mount is not None:
                if self._is_in_place(self._mount):
                    _detach(mountpoint)
                log.info("unmounted %r", mountpoint)
                if self._settings.removes_mountpoint:
                    leave_tombstone(mountpoint)
            os._exit(0)  # threads may be stuck in a stalled read, and there is nothing to save

    def _open_overlay(self, tree: "PathTree") -> "Overlay | None":
        settings = self._settings
        if settings.overlay is None:
            return None
        from chunkfs.mount.overlay.merged import Overlay
        from chunkfs.mount.overlay.opening import take_up

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each file that a writer has open, we have too
        return Overlay(tree, take_up(settings.overlay, tree, settings.mountpoint, is_temporary=settings.is_temporary))

    def _is_in_place(self, mount: Mount) -> bool:
        """After an unmount, the place may be someone else's."""
        if mount_at(mount.mountpoint) != mount:
            return False
        # Once our connection has ended, either it was aborted, or a later mount has been given our device number.
        return self._session.are_queued(wait=False) is not None or status(mount)["state"] == "dead"

    def _await_signal(self) -> None:
        # A scheduler signals every process of a job. A temporary mount must outlast the command that reads it.
        while signal.sigwait(_STOP_SIGNALS) and self._settings.is_temporary:
            pass
        self.stop()

    def _status(self, tree: "PathTree", source: str, libfuse_version: int) -> bytes:
        report = {
            "source": source,
            "overlay": self._settings.overlay,
            "pid": os.getpid(),
            "log_file": self._settings.log_file,
            "libfuse": libfuse_version,
            "cache_used": tree.engine.cache.used,
            "cache_size": tree.engine.cache.capacity,
            "chunks_decoded": tree.engine.decoded,
            "errors": tree.errors,
        }
        return json.dumps(report).encode()


class _CapturedStderr:
    """libfuse and fusermount say why they fail only there."""

    def __init__(self) -> None:
        # A pipe, since conda-forge's Python has no os.memfd_create, and a container may have no folder to write in.
        self._saved = os.dup(2)
        self._reader, writer = os.pipe()
        for end in (self._reader, writer):  # nobody reads until `end`, and a child process may hold on to the writer
            os.set_blocking(end, False)
        os.dup2(writer, 2)
        os.close(writer)

    def end(self) -> str:
        os.dup2(self._saved, 2)
        os.close(self._saved)
        with open(self._reader, "rb", buffering=0) as pipe:
            return (pipe.read() or b"").decode(errors="replace")


def _detach(mountpoint: str) -> None:
    try:
        subprocess.run(libfuse.unmount_command(mountpoint, lazy=True), check=False)
    except OSError as error:  # a job at its limit of processes must still end
        log.warning("%r is left as a dead mount (%s); `chunkfs unmount` clears it", mountpoint, error.strerror)


def _explain(refusal: Refusal | None, complaints: str, mountpoint: str) -> ChunkfsError:
    cause = "; ".join(complaints.strip().splitlines()) or "libfuse gave no reason"
    if refusal is Refusal.OF_AN_OPTION:
        return OptionError(f"-o: {cause}")
    if refusal is Refusal.BY_THE_SYSTEM:
        remedy = "if this is a container, it needs `--device /dev/fuse --cap-add SYS_ADMIN`"
        return FuseUnavailableError(f"mounting is not allowed here ({cause}); {remedy}. {libfuse.WITHOUT_FUSE}")
    return MountError(f"{mountpoint}: cannot mount ({cause})")


def start_log(stream: logging.Handler, debug: bool) -> None:
    stream.setFormatter(logging.Formatter("%(asctime)s chunkfs %(levelname)s %(message)s"))
    log.addHandler(stream)
    log.setLevel(logging.DEBUG if debug else logging.INFO)


def _main() -> None:
    tune_process()
    spec, settings = pickle.load(sys.stdin.buffer)  # from the command that started us
    report: BinaryIO = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    early = logging.handlers.BufferingHandler(100)
    log.addHandler(early)
    start_log(logging.StreamHandler(), settings.debug)
    if settings.is_temporary and not settings.debug:
        log.setLevel(logging.WARNING)

    def tell(outcome: list[str] | ChunkfsError) -> None:
        log.removeHandler(early)
        try:
            with report:
                pickle.dump(outcome, report)
        except BrokenPipeError:  # the command was interrupted, so nobody expects a mount
            threading.Thread(target=daemon.stop).start()

    def stop_when_told() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS | _IGNORED_SIGNALS)
        os.read(0, 1)  # a byte, or the end of the pipe once all who hold it have died
        daemon.stop()

    daemon = Daemon(spec, settings, lambda: tell([r.getMessage() for r in early.buffer if r.levelno > logging.INFO]))
    if settings.is_temporary:
        threading.Thread(target=stop_when_told, daemon=True).start()
    try:
        daemon.run()
    except ChunkfsError as error:
        if settings.debug:
            log.exception("cannot mount")
        tell(error)
        os._exit(1)


if __name__ == "__main__":
    _main()
