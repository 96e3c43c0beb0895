"""Make docs/images/view.png: `chunkfs view` of a generated volume and its labels, in headless Chromium.

Run it with the development environment's Python.
"""

import io
import tempfile
from pathlib import Path

import numpy as np
from make_preview import RESOLUTION, ROOT, tissue
from PIL import Image
from scipy.ndimage import find_objects, gaussian_filter
from skimage.measure import marching_cubes

from support.browser import chromium, resize, wait_until_drawn
from support.meshes import write_meshes, write_names
from support.precomputed import write_precomputed
from support.serving import viewing

MARGIN = 4


def meshes_of(labels):
    for label, box in enumerate(find_objects(labels.astype(int)), 1):
        solid = gaussian_filter(np.pad(labels[box] == label, MARGIN).astype("float32"), (2, 2, 1)) if box else 0
        if np.max(solid) > 0.5:
            vertices, triangles, *_ = marching_cubes(solid, 0.5, step_size=2)
            yield label, ((vertices + [side.start - MARGIN + 0.5 for side in box]) * RESOLUTION, triangles)


def write_volumes(folder):
    image, labels = tissue(np.random.default_rng(7))
    em = write_precomputed(folder / "em", image.astype("uint16") * 16, chunk=(64, 64, 32), resolution=RESOLUTION)
    cells = write_precomputed(folder / "cells", labels, chunk=(64, 64, 32), resolution=RESOLUTION, type="segmentation")
    meshes = dict(meshes_of(labels))
    write_meshes(cells, meshes)
    write_names(cells, {label: f"cell {label}" for label in meshes})
    return em, cells


def main():
    with tempfile.TemporaryDirectory() as temporary, chromium() as browser:
        with viewing(*write_volumes(Path(temporary))) as served:
            resize(browser, 880, 600)
            browser.get(served.link)
            wait_until_drawn(browser)
            picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
        picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2).save(ROOT / "docs/images/view.png", optimize=True)


if __name__ == "__main__":
    main()
