"""A filesystem that does nothing: every chunk of a 512^3 volume is the same bytes. It shows what the binding costs."""

import ctypes
import json
import stat
import struct
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from chunkfs.engine.engine import Engine
from chunkfs.mount import adapter, libfuse
from chunkfs.mount.session import Session
from chunkfs.options import AccessOptions


class Null(adapter.Filesystem):
    def __init__(self, dtype: str, block: list[int]) -> None:
        super().__init__(SimpleNamespace(engine=Engine(AccessOptions())), None, bytes, lambda: None)  # type: ignore[arg-type]
        shape = {"dimensions": [512] * 3, "blockSize": block, "dataType": dtype, "compression": {"type": "raw"}}
        self._attributes = json.dumps(shape).encode()
        self._chunk = struct.pack(">HH3I", 0, 3, *block) + np.zeros(block, dtype).tobytes()

    def _content(self, path: bytes) -> bytes:
        return self._attributes if path.endswith(b"json") else self._chunk if path.count(b"/") == 3 else b""

    def getattr(self, path: bytes, result: Any, info: Any = None) -> int:
        size = result[0].st_size = len(self._content(path))
        result[0].st_mode = (stat.S_IFREG if size else stat.S_IFDIR) | 0o555
        return 0

    def open(self, path: bytes, info: Any) -> int:
        return 0

    def read(self, path: Any, buffer: Any, size: int, offset: int, info: Any) -> int:
        data = np.frombuffer(self._content(path), np.uint8)[offset : offset + size]
        ctypes.memmove(buffer, data.ctypes.data, len(data))
        return len(data)

    def release(self, path: Any, info: Any) -> int:
        return 0


if __name__ == "__main__":
    adapter.serve(
        Null(sys.argv[2], list(map(int, sys.argv[3:]))), Session(*libfuse.find(3)), sys.argv[1], "null", 30, []
    )
