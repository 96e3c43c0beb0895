"""Fetching, decoding, caching and prefetch, within one budget of memory. It knows no output format."""
