"""Handlers for small calls that PyTorch can often answer at once, or that need a little help to be put off."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anfold._pytorch import private
from anfold._pytorch.arguments import tensors_in
from anfold._pytorch.devices import HOST, obstacle, target_for
from anfold._pytorch.matching.session import HANDLERS, Session, handles
from anfold._pytorch.pending.deferred import Deferred
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.functions import METADATA

_BASIC = frozenset({int, slice, type(None), type(...)})  # the parts of a subscript that gives a view


@handles(*METADATA)
def _metadata(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Answer a question about a tensor's shape, dtype or the like, which a deferred tensor knows too."""
    if args and type(args[0]) is not Deferred:
        return func(*args, **kwargs)
    with private.without_subclass_hooks():
        return func(*args, **kwargs)


@handles(*private.LOSE_ARGUMENTS)
def _with_lost_argument(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kwargs = private.with_lost_argument(func, kwargs)
    try:
        return session.record(func, args, kwargs)
    except RefusedError as refusal:
        cause = str(refusal)
    return session.leave(func, args, kwargs, cause)


@handles(torch.Tensor.__getitem__)
def _subscript(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Let PyTorch slice a real tensor at once, so that the path is the same whichever part a call takes."""
    tensor, index = args
    if type(tensor) is torch.Tensor and not (tensor.requires_grad and torch.is_grad_enabled()):
        parts = index if type(index) is tuple else (index,)
        if _BASIC.issuperset(map(type, parts)) and not session.piece.concerns([tensor, *tensors_in(parts)], False):
            return func(tensor, index)
    return session.record(func, args)


@handles(torch.tensor, torch.as_tensor)
def _from_data(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Handle `torch.tensor` and `torch.as_tensor`, which PyTorch computes unless they are given a tensor."""
    if args and isinstance(args[0], torch.Tensor):
        return session.record(func, args, kwargs)
    if args and (device := kwargs.get("device")) is not None and kwargs.keys() <= {"device", "dtype"}:
        is_literal = type(args[0]) in (bool, int, float, list, tuple) and not tensors_in(args)
        if is_literal and target_for(torch.device(device)).queues and not obstacle():  # PyTorch would wait for the GPU
            return func(*args, **kwargs | {"device": HOST}).to(device, non_blocking=True)
    raise RefusedError(harmless=True)


@handles(torch.zeros, torch.zeros_like)
def _new_state(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Let PyTorch make an optimiser's zeros at once. With real state, its first step has the path of all others."""
    first = args[0] if args and "out" not in kwargs and not torch.is_grad_enabled() else None
    if type(first) is torch.nn.Parameter or (type(first) is tuple and not first):
        return func(*args, **kwargs)
    return session.record(func, args, kwargs)


HANDLERS.update(dict.fromkeys(private.WITHOUT_TENSORS, lambda _, func, args, kwargs: func(*args, **kwargs)))
# `TransformerEncoder` asks this before it finds that a mode rules out its nested path, and the answer would be a read.
HANDLERS[private.MASK_IS_LEFT_ALIGNED] = lambda *_: False


@handles(private.COND)
def _cond(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Read the predicate, and run only that branch, as plain Python. So gradients reach what it closes over."""
    predicate, if_true, if_false, operands = args
    session.read("cond")
    with session:
        return (if_true if predicate else if_false)(*operands)
