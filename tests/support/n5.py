"""N5 datasets made by tensorstore, and single blocks for what it cannot write. Arrays are x first."""

import json
import math
import struct

import numpy as np
import tensorstore as ts

COMPRESSIONS = {
    "raw": {"type": "raw"},
    "gzip": {"type": "gzip"},
    "zlib": {"type": "gzip", "useZlib": True},
    "bzip2": {"type": "bzip2"},
    "xz": {"type": "xz", "preset": 0},
    "zstd": {"type": "zstd"},
    "blosc": {"type": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 1},
    "snappy": {"type": "blosc", "cname": "snappy", "clevel": 5, "shuffle": 2},
}


def write_n5(path, array_xyz, *, chunk=8, compression="gzip", attributes=None):
    """A dataset at `path`. `compression` is a key of COMPRESSIONS or an N5 object. Chunks of zeros are not stored."""
    metadata = {
        "dimensions": list(array_xyz.shape),
        "blockSize": np.broadcast_to(chunk, array_xyz.ndim).tolist(),
        "dataType": array_xyz.dtype.name,
        "compression": COMPRESSIONS[compression] if isinstance(compression, str) else compression,
    }
    spec = {"driver": "n5", "kvstore": {"driver": "file", "path": f"{path}/"}, "metadata": metadata}
    context = ts.Context({"file_io_sync": False})
    ts.open(spec, create=True, delete_existing=True, context=context).result().write(array_xyz).result()
    if attributes:
        set_attributes(path, attributes)
    return path


def set_attributes(path, attributes):
    """Add to the attributes of a group or dataset, creating it if need be. None removes a member."""
    path.mkdir(parents=True, exist_ok=True)
    file = path / "attributes.json"
    merged = (json.loads(file.read_text()) if file.exists() else {}) | attributes
    file.write_text(json.dumps({name: value for name, value in merged.items() if value is not None}))
    return path


def write_block(dataset, cell, values, *, compress=bytes, shape=None):
    """One block file. With `shape`, it is a varlength block of that nominal shape."""
    header = struct.pack(f">HH{len(cell)}I", shape is not None, len(cell), *(shape or values.shape))
    count = b"" if shape is None else struct.pack(">I", math.prod(values.shape))
    file = dataset.joinpath(*map(str, cell))
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(header + count + compress(values.astype(values.dtype.newbyteorder(">")).tobytes("F")))
    return file
