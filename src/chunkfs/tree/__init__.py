"""The Tree interface: look up, list, read and walk. The mount and every tool read through it."""

from chunkfs.tree.tree import Tree, join, shared_tree, tidy

__all__ = ["Tree", "join", "shared_tree", "tidy"]
