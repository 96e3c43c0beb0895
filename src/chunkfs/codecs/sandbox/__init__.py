"""Decoders that cannot be trusted with damaged input, and the child processes that run them."""
