"""The volumes, written once by each format's own library."""

import shutil
import subprocess
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
import wkw
from numpy.typing import NDArray

from support.frames import write_b2nd
from support.mounts import CHUNKFS
from support.n5 import write_n5
from support.precomputed import create_precomputed, sharding_spec, write_precomputed
from support.voxels import labels
from support.webknossos import write_wkw
from support.zarrs import write_zarr

CHUNK = (64, 64, 64)
SHARDING = sharding_spec("identity", preshift=3, minishard=3, shard=3)  # shards of 256^3 voxels


@cache
def image(dtype: str = "uint8") -> NDArray[Any]:
    """512^3 voxels of smooth texture under noise, which compress about as poorly as electron microscopy."""
    rng = np.random.default_rng(0)
    x, y, z = np.ogrid[:512, :512, :512]
    result = np.empty((512, 512, 512), dtype, "F")
    gain = 1 if dtype == "uint8" else 16
    for at in range(512):
        texture = 40 * np.sin(x / 9 + 2 * np.sin(y / 23)) * np.cos(y / 13 + z[..., at] / 17)
        result[:, :, at] = (gain * (128 + texture[..., 0] + rng.normal(0, 12, (512, 512)))).clip(0, 255 * gain)
    return result


@cache
def segmentation() -> NDArray[Any]:
    return np.asfortranarray(labels((512, 512, 256), side=20))


@cache
def slabs() -> NDArray[Any]:
    """512 MiB, which a cache of 128 MiB cannot hold."""
    return np.tile(image().T, (1, 2, 2)).T


def _tiled(path: Path, copies: int) -> None:
    """The image, repeated along z."""
    sharding = sharding_spec("identity", preshift=3, minishard=3, shard=12)
    volume = create_precomputed(path, (512, 512, 512 * copies), "uint8", chunk=CHUNK, sharding=sharding)
    for copy in range(copies):
        with ts.Transaction() as transaction:
            volume.with_transaction(transaction)[:, :, 512 * copy : 512 * (copy + 1), 0] = image()


_WRITERS: dict[str, Callable[[Path], object]] = {
    "shards": lambda path: write_precomputed(path, image(), chunk=CHUNK, sharding=SHARDING),
    "shards-x10": lambda path: _tiled(path, 10),
    "shards-x16": lambda path: _tiled(path, 16),
    "jpeg": lambda path: write_precomputed(
        path, image(), chunk=CHUNK, encoding="jpeg", sharding=SHARDING | {"data_encoding": "raw"}
    ),
    "labels": lambda path: write_precomputed(
        path, segmentation(), chunk=CHUNK, encoding="compressed_segmentation", sharding=SHARDING
    ),
    "wkw": lambda path: write_wkw(path, image(), block=32, file_blocks=16),
    "blosc2": lambda path: write_b2nd(path, image("uint16"), chunk=(128, 128, 64), block=(128, 32, 16)),
    "zarr": lambda path: write_zarr(path, image(), chunk=64, shard=256),  # zstd is zarr-python's default
    "slabs": lambda path: write_b2nd(path, slabs(), chunk=(1024, 1024, 16), block=(64, 64, 16)),
    "raw-uint16": lambda path: write_n5(path, image("uint16"), chunk=(128, 128, 64), compression="raw"),
    "raw-128": lambda path: write_n5(path, image(), chunk=128, compression="raw"),
    "raw-64": lambda path: write_n5(path, image(), chunk=64, compression="raw"),
    "raw-32": lambda path: write_n5(path, image(), chunk=32, compression="raw"),
    "raw-labels": lambda path: write_n5(path, segmentation(), chunk=64, compression="raw"),
}


class Volumes:
    """`volumes["wkw"]` is the path of that volume, written on first use."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __getitem__(self, name: str) -> Path:
        return self._once(name, _WRITERS[name])

    def converted(self, name: str, *flags: object) -> Path:
        """The copy that a user would make instead of mounting: by default gzip N5, as `export` writes it."""
        command = [CHUNKFS, "export", self[name], *map(str, flags)]
        return self._once("".join(["copy-", name, *command[3:]]), lambda to: subprocess.check_output([*command, to]))

    def _once(self, name: str, write: Callable[[Path], object]) -> Path:
        home = self.folder / name
        if not (home / "done").exists():
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir(parents=True)
            write(home / "data")
            (home / "done").touch()
        return home / "data"


def open_store(driver: str, location: Path | str) -> ts.TensorStore:
    """With a context of its own, so that nothing is cached from round to round."""
    kvstore = f"{location}/" if "://" in str(location) else {"driver": "file", "path": f"{location}/"}
    store = ts.open({"driver": driver, "kvstore": kvstore}, read=True, context=ts.Context()).result()
    return store[..., 0] if driver == "neuroglancer_precomputed" else store.T if driver.startswith("zarr") else store


def read_whole(driver: str, location: Path | str) -> NDArray[Any]:
    """In the order of the stored bytes, which is the fastest for every reader."""
    return open_store(driver, location).read(order="F").result()


def read_wkw(path: Path) -> NDArray[Any]:
    with wkw.Dataset.open(str(path)) as dataset:
        return dataset.read((0, 0, 0), (512, 512, 512))[0]


def read_blosc2(path: Path) -> NDArray[Any]:
    import blosc2

    return blosc2.open(str(path), mode="r")[:].T
