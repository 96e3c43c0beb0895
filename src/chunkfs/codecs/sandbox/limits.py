"""How a child process is started and what it may use. The workers that read HDF5 share this."""

import contextlib
import os
import resource
import signal
import sys


def child_environment() -> dict[str, str]:
    """The child imports from where we do, and NumPy starts no threads in it."""
    return os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}


def prepare_child() -> None:
    """Call it first: a crash then leaves no core file, and the end of the CPU time kills the process."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def set_limits(cpu_seconds: float, memory_bytes: int) -> None:
    """On top of what this process has used so far. Time spent waiting does not count."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    with contextlib.suppress(OSError, ValueError):  # no /proc, or a lower hard limit is already in force
        with open("/proc/self/statm", "rb", buffering=0) as status:
            in_use = int(status.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + memory_bytes, resource.getrlimit(resource.RLIMIT_AS)[1]))
