"""What attributes say of the voxels' meaning. Reading needs none of it, so what is malformed is passed over."""

import re
from collections.abc import Mapping
from typing import Any

from chunkfs.formats.metadata import if_valid, integer, number, text
from chunkfs.formats.nodes import Channel

_MAX_CHANNELS = 1 << 16
_COLOUR = re.compile(r"#?([0-9A-F]{6})([0-9A-F]{2})?")  # some writers add an opacity


def member(value: Any, *names: str) -> Any:
    """None unless objects nested by these names lead to it."""
    for name in names:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def channels(ome: Mapping[str, Any], count: int) -> tuple[Channel, ...]:
    """From "omero". A list that is too long was copied from another image, and we cannot tell which are meant."""
    entries = member(ome, "omero", "channels")
    if not isinstance(entries, list) or not 0 < len(entries) <= count <= _MAX_CHANNELS:
        return ()
    return tuple(map(_channel, entries)) + (Channel(),) * (count - len(entries))


def max_id(*attributes: Any) -> int | None:
    """The largest "maxId", which MoBIE and Paintera record. The colours of "image-label" need not name every id."""
    ids = (if_valid(integer, member(each, "maxId")) for each in attributes)
    return max((found for found in ids if found is not None and 0 <= found < 1 << 64), default=None)


def image_label(ome: Mapping[str, Any]) -> dict[str, Any]:
    """The colours and properties of labels, and the path of the image that they label."""
    found: dict[str, Any] = {}
    for name in ("colors", "properties"):
        entries = member(ome, "image-label", name)
        entries = entries if isinstance(entries, list) else []
        if sound := [entry for entry in entries if type(member(entry, "label-value")) in (int, float)]:
            found[name] = sound
    if isinstance(path := member(ome, "image-label", "source", "image"), str):
        found["source"] = {"image": path}
    return found


def _channel(entry: Any) -> Channel:
    colour = _COLOUR.fullmatch((if_valid(text, member(entry, "color")) or "").strip().upper())
    name = if_valid(text, member(entry, "label")) or if_valid(text, member(entry, "name"))
    window = _window(entry, "start", "end") or _window(entry, "min", "max")
    return Channel(name or None, colour[1] if colour else None, window)


def _window(entry: Any, *ends: str) -> tuple[float, float] | None:
    low, high = (if_valid(number, member(entry, "window", end)) for end in ends)
    return None if low is None or high is None or low == high else (low, high)
