"""Elementary functions of several steps: arithmetic, powers, clamping, rounding and comparisons."""

import math

from anfold._core.ir.emitter import Term
from anfold._core.ops.formula import Differentiated, detached, formula


@formula
def scaled(x: Term, alpha: Term) -> Term:
    return x * alpha


@formula
def add_scaled(x: Term, y: Term, alpha: Term) -> Term:
    return x + y * alpha


@formula
def sub_scaled(x: Term, y: Term, alpha: Term) -> Term:
    return x - y * alpha


@formula
def addcmul(x: Term, first: Term, second: Term, value: Term) -> Term:
    return x + value * first * second


@formula
def addcdiv(x: Term, first: Term, second: Term, value: Term) -> Term:
    return x + value * first / second


@formula
def evenly_spaced(first: Term, last: Term, place: Term, gaps: Term, half: Term) -> Term:
    """Places from `half` on are measured from the end, so that both ends are exact."""
    step = (last - first) / gaps
    return (place < half).select(first + step * place, last - step * (gaps - place))


@formula
def lerp(start: Term, end: Term, weight: Term) -> Term:
    """Measured from the nearer end, so that both ends are exact."""
    return (weight.call("abs") < 0.5).select(start + weight * (end - start), end - (end - start) * (1 - weight))


@formula
def square(x: Term) -> Term:
    return x * x


@formula
def cube(x: Term) -> Term:
    return x * x * x


@formula
def fourth_power(x: Term) -> Term:
    return square.steps(x * x)


class InverseSquare(Differentiated):
    def compute(self, *terms: Term) -> Term:
        return 1 / (terms[0] * terms[0])

    def slope(self, x: Term, out: Term) -> Term:
        return out / x * -2


@formula
def rsqrt(x: Term) -> Term:
    return 1 / x.sqrt()


@formula
def integer_power(base: Term, exponent: Term) -> Term:
    """By squaring. A negative exponent gives zero, unless the base is 1 or -1."""
    result, factor = base.lift(1), base
    for bit in range(8 * base.dtype.itemsize - base.dtype.is_signed):
        result, factor = (exponent & (1 << bit)).ne(0).select(result * factor, result), factor * factor
    return ((exponent < 0) & base.call("abs").ne(1)).select(0, result)


def _unless_nan(x: Term, bound: Term) -> Term:
    return x.ne(x).select(detached(x), bound) if x.dtype.is_floating_point else bound


@formula
def clamp_min(x: Term, low: Term) -> Term:
    """Unlike a maximum, it passes the whole gradient to an element that equals its bound."""
    return (x >= low).select(x, _unless_nan(x, low))


@formula
def clamp_max(x: Term, high: Term) -> Term:
    return (x <= high).select(x, _unless_nan(x, high))


@formula
def clamp(x: Term, low: Term, high: Term) -> Term:
    return clamp_max.steps(clamp_min.steps(x, low), high)


@formula
def fmax(x: Term, y: Term) -> Term:
    return ((x >= y) | y.ne(y)).select(x, y)


@formula
def fmin(x: Term, y: Term) -> Term:
    return ((x <= y) | y.ne(y)).select(x, y)


@formula
def frac(x: Term) -> Term:
    return x - x.call("trunc")


@formula
def round_scaled(x: Term, up: Term, down: Term) -> Term:
    return (x * up / down).call("round") * down / up


@formula
def heaviside(x: Term, at_zero: Term) -> Term:
    return x.eq(0).select(at_zero, (x > 0).cast(x.dtype))


@formula
def nan_to_num(x: Term, nan: Term, above: Term, below: Term) -> Term:
    return x.ne(x).select(nan, x.eq(math.inf).select(above, x.eq(-math.inf).select(below, x)))


@formula
def isinf(x: Term) -> Term:
    return x.call("abs").eq(math.inf)


@formula
def isfinite(x: Term) -> Term:
    return x.call("abs") < math.inf


@formula
def signbit(x: Term) -> Term:
    return x.lift(1).call("copysign", x) < 0


@formula
def isclose(x: Term, y: Term, relative: Term, absolute: Term) -> Term:
    distance = (x - y).call("abs")
    return x.eq(y) | (isfinite.steps(distance) & (distance <= absolute + relative * y.call("abs")))
