"""Libraries that only some formats need."""

from importlib import import_module
from typing import Any

from chunkfs.errors import SourceError


def lab_library(name: str, format: str) -> Any:
    """The module `name`, imported only now. If it is not installed, the error names the remedy."""
    try:
        return import_module(name)
    except ImportError:
        raise SourceError(f'{format} needs {name}, which is an extra: run `pip install ".[lab]"` in a clone') from None
