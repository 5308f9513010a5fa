"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

from anfold._core.functions.arithmetic import clamp, pow
from anfold._core.functions.element_types import finfo
from anfold._core.functions.mutation import in_place
from anfold._core.ir.dtypes import HALVES, bool_, float32
from anfold._core.ops.composites import activations, formulas, special
from anfold._core.ops.composites.formulas import Formula
from anfold._core.ops.primitives import arithmetic, transcendental
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.tensor.arguments import check_floating, integer, refuse
from anfold._core.tensor.dispatch import public
from anfold._core.tensor.handle import Tensor, apply
from anfold._core.tensor.promotion import arranged_like, convert, defaults, evaluate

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


def unary(op: Elementwise, name: str = "", floats: bool = True) -> Function:
    """The public function that applies `op`, to floats at least if `floats`."""

    def function(input: Tensor) -> Tensor:
        if floats and not input._type.dtype.is_floating_point:
            input = floating(input)
        return apply(op, input) if input._layout is None else arranged_like(apply(op, input), [input])

    return public(function, name or op.name)


def composed(formula: type[Formula], name: str = "") -> Function:
    return public(lambda input: evaluate(formula, floating(input)), name or formula.name)


def _rounding(op: Elementwise) -> Function:
    rounded = unary(op, floats=False)
    return public(lambda input: rounded(input) if input._dtype.is_floating_point else input.clone(), op.name)


abs = absolute = unary(arithmetic.Abs(), floats=False)
neg = negative = unary(arithmetic.Neg(), floats=False)
relu = unary(activations.Relu(), floats=False)
floor = _rounding(arithmetic.Floor())
ceil = _rounding(arithmetic.Ceil())
trunc = fix = _rounding(arithmetic.Trunc())
_round = _rounding(arithmetic.Round())
_sign = unary(arithmetic.Sign(), floats=False)

sqrt = unary(transcendental.Sqrt())
exp = unary(transcendental.Exp())
expm1 = unary(transcendental.Expm1())
log = unary(transcendental.Log())
log1p = unary(transcendental.Log1p())
sin = unary(transcendental.Sin())
cos = unary(transcendental.Cos())
tan = unary(transcendental.Tan())
asin = arcsin = unary(transcendental.Asin())
acos = arccos = unary(transcendental.Acos())
atan = arctan = unary(transcendental.Atan())
sinh = unary(transcendental.Sinh())
cosh = unary(transcendental.Cosh())
tanh = unary(transcendental.Tanh())
sigmoid = unary(transcendental.Sigmoid())
erf = unary(transcendental.Erf())
erfc = unary(transcendental.Erfc())

rsqrt = composed(formulas.rsqrt)
log2 = composed(special.log2)
log10 = composed(special.log10)
asinh = arcsinh = composed(special.Asinh)
acosh = arccosh = composed(special.Acosh)
atanh = arctanh = composed(special.Atanh)
sinc = composed(special.sinc)
erfinv = composed(special.Erfinv)
lgamma = composed(special.LogGamma, "lgamma")
digamma = composed(special.digamma)


@public
def sign(input: Tensor) -> Tensor:
    return input.clone() if input._dtype is bool_ else _sign(input)


sgn = sign


@public
def positive(input: Tensor) -> Tensor:
    if input._dtype is bool_:
        raise refuse("is not defined for bool")
    return input


@public
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """To the nearest number with that many decimals, and to the even one at a tie."""
    if not integer(decimals, "decimals"):
        return _round(input)
    check_floating(input)
    return evaluate(formulas.round_scaled, input, then=[10.0 ** max(decimals, 0), 10.0 ** max(-decimals, 0)])


@public
def frac(input: Tensor) -> Tensor:
    check_floating(input)
    return evaluate(formulas.frac, input)


@public
def reciprocal(input: Tensor) -> Tensor:
    return 1 / floating(input)


@public
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@public
def exp2(input: Tensor) -> Tensor:
    return pow(2, floating(input))


@public
def deg2rad(input: Tensor) -> Tensor:
    return floating(input) * (math.pi / 180)


@public
def rad2deg(input: Tensor) -> Tensor:
    return floating(input) * (180 / math.pi)


@public
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    x = floating(input)
    return evaluate(special.Logit, x if eps is None else clamp(x, eps, 1 - eps))


@public
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    if not input._dtype.is_floating_point:
        return input.clone()
    largest = finfo(input._dtype).max
    stand_ins = [nan or 0.0, largest if posinf is None else posinf, -largest if neginf is None else neginf]
    return evaluate(formulas.nan_to_num, input, then=stand_ins)


relu_ = in_place(relu)
