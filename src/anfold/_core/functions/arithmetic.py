"""Elementwise arithmetic on several operands."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from anfold._core.functions.conversion import clone
from anfold._core.ir.dtypes import bool_, extremes, float64
from anfold._core.ops.composites import division, elementary, special
from anfold._core.ops.formula import Formula
from anfold._core.ops.primitives.arithmetic import Add, Copysign, Div, Maximum, Minimum, Mul, Sub
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.transcendental import Atan2, Pow, Sqrt
from anfold._core.tensor.arguments import check_choice, check_floating, check_same_dtype, refuse
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import (
    PLAIN_NUMBERS,
    Operand,
    binary,
    convert,
    elementwise,
    evaluate,
    result_dtype,
)
from anfold._core.tensor.public import public

__all__ = [
    "add", "addcdiv", "addcmul", "arctan2", "atan2", "clamp", "clamp_max", "clamp_min", "clip", "copysign", "div",
    "divide", "float_power", "floor_divide", "fmax", "fmin", "fmod", "heaviside", "hypot", "ldexp", "lerp", "logaddexp",
    "logaddexp2", "maximum", "minimum", "mul", "multiply", "pow", "remainder", "rsub", "sub", "subtract", "true_divide",
    "xlogy",
]  # fmt: skip

ADD, SUB, MUL, DIV = Add(), Sub(), Mul(), Div()

# Exponents that need no general power, which costs tens of times as much.
SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    1: clone,
    2: lambda x: evaluate(elementary.square, x),
    3: lambda x: evaluate(elementary.cube, x),
    4: lambda x: evaluate(elementary.fourth_power, x),
    0.5: lambda x: elementwise(Sqrt(), x),
    -0.5: lambda x: evaluate(elementary.rsqrt, x),
    -1: lambda x: binary(DIV, 1, x),
    -2: lambda x: evaluate(elementary.InverseSquare, x),
}


def binary_function(
    name: str, op: Elementwise | type[Formula], floats: bool = False, doc: str | None = None
) -> Callable[[Operand, Operand], Tensor]:
    """The public function that promotes two operands, to floats at least if `floats`, and applies `op`."""

    def function(input: Operand, other: Operand) -> Tensor:
        if isinstance(op, Elementwise):
            return binary(op, input, other, floats)
        return evaluate(op, input, other, floats=floats)

    function.__doc__ = doc
    return public(function, name)


def _is_one(number: Operand) -> bool:
    return type(number) is int and number == 1


@public
def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input + alpha * other`, elementwise. Like all elementwise functions, it broadcasts and promotes its operands."""
    return binary(ADD, input, other) if _is_one(alpha) else evaluate(elementary.add_scaled, input, other, then=[alpha])


@public
def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input - alpha * other`, elementwise."""
    for operand in (input, other):
        if type(operand) is bool or (isinstance(operand, Tensor) and operand._type.dtype is bool_):
            raise refuse("is not defined for bool. To invert a mask use ~ or logical_not, and for a difference ^")
    return binary(SUB, input, other) if _is_one(alpha) else evaluate(elementary.sub_scaled, input, other, then=[alpha])


@public
def rsub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`other - alpha * input`, elementwise."""
    return sub(other, input, alpha=alpha)


@public
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, elementwise. `rounding_mode` rounds the quotient: "floor" down, and "trunc" towards zero."""
    if rounding_mode is None:
        return binary(DIV, input, other, True)
    check_choice(rounding_mode, "rounding_mode", (None, *division.rounded_div))
    return evaluate(division.rounded_div[rounding_mode], input, other)


mul = multiply = binary_function("mul", MUL, doc="`input * other`, elementwise.")
true_divide = binary_function("true_divide", DIV, floats=True, doc="`input / other`, elementwise, in floating point.")
floor_divide = binary_function("floor_divide", division.floor_divide, doc="`input / other`, rounded down.")
remainder = binary_function("remainder", division.remainder, doc="`input % other`, with the sign of `other`.")
fmod = binary_function("fmod", division.fmod, doc="The remainder of `input / other`, with the sign of `input`.")
maximum = binary_function("maximum", Maximum(), doc="The greater of `input` and `other`, or NaN if either is.")
minimum = binary_function("minimum", Minimum(), doc="The lesser of `input` and `other`, or NaN if either is.")
fmax = binary_function("fmax", elementary.fmax, doc="The greater of `input` and `other`, ignoring a NaN.")
fmin = binary_function("fmin", elementary.fmin, doc="The lesser of `input` and `other`, ignoring a NaN.")
heaviside = binary_function("heaviside", elementary.heaviside, doc="0 where `input` < 0, `other` at 0, and 1 above.")
copysign = binary_function("copysign", Copysign(), floats=True, doc="`|input|` with the sign of `other`.")
atan2 = arctan2 = binary_function("atan2", Atan2(), floats=True, doc="The angle of y = `input`, x = `other`.")
hypot = binary_function("hypot", special.hypot, floats=True, doc="`sqrt(input ** 2 + other ** 2)`.")
xlogy = binary_function("xlogy", special.xlogy, floats=True, doc="`input * log(other)`, where `0 * log(0)` is 0.")
logaddexp = binary_function("logaddexp", special.Logaddexp, floats=True, doc="`log(exp(input) + exp(other))`.")
subtract = sub
divide = div


@public
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`, elementwise and without overflow."""
    wide = logaddexp(convert(input, float64) * math.log(2), convert(other, float64) * math.log(2)) / math.log(2)
    return convert(wide, result_dtype((input, other), floats=True))


@public
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`, elementwise. Either may be a number."""
    if isinstance(exponent, np.generic):
        exponent = exponent.item()
    dtype = result_dtype((input, exponent))
    if not dtype.is_floating_point:
        if isinstance(exponent, int) and exponent < 0:
            raise refuse(f"integers to negative integer powers are not allowed, got the exponent {exponent}")
        if type(exponent) is int and exponent in SIMPLE_POWERS:
            return SIMPLE_POWERS[exponent](convert(input, dtype))
        return evaluate(elementary.integer_power, input, exponent)
    if isinstance(input, Tensor) and type(exponent) in PLAIN_NUMBERS and exponent in SIMPLE_POWERS:
        return SIMPLE_POWERS[exponent](convert(input, dtype))  # type: ignore[index]
    return binary(Pow(), input, exponent)


@public
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`, elementwise, in float64."""
    return pow(*[convert(each, float64) if isinstance(each, Tensor) else each for each in (input, exponent)])


@public
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`, elementwise."""
    wide, exponent = convert(input, float64), convert(other, float64)
    if not other._dtype.is_floating_point:
        # 2 ** exponent may overflow or underflow where the result does not, so it is applied in three factors.
        exponent = exponent.clamp(-3000, 3000)
        third = (exponent / 3).trunc()
        wide, exponent = wide * pow(2.0, third) * pow(2.0, third), exponent - 2 * third
    return convert(wide * pow(2.0, exponent), result_dtype((input, other), floats=True))


@public
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`, elementwise."""
    return evaluate(elementary.addcmul, input, tensor1, tensor2, then=[value])


@public
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`, elementwise."""
    if not result_dtype((tensor1, tensor2)).is_floating_point:
        raise refuse(f"is not defined for the integer division of {tensor1._dtype.name} by {tensor2._dtype.name}")
    return evaluate(elementary.addcdiv, input, tensor1, tensor2, then=[value])


@public
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`, elementwise: the point that lies the fraction `weight` of the way to `end`."""
    check_floating(input)
    check_same_dtype(input, end)
    return evaluate(elementary.lerp, input, end, then=[weight])


@public
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Each element raised to at least `min`, then lowered to at most `max`. A bound is a number, a tensor or None."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise refuse("at least one of min and max must not be None")
    dtype = result_dtype((input, *bounds))
    low, high = extremes(dtype)
    for bound in bounds:
        if isinstance(bound, int) and not dtype.is_floating_point and not low <= bound <= high:
            raise refuse(f"the bound {bound} cannot be converted to {dtype.name} without overflow")
    formula = elementary.clamp_max if min is None else elementary.clamp_min if max is None else elementary.clamp
    return evaluate(formula, input, *bounds)


@public
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Each element raised to at least `min`."""
    return clamp(input, min)


@public
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Each element lowered to at most `max`."""
    return clamp(input, None, max)


clip = clamp
