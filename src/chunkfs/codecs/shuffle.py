"""The byte shuffle of HDF5 and numcodecs: the first bytes of all items, then the second bytes, and so on."""

import numpy as np

from chunkfs.codecs import Bytes


def unshuffle(data: Bytes, width: int) -> Bytes:
    """Bytes beyond the last whole item stay in place: netCDF shuffles after adding its checksum."""
    count = len(data) // width
    if width == 1 or count <= 1:
        return data
    planes, result = np.frombuffer(data, np.uint8), np.empty(len(data), np.uint8)
    items = result[: count * width].reshape(count, width)
    if width <= 16:  # NumPy is several times faster along the long axis
        for byte in range(width):
            items[:, byte] = planes[byte * count : (byte + 1) * count]
    else:
        items[:] = planes[: count * width].reshape(width, count).T
    result[count * width :] = planes[count * width :]
    return result.data
