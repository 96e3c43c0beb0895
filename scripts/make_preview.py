"""Make docs/images/preview.png: `chunkfs preview` of a generated volume that resembles EM, with its labels.

Run it with the development environment's Python. The volume is seeded, so the picture is the same each time.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from support.precomputed import write_precomputed  # noqa: E402

SHAPE = (320, 224, 112)
RESOLUTION = (8, 8, 16)  # nm


def smooth_noise(rng, nanometres):
    """Of unit variance, with features of about that size."""
    waves = np.meshgrid(*map(np.fft.fftfreq, SHAPE, RESOLUTION), indexing="ij", sparse=True)
    damping = np.exp(-2 * (np.pi * nanometres) ** 2 * sum(wave**2 for wave in waves))[..., : SHAPE[2] // 2 + 1]
    field = np.fft.irfftn(np.fft.rfftn(rng.standard_normal(SHAPE, "float32")) * damping, SHAPE, (0, 1, 2))
    return (field / field.std()).astype("float32")


def tissue(rng, cells=150):
    """Warped Voronoi cells with dark membranes, mitochondria and vesicles. Gives the image and the labels."""
    axes = [np.arange(size, dtype="float32") * step for size, step in zip(SHAPE, RESOLUTION, strict=True)]
    places = [axis + 45 * smooth_noise(rng, 110) for axis in np.meshgrid(*axes, indexing="ij", sparse=True)]
    nearest, second = np.full((2, *SHAPE), np.inf, "float32")
    labels = np.zeros(SHAPE, "uint64")
    for label, centre in enumerate((rng.random((cells, 3)) * SHAPE * RESOLUTION).astype("float32"), 1):
        distance = sum((place - at) ** 2 for place, at in zip(places, centre, strict=True))
        labels[distance < nearest] = label
        second, nearest = np.minimum(second, np.maximum(nearest, distance)), np.minimum(nearest, distance)
    depth = np.sqrt(second) - np.sqrt(nearest)  # grows with the distance from the membrane

    image = rng.normal(185, 9, cells + 1)[labels] + 7 * smooth_noise(rng, 12)
    blobs = smooth_noise(rng, 70) - 2.5 * np.exp(-depth / 45) - 1.15
    image -= (blobs > 0) * (62 + 16 * np.tanh(2 * smooth_noise(rng, 9))) + 50 * np.exp(-((blobs / 0.09) ** 2))
    has_vesicles = (rng.random(cells + 1) < 0.4)[labels] & (blobs < -0.2) & (depth > 35)
    image -= 60 * has_vesicles * np.exp(-(((smooth_noise(rng, 15) - 1.5) / 0.4) ** 2))
    image -= 125 * np.exp(-((depth / 17) ** 2))
    labels[depth < 12] = 0
    return np.clip(image + rng.normal(0, 7, SHAPE), 1, 255).astype("uint8"), labels


def main():
    with tempfile.TemporaryDirectory() as folder:
        em, cells, png = Path(folder, "em"), Path(folder, "cells"), Path(folder, "preview.png")
        image, labels = tissue(np.random.default_rng(7))
        write_precomputed(em, image, chunk=(64, 64, 32), resolution=RESOLUTION)
        write_precomputed(cells, labels, chunk=(64, 64, 32), resolution=RESOLUTION, type="segmentation")
        flags = ["--add", f"cells={cells}", "--overlay", "cells", "--size", "320", "-o", png]
        subprocess.run([sys.executable, "-m", "chunkfs", "preview", em, *flags], check=True)
        picture = Image.open(png).quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=2)
        picture.save(ROOT / "docs/images/preview.png", optimize=True)


if __name__ == "__main__":
    main()
