"""What one question may cost a worker. Both parts are far above what a sound file needs."""

import contextlib
import resource
import signal

_CPU_SECONDS, _CPU_SECONDS_PER_BYTE = 5.0, 2e-7
_MEMORY_BYTES, _MEMORY_BYTES_PER_BYTE = 512 << 20, 8


def allow(size: int = 0) -> None:
    """Start anew, for work on `size` bytes. Going over the time kills the worker; waiting for bytes does not count."""
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS + size * _CPU_SECONDS_PER_BYTE)
    with open("/proc/self/statm", "rb", buffering=0) as status:
        in_use = int(status.read().split()[0]) * resource.getpagesize()
    with contextlib.suppress(ValueError):  # a lower hard limit is already in force
        limit = in_use + _MEMORY_BYTES + size * _MEMORY_BYTES_PER_BYTE
        resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
