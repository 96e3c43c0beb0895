"""An object's attributes as plain values, within a bound."""

import math
import os
from typing import Any

import h5py
import numpy as np

_MAX_ITEMS, _MAX_BYTES = 16 << 10, 256 << 10  # of one attribute
_MAX_TOTAL_BYTES = 2 << 20  # of all, as Python values
_TOO_LARGE = "(left out: too large)"


def read_attributes(identifier: Any) -> tuple[dict[str, Any], int]:
    """With about how much memory they take."""
    manager = h5py.AttributeManager(h5py.HLObject(identifier))
    names: list[bytes] = []
    h5py.h5a.iterate(identifier, names.append)
    attributes: dict[str, Any] = {}
    total = 0
    for name in names:
        value = _read(manager, name)
        size = _weigh(value)
        if total + size > _MAX_TOTAL_BYTES:
            value, size = _TOO_LARGE, 0
        attributes[os.fsdecode(name)] = value
        total += size + len(name) + 150
        if total > 2 * _MAX_TOTAL_BYTES:
            attributes["(further attributes)"] = _TOO_LARGE
            break
    return attributes, total


def _read(manager: Any, name: bytes) -> Any:
    attribute = manager.get_id(name)
    try:
        count, dtype = math.prod(attribute.shape or ()), attribute.dtype
        if count * dtype.itemsize > _MAX_BYTES or (count > _MAX_ITEMS and dtype != "S1"):
            return _TOO_LARGE
        value = manager[name]
    except (TypeError, ValueError, OSError, KeyError) as error:  # as for a type that NumPy lacks
        return f"(cannot be read: {str(error)[:100]})"
    if dtype == "S1" and np.ndim(value) == 1:  # how Imaris stores text
        return _text(value.tobytes().partition(b"\0")[0])
    return _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.void) and value.dtype.names:
        return {name: _plain(value[name]) for name in value.dtype.names}
    if isinstance(value, np.ndarray):
        is_simple = value.dtype.kind in "biuf" and value.itemsize <= 8
        return value.tolist() if is_simple else [_plain(item) for item in value] if value.ndim else _plain(value[()])
    if isinstance(value, bytes):
        return _text(value)
    if isinstance(value, np.floating | np.complexfloating):
        return float(value) if isinstance(value, np.floating) else complex(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, h5py.Reference):  # finding its name would take a search of the whole file
        return "(reference)"
    return None if isinstance(value, h5py.Empty) else value


def _text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _weigh(value: Any) -> int:
    if isinstance(value, list | dict):
        return 64 + sum(map(_weigh, value.values() if isinstance(value, dict) else value))
    return 50 + len(value) if isinstance(value, str | bytes) else 40
