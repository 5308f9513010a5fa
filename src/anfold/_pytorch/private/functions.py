"""PyTorch's private functions that a mode is shown, and what PyTorch fails to pass on to one."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch._higher_order_ops.cond import cond_op

_C: Any = torch._C

COND, OPERATORS = cond_op, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
FOREACH = {getattr(torch, name): name.removeprefix("_foreach_") for name in dir(torch) if name.startswith("_foreach_")}
_profiler: Any = torch.ops.profiler
WITHOUT_TENSORS = [
    _C._set_grad_enabled,
    _profiler._record_function_enter_new,
    _profiler._record_function_exit._RecordFunction,
]
ADD_TO_EACH, UNSCALE_EACH = torch._foreach_add_, torch._amp_foreach_non_finite_check_and_unscale_
WEIGHT_NORM, MASK_IS_LEFT_ALIGNED = torch._weight_norm, torch._nested_tensor_from_mask_left_aligned
is_profiling = _C._autograd._profiler_enabled
PAD = _C._nn.pad  # what `torch.compile` captures of `nn.functional.pad`
LOSE_ARGUMENTS = {torch.nn.functional.l1_loss: "weight", torch.chain_matmul: "out"}  # when they hand a call to a mode


def with_lost_argument(func: Any, kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """Add the argument that a function of `LOSE_ARGUMENTS` has not passed on to the mode. Its frame still has it."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not func.__code__:
        frame = frame.f_back
    name = LOSE_ARGUMENTS[func]
    return {name: frame and frame.f_locals.get(name), **(kwargs or {})}


def is_from_extension(function: Any) -> bool:
    """Whether a function in C belongs to a module other than Python's own, NumPy and PyTorch."""
    package = (getattr(function, "__module__", None) or "builtins").partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("numpy", "torch")
