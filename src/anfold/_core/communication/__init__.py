"""Collectives between processes."""
