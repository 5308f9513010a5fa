"""Data loading, and other help around a training loop."""

from anfold.utils import data

__all__ = ["data"]
