"""Lets the methods of a deferred tensor match a repeated call themselves.

PyTorch takes a microsecond to parse a call's arguments and to find the mode, which is longer than the match takes.
Only a call that is the next step again skips that. Any other goes to PyTorch's own method.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from anfold._pytorch import private
from anfold._pytorch.deferred import Deferred
from anfold._pytorch.functions import OURS
from anfold._pytorch.session import HANDLERS, thread

T: Any = torch.Tensor

# The method that a mode is shown for an operator. Python would call a reflected one, such as `__radd__`, before the
# left operand's own, so those stay as they are.
_OPERATORS = {
    "__add__": "add", "__sub__": "sub", "__mul__": "mul", "__truediv__": "div", "__neg__": "neg",
    "__matmul__": "matmul", "__getitem__": "__getitem__",
}  # fmt: skip


def _method(name: str, func: Any) -> Callable[..., Any]:
    """Wrap one of PyTorch's methods.

    The wrapper takes no lock. A piece is closed before it runs, and Python switches to another thread or to a signal's
    handler only at a call or a loop. So neither can come between the last test and the move along the path.
    """
    stock, count_modes, mode_at, sees_calls = (
        getattr(T, name),
        private.function_modes,
        private.mode_at,
        private.sees_calls,
    )

    @functools.wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        original, session = getattr(T, name), thread.session  # the user may have patched it since
        if session is not None and original is stock:
            piece = session.piece
            step = piece.step.likely
            if (
                step is not None
                and step.method is func
                and (result := step.outcome.tensor) is not None
                and count_modes() == 1
                and mode_at(0) is session
                and sees_calls()
                and step.matches(piece, args, kwargs)
                and piece.is_open
            ):
                piece.step = step
                return result
        return original(*args, **kwargs)

    return method


def install() -> None:
    names = {name: name for name in dir(T) if name[0] != "_" and name not in vars(Deferred)}
    for name, shown in (names | _OPERATORS).items():
        func = getattr(T, shown)
        is_compiled = type(getattr(T, name)) in (types.MethodDescriptorType, types.WrapperDescriptorType)
        if is_compiled and func in OURS and (name in _OPERATORS or func not in HANDLERS):
            setattr(Deferred, name, _method(name, func))
