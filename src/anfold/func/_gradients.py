"""The gradient of a function, with PyTorch's names for the arguments and its order of the results."""

import functools
from collections.abc import Callable
from typing import Any

from anfold._core.transforms import gradients


def grad(func: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar result of `func`, for the arguments at `argnums`.

    An argument may be nested tuples, lists and dicts of tensors, and its gradient is nested alike. With `has_aux`,
    `func` returns the scalar and anything else as a pair, and the new function gives the gradient and the latter.
    """
    return gradients.grad(func, argnums, has_aux)


def grad_and_value(
    func: Callable[..., Any], argnums: int | tuple[int, ...] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `grad`, but the new function gives the gradient and all that `func` returned."""
    both = gradients.value_and_grad(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        return both(*args, **kwargs)[::-1]

    return evaluate
