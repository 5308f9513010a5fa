"""Checkpoints: nested state as one safetensors file, and other people's files. Loading runs no code."""

from anfold._core.functions.copying import rebuild_tensor
from anfold.serialization._files import load, save

__all__ = ["load", "rebuild_tensor", "save"]
