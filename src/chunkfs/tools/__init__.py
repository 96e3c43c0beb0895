"""What can be done with a tree without mounting it. Nothing here needs FUSE."""
