"""The streams, graphs and switches of PyTorch's CUDA side."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch

_C: Any = torch._C


def current_stream(index: int) -> int:
    return int(_C._cuda_getCurrentRawStream(index))


set_cudnn_benchmark = _C._set_cudnn_benchmark  # the public switch can be frozen


def allows_tf32(op: str) -> bool:
    """For "matmul" or "conv". The older switches raise once a program has used the newer ones."""
    return bool(_C._get_fp32_precision_getter("cuda", op) == "tf32")


# What marks or changes the order of a GPU's work, or runs work that no mode sees. A build without CUDA lacks some.
_cuda: Any = torch.cuda
ORDERING = [
    (owner, name, reason)
    for owner, names, reason in (
        (_C, "_cuda_setStream _accelerator_setStream", "the current stream changes"),
        (_cuda.Stream, "__enter__ __exit__", "the current stream changes"),
        (_C, "_cuda_synchronize _accelerator_synchronizeDevice", "Python waits for the GPU"),
        (_cuda.Stream, "synchronize query", "Python waits for the GPU"),
        (_cuda.Event, "record", "an event is recorded"),
        (_cuda.CUDAGraph, "capture_begin capture_end replay", "a CUDA graph of the user's"),
    )
    for name in names.split()
    if hasattr(owner, name)
]
CHOOSING_DEVICE = [
    (owner, name)
    for owner, names in (
        (
            _C,
            "_cuda_setDevice _accelerator_setDeviceIndex _accelerator_exchangeDevice _accelerator_maybeExchangeDevice",
        ),
        (_cuda, "_exchange_device _maybe_exchange_device"),
    )
    for name in names.split()
    if torch.backends.cuda.is_built() and hasattr(owner, name)  # type: ignore[no-untyped-call]
]


def end_spoiled_capture(device: torch.device, pool: Any, generators: Iterable[torch.Generator]) -> None:
    """Capture an empty graph, since PyTorch's allocator and generators take a failed capture to go on until then."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)
    other = torch.cuda.CUDAGraph()
    for generator in generators:
        other.register_generator_state(generator)
    other.capture_begin(capture_error_mode="relaxed")
    torch.zeros((), device=device)
    other.capture_end()


_ATTENTION_SWITCHES = [getattr(_C, f"_get_{name}_sdp_enabled") for name in ("math", "flash", "mem_efficient", "cudnn")]
_ATTENTION_SWITCHES += [torch.are_deterministic_algorithms_enabled]
choose_attention: Any = torch._fused_sdp_choice


def attention_switches() -> tuple[Any, ...]:
    """All that its choice of a kernel depends on, beside the arguments."""
    return *map(operator.call, _ATTENTION_SWITCHES), *_C._get_sdp_priority_order()


@functools.cache
def schema_of(op: Any) -> tuple[dict[str, Any], list[str]]:
    """The names of an operator's arguments, with their defaults, and those of its results."""
    schema = op._schema
    return {each.name: each.default_value for each in schema.arguments}, [each.name for each in schema.returns]
