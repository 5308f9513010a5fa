"""Data loading and activation checkpointing."""

from anfold.utils import checkpoint, data, hooks

__all__ = ["checkpoint", "data", "hooks"]
