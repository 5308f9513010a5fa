"""Helpers for writing a distribution."""

import functools
import numbers
from typing import Any, Self, TypeVar, overload

from anfold._core.functions import api
from anfold._core.functions.api import Tensor
from anfold._core.support.errors import error
from anfold._core.tensor.grad_modes import enable_grad

__all__ = ["broadcast_all", "clamp_probs", "lazy_property", "logits_to_probs", "probs_to_logits"]

T = TypeVar("T")


class lazy_property(functools.cached_property[T]):
    """A property that is computed once, with gradients on: it may first be read while sampling, and used later."""

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> T: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        with enable_grad():
            value = self.func(instance)
        setattr(instance, self.func.__name__, value)
        return value


def broadcast_all(*values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors and numbers as tensors of one shape. Numbers take the dtype and device of the first tensor."""
    for value in values:
        if not isinstance(value, Tensor | numbers.Real):
            raise error(ValueError, "broadcast_all", f"expected tensors and numbers, got {type(value).__name__}")
    first = next((value for value in values if isinstance(value, Tensor)), None)
    dtype = first.dtype if first is not None and first.is_floating_point() else api.get_default_dtype()
    device = None if first is None else first.device
    tensors = [x if isinstance(x, Tensor) else api.full((), x, dtype=dtype, device=device) for x in values]
    return tuple(tensors if all(x.shape == tensors[0].shape for x in tensors) else api.broadcast_tensors(*tensors))


def clamp_probs(probs: Tensor) -> Tensor:
    """Probabilities, kept one epsilon of their dtype away from 0 and 1."""
    eps = api.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The sigmoid of log-odds if `is_binary`, and else the softmax along the last axis."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The log-odds if `is_binary`, and else the logarithms, of probabilities after `clamp_probs`."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def _sum_rightmost(value: Tensor, count: int) -> Tensor:
    return value.sum(tuple(range(-count, 0))) if count else value
