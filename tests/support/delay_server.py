"""Serves a folder on loopback, with ranges, keep-alive and a fixed delay: `python delay_server.py FOLDER SECONDS`.

Prints its port, and ends when standard input closes. One event loop and sendfile leave the CPU to whoever is measured.
"""

import asyncio
import os
import re
import sys
from email.utils import formatdate
from pathlib import Path
from urllib.parse import unquote

RANGE = re.compile(r"\r\nrange: *bytes=(\d*)-(\d*)\r\n", re.IGNORECASE)


async def answer(request, writer, root):
    method, target, _ = request.split(" ", 2)
    path = Path(os.path.normpath(f"{root}/{unquote(target.partition('?')[0])}"))
    if not (path.is_relative_to(root) and path.is_file()):
        writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        return
    with open(path, "rb", buffering=0) as file:
        stat = os.fstat(file.fileno())
        start, stop, head = 0, stat.st_size, "HTTP/1.1 200 OK\r\n"
        if wanted := RANGE.search(request):
            start = int(wanted[1]) if wanted[1] else max(0, stop - int(wanted[2]))
            stop = min(stop, int(wanted[2]) + 1) if wanted[1] and wanted[2] else stop
            head = f"HTTP/1.1 206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{stat.st_size}\r\n"
            if start >= stop:
                writer.write(b"HTTP/1.1 416 Range Not Satisfiable\r\nContent-Length: 0\r\n\r\n")
                return
        head += f'Content-Length: {stop - start}\r\nETag: "{stat.st_mtime_ns:x}-{stat.st_size:x}"\r\n'
        head += f"Accept-Ranges: bytes\r\nLast-Modified: {formatdate(stat.st_mtime, usegmt=True)}\r\n\r\n"
        size = 0 if method == "HEAD" else stop - start
        if size <= 64 << 10:
            writer.write(head.encode() + os.pread(file.fileno(), size, start))
        else:
            writer.write(head.encode())
            await asyncio.get_running_loop().sendfile(writer.transport, file, start, size)


async def main(root, delay):
    async def converse(reader, writer):
        try:
            while True:
                request = await reader.readuntil(b"\r\n\r\n")
                await asyncio.sleep(delay)
                await answer(request.decode("latin-1"), writer, root)
                await writer.drain()
        except (asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            writer.close()

    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main(os.path.abspath(sys.argv[1]), float(sys.argv[2])))
