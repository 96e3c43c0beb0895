"""Damage, change and servers. tifffile would log most of these troubles and carry on."""

import errno
import sys
import threading

import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import chunkfs
from support.commands import invoke
from support.mounts import eventually
from support.tiffs import cut, patch, read, set_next, set_tag, write_pages, write_tiff
from support.voxels import labels, noise

ARRAY = noise((20, 18, 6), "u2")
ZYX = {"axes": "ZYX"}
WRITERS = {
    "plain": lambda path: write_pages(path, ARRAY.T, rowsperstrip=5),
    "shaped": lambda path: write_tiff(path, ARRAY, tile=(16, 16), compression="lzw", predictor=True),
    "imagej": lambda path: write_tiff(path, ARRAY, imagej=True, metadata=ZYX),
    "ome": lambda path: write_tiff(path, ARRAY, ome=True, metadata=ZYX, compression="zlib", bigtiff=True),
}


@pytest.mark.parametrize("kind", WRITERS)
@given(keep=st.floats(0, 0.999))
def test_a_file_cut_short_never_passes_for_a_shorter_stack(tmp_path_factory, kind, keep):
    path = WRITERS[kind](tmp_path_factory.mktemp("cut") / "a.tif")
    cut(path, int(keep * path.stat().st_size))
    planes = []
    try:
        with chunkfs.open(path) as tree:
            for z in range(6):
                planes.append(tree.array("s0")[:, :, z])
    except chunkfs.SourceError as error:
        assert "a.tif" in str(error)  # noqa: PT017
    for z, plane in enumerate(planes):
        assert_array_equal(plane, ARRAY[..., z])


@pytest.mark.parametrize("kind", WRITERS)
@given(at=st.integers(-600, 400), value=st.sampled_from([0, 1, 127, 255]))
def test_a_changed_byte_raises_nothing_but_our_own_errors(tmp_path_factory, kind, at, value):
    path = WRITERS[kind](tmp_path_factory.mktemp("flip") / "a.tif")
    patch(path, at % path.stat().st_size, "B", value)
    try:
        with chunkfs.open(path) as tree:
            array = tree.array("s0")
            assert array[(slice(20),) * array.ndim].size
    except (chunkfs.ChunkfsError, FileNotFoundError) as error:
        assert "cannot be decoded" not in str(error)  # noqa: PT017


@pytest.mark.parametrize(("target", "cause"), [(1 << 30, "lies beyond the file"), (8, "loops back")])
def test_a_broken_chain_ends_in_a_plane_that_fails(tmp_path, caplog, target, cause):
    path = set_next(write_pages(tmp_path / "a.tif", ARRAY.T), 3, target)
    with chunkfs.open(path) as tree:
        assert tree.array("s0").shape == (20, 18, 5)
        assert_array_equal(tree.array("s0")[..., :4], ARRAY[..., :4])
        with pytest.raises(chunkfs.SourceError, match=cause):
            tree.array("s0")[..., 4]
    assert [record.name.partition(".")[0] for record in caplog.records if cause in record.message][:1] == ["chunkfs"]
    assert "tifffile" not in {record.name for record in caplog.records}
    invoke("verify", path, code=1)


@pytest.mark.parametrize(("subifds", "kept", "lost"), [(1, "s0", "s1"), (None, "series0/s0", "series1/s0")])
def test_a_level_or_series_that_is_cut_off_fails(tmp_path, subifds, kept, lost):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as writer:
        writer.write(ARRAY.T, subifds=subifds, compression="zlib")
        writer.write(ARRAY.T[:, ::2, ::2], compression="zlib")
    with tifffile.TiffFile(path) as file:
        cut(path, file.pages[0].subifds[0] if subifds else file.pages[6].offset)
    assert_array_equal(read(path, kept), ARRAY)
    with pytest.raises(chunkfs.SourceError, match="lies beyond the file"):
        read(path, lost)


def test_a_chain_that_ends_before_the_stated_length(tmp_path):
    with pytest.raises(chunkfs.SourceError, match="has no page 4"):
        read(set_next(write_tiff(tmp_path / "a.tif", ARRAY, compression="zlib"), 3, 0))


@pytest.mark.parametrize(
    ("tag", "value", "cause"),
    [
        ("StripByteCounts", (0, 320), "claims 0 bytes"),
        ("StripOffsets", (0, 900), "at byte 0"),
        ("StripByteCounts", (400, 319), "should hold 320"),
        ("StripOffsets", (900,), "lists 1 strips"),
        ("ImageWidth", 19, "plane 2 has 19 x 18"),
    ],
)
def test_a_bad_page_fails_alone(tmp_path, tag, value, cause):
    path = write_tiff(tmp_path / "a.tif", ARRAY, rowsperstrip=10, ome=True, metadata=ZYX)
    with chunkfs.open(set_tag(path, tag, value, page=2)) as tree:
        assert_array_equal(tree.array("s0")[..., 3:], ARRAY[..., 3:])
        with pytest.raises(chunkfs.SourceError, match=rf"a\.tif.*{cause}"):
            tree.array("s0")[..., 2]


@pytest.mark.parametrize("compression", ["zlib", "lzw", "zstd", "packbits", "jpeg", "webp", "jpeg2000", "png"])
def test_a_segment_that_is_cut_short_is_not_padded(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", noise((32, 32, 3)), compression=compression)
    with tifffile.TiffFile(path) as file:
        (count,) = file.pages[0].databytecounts
    with pytest.raises(chunkfs.SourceError, match=r"a\.tif"):
        read(set_tag(path, "StripByteCounts", count * 3 // 4))


@pytest.mark.parametrize("compression", ["zlib", "zstd", "jpeg", "webp", "jpeg2000", "png"])
def test_a_segment_cannot_expand_beyond_its_size(tmp_path, compression):
    array = labels((512, 512, 3), "u1", side=256)
    tifffile.imwrite(path := tmp_path / "a.tif", array, compression=compression, rowsperstrip=512, metadata=None)
    with pytest.raises(chunkfs.SourceError, match=r"expands to more|buffer is smaller|claims 512 x 512"):
        read(set_tag(set_tag(path, "ImageWidth", 16), "ImageLength", 16))


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_an_absurd_shape_is_refused(tmp_path, compression):
    path = write_tiff(tmp_path / "a.tif", ARRAY[..., 0], compression=compression, metadata=None)
    for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
        set_tag(path, tag, 1 << 30)
    with pytest.raises(chunkfs.SourceError, match=r"limit|incomplete"):
        chunkfs.open(path)


def test_a_missing_library_names_the_remedy(tmp_path, monkeypatch):
    path = write_tiff(tmp_path / "a.tif", ARRAY)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(chunkfs.SourceError, match=r"needs tifffile.*\[lab\]"):
        chunkfs.open(path)


def test_old_directories_are_never_applied_to_a_new_file(tmp_path, mount):
    path = write_tiff(tmp_path / "a.tif", labels(ARRAY.shape, "u2"), compression="zlib")
    dataset = mount(path, "--ttl", 1, "--no-prefetch") / "s0/0/0"
    (dataset / "4").stat()
    write_tiff(path, ARRAY, compression="zlib")

    def is_new():
        try:
            assert (dataset / "4").read_bytes()[16:] == ARRAY[..., 4].astype(">u2").tobytes("F")
        except OSError as error:
            assert error.errno == errno.ESTALE  # noqa: PT017
            return False
        return True

    eventually(is_new)


def test_a_server_is_asked_only_for_ranges(tmp_path, faulty):
    array = noise((512, 512, 24))
    write_tiff(tmp_path / "a.tif", array, imagej=True, metadata=ZYX, tile=(256, 256), compression="zlib")
    with chunkfs.open(f"{faulty.url}/a.tif", prefetch=False) as tree:
        assert_array_equal(tree.array("s0")[:256, :256, 1], array[:256, :256, 1])
    assert sum(len(exchange.body) for exchange in faulty.asked_for("a.tif", "GET")) < array.nbytes / 8


def test_regular_directories_are_fetched_together(tmp_path, faulty):
    path = write_pages(tmp_path / "a.tif", noise((16, 600, 600)))
    with tifffile.TiffFile(path) as file:
        ranges = {f"bytes={page.offset}-{page.offset + 1023}" for page in file.pages[12:]}
    together = threading.Barrier(len(ranges), timeout=20)
    faulty.fault = lambda exchange: exchange.asked.get("Range") in ranges and together.wait()
    with chunkfs.open(f"{faulty.url}/a.tif", ttl=1000) as tree:
        assert tree.array("s0").shape == (600, 600, 16)
    assert not together.broken


def test_a_failing_server_is_not_taken_for_the_end_of_the_chain(tmp_path, faulty):
    write_pages(tmp_path / "a.tif", noise((4, 600, 600)))
    is_late = lambda exchange: exchange.asked.get("Range", "").startswith("bytes=72")  # noqa: E731
    faulty.fault = lambda exchange: is_late(exchange) and exchange.answer(403)
    with pytest.raises(chunkfs.SourceError, match="403"):
        chunkfs.open(f"{faulty.url}/a.tif")
