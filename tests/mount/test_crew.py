import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.n5 import write_n5
from support.servers import faulty_server
from support.voxels import noise


@pytest.mark.parametrize("libfuse", ["2", "3"])
def test_threads_join_until_every_slow_read_has_one_and_others_are_still_answered(tmp_path, mount, libfuse):
    array, stalls = noise(60) | 1, 40
    write_n5(tmp_path, array, chunk=1)
    arrived = threading.Semaphore(0)

    def stall_the_first_chunks(exchange):
        if exchange.method == "GET" and exchange.path[1:] in map(str, range(stalls)):
            arrived.release()
            server.released.wait()

    with faulty_server(tmp_path) as server, ThreadPoolExecutor(stalls) as pool:
        root = mount(server.url, "--libfuse", libfuse, "--no-prefetch")
        assert all((root / str(index)).exists() for index in range(stalls))
        server.fault = stall_the_first_chunks
        try:
            slow = [pool.submit((root / str(index)).read_bytes) for index in range(stalls)]
            assert all(arrived.acquire(timeout=20) for _ in slow)
            assert [(root / str(index)).read_bytes()[-1] for index in range(stalls, 60)] == array[stalls:].tolist()
            assert not any(read.done() for read in slow)
        finally:
            server.released.set()
        assert [read.result()[-1] for read in slow] == array[:stalls].tolist()
