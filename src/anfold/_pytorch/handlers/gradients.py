"""What a tensor says of its history inside a jitted call, its `.grad`, and the hooks on it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from anfold._core.tensor.handle import Tensor
from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.translation import SyntheticCall, Translation

T: Any = torch.Tensor
_GRAD_FN = T.grad_fn.__get__

# The gradient where a custom function has given None. PyTorch still goes on from there, and calls hooks.
NO_GRADIENT = ...

# What a tensor says of its history


@handles(*[getattr(T, name).__get__ for name in ("requires_grad", "is_leaf", "retains_grad", "grad_fn")])
def flag_of(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if type(args[0]) is Deferred:
        return session.record(func, args)
    if func == _GRAD_FN:
        _wait_for_writes(session, args[0])
    return func(*args)


def _wait_for_writes(session: Session, tensor: torch.Tensor) -> None:
    """Run a pending write to a view's memory. That gives the view a new node, on which a hook must then be put."""
    if session.piece.written and private.is_view(tensor) and session.piece.concerns([tensor], True):
        session.read("the history of a view is used after a write")
        _ = tensor.grad_fn  # PyTorch only makes the new node when it is asked for it


@handles(T.requires_grad.__set__, T.requires_grad_)
def _set_flag(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, piece = args[0], session.piece
    if type(tensor) is Deferred:
        return session.record(func, args, kwargs)
    before, result = tensor.requires_grad, func(*args, **kwargs)
    if tensor.requires_grad != before and piece.concerns([tensor], False):
        try:
            if not piece.is_only_input_in_storage(tensor):  # the flag of a view follows that of its base
                raise RefusedError("it has views")
            session.record(T.requires_grad_, (tensor, not before))
        except RefusedError:
            tensor.requires_grad_(before)  # PyTorch sets it again once the pending calls have run
            raise
    return result


@handles(T.grad.__get__)
def _get_grad(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return gradient_of(session, args[0])


def gradient_of(session: Session, tensor: torch.Tensor) -> torch.Tensor | None:
    if type(tensor) is Deferred:
        return tensor._gradient
    (gradient,) = session.grads.of([tensor])
    return session.piece.handle(gradient) if type(gradient) is Slot else gradient


@handles(T.grad.__set__, T.grad.__delete__)
def _set_grad(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    set_gradient(session, args[0], args[1] if args[1:] else None)


def set_gradient(session: Session, tensor: torch.Tensor, gradient: Any) -> None:
    is_pending = type(gradient) is Deferred
    if gradient is not None:
        fits = (is_pending or type(gradient) in PLAIN) and gradient is not tensor
        if not fits or (gradient.shape, gradient.dtype, gradient.device) != (tensor.shape, tensor.dtype, tensor.device):
            raise RefusedError
    if type(tensor) is Deferred:
        tensor._gradient = gradient
    elif type(tensor) in PLAIN and (not is_pending or gradient._paths is session.paths):
        session.grads.set(session.piece.step.depth, [tensor], [gradient._slot if is_pending else gradient])
    else:
        raise RefusedError


# Hooks


class Hook:
    """A hook on a deferred tensor. If that tensor's history goes to PyTorch, this is registered in its place."""

    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        functions = self._functions = collections.OrderedDict[int, Any]()
        self.handle = RemovableHandle(functions)
        functions[self.handle.id] = function
        self.has_run = False  # in the backward that is under way, which PyTorch's engine may have to finish

    def __call__(self, gradient: torch.Tensor) -> Any:
        function = self._functions.get(self.handle.id)
        return None if self.has_run or function is None else function(gradient)


def _place_hook(translation: Translation, tensor: Tensor) -> None:
    translation.check_outside_checkpoint()
    edge, maker = tensor._grad_edge(), translation.views.get(translation.names[id(tensor)])  # type: ignore[arg-type]
    if edge is None or id(tensor) in translation.complex:
        raise RefusedError
    if maker is not None and len(maker.slots) > 1:
        raise RefusedError("a gradient of any of the views that one call has made would reach the hook")
    if tensor._base is not None:  # PyTorch drops the hooks of a view when its memory is written
        translation.frozen.add(tensor._storage)
    translation.stops.append(edge)


_PLACE_HOOK = SyntheticCall("register_hook", _place_hook)


@handles(T.register_hook)
def _register_hook(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor, function = *args, *kwargs.values()
    if type(tensor) is not Deferred:
        _wait_for_writes(session, tensor)
        return session.in_pytorch(func, tensor, function)
    session.record(_PLACE_HOOK, (tensor,))
    session.piece.stops.append(hook := Hook(function))
    return hook.handle


def call_hook(session: Session, hook: Callable[[torch.Tensor], Any], gradient: Any) -> Any:
    with session, torch.no_grad():
        result = hook(gradient)
    if result is None:
        return NO_GRADIENT if gradient is None else gradient
    if gradient is None:
        raise RuntimeError("can't replace a None gradient with a non-None value")
    if not isinstance(result, torch.Tensor):
        raise TypeError(f"expected Variable, but hook returned '{type(result).__name__}'")
    if (result.shape, result.dtype) != (gradient.shape, gradient.dtype):
        raise RuntimeError("a hook has changed the size or the type of a gradient")
    return result
