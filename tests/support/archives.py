"""Zip archives from the standard library's writer."""

import shutil
import zipfile

from support.n5 import write_n5
from support.zarrs import write_zarr


def write_zip(path, folder, *, method=zipfile.ZIP_STORED, top="", extra=None):
    """The files in `folder`, with `top` before each name, and then the members in `extra`."""
    with zipfile.ZipFile(path, "w", method) as archive:
        for file in sorted(file for file in folder.rglob("*") if file.is_file()):
            archive.write(file, top + str(file.relative_to(folder)))
        for name, data in (extra or {}).items():
            archive.writestr(name, data)
    return path


def _zipped(write, method, top=""):
    def write_sample(path, array):
        folder = path.with_name(f"{path.name}-unzipped")
        write(folder, array)
        write_zip(path, folder, method=method, top=top)
        shutil.rmtree(folder)
        return path

    return write_sample


def _zarr(path, array):
    write_zarr(path, array, chunk=8, version=2)


def _sharded_zarr(path, array):
    write_zarr(path, array, chunk=8, shard=16)


def _n5(path, array):
    write_n5(path / "em", array, chunk=8)


SAMPLES = {
    "zip-stored-zarr": (_zipped(_sharded_zarr, zipfile.ZIP_STORED), "", True),
    "zip-deflated-zarr": (_zipped(_zarr, zipfile.ZIP_DEFLATED), "", True),
    "zip-n5": (_zipped(_n5, zipfile.ZIP_STORED, top="data.n5/"), "em", True),
}
