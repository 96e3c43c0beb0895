"""Ways to read a tree back. All give arrays in N5 axis order, x first."""

import itertools
import json
import struct

import numpy as np
import tensorstore as ts


def open_n5(path):
    return ts.open({"driver": "n5", "kvstore": {"driver": "file", "path": f"{path}/"}}, read=True).result()


def read_n5(path):
    """A dataset on disk or in a mount, as tensorstore reads it."""
    return open_n5(path).read().result()


def attributes_of(tree, path=""):
    return json.loads(tree.read_bytes(f"{path}/attributes.json"), parse_constant=_not_json)


def read_tree(tree, path):
    """A dataset of a `chunkfs.open` tree, put together from its chunk files by the N5 specification alone."""
    attributes = attributes_of(tree, path)
    shape, block = attributes["dimensions"], attributes["blockSize"]
    result = np.zeros(shape, attributes["dataType"])
    for cell in itertools.product(*(range(-(-size // step)) for size, step in zip(shape, block, strict=True))):
        try:
            data = tree.read_bytes("/".join([path, *map(str, cell)]))
        except FileNotFoundError:
            continue
        target = result[tuple(slice(i * step, (i + 1) * step) for i, step in zip(cell, block, strict=True))]
        header = struct.pack(f">HH{len(shape)}I", 0, len(shape), *target.shape)
        assert data[: len(header)] == header
        values = np.frombuffer(data, result.dtype.newbyteorder(">"), offset=len(header))
        target[...] = values.reshape(target.shape, order="F")
    return result


def _not_json(constant):
    raise AssertionError(f"{constant} is not strict JSON")
