"""Settings for processes and threads of our own. Never applied to those of a program that imports chunkfs."""

import contextlib
import ctypes
import os


def tune_process() -> None:
    """Call it before NumPy is imported."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread per core, for algebra that we never do
    # Reuse freed chunk buffers, since faulting in fresh pages costs more than most decodes. And share them among
    # threads, or each of libfuse's would keep a heap of its own.
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with contextlib.suppress(AttributeError):  # only glibc has it
        for parameter, value in ((trim_threshold, 64 << 20), (mmap_threshold, 32 << 20), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def give_way() -> None:
    """Let threads that someone is waiting for displace the calling one. Only a little: it may hold the GIL."""
    with contextlib.suppress(OSError, AttributeError):  # only on Linux is this a matter of one thread
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        os.nice(5)
