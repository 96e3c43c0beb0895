"""Each race times chunkfs and a peer at the same work, in turn, and checks what both read."""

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

Runner = Callable[[], float]  # does the work once from a fresh start, and gives the seconds


class Race(NamedTuple):
    name: str
    work: str
    ours: Runner
    peer: str
    theirs: Runner
    target: float | None = None


def timed(setup: Callable[[], AbstractContextManager[Any]], read: Callable[[Any], Any], truth: Any) -> Runner:
    """Only `read` is timed. It gives an array, or a function that puts one together from what it read."""

    def run() -> float:
        expected = truth()
        with setup() as place:
            np.ones(1 << 30, np.uint8)  # a virtual machine hands idle memory back, and is slow to get it again
            start = time.perf_counter()
            result = read(place)
            seconds = time.perf_counter() - start
            assert np.array_equal(result() if callable(result) else result, expected), "wrong voxels"
        return seconds

    return run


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
    def remote(*flags: str, mounted: bool = True) -> Iterator[Any]:
        with delayed_server(volumes["shards"], DELAY) as url, ExitStack() as stack:
            yield stack.enter_context(mounts.chunkfs(url, *flags)) if mounted else url

    def s0(root: Path | str) -> NDArray[Any]:
        return read_whole("n5", f"{root}/s0")

    def floor(dtype: str, *block: int) -> Runner:
        return timed(partial(mounts.null_filesystem, dtype, block), n5, lambda: np.zeros((512,) * 3, dtype, "F"))

    n5, own = partial(read_whole, "n5"), partial(read_whole, PRECOMPUTED)
    image16, jpeg = partial(image, "uint16"), lambda: own(volumes["jpeg"])
    shards, scratch = timed(mount("shards"), s0, image), partial(tempfile.TemporaryDirectory, dir=volumes.folder)
    wkw32, bind32 = timed(mount("wkw"), s0, image), timed(bind("raw-32"), n5, image)
    own_shards, own_zarr = timed(at("shards"), own, image), timed(at("zarr"), partial(read_whole, "zarr3"), image)
    own_wkw, own_blosc2 = timed(at("wkw"), data.read_wkw, image), timed(at("blosc2"), data.read_blosc2, image16)
    gzip = {"type": "gzip", "level": 6}
    # fmt: off
    return [
        Race("shards", "whole read, gzip shards", shards, "tensorstore", own_shards, 1.0),
        Race("wkw-128", "whole read, WKW, --block-size 128", timed(mount("wkw", "--block-size", 128), s0, image),
             "wkw", own_wkw, 1.25),
        Race("blosc2", "whole read, Blosc2", timed(mount("blosc2"), s0, image16),
             "blosc2", own_blosc2, 1.25),
        Race("zarr", "whole read, sharded zstd Zarr 3", timed(mount("zarr"), n5, image),
             "tensorstore", own_zarr, 1.5),
        Race("labels", "whole read, compressed_segmentation shards", timed(mount("labels"), s0, segmentation),
             "bindfs", timed(bind("raw-labels"), n5, segmentation), 1.6),
        Race("wkw-32", "whole read, WKW, 32-voxel blocks", wkw32, "bindfs", bind32, 2.5),
        Race("in-order", "one thread, file by file, gzip shards", timed(mount("shards"), files_in_order, true_digests),
             "tensorstore", timed(at("shards"), chunks_in_order, true_digests), 0.6),
        Race("second-read", "second whole read, 256 KiB chunks", timed(partial(warm, mount("shards"), s0), s0, image),
             "raw N5 on disk", timed(partial(warm, at("raw-64"), n5), n5, image), 1.2),
        Race("export", "gzip export of the shards", timed(scratch, lambda to: export(volumes["shards"], to), image),
             "tensorstore", timed(scratch, lambda to: convert(volumes["shards"], to, gzip), image), 1.0),
        Race("serve", "whole read through serve", timed(lambda: mounts.served(volumes["shards"]), s0, image),
             "the mount", shards, 1.5),
        Race("remote", "whole read, 30 ms per request", timed(remote, s0, image),
             "tensorstore", timed(partial(remote, mounted=False), own, image), 1.25),
        Race("remote-in-order", "one thread, file by file, 30 ms per request",
             timed(remote, files_in_order, true_digests),
             "--no-prefetch", timed(partial(remote, "--no-prefetch"), files_in_order, true_digests), 0.2),
        Race("c-order", "whole read into C order, gzip shards",
             timed(mount("shards"), lambda root: open_store("n5", root / "s0").read().result(), image), "tensorstore",
             timed(at("shards"), lambda path: open_store(PRECOMPUTED, path).read().result(), image)),
        Race("jpeg", "whole read, JPEG shards", timed(mount("jpeg"), s0, jpeg),
             "tensorstore", timed(at("jpeg"), own, jpeg)),
        *(Race(f"readers-{count}", f"{count} threads, file by file, gzip shards",
               timed(mount("shards"), partial(files_in_order, readers=count), true_digests),
               "tensorstore", timed(at("shards"), partial(chunks_in_order, readers=count), true_digests))
          for count in (4, 16)),
        Race("libfuse2", "whole read, gzip shards, libfuse 2", timed(mount("shards", "--libfuse", 2), s0, image),
             "libfuse 3", shards),
        Race("libfuse2-wkw", "whole read, 32-voxel blocks, libfuse 2", timed(mount("wkw", "--libfuse", 2), s0, image),
             "libfuse 3", wkw32),
        Race("floor-shards", "floor of gzip shards", floor("uint8", 64, 64, 64), "tensorstore", own_shards),
        Race("floor-wkw-128", "floor of WKW, --block-size 128", floor("uint8", 128, 128, 128), "wkw", own_wkw),
        Race("floor-blosc2", "floor of Blosc2", floor("uint16", 128, 128, 64), "blosc2", own_blosc2),
        Race("floor-zarr", "floor of Zarr", floor("uint8", 64, 64, 64), "tensorstore", own_zarr),
        Race("floor-wkw-32", "floor of WKW, 32-voxel blocks", floor("uint8", 32, 32, 32), "bindfs", bind32),
    ]
    # fmt: on
