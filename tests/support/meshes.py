"""Meshes, skeletons and segment properties for a precomputed segmentation, written from the format's description."""

import itertools
import json
import struct

import numpy as np

from support.precomputed import edit_info


def box_mesh(start, stop):
    """Vertices in nanometres, and triangles."""
    corners = np.array(list(itertools.product(*zip(start, stop, strict=True))))
    faces = [(0, 1, 3, 2), (4, 6, 7, 5), (0, 4, 5, 1), (2, 3, 7, 6), (0, 2, 6, 4), (1, 5, 7, 3)]
    return corners, [triangle for a, b, c, d in faces for triangle in ((a, b, c), (a, c, d))]


def write_meshes(volume, meshes):
    """In the legacy format, which has no `info`. `meshes` maps each label to its vertices and triangles."""
    folder = _store(volume, "mesh")
    for label, (vertices, triangles) in meshes.items():
        (folder / f"{label}:0").write_text(json.dumps({"fragments": [f"{label}:0:0"]}))
        data = np.asarray(vertices, "<f4").tobytes() + np.asarray(triangles, "<u4").tobytes()
        (folder / f"{label}:0:0").write_bytes(struct.pack("<I", len(vertices)) + data)


def write_skeletons(volume, lines):
    """`lines` maps each label to the points, in nanometres, of an unbranched skeleton."""
    folder = _store(volume, "skeletons")
    (folder / "info").write_text(json.dumps({"@type": "neuroglancer_skeletons"}))
    for label, points in lines.items():
        edges = np.array(list(itertools.pairwise(range(len(points)))), "<u4")
        data = np.asarray(points, "<f4").tobytes() + edges.tobytes()
        (folder / str(label)).write_bytes(struct.pack("<II", len(points), len(edges)) + data)


def write_names(volume, names):
    inline = {
        "ids": list(map(str, names)),
        "properties": [{"id": "label", "type": "label", "values": [*names.values()]}],
    }
    info = {"@type": "neuroglancer_segment_properties", "inline": inline}
    (_store(volume, "segment_properties") / "info").write_text(json.dumps(info))


def _store(volume, kind):
    edit_info(volume, lambda info: info.update({kind: f"my_{kind}"}))
    (volume / f"my_{kind}").mkdir()
    return volume / f"my_{kind}"
