"""Passes that group loops into kernels."""
