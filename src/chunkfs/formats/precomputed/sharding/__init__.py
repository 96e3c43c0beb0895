"""The sharded format, in layers: `spec` has no I/O, `file` is one shard, `kvstore` a folder, `volume` a scale."""
