"""Settings for a process of our own that serves chunks. Never applied to a program that imports chunkfs."""

import contextlib
import ctypes
import os


def tune_process() -> None:
    """Call it before NumPy is imported."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread per core, for algebra that we never do
    # A thread that wakes would at once displace the one that holds the GIL, only to wait for it. This policy lets
    # the running thread finish, at the same priority.
    with contextlib.suppress(OSError, AttributeError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Reuse freed chunk buffers, since faulting in fresh pages costs more than most decodes. And share them among
    # threads, or each of libfuse's would keep a heap of its own.
    trim_threshold, mmap_threshold, arena_max = -1, -3, -8
    with contextlib.suppress(AttributeError):  # only glibc has it
        for parameter, value in ((trim_threshold, 64 << 20), (mmap_threshold, 32 << 20), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)
