"""One seeded volume of synthetic tissue in five formats, each from another library's writer. Run make-samples."""

import shutil
import sys
from pathlib import Path

import numpy as np
import zarr

from support.frames import write_b2nd
from support.n5 import set_attributes, write_n5
from support.precomputed import sharding_spec, write_precomputed
from support.webknossos import write_dataset, write_layer

SHAPE_XYZ = (96, 96, 40)
CHUNK = (32, 32, 32)
NANOMETRES = 200
CELLS = 16


def tissue():
    """Packed cells with dark membranes and round nuclei, and the label of each. Both are x first."""
    rng = np.random.default_rng(7)
    centres = rng.integers(0, SHAPE_XYZ, (CELLS, 3))
    distances = np.linalg.norm(np.moveaxis(np.indices(SHAPE_XYZ), 0, -1)[..., None, :] - centres, axis=-1)
    nearest, second = np.moveaxis(np.sort(distances)[..., :2], -1, 0)
    cell = distances.argmin(axis=-1)
    is_membrane = second - nearest < 1.8
    cytoplasm = rng.integers(190, 240, CELLS)[cell] - 4 * (nearest // 3)
    image = np.select([is_membrane, nearest < 2.5, nearest < 7, nearest < 8.2], [35, 60, 125, 70], cytoplasm)
    return image.astype("uint8"), np.where(is_membrane, 0, cell + 1).astype("uint32")


def precomputed(path, image, labels):
    for factor in (1, 2):
        level, resolution = image[::factor, ::factor, ::factor], [NANOMETRES * factor] * 3
        write_precomputed(path, level, chunk=CHUNK, sharding=sharding_spec(), resolution=resolution)


def webknossos(path, image, labels):
    options = {"mags": [(1, 1, 1), (2, 2, 2)], "block": CHUNK[0], "file_blocks": 4, "block_type": "lz4hc"}
    segmentation = {"category": "segmentation", "elementClass": "uint32", "largestSegmentId": CELLS}
    write_dataset(
        path,
        write_layer(path, "color", image, members={"elementClass": "uint8"}, **options),
        write_layer(path, "cells", labels, members=segmentation, **options),
        scale=[NANOMETRES] * 3,
        unit="nanometer",
    )


def blosc2_frame(path, image, labels):
    write_b2nd(path, image, chunk=CHUNK, block=(32, 32, 8))


def n5(path, image, labels):
    calibration = {"pixelResolution": {"dimensions": [NANOMETRES] * 3, "unit": "nm"}}
    set_attributes(path, {"n5": "2.0.0"})
    write_n5(path / "image", image, chunk=CHUNK, attributes=calibration)


def ome_zarr(path, image, labels):
    group, datasets = zarr.create_group(path), []
    for index, factor in enumerate((1, 2)):
        level_zyx = image[::factor, ::factor, ::factor].T
        group.create_array(str(index), data=level_zyx, chunks=CHUNK, shards=(64, 96, 96), dimension_names=list("zyx"))
        scale = {"type": "scale", "scale": [NANOMETRES * factor] * 3}
        datasets.append({"path": str(index), "coordinateTransformations": [scale]})
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    group.attrs["ome"] = {"version": "0.5", "multiscales": [{"axes": axes, "datasets": datasets}]}


WRITERS = {
    "precomputed": precomputed,
    "webknossos": webknossos,
    "tissue.b2nd": blosc2_frame,
    "tissue.n5": n5,
    "tissue.ome.zarr": ome_zarr,
}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    volumes = tissue()
    for name, write in WRITERS.items():
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        write(folder / name, *volumes)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
