"""Rewrites of the graph as the user wrote it, up to the expansion of composites."""
