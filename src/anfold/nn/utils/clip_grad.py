"""Limiting gradients. `foreach` picks between PyTorch's implementations of the same result, so it changes nothing."""

import math
from collections.abc import Iterable

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.functions.pointwise import widen
from anfold._core.ops.primitives.logic import Require
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_", "get_total_norm"]


def _listed(tensors: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [grad for parameter in _listed(parameters) if (grad := parameter.grad) is not None]


@grad_mode(False)
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The `norm_type`-norm of all elements of `tensors` together. For half precision it is float32, which has room.

    With `error_if_nonfinite`, a norm that is NaN or infinite is an error. `foreach` changes nothing.
    """
    order, tensors = float(norm_type), _listed(tensors)
    if not tensors:
        return api.zeros(())
    total = api.stack([widen(tensor).norm(order) for tensor in tensors]).norm(order)
    if error_if_nonfinite:
        require = Require(RuntimeError, "clip_grad_norm_", f"the total norm of order {order} is non-finite")
        return apply(require, total, total < math.inf)
    return total


@grad_mode(False)
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, total_norm: Tensor, foreach: bool | None = None
) -> None:
    """Scale the gradients of `parameters`, in place, by `max_norm / (total_norm + 1e-6)` if that is below 1."""
    factor = (max_norm / (widen(total_norm) + 1e-6)).clamp(max=1.0)
    for grad in _gradients(parameters):
        grad.mul_(factor)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients of `parameters`, in place, so that their joint `norm_type`-norm is at most `max_norm`.

    Returns the norm that they had. With `error_if_nonfinite`, a norm that is NaN or infinite is an error. `foreach`
    changes nothing.
    """
    parameters = _listed(parameters)
    total = get_total_norm(_gradients(parameters), norm_type, error_if_nonfinite)
    clip_grads_with_norm_(parameters, max_norm, total)
    return total


@grad_mode(False)
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients of `parameters`, in place, to [-`clip_value`, `clip_value`]."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)
