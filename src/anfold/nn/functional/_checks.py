"""The checks and small conversions that the functions share."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from anfold._core.ir.dtypes import widened
from anfold._core.ir.layout import Ints
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.arguments import BadValueError
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant
from anfold._core.tensor.public import F, public

Sizes: TypeAlias = int | Sequence[int]  # one for all spatial axes, or one for each


def composed(function: F) -> F:
    """For a function made of other public ones: their errors get its name."""
    named = public(function)
    named.__module__ = function.__module__
    return named


def check_tensors(op: str, *tensors: object) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise error(TypeError, op, f"expected a tensor, got {type_name(tensor)}")


def check_floats(op: str, first: Tensor, *others: Tensor | None) -> None:
    """The tensors that are given have one floating dtype."""
    check_tensors(op, first)
    dtype = first._type.dtype
    for other in others:
        if other is not None and not (isinstance(other, Tensor) and other._type.dtype is dtype):
            check_tensors(op, other)
            raise error(RuntimeError, op, f"expected tensors of one dtype, got {dtype.name} and {other.dtype.name}")
    if not dtype.is_floating_point:
        raise error(NotImplementedError, op, f"expected a floating-point tensor, got {dtype.name}")


def check_choice(op: str, name: str, value: object, choices: Sequence[str], kind: type[Exception] = ValueError) -> None:
    if value not in choices:
        raise error(kind, op, f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise error(ValueError, op, f"dropout probability has to be between 0 and 1, got {p}")


def whole(op: str, name: str, value: Any) -> int:
    """`value` as an int. Ops are interned by their attributes, where 1.0 would pass for 1."""
    try:
        return operator.index(value)
    except TypeError:
        raise error(TypeError, op, f"{name} must be an int, got {value!r}") from None


def per_axis(op: str, name: str, value: Sizes, rank: int, least: int | None = None) -> Ints:
    """`value` as one whole number for each of `rank` axes, none below `least`."""
    values = tuple([whole(op, name, each) for each in (value if isinstance(value, tuple | list) else [value])])
    if len(values) not in (1, rank):
        raise error(RuntimeError, op, f"{name} must be one int or {rank}, got {value}")
    if least is not None and min(values) < least:
        raise error(RuntimeError, op, f"{name} must be at least {least}, got {value}")
    return values if len(values) == rank else values * rank


def batched(op: str, input: Tensor, rank: int) -> Tensor:
    """An input with `rank` spatial axes as [batch, channels, space...]."""
    check_tensors(op, input)
    shape = input._shape
    if len(shape) not in (rank + 1, rank + 2) or 0 in shape[-rank:]:
        expected = f"a {rank + 1}D (unbatched) or {rank + 2}D (batched) input with no empty spatial axis"
        raise error(BadValueError, op, f"expected {expected}, got {list(shape)}")
    return input if len(shape) == rank + 2 else reshaped(input, (1, *shape))


def batched_like(result: Tensor, input: Tensor) -> Tensor:
    """Undo `batched`."""
    return result if len(result._shape) == len(input._shape) else reshaped(result, result._shape[1:])


def number(value: float | Tensor, x: Tensor) -> Tensor:
    """`value` as an operand, in the dtype that arithmetic on `x` is done in."""
    dtype = widened(x._type.dtype)
    return value.to(dtype) if isinstance(value, Tensor) else constant(value, dtype)
