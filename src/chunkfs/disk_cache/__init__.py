"""Bytes that are kept between runs, under keys that name their version. See docs/cache.md."""

from chunkfs.disk_cache.entries import DiskCache, open_disk_cache

__all__ = ["DiskCache", "open_disk_cache"]
