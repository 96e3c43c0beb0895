"""Hold a mount to its promises at scale. Prints the table of docs/semantics.md, and exits 1 if a limit is broken."""

import argparse
import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import mounts
from benchmarks.data import CHUNK, Volumes, image
from benchmarks.races import CELLS, box, read_file
from support.n5 import write_n5
from support.precomputed import create_precomputed, sharding_spec
from support.readers import read_n5
from support.servers import faulty_server
from support.voxels import noise

Result = tuple[str, str, bool]  # what was tried, what was measured, and whether that is within the limit
DEEP_CELLS = [(x, y, z) for x in range(8) for y in range(8) for z in range(128)]  # 2 GiB


def true_chunks() -> Callable[[tuple[int, ...]], bytes]:
    chunks = {cell: image()[box(cell)].tobytes("F") for cell in CELLS}
    return lambda cell: chunks[cell[0], cell[1], cell[2] % 8]


def petavoxel(volumes: Volumes, minutes: float) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        sharding = sharding_spec(preshift=9, minishard=6, shard=15)
        volume = create_precomputed(Path(folder), (250_000, 140_000, 30_000), "uint8", chunk=CHUNK, sharding=sharding)
        volume[(*box((3000, 2000, 400)), 0)] = voxels = noise(CHUNK)
        start = time.perf_counter()
        with mounts.chunkfs(folder) as root:
            names, content = os.listdir(root / "s0/3000/2000"), read_file(root / "s0", (3000, 2000, 400))
            seconds = time.perf_counter() - start
    is_right = names == ["400"] and content[16:] == voxels.tobytes("F")
    yield (
        "Mount 250,000 x 140,000 x 30,000 sparse shards, list a folder, read a chunk",
        f"{seconds:.2f} s",
        is_right and seconds < 2,
    )


def sweeps(volumes: Volumes, minutes: float) -> Iterator[Result]:
    """A hundred volumes that share their files through hard links: to the daemon and the kernel, all are new."""
    truth, peaks = true_chunks(), []
    with tempfile.TemporaryDirectory(dir=volumes.folder) as folder:
        for copy in range(100):
            shutil.copytree(volumes["shards-x16"], f"{folder}/{copy}", copy_function=os.link)
        with mounts.chunkfs(folder, "--cache-size", "64M") as root, ThreadPoolExecutor(16) as pool:
            for copy in range(100):

                def sweep(reader: int, dataset: Path = root / f"{copy}/s0") -> bool:
                    cells = DEEP_CELLS[512 * reader : 512 * (reader + 1)]
                    return all(read_file(dataset, cell)[16:] == truth(cell) for cell in cells)

                assert all(pool.map(sweep, range(16))), "wrong voxels"
                peaks.append(mounts.memory(root))
    yield "16 readers sweep 2 GiB with `--cache-size 64M`", f"peak {peaks[0]:.0f} MiB", peaks[0] < 320
    tenths = ", ".join(f"{peak:.0f}" for peak in peaks[9::10])
    yield "The same, 200 GiB", f"peak after each tenth: {tenths} MiB", peaks[-1] < 320


def long_sweep(volumes: Volumes, minutes: float) -> Iterator[Result]:
    """As many shards and chunk files as 250 GiB would have, but tiny, and in so many folders that every table fills."""
    voxels, cells, peaks = image()[:256, :256, :64], list(np.ndindex(32, 32, 8)), []
    truth = {(x, y, z): voxels[8 * x :, 8 * y :, 8 * z :][:8, :8, :8].tobytes("F") for x, y, z in cells}
    with tempfile.TemporaryDirectory(dir=volumes.folder) as folder:
        sharding = sharding_spec("identity", preshift=3, minishard=3, shard=7)
        create_precomputed(Path(folder, "0"), voxels.shape, "uint8", chunk=(8, 8, 8), sharding=sharding)[..., 0] = (
            voxels
        )
        for copy in range(1, 125):
            shutil.copytree(f"{folder}/0", f"{folder}/{copy}", copy_function=os.link)
        with mounts.chunkfs(folder, "--cache-size", "16M", "--no-prefetch") as root:
            for copy in range(125):
                dataset = root / f"{copy}/s0"
                assert all(read_file(dataset, cell)[16:] == truth[cell] for cell in cells), "wrong voxels"
                if copy % 25 == 24:
                    peaks.append(mounts.memory(root))
    yield (
        "Sweep a million tiny chunks in 16,000 shards with `--cache-size 16M`",
        f"peak after each fifth: {', '.join(f'{peak:.0f}' for peak in peaks)} MiB",
        peaks[-1] < 1.03 * peaks[2],
    )


def descriptors(volumes: Volumes, minutes: float) -> Iterator[Result]:
    array, limits = noise((100, 100)) | 1, resource.getrlimit(resource.RLIMIT_NOFILE)
    with tempfile.TemporaryDirectory() as folder:
        write_n5(Path(folder), array, chunk=1)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
        with mounts.chunkfs(folder) as root:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            is_right, errors = np.array_equal(read_n5(root), array), mounts.status(root)["errors"]
    yield "Read 10,000 source files under `ulimit -n 256`", f"{errors} errors", is_right and not errors


def stall(volumes: Volumes, minutes: float) -> Iterator[Result]:
    truth, is_stalled = true_chunks(), threading.Event()

    def hold_up_the_first_chunk(exchange: object) -> None:
        if (exchange.method, exchange.path) == ("GET", "/0/0/0"):  # type: ignore[attr-defined]
            is_stalled.set()
            server.released.wait()

    with faulty_server(volumes["raw-64"]) as server, mounts.chunkfs(server.url) as root:
        server.fault = hold_up_the_first_chunk
        with subprocess.Popen(["cat", root / "0/0/0"], stdout=subprocess.DEVNULL) as reader:
            assert is_stalled.wait(20)
            done = sum(read_file(root, cell)[16:] == truth(cell) for cell in CELLS[1:])
            is_waiting = reader.poll() is None
            server.released.set()
    yield "Read the other 511 chunks while one read is stalled", f"{done} read", is_waiting and done == 511


def lookups(volumes: Volumes, minutes: float) -> Iterator[Result]:
    with mounts.chunkfs(volumes["shards-x16"], "--block-size", 8) as root:
        cells = np.ndindex(64, 64, 1024)
        sizes = []
        for _ in range(3):
            for _, (x, y, z) in zip(range(1_000_000), cells, strict=False):
                assert os.stat(f"{root}/s0/{x}/{y}/{z}").st_size == 16 + 8**3
            sizes.append(mounts.memory(root))
    yield "A million distinct look-ups", f"peak {sizes[0]:.0f} MiB", sizes[0] < 320
    yield "Three million", f"peak {sizes[-1]:.0f} MiB", sizes[-1] < 1.1 * sizes[0]


def endurance(volumes: Volumes, minutes: float) -> Iterator[Result]:
    truth, source = true_chunks(), volumes["shards-x16"]

    def keep_reading(seed: int) -> tuple[int, int]:
        """Runs of any length from random places. Files are dropped from the kernel's cache, to be decoded anew."""
        rng, reads, failures = random.Random(seed), 0, 0
        while time.monotonic() < deadline:
            first = rng.randrange(len(DEEP_CELLS))
            for cell in DEEP_CELLS[first : first + rng.choice([1, 1, 10, 100])]:
                reads += 1
                try:
                    with open("{}/s0/{}/{}/{}".format(root, *cell), "rb") as file:
                        failures += file.read()[16:] != truth(cell)
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                except OSError:
                    failures += 1
        return reads, failures

    with mounts.chunkfs(source, "--cache-size", "64M") as root, ThreadPoolExecutor(32) as pool:
        deadline = time.monotonic() + 60 * minutes
        reads, failures = np.sum(list(pool.map(keep_reading, range(32))), axis=0)
        failures, peak = failures + mounts.status(root)["errors"], mounts.memory(root)
    measured = f"{reads:,} chunks, {failures} errors, peak {peak:.0f} MiB"
    yield f"32 readers for {minutes:g} minutes, checked against the true voxels", measured, not failures and peak < 320


TRIALS = {trial.__name__: trial for trial in (petavoxel, sweeps, long_sweep, descriptors, stall, lookups, endurance)}


def main() -> int:
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(TRIALS)}; by default, all")
    parser.add_argument("--minutes", type=float, default=10, help="of the endurance trial")
    parser.add_argument("--data", type=Path, help="keep the volumes (about 2 GB) here between runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TRIALS):
        parser.error(f"there is no trial called {min(unknown)}")
    print("| Trial | Result |\n|---|---|")
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        volumes = Volumes((arguments.data or Path(scratch)).resolve())
        volumes.folder.mkdir(parents=True, exist_ok=True)
        for name in arguments.names or TRIALS:
            for what, measured, is_within in TRIALS[name](volumes, arguments.minutes):
                print(f"| {what} | {measured}{'' if is_within else ' (FAILED)'} |", flush=True)
                has_failed |= not is_within
    return has_failed


sys.exit(main())
