"""Figures other than the time of a whole read. Each probe gives rows of (what, ours, peer, theirs, unit)."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import imagecodecs
import numpy as np

from benchmarks import mounts
from benchmarks.data import Volumes, image, open_store, read_whole
from benchmarks.races import CELLS, PRECOMPUTED, box, convert, read_file
from chunkfs.codecs.compression import decompress

RELEASE = "22f692d"

Row = tuple[str, float, str, float, str]


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def is_true_chunk(content: bytes, cell: tuple[int, ...]) -> bool:
    return content[16:] == image()[box((*cell[:2], cell[2] % 8))].tobytes("F")


def first_voxel(volumes: Volumes) -> Iterator[Row]:
    def mounting(name: str, dataset: str = "s0") -> float:
        source, start = volumes[name], time.perf_counter()
        with mounts.chunkfs(source) as root:
            assert len(read_file(root / dataset, (0, 0, 0))) > 16
            return time.perf_counter() - start

    def converting(name: str) -> float:
        source = volumes[name]
        with tempfile.TemporaryDirectory(dir=volumes.folder) as folder:
            return seconds(lambda: convert(source, folder, {"type": "raw"}))

    shards = mounting("shards")
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            f"git archive {RELEASE} src | tar -x -C {folder}", shell=True, check=True, cwd=Path(__file__).parents[1]
        )
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        with mock.patch.dict(os.environ, PYTHONPATH=f"{folder}/src"):
            released = mounting("shards")
    yield "Command to first voxel, 128 MiB of shards", shards, "the first release", released, "s"
    yield "The same, ten times the size", mounting("shards-x10"), "converting first", converting("shards-x10"), "s"
    for title, name, dataset in (("WKW", "wkw", "s0"), ("Blosc2", "blosc2", "s0"), ("Zarr", "zarr", "")):
        yield f"The same, {title}", mounting(name, dataset), "shards", shards, "s"


def latency(volumes: Volumes) -> Iterator[Row]:
    cells = random.Random(0).sample([(x, y, z + 8 * copy) for x, y, z in CELLS for copy in range(10)], 500)
    store = open_store(PRECOMPUTED, volumes["shards-x10"])
    with mounts.chunkfs(volumes["shards-x10"]) as root:
        ours = [seconds(lambda cell=cell: read_file(root / "s0", cell)) for cell in cells]
        decoded = mounts.status(root)["chunks_decoded"]
        assert all(is_true_chunk(read_file(root / "s0", cell), cell) for cell in cells)
    theirs = [seconds(lambda cell=cell: store[box(cell)].read(order="F").result()) for cell in cells]
    for name, percent in (("median", 50), ("99th percentile", 99)):
        mine, peer = (1e3 * float(np.percentile(times, percent)) for times in (ours, theirs))
        yield f"One random chunk, {name}", mine, "tensorstore", peer, "ms"
    yield "Chunks decoded for 500 random reads", decoded, "needed", 500, ""


def listing(volumes: Volumes) -> Iterator[Row]:
    def per_entry(mount: Any, command: list[str]) -> float:
        with mount as root:
            work = lambda: subprocess.run([*command, root], stdout=subprocess.DEVNULL, check=True)  # noqa: E731
            return 1e6 * seconds(work) / (16**3 + 16**2 + 16)

    for command in (["ls", "-lR"], ["find"]):
        ours, theirs = (
            per_entry(mounts.chunkfs(volumes["wkw"]), command),
            per_entry(mounts.bindfs(volumes["raw-32"]), command),
        )
        yield f"`{' '.join(command)}` per entry, WKW", ours, "bindfs", theirs, "\N{MICRO SIGN}s"


def growth(volumes: Volumes) -> Iterator[Row]:
    def sweep(source: Path) -> tuple[float, float]:
        with mounts.chunkfs(source) as root:
            store, total = open_store("n5", root / "s0"), 0.0
            for z in range(0, store.shape[2], 512):
                start = time.perf_counter()
                slab = store[:, :, z : z + 512].read(order="F").result()
                total += time.perf_counter() - start
                assert np.array_equal(slab, image())
            return total, mounts.memory(root)

    (small_time, small_memory), (time_taken, memory) = sweep(volumes["shards"]), sweep(volumes["shards-x10"])
    yield "Whole read at ten times the size", time_taken, "the usual size", small_time, "s"
    yield "The daemon's peak memory during it", memory, "the usual size", small_memory, "MiB"


def cost(volumes: Volumes) -> Iterator[Row]:
    """Where the processor time of a whole read goes."""

    def processor_time(work: Callable[[], Any]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    chunks = [image()[box(cell)].tobytes("F") for cell in CELLS]
    for title, name, driver, dataset, codec, encode in (
        ("gzip shards", "shards", PRECOMPUTED, "s0", "gzip", imagecodecs.gzip_encode),
        ("Zarr", "zarr", "zarr3", "", "zstd", imagecodecs.zstd_encode),
    ):
        stored = _encoded(encode, tuple(chunks))
        direct = processor_time(lambda: read_whole(driver, volumes[name]))  # noqa: B023
        with mounts.chunkfs(volumes[name]) as root:
            pid = mounts.status(root)["pid"]
            before = mounts.processor_seconds(pid)
            reader = processor_time(lambda: read_whole("n5", root / dataset))  # noqa: B023
            daemon = mounts.processor_seconds(pid) - before
        decoding = processor_time(lambda: all(decompress(codec, chunk, 64**3) for chunk in stored))  # noqa: B023
        parts = {
            "the reader and its system calls": reader,
            codec: decoding,
            "the rest of the daemon": daemon - decoding,
        }
        for part, value in parts.items():
            yield f"Processor time, {title}: {part}", value, "all of tensorstore's direct read", direct, "s"


@cache
def _encoded(encode: Callable[[bytes], bytes], chunks: tuple[bytes, ...]) -> list[bytes]:
    return list(map(encode, chunks))


PROBES = {"first-voxel": first_voxel, "latency": latency, "listing": listing, "growth": growth, "cost": cost}
