"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

from anfold._core.functions.arithmetic import clamp, pow
from anfold._core.functions.element_types import finfo
from anfold._core.functions.mutation import in_place
from anfold._core.ir.dtypes import HALVES, bool_, float32
from anfold._core.ops.composites import elementary, special
from anfold._core.ops.formula import Formula
from anfold._core.ops.primitives import arithmetic, transcendental
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.tensor.arguments import check_floating, integer, refuse
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like, convert, defaults, evaluate, without_gaps
from anfold._core.tensor.public import public

__all__ = [
    "abs", "absolute", "acos", "acosh", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctanh", "asin", "asinh",
    "atan", "atanh", "ceil", "cos", "cosh", "deg2rad", "digamma", "erf", "erfc", "erfinv", "exp", "exp2", "expm1",
    "fix", "floor", "frac", "lgamma", "log", "log1p", "log2", "log10", "logit", "nan_to_num", "neg", "negative",
    "positive", "rad2deg", "reciprocal", "relu", "relu_", "round", "rsqrt", "sgn", "sigmoid", "sign", "sin", "sinc",
    "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip

Function = Callable[[Tensor], Tensor]


def floating(x: Tensor) -> Tensor:
    """Integers and bools as the default dtype."""
    return x if x._type.dtype.is_floating_point else arranged_like(convert(x, defaults.dtype), [x])


def widen(x: Tensor) -> Tensor:
    """Half precision as float32, for a function of several steps that should round once."""
    return arranged_like(convert(x, float32), [x]) if x._type.dtype in HALVES else x


def unary(op: Elementwise, name: str = "", floats: bool = True, doc: str | None = None) -> Function:
    """The public function that applies `op`, to floats at least if `floats`."""

    def function(input: Tensor) -> Tensor:
        if floats and not input._type.dtype.is_floating_point:
            input = floating(input)
        result = apply(op, input)
        if input._layout is not None and (layout := without_gaps(input._layout)):  # `arranged_like`, but sooner
            result._layout = layout
        return result

    function.__doc__ = doc
    return public(function, name or op.name)


def composed(formula: type[Formula], name: str = "", doc: str | None = None) -> Function:
    """The public function that evaluates `formula` on floats."""

    def function(input: Tensor) -> Tensor:
        return evaluate(formula, floating(input))

    function.__doc__ = doc
    return public(function, name or formula.name)


def _rounding(op: Elementwise, doc: str | None = None) -> Function:
    rounded = unary(op, floats=False)

    def function(input: Tensor) -> Tensor:
        return rounded(input) if input._dtype.is_floating_point else input.clone()

    function.__doc__ = doc
    return public(function, op.name)


abs = absolute = unary(arithmetic.Abs(), floats=False, doc="The absolute value of each element.")
neg = negative = unary(arithmetic.Neg(), floats=False, doc="`-x` of each element.")
relu = unary(arithmetic.Relu(), floats=False, doc="`max(x, 0)` of each element.")
floor = _rounding(arithmetic.Floor(), doc="Each element rounded down to a whole number.")
ceil = _rounding(arithmetic.Ceil(), doc="Each element rounded up to a whole number.")
trunc = fix = _rounding(arithmetic.Trunc(), doc="Each element rounded towards zero to a whole number.")
_round = _rounding(arithmetic.Round())
_sign = unary(arithmetic.Sign(), floats=False)

sqrt = unary(transcendental.Sqrt(), doc="The square root of each element.")
exp = unary(transcendental.Exp(), doc="`e ** x` of each element.")
exp2 = unary(transcendental.Exp2(), doc="`2 ** x` of each element.")
expm1 = unary(transcendental.Expm1(), doc="`exp(x) - 1` of each element, precise also near 0.")
log = unary(transcendental.Log(), doc="The natural logarithm of each element.")
log1p = unary(transcendental.Log1p(), doc="`log(1 + x)` of each element, precise also near 0.")
sin = unary(transcendental.Sin(), doc="The sine of each element, an angle in radians.")
cos = unary(transcendental.Cos(), doc="The cosine of each element, an angle in radians.")
tan = unary(transcendental.Tan(), doc="The tangent of each element, an angle in radians.")
asin = arcsin = unary(transcendental.Asin(), doc="The inverse sine of each element, from -pi / 2 to pi / 2.")
acos = arccos = unary(transcendental.Acos(), doc="The inverse cosine of each element, from 0 to pi.")
atan = arctan = unary(transcendental.Atan(), doc="The inverse tangent of each element, from -pi / 2 to pi / 2.")
sinh = unary(transcendental.Sinh(), doc="The hyperbolic sine of each element.")
cosh = unary(transcendental.Cosh(), doc="The hyperbolic cosine of each element.")
tanh = unary(transcendental.Tanh(), doc="The hyperbolic tangent of each element.")
sigmoid = unary(transcendental.Sigmoid(), doc="`1 / (1 + exp(-x))` of each element.")
erf = unary(transcendental.Erf(), doc="The error function of each element.")
erfc = unary(transcendental.Erfc(), doc="`1 - erf(x)` of each element, precise also for large x.")

rsqrt = composed(elementary.rsqrt, doc="`1 / sqrt(x)` of each element.")
log2 = composed(special.log2, doc="The logarithm to base 2 of each element.")
log10 = composed(special.log10, doc="The logarithm to base 10 of each element.")
asinh = arcsinh = composed(special.Asinh, doc="The inverse hyperbolic sine of each element.")
acosh = arccosh = composed(special.Acosh, doc="The inverse hyperbolic cosine of each element.")
atanh = arctanh = composed(special.Atanh, doc="The inverse hyperbolic tangent of each element.")
sinc = composed(special.sinc, doc="`sin(pi * x) / (pi * x)` of each element, and 1 at 0.")
erfinv = composed(special.Erfinv, doc="The inverse error function of each element, which must lie in [-1, 1].")
lgamma = composed(special.LogGamma, "lgamma", doc="`log(|gamma(x)|)` of each element.")
digamma = composed(special.digamma, doc="The derivative of `lgamma` at each element.")


@public
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1 for each element, as it is negative, zero or positive."""
    return input.clone() if input._dtype is bool_ else _sign(input)


sgn = sign


@public
def positive(input: Tensor) -> Tensor:
    """`+input`, which is the tensor itself."""
    if input._dtype is bool_:
        raise refuse("is not defined for bool")
    return input


@public
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Each element rounded to that many `decimals`, and to the even neighbour at a tie. -1 rounds to tens."""
    if not integer(decimals, "decimals"):
        return _round(input)
    check_floating(input)
    return evaluate(elementary.round_scaled, input, then=[10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0)])


@public
def frac(input: Tensor) -> Tensor:
    """`x - trunc(x)` of each element: its fractional part, with its sign."""
    check_floating(input)
    return evaluate(elementary.frac, input)


@public
def reciprocal(input: Tensor) -> Tensor:
    """`1 / x` of each element."""
    return 1 / floating(input)


@public
def square(input: Tensor) -> Tensor:
    """`x ** 2` of each element."""
    return pow(input, 2)


@public
def deg2rad(input: Tensor) -> Tensor:
    """Angles in degrees, converted to radians."""
    return floating(input) * (math.pi / 180)


@public
def rad2deg(input: Tensor) -> Tensor:
    """Angles in radians, converted to degrees."""
    return floating(input) * (180 / math.pi)


@public
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """`log(x / (1 - x))`, the inverse of `sigmoid`. With `eps`, x is first clamped to [eps, 1 - eps]."""
    x = floating(input)
    return evaluate(special.Logit, x if eps is None else clamp(x, eps, 1 - eps))


@public
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN by `nan`, and the infinities by `posinf` and `neginf`, by default the dtype's finite limits."""
    if not input._dtype.is_floating_point:
        return input.clone()
    largest = finfo(input._dtype).max
    stand_ins = [nan or 0.0, largest if posinf is None else posinf, -largest if neginf is None else neginf]
    return evaluate(elementary.nan_to_num, input, then=stand_ins)


relu_ = in_place(relu)
