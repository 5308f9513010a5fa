"""Data loading and activation checkpointing."""

from anfold.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
