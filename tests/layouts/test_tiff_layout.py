"""--layout tiff: what readers find in the slices."""

import io
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import chunkfs
from chunkfs.export.destination import Destination
from chunkfs.layouts.tiff import bands
from support.commands import files_in, invoke
from support.layouts import LAYOUTS, copy_out
from support.n5 import write_n5
from support.precomputed import create_precomputed, write_precomputed
from support.serving import serving
from support.voxels import noise
from support.zarrs import write_ome_zarr, write_zarr

LAYOUT = ("--layout", "tiff")
VOXELS = noise((21, 17, 10), "uint16")
read_stack = LAYOUTS["tiff"].read

OPEN_IN_IMAGEJ = """
public class Open {
    public static void main(String[] paths) {
        for (String path : paths) {
            var isFolder = new java.io.File(path).isDirectory();
            ij.ImagePlus image = null;
            try {
                image = isFolder ? ij.plugin.FolderOpener.open(path) : new ij.io.Opener().openTiff(path, 1);
                if (!isFolder && image != null) image = new ij.io.Opener().openImage(path);
            } catch (RuntimeException refused) {}
            if (image == null) {
                System.out.println("= null");
                continue;
            }
            var c = image.getCalibration();
            var values = new java.util.ArrayList<Double>();
            for (int page = 1; page <= image.getStackSize(); page++) {
                var pixels = image.getStack().getProcessor(page);
                for (int at = 0; at < pixels.getPixelCount(); at++) values.add(c.getCValue((double) pixels.getf(at)));
            }
            System.out.printf("= [[%s, %s, %s], [%s, %s, %s], \\"%s\\", %s, %s]%n",
                c.pixelWidth, c.pixelHeight, c.pixelDepth, c.getX(0), c.getY(0), c.getZ(0),
                c.getUnit().replace((char) 181, 'u'), image.getNChannels(), values);
        }
        System.exit(0);
    }
}
"""


def test_imagej_finds_the_voxels_and_their_place_through_a_mount(tmp_path, mount):
    place = {"offset": (-6, 40, 3), "resolution": (4.5, 6, 40)}
    exact = {name: noise((5, 4, 3), name) for name in ("uint8", "uint16", "int16", "float32")}
    for name, voxels in (exact | {"uint64": noise((5, 4, 3), "uint64")}).items():
        write_precomputed(tmp_path / "all" / name, voxels, **place)
    write_ome_zarr(tmp_path / "all/colour", [colour := noise((5, 4, 3, 2), "uint16")], axes="xyzc")
    write_n5(tmp_path / "all/packed", exact["int16"], attributes={"scale_factor": 0.5, "add_offset": -1000})
    root = mount(tmp_path / "all", *LAYOUT, "--channels", "axis", at=tmp_path / "mounted")
    paths = [*(f"{name}/s0/z00002.tif" for name in exact), "uint16/s0", "colour/s0/z00001.tif", "uint64/s0/z00000.tif"]
    paths.append("packed/s0/z00000.tif")
    (tmp_path / "Open.java").write_text(OPEN_IN_IMAGEJ)
    java = ["java", "-Djava.awt.headless=true", "-cp", "/usr/share/java/ij.jar", tmp_path / "Open.java"]
    printed = subprocess.check_output([*java, *(root / path for path in paths)], text=True, timeout=120)
    *slices, stack, channels, refused, packed = [
        json.loads(line[2:]) for line in printed.splitlines() if line[:2] == "= "
    ]
    assert packed[4] == (exact["int16"][..., 0].T.ravel() * 0.5 - 1000).tolist()

    for found, voxels in zip(slices, exact.values(), strict=True):
        assert found == [
            pytest.approx([4.5, 6, 40]),
            pytest.approx([-27, 240, 200]),
            "nm",
            1,
            voxels[..., 2].T.ravel().tolist(),
        ]
    assert stack == [
        pytest.approx([4.5, 6, 40]),
        pytest.approx([-27, 240, 120]),
        "nm",
        1,
        exact["uint16"].T.ravel().tolist(),
    ]
    assert channels == [[1, 1, 1], [0, 0, 1], "um", 2, colour[:, :, 1].T.ravel().tolist()]
    assert refused is None
    assert "ImageJ cannot open uint64" in invoke("ls", tmp_path / "all/uint64", *LAYOUT).err


@pytest.mark.parametrize(
    "dtype", [f"{kind}{size}" for kind in "uif" for size in (1, 2, 4, 8) if kind != "f" or size > 2]
)
def test_tifffile_and_pillow_read_every_type_that_they_know(tmp_path, dtype):
    voxels = noise((5, 4, 3), dtype)
    data = invoke("cat", write_n5(tmp_path / "a", voxels), "s0/z00001.tif", *LAYOUT).data
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(data)), voxels[..., 1].T, strict=True)
    if dtype in ("u1", "u2", "i2", "i4", "f4"):
        np.testing.assert_array_equal(Image.open(io.BytesIO(data)), voxels[..., 1].T)


@pytest.mark.parametrize(
    ("options", "unit", "size"),
    [
        ({}, "pixel", 1),
        ({"resolution": 0.325, "unit": "um"}, "um", 0.325),
        ({"resolution": 1e-10, "unit": "m"}, "nm", 0.1),
    ],
)
def test_a_cutout_records_its_size_and_where_it_was_cut(tmp_path, options, unit, size):
    with chunkfs.open(write_n5(tmp_path / "a", VOXELS), layout="tiff", crop="3:9,5:,2:", **options) as tree:
        file = tifffile.TiffFile(io.BytesIO(tree.read_bytes("s0/z00001.tif")))
    facts = file.imagej_metadata
    assert (facts["unit"], facts["xorigin"], facts["yorigin"], facts["zorigin"]) == (unit, -3, -5, -3)
    assert (facts["spacing"], *file.pages[0].resolution) == pytest.approx((size, 1 / size, 1 / size), rel=1e-9)


def test_channels_and_time_are_folders_above_the_levels(tmp_path):
    voxels = noise((9, 8, 5, 3, 2))
    source = write_ome_zarr(tmp_path / "a", [voxels, voxels[::2, ::2, ::2]], axes="xyzct")
    assert "48 slices" in invoke("export", source, tmp_path / "b", *LAYOUT).out
    np.testing.assert_array_equal(read_stack(tmp_path / "b/c2/t1/s1"), voxels[::2, ::2, ::2, 2, 1])
    invoke("export", source, tmp_path / "c", *LAYOUT, "--path", "c1/t0/s0")
    np.testing.assert_array_equal(read_stack(tmp_path / "c"), voxels[..., 1, 0])


def test_a_flat_image_is_one_slice(tmp_path):
    invoke("export", write_zarr(tmp_path / "a", VOXELS[..., 0], chunk=8), tmp_path / "b", *LAYOUT)
    np.testing.assert_array_equal(read_stack(tmp_path / "b/s0"), VOXELS[..., :1])


@settings(max_examples=7)
@given(st.tuples(*[st.integers(2, 7)] * 3), st.tuples(*[st.integers(0, 6)] * 3), st.booleans(), st.integers(1, 400))
def test_a_mount_and_an_export_agree_however_bands_fall(chunk, start, is_padded, band_bytes):
    voxels = noise((11, 13, 8, 2), "uint16")
    voxels[: chunk[0], chunk[1] : 2 * chunk[1]] = 7  # absent, so the fill value
    crop, origin = ",".join(f"{at}:" for at in start), "zero" if is_padded else "data"
    expected = voxels[start[0] :, start[1] :, start[2] :]
    expected = np.pad(expected, [(at * is_padded, 0) for at in (*start, 0)])
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(bands, "_BAND_BYTES", band_bytes)
        folder = Path(name)
        source = write_zarr(folder / "a", voxels, chunk=(*chunk, 1 + is_padded), fill=7, axes="xyzc")
        invoke("export", source, folder / "b", *LAYOUT, "--crop", crop, "--origin", origin, "--channels", "axis")
        with chunkfs.open(source, layout="tiff", crop=crop, origin=origin, channels="axis") as tree:
            assert files_in(copy_out(tree, folder / "c")) == files_in(folder / "b")
        np.testing.assert_array_equal(read_stack(folder / "b/s0").swapaxes(2, 3), expected)


def test_names_sort_beyond_99999_slices(tmp_path):
    create_precomputed(tmp_path, (4, 4, 100_001), "uint8")
    with chunkfs.open(tmp_path, layout="tiff") as tree:
        names = tree.listdir("s0")
        assert (names[0], names[-1], names) == ("z000000.tif", "z100000.tif", sorted(names))
        assert not tifffile.imread(io.BytesIO(tree.read_bytes("s0/z100000.tif"))).any()
        for name in ("z00000.tif", "z100001.tif", "z000000.tiff"):
            with pytest.raises(FileNotFoundError):
                tree.read_bytes(f"s0/{name}")


def test_a_slice_over_2_gib_is_refused_and_coarser_levels_work(tmp_path):
    create_precomputed(tmp_path, (50_000, 50_000, 2), "uint8")
    assert "--crop" in invoke("ls", tmp_path, *LAYOUT, code=2).err
    assert "z00001.tif" in invoke("ls", tmp_path, "s0", *LAYOUT, "--crop", ":100,:100,:").out
    create_precomputed(tmp_path, (500, 500, 2), "uint8", resolution=(800, 800, 8))
    listed = invoke("ls", tmp_path, "s1", *LAYOUT)
    assert "z00001.tif" in listed.out
    assert "--crop" in listed.err


def test_slices_get_their_names_only_when_an_export_is_whole(tmp_path, monkeypatch):
    source, dest = write_n5(tmp_path / "a", VOXELS), tmp_path / "b"
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "flush", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        invoke("export", source, dest, *LAYOUT, code=130)
    assert not list(dest.rglob("*.tif"))
    (dest / "s0/z00000.tif.unfinished").rename(dest / "s0/z00000.tif")  # as if it was killed while it renamed them
    (dest / "s0/z00001.tif.unfinished").unlink()
    (source / "0/0/1").unlink()
    assert "(7 kept" in invoke("export", source, dest, *LAYOUT).out
    assert sorted(os.listdir(dest / "s0")) == [f"z{z:05}.tif" for z in range(10)]
    expected = VOXELS.copy()
    expected[:8, :8, 8:] = 0
    np.testing.assert_array_equal(read_stack(dest / "s0"), expected)


def test_damage_fails_the_slices_that_it_touches_and_the_export(tmp_path):
    source = write_n5(tmp_path / "a", VOXELS)
    (source / "1/1/1").write_bytes(b"")
    invoke("cat", source, "s0/z00007.tif", *LAYOUT)
    assert "1/1/1" in invoke("cat", source, "s0/z00008.tif", *LAYOUT, code=1).err
    assert "1/1/1" in invoke("export", source, tmp_path / "b", *LAYOUT, code=1).err
    assert not list((tmp_path / "b").rglob("*.tif"))


def test_a_server_gives_any_range_of_a_slice(tmp_path):
    source = write_n5(tmp_path, VOXELS)
    whole = invoke("cat", source, "s0/z00009.tif", *LAYOUT).data
    with serving(source, *LAYOUT) as served:
        for first, last in [(0, 7), (600, 700), (len(whole) - 3, len(whole) - 1)]:
            assert served.request("/s0/z00009.tif", Range=f"bytes={first}-{last}").body == whole[first : last + 1]


def test_computed_levels_have_slices_too(tmp_path):
    invoke("export", write_n5(tmp_path / "a", VOXELS), tmp_path / "b", *LAYOUT, "--levels", 2, "--downsample", "mean")
    with chunkfs.open(tmp_path / "a", layout="tiff", levels=2) as tree:
        assert files_in(copy_out(tree, tmp_path / "c")) == files_in(tmp_path / "b")
    means = VOXELS[:20, :16].reshape(10, 2, 8, 2, 5, 2).mean(axis=(1, 3, 5))
    np.testing.assert_allclose(read_stack(tmp_path / "b/s1")[:10, :8], means, atol=0.5)


def test_split_channels_that_share_their_source_chunks_each_show_their_own_voxels(tmp_path, mount):
    voxels = noise((32, 32, 8, 3))
    root = mount(write_precomputed(tmp_path / "a", voxels), *LAYOUT, "--channels", "split", at=tmp_path / "mounted")
    for z, channel in np.ndindex(voxels.shape[2:]):  # side by side, so that the other channels' bands are cached
        assert (root / f"c{channel}/s0/z{z:05}.tif").read_bytes().endswith(voxels[:, :, z, channel].tobytes("F"))
