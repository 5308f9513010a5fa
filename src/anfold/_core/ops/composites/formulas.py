"""Elementwise formulas of several steps. Each is one composite, so it runs as one kernel and is rounded once."""

import math
from collections.abc import Callable, Sequence
from typing import ClassVar

from anfold._core.ir.dtypes import DType, widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.rerouting import Reroute
from anfold._core.ops.primitives.control import StopGradient
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.logic import Require


class DivisionByZeroError(ZeroDivisionError, RuntimeError):
    """Integer division by zero. PyTorch raises the second base class."""


class Formula(Composite):
    """Computes as if on operands of `dtype`, but in float32 if that is half precision. 0-d operands are not rounded."""

    dtype: DType
    steps: ClassVar[Callable[..., Term]]

    def compute(self, *terms: Term) -> Term:
        return type(self).steps(*terms)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        wide = widened(self.dtype)
        result = self.compute(*[(term.cast(self.dtype) if term.rank else term).cast(wide) for term in inputs])
        return [result.cast(self.dtype) if result.dtype is wide else result]


class Promoted(Formula):
    """One primitive, with the conversions of its operands."""

    op: Elementwise

    def compute(self, *terms: Term) -> Term:
        return terms[0].emit(self.op, *terms)


def formula(steps: Callable[..., Term], has_effect: bool = False) -> type[Formula]:
    """Declare the op that is named after `steps` and computes it."""
    return type(steps.__name__, (Formula,), {"steps": steps, "has_effect": has_effect, "__doc__": steps.__doc__})


class Differentiated(Formula):
    """A function of one operand whose derivative is simpler than that of its steps."""

    def slope(self, x: Term, out: Term) -> Term:
        raise NotImplementedError

    def backward(self, use: Use) -> Gradients:
        return [(use.dout.widen() * self.slope(use.inputs[0].widen(), use.out.widen())).cast(self.dtype)]


def detached(x: Term) -> Term:
    return x.emit(StopGradient(), x)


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


def _division(caller: str, finish: Callable[[Term, Term], Term]) -> type[Formula]:
    """`finish`, after refusing an integer divisor of zero in the name of `caller`."""

    def steps(x: Term, y: Term) -> Term:
        if not y.dtype.is_floating_point:
            y = y.emit(Require(DivisionByZeroError, caller, "ZeroDivisionError: integer division by zero"), y, y.ne(0))
        return finish(x, y)

    steps.__name__ = f"checked_{caller}{finish.__name__}"
    return formula(steps, has_effect=True)


def _rounded_up(rest: Term, y: Term) -> Term:
    """Whether division towards zero, which left `rest`, went past the floor."""
    return rest.ne(0) & (rest < 0).ne(y < 0)


def _floor(x: Term, y: Term) -> Term:
    if not x.dtype.is_floating_point:
        return x.call("quotient", y) - _rounded_up(x.call("fmod", y), y).cast(x.dtype)
    # The floor of x / y is wrong where that rounds up to a whole number, so take the exact remainder off first.
    fixed, divisor = detached(x), detached(y)
    rest, plain = fixed.call("fmod", divisor), fixed / divisor
    whole = ((fixed - rest) / divisor - _rounded_up(rest, divisor).cast(x.dtype)).call("round")
    result = divisor.eq(0).select(plain, whole.eq(0).select(whole.call("copysign", plain), whole))
    return x.ne(x).select(x, y.ne(y).select(y, result))  # which also gives the operands their gradient of zero


def _trunc(x: Term, y: Term) -> Term:
    return (x / y).call("trunc") if x.dtype.is_floating_point else x.call("quotient", y)


def _floor_rest(x: Term, y: Term) -> Term:
    rest = x.call("fmod", y)
    rest = _rounded_up(rest, y).select(rest + y, rest)
    # The gradient of fmod has the rounded x / y in it, which can be one off the quotient that left this rest.
    return x.emit(Reroute(), rest, x - detached(_floor(x, y)) * y) if x.dtype.is_floating_point else rest


def _trunc_rest(x: Term, y: Term) -> Term:
    return x.call("fmod", y)


floor_divide = _division("floor_divide", _floor)
rounded_div = {"floor": _division("div", _floor), "trunc": _division("div", _trunc)}
remainder = _division("remainder", _floor_rest)
fmod = _division("fmod", _trunc_rest)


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
