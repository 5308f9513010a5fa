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

from anfold._pytorch.matching.session import HANDLERS, thread
from anfold._pytorch.pending.deferred import Deferred
from anfold._pytorch.private.modes import function_modes, sees_calls
from anfold._pytorch.translating.functions import OURS

T: Any = torch.Tensor

# The method that a mode is shown for an operator.
_OPERATORS = {
    "__add__": "add", "__sub__": "sub", "__mul__": "mul", "__truediv__": "div", "__neg__": "neg",
    "__matmul__": "matmul", "__getitem__": "__getitem__",
}  # fmt: skip


def _method(name: str, func: Any) -> Callable[..., Any]:
    """Wrap one of PyTorch's methods.

    The wrapper takes no lock. A piece is closed before it runs, and Python switches to another thread or to a signal's
    handler only at a call or a loop. So neither can come between the last test and the move along the path.
    """
    stock = getattr(T, name)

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
                and function_modes() == 1
                and sees_calls()
                and step.matches(piece, args, kwargs)
                and piece.is_open
            ):
                piece.step = step
                return result
        return original(*args, **kwargs)

    return method


def _reflected(name: str) -> Callable[..., Any]:
    """Wrap a reflected operator, as for `2 * x`.

    Python calls it before the operator of a plain tensor on the left, since `Deferred` is a subclass. That tensor's
    own operator has to run, as it would without `jit`.
    """
    method = _method(f"__r{name}__", getattr(T, name))
    return lambda x, left: getattr(left, f"__{name}__")(x) if type(left) is T else method(x, left)


def install() -> None:
    names = {name: name for name in dir(T) if name[0] != "_" and name not in vars(Deferred)}
    for name, shown in (names | _OPERATORS).items():
        func = getattr(T, shown)
        is_compiled = type(getattr(T, name)) in (types.MethodDescriptorType, types.WrapperDescriptorType)
        if is_compiled and func in OURS and (name in _OPERATORS or func not in HANDLERS):
            setattr(Deferred, name, _method(name, func))
    for name in ("add", "mul"):
        setattr(Deferred, f"__r{name}__", _reflected(name))
