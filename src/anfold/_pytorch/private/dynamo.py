"""Keeps `torch.compile` and a jitted call out of each other's way."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C


class _Stance:
    """A stance of `torch.compile` that is `force_eager` while a condition holds, and else the one that it wraps."""

    def __init__(self, usual: Any, condition: Callable[[], bool]) -> None:
        self._usual, self._condition = usual, condition

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and self._condition() else getattr(self._usual, name)


def run_eagerly_when(condition: Callable[[], bool]) -> None:
    frames: Any = sys.modules.get("torch._dynamo.eval_frame")
    if frames is not None and type(stance := getattr(frames, "_stance", None)) not in (_Stance, type(None)):
        frames._stance = _Stance(stance, condition)


def hidden_from_compile(function: F, with_callees: bool = True) -> F:
    """Keep `torch.compile` from capturing a function of ours that PyTorch may call, such as a backward."""
    frames = _C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if with_callees else default))
    return function


def running_compiled_call() -> tuple[Any, bool] | None:
    """What `torch.compile` was given for the call that is under way, and whether this is the first question in it."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == "torch._dynamo.eval_frame":
            is_first, frame.f_trace_lines = frame.f_trace_lines, False  # a mark that ends with the call
            return frame.f_locals["fn"], is_first
        frame = frame.f_back
    return None


def compiled_function(compiled: Any) -> Any:
    """What `running_compiled_call` gives during a call of `compiled`, if `torch.compile` has made that."""
    function: Any = vars(compiled).get("forward") if isinstance(compiled, torch.nn.Module) else compiled
    function = inspect.unwrap(function, stop=lambda each: hasattr(each, "_torchdynamo_orig_callable"))
    return getattr(function, "_torchdynamo_orig_callable", None)
