"""The output formats. Only this layer knows what their files are called and what is in them.

Each is a package with `create(options, export) -> Layout`, and a line in `chunkfs.options.LAYOUTS`.
"""

from importlib import import_module

from chunkfs.layouts.base import Layout
from chunkfs.options import LAYOUTS, ExportOptions, ViewOptions


def open_layout(options: ViewOptions, export: ExportOptions | None) -> Layout:
    """`export` is None for a tree that is read as it stands, whose chunks are never compressed."""
    layout: Layout = import_module(f"{__name__}.{LAYOUTS[options.layout].package}").create(options, export)
    return layout
