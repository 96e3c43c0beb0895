"""What one question may cost a worker. Both parts are far above what a sound file needs."""

from chunkfs.codecs.sandbox.limits import set_limits

_CPU_SECONDS, _CPU_SECONDS_PER_BYTE = 5.0, 2e-7
_MEMORY_BYTES, _MEMORY_BYTES_PER_BYTE = 512 << 20, 8


def allow(size: int = 0) -> None:
    """Start anew, for work on `size` bytes. Going over the time kills the worker; waiting for bytes does not count."""
    set_limits(_CPU_SECONDS + size * _CPU_SECONDS_PER_BYTE, _MEMORY_BYTES + size * _MEMORY_BYTES_PER_BYTE)
