"""Checkpoints: nested state as one safetensors file. Nothing is pickled, so loading runs no code."""

from anfold._core.functions.copying import rebuild_tensor
from anfold.serialization._files import load, save

__all__ = ["load", "rebuild_tensor", "save"]
