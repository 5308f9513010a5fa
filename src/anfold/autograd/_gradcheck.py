"""Checks gradients against finite differences."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions.exchange import values_of
from anfold._core.ir.dtypes import float64
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.support.errors import error
from anfold._core.tensor.backward import grad
from anfold._core.tensor.handle import Tensor

Matrix = NDArray[np.float64]


class GradcheckError(RuntimeError):
    """A gradient differs from its finite differences."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Whether the gradients of `func(*inputs)` match central differences of step `eps`. Use float64 inputs.

    It compares the whole Jacobian, for each input that requires grad, within `atol + rtol * |numerical|`. A mismatch
    raises `GradcheckError`, or gives False if not `raise_exception`.
    """
    arguments = _as_tuple(inputs)
    variables = {place: x for place, x in enumerate(arguments) if _is_followed(x)}
    if not variables:
        raise error(ValueError, "gradcheck", "expected at least one input tensor to require gradient")
    if any(x._dtype is not float64 for x in variables.values()):
        warnings.warn("gradcheck: an input is not float64, so the check will likely fail", stacklevel=2)
    with grad_mode(True):
        outputs = _floats(func(*arguments))
        for place, x in variables.items():
            for number, numerical in enumerate(_differences(func, arguments, x, outputs, eps)):
                analytical = _jacobian(outputs[number], x)
                if np.allclose(analytical, numerical, rtol, atol):
                    continue
                if not raise_exception:
                    return False
                message = f"Jacobian mismatch for output {number} with respect to input {place}"
                raise error(
                    GradcheckError, "gradcheck", f"{message}\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
                )
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
) -> bool:
    """Check second derivatives: `gradcheck` of the gradient of `func`, as a function of `inputs` and `grad_outputs`.

    `grad_outputs` are the gradients of the results, and are random by default. `gradcheck` explains the rest.
    """
    arguments = _as_tuple(inputs)
    if grad_outputs is None:
        draw = np.random.default_rng(0).standard_normal
        with grad_mode(True):
            grad_outputs = [_like(y, draw(y._shape)) for y in filter(_is_followed, _floats(func(*arguments)))]
        for seed in grad_outputs:
            seed._become_leaf()

    def gradient(*both: Any) -> tuple[Tensor, ...]:
        given, seeds = both[: len(arguments)], both[len(arguments) :]
        outputs, variables = (list(filter(_is_followed, each)) for each in (_floats(func(*given)), given))
        return grad(outputs, variables, seeds, create_graph=True, materialize_grads=True)

    everything = arguments + _as_tuple(grad_outputs)
    return gradcheck(gradient, everything, eps=eps, atol=atol, rtol=rtol, raise_exception=raise_exception)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _is_followed(value: object) -> bool:
    return isinstance(value, Tensor) and value._grad_edge() is not None


def _floats(result: object) -> list[Tensor]:
    return [y for y in _as_tuple(result) if isinstance(y, Tensor) and y._dtype.is_floating_point]


def _elements(tensor: Tensor) -> Matrix:
    return values_of(tensor, "gradcheck").astype(np.float64).flatten()


def _like(tensor: Tensor, elements: Matrix) -> Tensor:
    array = copy_from_numpy(np.reshape(elements, tensor._shape).astype(tensor._dtype.numpy))
    return Tensor._wrap(array)._placed(tensor._device)


def _jacobian(y: Tensor, x: Tensor) -> Matrix:
    """With a row for each element of `y`."""
    jacobian = np.zeros((y._type.size, x._type.size))
    for row, seed in enumerate(np.eye(y._type.size) if _is_followed(y) else ()):
        jacobian[row] = _elements(grad(y, x, _like(y, seed), retain_graph=True, materialize_grads=True)[0])
    return jacobian


def _differences(
    func: Callable[..., Any], arguments: Sequence[Any], x: Tensor, outputs: Sequence[Tensor], eps: float
) -> list[Matrix]:
    """Each output's Jacobian by central differences. `x` is changed in place, as `func` may hold it in a closure."""

    def set_to(elements: Matrix) -> None:
        Tensor._alias(x)._assign(_like(x, elements), "gradcheck")

    jacobians, start = [np.zeros((y._type.size, x._type.size)) for y in outputs], _elements(x)
    try:
        for column in range(start.size):
            for step in (eps, -eps):
                set_to(start + step * (np.arange(start.size) == column))
                for jacobian, y in zip(jacobians, _floats(func(*arguments))):
                    jacobian[:, column] += _elements(y) / (2 * step)
    finally:
        set_to(start)
    return jacobians
