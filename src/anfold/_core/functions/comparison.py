"""Comparing, testing and choosing elements, and operations on their bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import overload

from anfold._core.functions.arithmetic import binary_function
from anfold._core.functions.exchange import number_of
from anfold._core.functions.pointwise import floating, unary
from anfold._core.ir.dtypes import HALVES, bool_, float64
from anfold._core.ops.composites import elementary
from anfold._core.ops.primitives import logic
from anfold._core.ops.primitives.arithmetic import Where
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.tensor.arguments import check_same_dtype, refuse
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, arranged_like, binary, convert, element, evaluate, result_dtype
from anfold._core.tensor.public import public

__all__ = [
    "allclose", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "eq", "equal", "ge", "greater", "greater_equal", "gt", "isclose", "isfinite", "isinf", "isnan", "isneginf",
    "isposinf", "le", "less", "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "lt",
    "masked_fill", "ne", "not_equal", "signbit", "where",
]  # fmt: skip

LESS, LESS_OR_EQUAL = logic.Lt(), logic.Le()

eq = binary_function("eq", logic.Eq(), doc="`input == other`, elementwise, as bools.")
ne = not_equal = binary_function("ne", logic.Ne(), doc="`input != other`, elementwise, as bools.")
lt = less = binary_function("lt", LESS, doc="`input < other`, elementwise, as bools.")
le = less_equal = binary_function("le", LESS_OR_EQUAL, doc="`input <= other`, elementwise, as bools.")
bitwise_and = binary_function("bitwise_and", logic.BitwiseAnd(), doc="`input & other`, for integers or bools.")
bitwise_or = binary_function("bitwise_or", logic.BitwiseOr(), doc="`input | other`, for integers or bools.")
bitwise_xor = binary_function("bitwise_xor", logic.BitwiseXor(), doc="`input ^ other`, for integers or bools.")
bitwise_left_shift = binary_function("bitwise_left_shift", logic.ShiftLeft(), doc="`input << other`, for integers.")
bitwise_right_shift = binary_function("bitwise_right_shift", logic.ShiftRight(), doc="`input >> other`, for integers.")
bitwise_not = unary(logic.BitwiseNot(), floats=False, doc="`~input`: integers or bools with each bit flipped.")


@public
def gt(input: Operand, other: Operand) -> Tensor:
    """`input > other`, elementwise, as bools."""
    return binary(LESS, other, input)


@public
def ge(input: Operand, other: Operand) -> Tensor:
    """`input >= other`, elementwise, as bools."""
    return binary(LESS_OR_EQUAL, other, input)


greater = gt
greater_equal = ge


def truth(x: Tensor) -> Tensor:
    return x if x._dtype is bool_ else ne(x, 0)


def _logical(name: str, op: Elementwise, doc: str) -> Callable[[Tensor, Tensor], Tensor]:
    def function(input: Tensor, other: Tensor) -> Tensor:
        return binary(op, truth(input), truth(other))

    function.__doc__ = doc
    return public(function, name)


logical_and = _logical("logical_and", logic.BitwiseAnd(), doc="True where both `input` and `other` are nonzero.")
logical_or = _logical("logical_or", logic.BitwiseOr(), doc="True where `input` or `other` is nonzero.")
logical_xor = _logical("logical_xor", logic.BitwiseXor(), doc="True where just one of the two is nonzero.")


@public
def logical_not(input: Tensor) -> Tensor:
    """True where `input` is zero."""
    return bitwise_not(truth(input))


@public
def isnan(input: Tensor) -> Tensor:
    """True where an element is NaN."""
    return input.ne(input)


@public
def isinf(input: Tensor) -> Tensor:
    """True where an element is infinite, of either sign."""
    return evaluate(elementary.isinf, input) if input._dtype.is_floating_point else isnan(input)


@public
def isfinite(input: Tensor) -> Tensor:
    """True where an element is neither infinite nor NaN."""
    return evaluate(elementary.isfinite, input) if input._dtype.is_floating_point else eq(input, input)


@public
def isposinf(input: Tensor) -> Tensor:
    """True where an element is plus infinity."""
    return eq(floating(input), math.inf)


@public
def isneginf(input: Tensor) -> Tensor:
    """True where an element is minus infinity."""
    return eq(floating(input), -math.inf)


@public
def signbit(input: Tensor) -> Tensor:
    """True where an element's sign bit is set: for negative numbers, and for -0.0."""
    return evaluate(elementary.signbit, floating(input))


@public
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """True where `|input - other| <= atol + rtol * |other|`, or both are equal. With `equal_nan`, NaN matches NaN."""
    check_same_dtype(input, other)
    if rtol < 0 or atol < 0:
        raise refuse(f"rtol and atol cannot be negative, got {rtol} and {atol}")
    if not (rtol or atol or input._dtype.is_floating_point):  # float64 cannot tell all integers apart
        return eq(input, other)
    x, y = (each if each._dtype.is_floating_point else convert(each, float64) for each in (input, other))
    close = evaluate(elementary.isclose, x, y, then=[rtol, atol])
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@public
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose`, with the same arguments, holds for all elements."""
    return bool(number_of(isclose(input, other, rtol, atol, equal_nan).all(), "allclose"))


@public
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and equal elements."""
    return input._shape == other._shape and bool(number_of(eq(input, other).all(), "equal"))


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@public
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Tensor | tuple[Tensor, ...]:
    """`input` where the condition holds and `other` elsewhere; or, without them, the indices where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if input is None or other is None:
        raise refuse("expected both input and other, or neither", TypeError)
    dtype = result_dtype((input, other))
    unchecked = dtype in HALVES  # a large number, such as a mask's -1e9, becomes infinite
    choices = [(convert if unchecked or isinstance(x, Tensor) else element)(x, dtype) for x in (input, other)]
    return arranged_like(apply(Where(), condition, *choices), (condition, input, other))


def where_method(input: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor's elements where `condition` is True, and those of `other` elsewhere."""
    return where(condition, input, other)


@public
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with the number `value` wherever the bool tensor `mask`, which broadcasts, is True."""
    return apply(Where(), mask, element(value, input._dtype), input)
