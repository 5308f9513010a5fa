"""Loading NVIDIA's Python packages, which are optional and slow to import."""

import importlib
from typing import Any

from anfold._core.support.errors import error

INSTALL = "Install NVIDIA's packages with: pip install 'anfold[cuda]', or 'anfold[cuda12]' beside PyTorch for CUDA 12"


class UnavailableError(RuntimeError):
    """There is no GPU to use, or something that it needs is not installed."""


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as failure:
        raise error(UnavailableError, "cuda", f"cannot load {name} ({failure}). {INSTALL}") from None
