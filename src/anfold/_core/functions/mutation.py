"""Writing into tensors: copies, fills, and the in-place form of any function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from anfold._core.differentiation.mode import mode
from anfold._core.ir.dtypes import bool_, int64
from anfold._core.ops.primitives.arithmetic import Add, Where
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.movement import Slice
from anfold._core.tensor.arguments import axis_of, check_storable, joint_shape, refuse
from anfold._core.tensor.building import filled, stretched
from anfold._core.tensor.dispatch import apply, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import FULL_FLOATS, PLAIN_NUMBERS, Operand, constant, convert, element, literal
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import writing
from anfold._core.tensor.views import view

__all__ = ["diagonal_scatter", "select_scatter", "slice_scatter"]

F = TypeVar("F", bound=Callable[..., Tensor])
P = ParamSpec("P")


def overwrite(target: Tensor, source: Tensor, op: str) -> Tensor:
    """Write `source`, which has the dtype of `target`, into all of it."""
    if not source._shape and (repeated := target._repeated_axes()):  # one write serves a whole expanded axis
        overwrite(view(Slice(tuple(repeated), ()), target, (0, 1, 1) * len(repeated)), source, op)
        return target
    shape, source = target._shape, source._placed(target._device)
    if source._shape != shape and joint_shape(source._shape, shape) != shape:
        raise refuse(f"cannot broadcast {list(source._shape)} to the written tensor's {list(shape)}")
    if mode.grad and target._grad_edge() is not None:  # the old elements get a gradient of zero, not none
        source = apply(Where(), literal(True, bool_), source, target)
    elif target._view is None or source._grad_edge() is not None:
        source = filled(source, shape)
    return target._assign(stretched(source, shape), op)


@public
def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrite the elements with those of `src`, which is broadcast and converted. `non_blocking` changes nothing."""
    dtype = input._dtype
    return overwrite(input, convert(src, dtype) if isinstance(src, Tensor) else element(src, dtype), "copy_")


@public
def fill_(input: Tensor, value: Operand) -> Tensor:
    """Set every element to `value`, a number or a 0-d tensor."""
    return overwrite(input, element(value, input._dtype), "fill_")


@public
def zero_(input: Tensor) -> Tensor:
    """Set every element to 0."""
    return overwrite(input, literal(0, input._dtype), "zero_")


def in_place(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of `function` that stores its result in its first argument."""
    name = function.__name__ + "_"

    def write(input: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        with writing:
            result = function(input, *args, **kwargs)
            if result._type != input._type:
                check_storable(result, input)
            return input._assign(convert(result, input._dtype), name)

    write.__doc__ = f"`{function.__name__}` in place: {function.__doc__}"
    return public(write, name)


def with_in_place(function: F) -> tuple[F, F]:
    """`function` and its in-place form."""
    return function, cast("F", in_place(function))


def accumulating(function: Callable[..., Tensor], op: Elementwise) -> Callable[..., Tensor]:
    """`in_place(function)`, with a short path that reuses the tensor's memory when `function` is just `op`."""
    general = in_place(function)
    name = general.__name__

    def write(input: Tensor, other: Any, **options: Any) -> Tensor:
        dtype = input._type.dtype
        if not options and (dtype in FULL_FLOATS or (dtype is int64 and type(other) is int and type(op) is Add)):
            operand = constant(other, dtype) if type(other) in PLAIN_NUMBERS else other
            if isinstance(operand, Tensor) and operand._type in (input._type, (dtype, ())):
                apply_in_place(op, name, 1, input, operand)
                return input
        return general(input, other, **options)

    write.__name__, write.__doc__ = name, general.__doc__
    return write


def _replaced(x: Tensor, part: Callable[[Tensor], Tensor], src: Tensor) -> Tensor:
    result = x.clone()
    target = part(result)
    if target._shape != src._shape:
        raise refuse(f"expected a source of {list(target._shape)}, got {list(src._shape)}")
    copy_(target, src)
    return result


@public
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """A copy of `input` with `src` in the place of its slice `index` along `dim`."""
    return _replaced(input, lambda x: x.select(dim, index), src)


@public
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """A copy of `input` with `src` in the place of its slices `start:end:step` along `dim`."""
    key = (*[slice(None)] * axis_of(dim, len(input._shape)), slice(start, end, step))
    return _replaced(input, lambda x: x[key], src)


@public
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A copy of `input` with `src` in the place of `diagonal(input, offset, dim1, dim2)`."""
    return _replaced(input, lambda x: x.diagonal(offset, dim1, dim2), src)
