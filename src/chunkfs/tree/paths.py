"""Paths in the tree."""


def join(*steps: object) -> str:
    """A path in the tree. The root, "", is no step."""
    return "/".join(filter(None, map(str, steps)))
