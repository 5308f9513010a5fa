"""Gradients of functions."""

import functools
from collections.abc import Callable
from typing import Any, cast

from anfold._core.differentiation.engine import frontier
from anfold._core.differentiation.mode import grad_mode, mode
from anfold._core.differentiation.tape import Tracked, now
from anfold._core.support.errors import error
from anfold._core.tensor import backward
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.trees import flatten, unflatten

Argnums = int | tuple[int, ...]


def value_and_grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """A function that gives the scalar result of `fn`, and its gradient for the arguments at `argnums`.

    An argument may be nested tuples, lists and dicts of tensors, and its gradient is nested alike. With `has_aux`,
    `fn` returns the scalar and anything else as a pair. No `.grad` changes.
    """
    places = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fn, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        chosen = {place % len(args) for place in places if -len(args) <= place < len(args)}
        if len(chosen) != len(places) or not places:
            raise error(RuntimeError, "grad", f"argnums {argnums} must name different ones of {len(args)} arguments")
        leaves: list[Any] = []
        structure, floor = flatten([args[place] for place in places], leaves), now()
        inputs, arguments = [_variable(leaf) for leaf in leaves], list(args)
        for place, tree in zip(places, unflatten(structure, iter(inputs))):
            arguments[place] = tree
        with grad_mode(True):
            result = fn(*arguments, **kwargs)
        value = _scalar_of(result, has_aux)
        # The gradient needs a history of its own only if something outside can ask for its gradient in turn.
        nested = mode.grad and bool(frontier(floor, [value._grad_edge()]))
        if value._grad_edge() is None:
            found = [backward.zeros(x._type, x._device) for x in inputs]
        else:
            given = backward.grad(value, inputs, create_graph=nested, allow_unused=True)
            found = [backward.zeros(x._type, x._device) if dx is None else dx for x, dx in zip(inputs, given)]
        gradients = unflatten(structure, iter(found))
        result = result if nested else _detached(result, floor)
        return result, gradients[0] if isinstance(argnums, int) else tuple(gradients)

    return evaluate


def grad(fn: Callable[..., Any], argnums: Argnums = 0, has_aux: bool = False) -> Callable[..., Any]:
    """Like `value_and_grad`, but the function gives only the gradient, or with `has_aux` that and the rest."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return evaluate


def _variable(leaf: object) -> Tensor:
    """A new handle with a new history, so that other uses of `leaf` do not count."""
    if not isinstance(leaf, Tensor) or not leaf._dtype.is_floating_point:
        got = leaf._dtype.name if isinstance(leaf, Tensor) else type(leaf).__name__
        raise error(TypeError, "grad", f"can only differentiate with respect to floating tensors, got {got}")
    if mode.grad and leaf._grad_edge() is not None:
        return backward.tensor_of(cast("Tracked", leaf._tracked().after()))
    variable = Tensor._alias(leaf)
    variable._become_leaf()
    return variable


def _scalar_of(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple) and len(result) == 2):
        raise error(RuntimeError, "grad", "with has_aux the function must return a pair")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor) or value._type.size != 1:
        got = value._type if isinstance(value, Tensor) else type(value).__name__
        raise error(RuntimeError, "grad", f"the function must return a scalar tensor, got {got}")
    return value


def _detached(result: Any, floor: int) -> Any:
    """`result` without the histories that lead only to this call's own variables."""

    def detach(leaf: Any) -> Any:
        keeps = not isinstance(leaf, Tensor) or (mode.grad and frontier(floor, [leaf._grad_edge()]))
        return leaf if keeps else Tensor._alias(leaf)

    leaves: list[Any] = []
    return unflatten(flatten(result, leaves), map(detach, leaves))
