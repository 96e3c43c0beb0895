"""The tree as a FUSE filesystem. Only `adapter` imports a binding, and only the daemon imports that."""
