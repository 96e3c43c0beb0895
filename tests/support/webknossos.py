"""WKW folders made by the wkw package, and webKnossos datasets around them. Arrays are x, y, z and optionally c."""

import json

import numpy as np
import wkw

BLOCK_TYPES = {"raw": 1, "lz4": 2, "lz4hc": 3}


def write_wkw(path, array, *, offset=(0, 0, 0), block=8, file_blocks=2, block_type="lz4"):
    """A mag folder that holds `array` at `offset`, in files of `file_blocks` blocks a side."""
    array_cxyz = np.moveaxis(array.reshape(*array.shape[:3], -1), 3, 0)
    header = wkw.Header(
        array.dtype.type, len(array_cxyz), block_len=block, file_len=file_blocks, block_type=BLOCK_TYPES[block_type]
    )
    # Compressed files can only be written whole.
    side = block * file_blocks
    padding = [(start % side, -(start + size) % side) for start, size in zip(offset, array.shape, strict=False)]
    path.mkdir(parents=True, exist_ok=True)
    with wkw.Dataset.create(str(path), header) as dataset:
        corner = [start - start % side for start in offset]
        dataset.write(corner, np.asfortranarray(np.pad(array_cxyz, [(0, 0), *padding])))
    return path


def mag_name(mag):
    return str(mag[0]) if len(set(mag)) == 1 else "-".join(map(str, mag))


def at_mag(array, mag, offset=(0, 0, 0)):
    """What `write_layer` stores for a mag: the nearest voxels, over the bounding box rounded outward."""
    picks = [
        np.clip(np.arange(start // factor, -(-(start + size) // factor)) * factor - start, 0, size - 1)
        for start, size, factor in zip(offset, array.shape, mag, strict=False)
    ]
    return array[np.ix_(*picks)]


def layer_entry(name, shape, *, offset=(0, 0, 0), mags=((1, 1, 1),), **members):
    """A layer's entry in datasource-properties.json. `members` are added to it."""
    return {
        "name": name,
        "category": "color",
        "dataFormat": "wkw",
        "boundingBox": {"topLeft": list(offset), "width": shape[0], "height": shape[1], "depth": shape[2]},
        "mags": [{"mag": list(mag)} for mag in mags],
        **members,
    }


def write_layer(dataset, name, array, *, offset=(0, 0, 0), mags=((1, 1, 1),), members=None, **wkw_options):
    """Write a WKW layer's mags, and give its entry for `write_dataset`."""
    for mag in mags:
        corner = [start // factor for start, factor in zip(offset, mag, strict=True)]
        write_wkw(dataset / name / mag_name(mag), at_mag(array, mag, offset), offset=corner, **wkw_options)
    return layer_entry(name, array.shape, offset=offset, mags=mags) | (members or {})


def write_dataset(path, *layers, scale=(4, 4, 40), unit=None):
    """`write_dataset(path, write_layer(path, "color", array))`. Without `unit`, the scale takes the older form."""
    path.mkdir(parents=True, exist_ok=True)
    properties = {
        "id": {"name": path.name, "team": ""},
        "scale": {"factor": scale, "unit": unit} if unit else scale,
        "dataLayers": layers,
    }
    (path / "datasource-properties.json").write_text(json.dumps(properties, indent=2))
    return path
