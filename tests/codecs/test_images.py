import io
import struct

import numpy as np
import pytest
from PIL import Image

from chunkfs.codecs.images import decode_jpeg, decode_png
from chunkfs.errors import SourceError
from support.voxels import noise

UINT8 = np.dtype("uint8")
GREY = noise((24, 16))
DECODERS = {"JPEG": decode_jpeg, "PNG": lambda *arguments: decode_png(*arguments, UINT8)}


def save(pixels, kind, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, kind, **options)
    return stream.getvalue()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
def test_jpeg_gives_the_pixels_that_pillow_does(options):
    data = save(noise((24, 16, 3)), "JPEG", **options)
    np.testing.assert_array_equal(decode_jpeg(memoryview(data), 384, 3), Image.open(io.BytesIO(data)))


def test_a_transparent_colour_adds_no_channel():
    np.testing.assert_array_equal(decode_png(save(GREY, "PNG", transparency=7), 384, 1, UINT8)[..., 0], GREY)


@pytest.mark.parametrize("kind", DECODERS)
def test_an_image_cut_anywhere_is_refused(kind):
    data = save(GREY, kind)
    for length in range(len(data)):
        with pytest.raises(SourceError, match=kind):
            DECODERS[kind](data[:length], 384, 1)


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("pixels", "channels"), [(385, 1), (384, 3), (128, 3)])
def test_an_image_of_another_size_is_refused(kind, pixels, channels):
    with pytest.raises(SourceError, match="16 x 24 pixels of 1 channel"):
        DECODERS[kind](save(GREY, kind), pixels, channels)


def test_absurd_dimensions_are_refused_from_the_header():
    png, jpeg = bytearray(save(GREY, "PNG")), bytearray(save(GREY, "JPEG"))
    struct.pack_into(">II", png, 16, 60000, 60000)
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 60000)
    for kind, data in (("PNG", png), ("JPEG", jpeg)):
        with pytest.raises(SourceError, match="60000 x 60000"):
            DECODERS[kind](data, 384, 1)


def test_png_of_another_depth_is_refused():
    with pytest.raises(SourceError, match="8 bits per sample"):
        decode_png(save(GREY, "PNG"), 384, 1, np.dtype("uint16"))


def test_a_flipped_bit_in_a_png_is_noticed():
    data = save(GREY, "PNG")
    for position in range(len(data) - 12):
        with pytest.raises(SourceError):
            decode_png(data[:position] + bytes([data[position] ^ 4]) + data[position + 1 :], 384, 1, UINT8)
