"""Coarser levels, computed from the last that a source stores.

`kernels` and `halving` are the arithmetic, `footprint` finds the stored chunks below a box of a level and `survey`
their versions, `computed` makes chunks from them, and `pyramid` decides which levels an image gets.
"""
