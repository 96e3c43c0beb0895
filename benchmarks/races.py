"""Each race times chunkfs and a peer at the same work, in turn, and checks what both read."""

import os
import random
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorstore as ts
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest as digest

from benchmarks import data, mounts
from benchmarks.data import Volumes, image, open_store, read_whole, segmentation
from support.mounts import CHUNKFS
from support.servers import delayed_server

PRECOMPUTED = "neuroglancer_precomputed"
CELLS = list(np.ndindex(8, 8, 8))
DELAY = 0.030
MOST_STOLEN = 0.1  # of the time

Runner = Callable[[], float]  # does the work once from a fresh start, and gives the seconds


class Race(NamedTuple):
    name: str
    work: str
    ours: Runner
    peer: str
    theirs: Runner
    target: float | None = None
    others: tuple[Runner, ...] = ()  # beside the converted copy: the format's own library, and a raw copy


def timed(setup: Callable[[], AbstractContextManager[Any]], read: Callable[[Any], Any], truth: Any) -> Runner:
    """Only `read` is timed. It gives an array, or a function that puts one together from what it read."""

    def attempt() -> tuple[float, float]:
        expected = truth()
        np.ones(1 << 29, np.uint8)  # a virtual machine hands idle memory back, and is slow to get it again
        with setup() as place:
            start, stolen = time.perf_counter(), stolen_seconds()
            result = read(place)
            seconds, stolen = time.perf_counter() - start, stolen_seconds() - stolen
            assert np.array_equal(result() if callable(result) else result, expected), "wrong voxels"
        return stolen / seconds, seconds

    def run() -> float:
        """Once more if the host of a virtual machine held its processors back, and then the less disturbed counts."""
        first = attempt()
        return (first if first[0] < MOST_STOLEN else min(first, attempt()))[1]

    return run


def daemon_time(mount: Callable[[], AbstractContextManager[Path]], read: Callable[[Path], Any]) -> Runner:
    """Gives the daemon's processor time, which varies less between hosts than the reader's wait does."""

    def run() -> float:
        expected = image()
        with mount() as root:
            pid = mounts.daemon_of(root)
            before = mounts.processor_seconds(pid)
            result = read(root)
            seconds = mounts.processor_seconds(pid) - before
        assert np.array_equal(result, expected), "wrong voxels"
        return seconds

    return run


def stolen_seconds() -> float:
    """For each processor, on average."""
    return int(Path("/proc/stat").read_text().split()[8]) / os.sysconf("SC_CLK_TCK") / (os.cpu_count() or 1)


def box(cell: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(64 * index, 64 * index + 64) for index in cell)


@cache
def true_digests() -> list[str]:
    return [digest(image()[box(cell)].tobytes("F")) for cell in CELLS]


def read_file(dataset: Path, cell: tuple[int, ...]) -> bytes:
    with open("{}/{}/{}/{}".format(dataset, *cell), "rb") as file:
        return file.read()


def in_order(read_cell: Callable[[tuple[int, ...]], Any], readers: int = 1) -> list[str]:
    """Each reader goes through its own share of the cells, and keeps only a digest of each chunk."""
    share = len(CELLS) // readers
    with ThreadPoolExecutor(readers) as pool:
        parts = pool.map(
            lambda at: [digest(read_cell(cell)) for cell in CELLS[at : at + share]], range(0, len(CELLS), share)
        )
        return [chunk for part in parts for chunk in part]


def files_in_order(root: Path, readers: int = 1) -> Any:
    dataset = root / "s0"
    return in_order(lambda cell: memoryview(read_file(dataset, cell))[16:], readers)


def chunks_in_order(source: Path, readers: int = 1) -> Any:
    store = open_store(PRECOMPUTED, source)
    return in_order(lambda cell: store[box(cell)].read(order="F").result().T, readers)


def convert(source: Path, folder: Path | str, compression: dict[str, Any]) -> Callable[[], NDArray[Any]]:
    """tensorstore's copy to N5."""
    store = open_store(PRECOMPUTED, source)
    spec = {"driver": "n5", "kvstore": f"file://{folder}/", "metadata": {"compression": compression}}
    layout = ts.ChunkLayout(chunk_shape=data.CHUNK)
    context = ts.Context({"file_io_sync": False})
    copy = ts.open(spec, create=True, dtype=store.dtype, shape=store.shape, chunk_layout=layout, context=context)
    copy.result().write(store).result()
    return partial(read_whole, "n5", folder)


def export(source: Path, folder: str) -> Callable[[], NDArray[Any]]:
    subprocess.run([CHUNKFS, "export", source, f"{folder}/out"], check=True, capture_output=True, timeout=600)
    return partial(read_whole, "n5", f"{folder}/out/s0")


def scattered(read_box: Callable[[tuple[int, ...]], Any]) -> list[str]:
    """300 boxes of 64^3 voxels from all over the slabs, each only once."""
    return [digest(read_box(cell)) for cell in random.Random(0).sample(list(np.ndindex(16, 16, 8)), 300)]


def from_slabs(path: Path) -> list[str]:
    import blosc2

    array = blosc2.open(str(path), mode="r")
    return scattered(lambda cell: array[box(cell[::-1])])


def read_slices(folder: Path) -> NDArray[Any]:
    import tifffile

    return tifffile.imread(sorted(folder.iterdir()), ioworkers=1).T


def races(volumes: Volumes) -> list[Race]:
    def at(name: str) -> Any:
        return lambda: nullcontext(volumes[name])

    def mount(name: str, *flags: object) -> Any:
        return lambda: mounts.chunkfs(volumes[name], *flags)

    def bind(name: str) -> Any:
        return lambda: mounts.bindfs(volumes[name])

    @contextmanager
    def warm(setup: Any, read: Any) -> Iterator[Any]:
        with setup() as place:
            read(place)
            yield place

    @contextmanager
    def busy(setup: Any) -> Iterator[Any]:
        with setup() as place, mounts.busy_neighbours():
            yield place

    @contextmanager
    def remote(*flags: str, mounted: bool = True) -> Iterator[Any]:
        with delayed_server(volumes["shards"], DELAY) as url, ExitStack() as stack:
            yield stack.enter_context(mounts.chunkfs(url, *flags)) if mounted else url

    def s0(root: Path | str, driver: str = "n5") -> NDArray[Any]:
        return read_whole(driver, f"{root}/s0")

    def against_copy(
        name: str, work: str, source: str, target: float, library: Any, raw: str, *flags: object, truth: Any = image
    ) -> Race:
        read = n5 if source == "zarr" else s0
        copy = timed(lambda: nullcontext(volumes.converted(source, *flags)), read, truth)
        others = timed(at(source), library, truth), timed(at(raw), n5, truth)
        return Race(name, work, timed(mount(source, *flags), read, truth), "the copy", copy, target, others)

    n5, own = partial(read_whole, "n5"), partial(read_whole, PRECOMPUTED)
    jpeg, slabs = (
        cache(lambda: own(volumes["jpeg"])),
        cache(lambda: scattered(lambda at: data.slabs()[box(at)].tobytes("F"))),
    )
    shards, scratch = timed(mount("shards"), s0, image), partial(tempfile.TemporaryDirectory, dir=volumes.folder)
    wkw32, gzip = timed(mount("wkw"), s0, image), {"type": "gzip", "level": 6}
    served = timed(lambda: mounts.served(volumes["shards"]), s0, image)
    # fmt: off
    rivals = [Race("chunkmirage", "Gzip shards", shards,
                   "chunkmirage", timed(lambda: mounts.chunkmirage(volumes["shards"]), s0, image))]
    return [
        against_copy("shards", "Gzip shards", "shards", 1.2, own, "raw-64"),
        against_copy("wkw-32", "WKW, 32-voxel blocks", "wkw", 1.2, data.read_wkw, "raw-32"),
        against_copy("wkw-128", "WKW, `--block-size 128`", "wkw", 0.75, data.read_wkw, "raw-128", "--block-size", 128),
        against_copy("blosc2", "Blosc2", "blosc2", 1.0, data.read_blosc2, "raw-uint16", truth=partial(image, "uint16")),
        against_copy("zarr", "Sharded zstd Zarr 3", "zarr", 0.9, partial(read_whole, "zarr3"), "raw-64"),
        Race("daemon", "The daemon's processor time, WKW, 32-voxel blocks", daemon_time(mount("wkw"), s0),
             "bindfs's", daemon_time(bind("raw-32"), n5), 2.3),
        Race("bindfs", "bindfs on raw N5, 32-voxel blocks", timed(bind("raw-32"), n5, image),
             "the copy", timed(lambda: nullcontext(volumes.converted("wkw")), s0, image)),
        Race("labels", "compressed_segmentation shards", timed(mount("labels"), s0, segmentation),
             "bindfs", timed(bind("raw-labels"), n5, segmentation), 1.3),
        Race("busy", "WKW, 32-voxel blocks, beside four busy processes", timed(partial(busy, mount("wkw")), s0, image),
             "bindfs", timed(partial(busy, bind("raw-32")), n5, image), 1.8),
        Race("remote", "Gzip shards, 30 ms per request", timed(remote, s0, image),
             "tensorstore directly", timed(partial(remote, mounted=False), own, image), 1.5),
        Race("as-zarr3", "Gzip shards as `--layout zarr3`",
             timed(mount("shards", "--layout", "zarr3"), partial(s0, driver="zarr3"), image),
             "the N5 layout", shards, 1.1),
        Race("as-precomputed", "Gzip shards as `--layout precomputed`",
             timed(mount("shards", "--layout", "precomputed"), own, image),
             "the N5 layout", shards),
        Race("as-tiff", "Gzip shards as `--layout tiff`, read by tifffile",
             timed(mount("shards", "--layout", "tiff"), lambda root: read_slices(root / "s0"), image),
             "the N5 layout", shards, 1.8),
        Race("bindfs-tiff", "bindfs on exported TIFF slices, read by tifffile",
             timed(lambda: mounts.bindfs(volumes.converted("shards", "--layout", "tiff") / "s0"), read_slices, image),
             "the N5 layout", shards),
        Race("scattered", "Scattered boxes from Blosc2 slabs, `--block-size 64 --cache-size 128M`",
             timed(mount("slabs", "--block-size", 64, "--cache-size", "128M"),
                   lambda root: scattered(lambda cell: memoryview(read_file(root / "s0", cell))[16:]), slabs),
             "slicing with blosc2", timed(at("slabs"), from_slabs, slabs), 5),
        Race("in-order", "One thread, file by file, gzip shards", timed(mount("shards"), files_in_order, true_digests),
             "tensorstore directly", timed(at("shards"), chunks_in_order, true_digests)),
        Race("remote-in-order", "The same, 30 ms per request", timed(remote, files_in_order, true_digests),
             "a local source", timed(mount("shards"), files_in_order, true_digests)),
        Race("readers-16", "16 threads, file by file, gzip shards",
             timed(mount("shards"), partial(files_in_order, readers=16), true_digests),
             "tensorstore directly", timed(at("shards"), partial(chunks_in_order, readers=16), true_digests)),
        Race("second-read", "A second whole read", timed(partial(warm, mount("shards"), s0), s0, image),
             "a raw copy", timed(partial(warm, at("raw-64"), n5), n5, image)),
        Race("jpeg", "JPEG shards", timed(mount("jpeg"), s0, jpeg),
             "tensorstore directly", timed(at("jpeg"), own, jpeg)),
        Race("libfuse2", "WKW, 32-voxel blocks, libfuse 2", timed(mount("wkw", "--libfuse", 2), s0, image),
             "libfuse 3", wkw32),
        Race("serve", "Gzip shards through `serve`", served,
             "the copy", timed(lambda: nullcontext(volumes.converted("shards")), s0, image), 1.5),
        Race("export", "Gzip export of the shards", timed(scratch, lambda to: export(volumes["shards"], to), image),
             "tensorstore directly", timed(scratch, lambda to: convert(volumes["shards"], to, gzip), image)),
        *(rivals if shutil.which("chunkmirage") else ()),
    ]
    # fmt: on
