"""The flags of cuDNN. As in PyTorch, they have no bearing on tensors on the CPU."""

import sys
from types import ModuleType
from typing import Any

from anfold._core.runtime.device import CUDA
from anfold._core.support.nvidia import package
from anfold._core.support.settings import settings

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available", "version"]

enabled: bool
deterministic: bool
allow_tf32: bool
benchmark = False  # a hint about speed; engines are always chosen by cuDNN's heuristics


def version() -> int | None:
    """cuDNN's version as one number, or None if it is not installed or there is no GPU."""
    try:
        return int(package("cudnn").backend_version()) if CUDA.backend.is_available() else None
    except RuntimeError:  # the package or its library is missing
        return None


def is_available() -> bool:
    """Whether cuDNN is installed and there is a GPU to use it on."""
    return version() is not None


def _flag(name: str) -> property:
    def change(_: object, value: bool) -> None:
        changes: dict[str, Any] = {name: bool(value)}
        settings.gpu = settings.gpu._replace(**changes)

    return property(lambda _: getattr(settings.gpu, name), change)


class _Module(ModuleType):
    enabled = _flag("cudnn")
    deterministic = _flag("cudnn_deterministic")
    allow_tf32 = _flag("convolution_tf32")


sys.modules[__name__].__class__ = _Module
