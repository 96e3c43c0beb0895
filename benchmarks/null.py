"""A filesystem that does nothing: every chunk of a 512^3 volume is the same bytes. It shows what the binding costs."""

import ctypes
import json
import stat
import struct
import sys
from typing import Any

from chunkfs.mount import adapter, libfuse
from chunkfs.mount.session import Session


class Null(adapter.Filesystem):
    def __init__(self, side: int) -> None:
        super().__init__(None, None, bytes, lambda: None)  # type: ignore[arg-type]
        shape = {"dimensions": [512] * 3, "blockSize": [side] * 3, "dataType": "uint8", "compression": {"type": "raw"}}
        self._attributes = json.dumps(shape).encode()
        self._chunk = struct.pack(">HH3I", 0, 3, side, side, side) + bytes(side**3)

    def _content(self, path: bytes) -> bytes:
        return self._attributes if path.endswith(b"json") else self._chunk if path.count(b"/") == 3 else b""

    def getattr(self, path: bytes, result: Any, info: Any = None) -> int:
        size = result[0].st_size = len(self._content(path))
        result[0].st_mode = (stat.S_IFREG if size else stat.S_IFDIR) | 0o555
        return 0

    def open(self, path: bytes, info: Any) -> int:
        return 0

    def read(self, path: Any, buffer: Any, size: int, offset: int, info: Any) -> int:
        data = self._content(path)[offset : offset + size]
        ctypes.memmove(buffer, data, len(data))
        return len(data)

    def decoding_threads(self) -> int:
        return 1

    def release(self, path: Any, info: Any) -> int:
        return 0


if __name__ == "__main__":
    adapter.serve(Null(int(sys.argv[2])), Session(*libfuse.find(3)), sys.argv[1], "null", 30, [])
