"""The top-level names for differentiation and compilation."""

import dataclasses

from anfold._core.backends.registry import backends
from anfold._core.differentiation import backward_cache
from anfold._core.support.counters import counters
from anfold._core.support.errors import error
from anfold._core.tensor.grad_modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from anfold._core.tracing.jit import compile, jit
from anfold._core.transforms.control import cond
from anfold._core.transforms.gradients import grad, value_and_grad
from anfold._core.transforms.mapping import vmap

__all__ = [
    "compile",
    "cond",
    "enable_grad",
    "grad",
    "inference_mode",
    "is_grad_enabled",
    "jit",
    "memory_allocated",
    "no_grad",
    "set_grad_enabled",
    "stats",
    "value_and_grad",
    "vmap",
]


def stats() -> dict[str, int]:
    """Counts for this process: jitted calls that built a graph (`traces`), kernels, and use of the backward cache."""
    return dataclasses.asdict(counters) | {"bprop_entries": backward_cache.entries()}


def memory_allocated(device: object = "cpu") -> int:
    """The bytes that live tensors and tapes hold, without the free blocks of the pool."""
    kind = "cuda" if isinstance(device, int) else str(device).partition(":")[0]
    if kind not in backends:
        raise error(RuntimeError, "memory_allocated", f"no tensors can be on device {str(device)!r}")
    return backends[kind].live_bytes()
