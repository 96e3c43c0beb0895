"""The N5 tree: paths, attributes, regridding and prefetch. The mount and every tool read through `Tree`."""
