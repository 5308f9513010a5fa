"""Elementwise roots, powers, logarithms and trigonometry."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anfold._core.ir.dtypes import FLOATS
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Arrays
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.elementwise import Binary, Elementwise, Unary
from anfold._core.ops.primitives.sources import constant_value


def _each(function: Callable[[float], float]) -> Callable[..., Any]:
    return np.vectorize(function, otypes=[np.float64])


class Transcendental(Unary):
    dtypes = FLOATS
    costly = True


class Sqrt(Transcendental):
    reference = np.sqrt

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout / (2 * out)


class Exp(Transcendental):
    reference = np.exp

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * out


class Exp2(Transcendental):
    reference = np.exp2

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * out * math.log(2)


class Expm1(Transcendental):
    reference = np.expm1

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * (out + 1)


class Log(Transcendental):
    reference = np.log

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout / x


class Log1p(Transcendental):
    reference = np.log1p

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout / (1 + x)


class Sin(Transcendental):
    reference = np.sin

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * x.call("cos")


class Cos(Transcendental):
    reference = np.cos

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return -dout * x.call("sin")


class Tan(Transcendental):
    reference = np.tan

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * (1 + out * out)


class Asin(Transcendental):
    reference = np.arcsin

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout / (1 - x * x).sqrt()


class Acos(Transcendental):
    reference = np.arccos

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return -dout / (1 - x * x).sqrt()


class Atan(Transcendental):
    reference = np.arctan

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout / (1 + x * x)


class Sinh(Transcendental):
    reference = np.sinh

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * x.call("cosh")


class Cosh(Transcendental):
    reference = np.cosh

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * x.call("sinh")


class Squashing(Transcendental):
    """Its slope is a function of its result."""

    def slope(self, out: Term) -> Term:
        raise NotImplementedError

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout.emit(SquashingGradient(self), out, dout)


class SquashingGradient(Composite):
    """`(out, dout)`. As one op, it leaves nothing but its operands to keep for the second derivative."""

    op: Squashing

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        out, dout = inputs
        return [(dout.widen() * self.op.slope(out.widen())).cast(out.dtype)]


class Tanh(Squashing):
    reference = np.tanh

    def slope(self, out: Term) -> Term:
        return 1 - out * out


class Sigmoid(Squashing):
    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [1 / (1 + np.exp(-inputs[0]))]

    def slope(self, out: Term) -> Term:
        return (1 - out) * out


class Erf(Transcendental):
    reference = _each(math.erf)

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * (2 / math.sqrt(math.pi)) * (-(x * x)).exp()


class Erfc(Transcendental):
    reference = _each(math.erfc)

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return Erf().gradient(x, out, -dout)


class Lgamma(Elementwise):
    dtypes = FLOATS
    costly = True
    reference = _each(lambda x: math.inf if x <= 0 and x == np.floor(x) else math.lgamma(x))


class Atan2(Binary):
    dtypes = FLOATS
    costly = True
    reference = np.arctan2

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        square = x * x + y * y
        scaled = square.eq(0).select(0, dout / square)
        return scaled * y, -scaled * x


class Pow(Elementwise):
    dtypes = FLOATS
    costly = True
    reference = np.power

    def partials(self, use: Use) -> Gradients:
        # The operand is replaced where the formula would give 0 * inf, so that higher derivatives stay finite too.
        (x, y), dout = use.inputs, use.dout
        base = y * x.call("pow", (y.eq(0) & x.eq(0)).select(0, y - 1))
        flat = x.eq(0) & (y >= 0)
        return dout * base, dout * flat.select(0, use.out * flat.select(1, x).log())

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        x, exponent = inputs[0], constant_value(inputs[1])
        return [x] if exponent == 1 else [x * x] if exponent == 2 else None
