"""Comparing, testing and choosing elements, and operations on their bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import overload

from anfold._core.functions.arithmetic import binary_function
from anfold._core.functions.exchange import number_of
from anfold._core.functions.pointwise import floating, unary
from anfold._core.ir.dtypes import HALVES, bool_, float64
from anfold._core.ops.composites import formulas
from anfold._core.ops.primitives import logic
from anfold._core.ops.primitives.arithmetic import Where
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.tensor.arguments import check_same_dtype, refuse
from anfold._core.tensor.dispatch import public
from anfold._core.tensor.handle import Tensor, apply
from anfold._core.tensor.promotion import Operand, arranged_like, binary, convert, element, evaluate, result_dtype

__all__ = [
    "allclose", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "eq", "equal", "ge", "greater", "greater_equal", "gt", "isclose", "isfinite", "isinf", "isnan", "isneginf",
    "isposinf", "le", "less", "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "lt",
    "masked_fill", "ne", "not_equal", "signbit", "where",
]  # fmt: skip

LESS, LESS_OR_EQUAL = logic.Lt(), logic.Le()

eq = binary_function("eq", logic.Eq())
ne = not_equal = binary_function("ne", logic.Ne())
lt = less = binary_function("lt", LESS)
le = less_equal = binary_function("le", LESS_OR_EQUAL)
bitwise_and = binary_function("bitwise_and", logic.BitwiseAnd())
bitwise_or = binary_function("bitwise_or", logic.BitwiseOr())
bitwise_xor = binary_function("bitwise_xor", logic.BitwiseXor())
bitwise_left_shift = binary_function("bitwise_left_shift", logic.ShiftLeft())
bitwise_right_shift = binary_function("bitwise_right_shift", logic.ShiftRight())
bitwise_not = unary(logic.BitwiseNot(), floats=False)


@public
def gt(input: Operand, other: Operand) -> Tensor:
    return binary(LESS, other, input)


@public
def ge(input: Operand, other: Operand) -> Tensor:
    return binary(LESS_OR_EQUAL, other, input)


greater = gt
greater_equal = ge


def truth(x: Tensor) -> Tensor:
    return x if x._dtype is bool_ else ne(x, 0)


def _logical(name: str, op: Elementwise) -> Callable[[Tensor, Tensor], Tensor]:
    return public(lambda input, other: binary(op, truth(input), truth(other)), name)


logical_and = _logical("logical_and", logic.BitwiseAnd())
logical_or = _logical("logical_or", logic.BitwiseOr())
logical_xor = _logical("logical_xor", logic.BitwiseXor())


@public
def logical_not(input: Tensor) -> Tensor:
    return bitwise_not(truth(input))


@public
def isnan(input: Tensor) -> Tensor:
    return input.ne(input)


@public
def isinf(input: Tensor) -> Tensor:
    return evaluate(formulas.isinf, input) if input._dtype.is_floating_point else isnan(input)


@public
def isfinite(input: Tensor) -> Tensor:
    return evaluate(formulas.isfinite, input) if input._dtype.is_floating_point else eq(input, input)


@public
def isposinf(input: Tensor) -> Tensor:
    return eq(floating(input), math.inf)


@public
def isneginf(input: Tensor) -> Tensor:
    return eq(floating(input), -math.inf)


@public
def signbit(input: Tensor) -> Tensor:
    return evaluate(formulas.signbit, floating(input))


@public
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    check_same_dtype(input, other)
    if rtol < 0 or atol < 0:
        raise refuse(f"rtol and atol cannot be negative, got {rtol} and {atol}")
    if not (rtol or atol or input._dtype.is_floating_point):  # float64 cannot tell all integers apart
        return eq(input, other)
    x, y = (each if each._dtype.is_floating_point else convert(each, float64) for each in (input, other))
    close = evaluate(formulas.isclose, x, y, then=[rtol, atol])
    return close | (isnan(x) & isnan(y)) if equal_nan else close


@public
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(number_of(isclose(input, other, rtol, atol, equal_nan).all(), "allclose"))


@public
def equal(input: Tensor, other: Tensor) -> bool:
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
    return where(condition, input, other)


@public
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return apply(Where(), mask, element(value, input._dtype), input)
