"""Mathematical functions that are composed from the transcendental primitives."""

import math
from collections.abc import Sequence

from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ops.formula import Differentiated, Formula, detached, formula

LOG_2 = math.log(2)
HUGE = 1e9  # from here on, x * x + 1 equals x * x in every dtype
ASYMPTOTIC_FROM = 10  # from here on, the series below gives digamma to float64 precision
DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)  # Bernoulli(2k) / 2k
NEWTON_STEPS = 3  # each doubles the three digits of the first guess
# erfinv(x) / x for float32, as Giles arranges it: with w = -log(1 - x^2), Chebyshev fits in w - 2.5 where w is below
# 5, and else in sqrt(w) - 3.
ERFINV_CENTRE = (
    1.50140936, 0.246640279, -0.00417739288, -0.00125272639, 0.000218349386, -4.97241969e-06, -3.46398527e-06,
    4.68131348e-07, 2.33359672e-08, -8.93192597e-09,
)  # fmt: skip
ERFINV_TAILS = (
    2.83297679, 1.00167507, 0.00944574382, -0.00763913903, 0.00568267852, -0.00358781577, 0.00149722251,
    -7.60479017e-05, -0.000319926673, 0.000129241755,
)  # fmt: skip


def _polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """The coefficients start at the constant."""
    result = x.lift(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _logarithm(x: Term, base: int) -> Term:
    """Exact at powers of the base, where people take its floor or ceiling."""
    rough = x.cast(float64).log() * (1 / math.log(base))
    if x.dtype is not float64:
        return rough.cast(x.dtype)
    whole = rough.call("round")
    exact = x.lift(base).call("pow", whole).eq(x) & (whole.call("abs") < math.inf)
    return rough + detached(exact.select(whole - rough, 0))


def _odd(x: Term, magnitude: Term) -> Term:
    """The odd function with slope one at zero that has this magnitude."""
    return x.eq(0).select(x, (x < 0).select(-magnitude, magnitude))


@formula
def log2(x: Term) -> Term:
    return _logarithm(x, 2)


@formula
def log10(x: Term) -> Term:
    return _logarithm(x, 10)


class Asinh(Differentiated):
    def compute(self, *terms: Term) -> Term:
        size = terms[0].call("abs")
        near = (size + size * size / (1 + (size * size + 1).sqrt())).call("log1p")
        return _odd(terms[0], (size > HUGE).select(size.log() + LOG_2, near))

    def slope(self, x: Term, out: Term) -> Term:
        return 1 / (x * x + 1).sqrt()


class Acosh(Differentiated):
    def compute(self, *terms: Term) -> Term:
        (x,) = terms
        near = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).call("log1p")
        return (x > HUGE).select(x.log() + LOG_2, near)

    def slope(self, x: Term, out: Term) -> Term:
        return 1 / (x * x - 1).sqrt()


class Atanh(Differentiated):
    def compute(self, *terms: Term) -> Term:
        return (terms[0].call("log1p") - (-terms[0]).call("log1p")) * 0.5

    def slope(self, x: Term, out: Term) -> Term:
        return 1 / (1 - x * x)


class LogGamma(Differentiated):
    def compute(self, *terms: Term) -> Term:
        return terms[0].call("lgamma")

    def slope(self, x: Term, out: Term) -> Term:
        return digamma.steps(x)


def _inverse_erfc(tail: Term) -> Term:
    """For float64 in (0, 1]: Winitzki's approximation, then Newton's method on the logarithm of erfc."""
    shape = 0.147
    logarithm = (tail * (2 - tail)).log()
    middle = logarithm * 0.5 + 2 / (math.pi * shape)
    root = ((middle * middle - logarithm / shape).sqrt() - middle).call("maximum", 0).sqrt()
    for _ in range(NEWTON_STEPS):
        reached = root.call("erfc")
        root = root + (reached / tail).log() * (reached / (-root * root).exp()) * (math.sqrt(math.pi) / 2)
    return tail.eq(0).select(math.inf, root)


class Erfinv(Differentiated):
    def compute(self, *terms: Term) -> Term:
        x, size = terms[0], terms[0].call("abs")
        if x.dtype is not float64:
            w = -((1 - x) * (1 + x)).log()
            ratio = (w < 5).select(_polynomial(w - 2.5, ERFINV_CENTRE), _polynomial(w.sqrt() - 3, ERFINV_TAILS))
            return x * size.eq(1).select(math.inf, ratio)
        root = _inverse_erfc(1 - size)
        polished = root - (root.call("erf") - size) * self.slope(x, root)  # 1 - size has lost a small size's digits
        return _odd(x, (size < 0.5).select(polished, root))

    def slope(self, x: Term, out: Term) -> Term:
        return (out * out).exp() * (math.sqrt(math.pi) / 2)


class Ndtri(Differentiated):
    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        p = inputs[0].cast(float64)
        size = _inverse_erfc(p.call("minimum", 1 - p) * 2) * math.sqrt(2)
        return [(p < 0.5).select(-size, size).cast(self.dtype)]

    def slope(self, x: Term, out: Term) -> Term:
        return (out * out * 0.5).exp() * math.sqrt(2 * math.pi)


@formula
def digamma(operand: Term) -> Term:
    """Reflected to positive arguments, and stepped up to where its asymptotic series holds."""
    x = operand.cast(float64)
    negative = x < 0
    z, total = negative.select(1 - x, x), x.lift(0)
    for _ in range(ASYMPTOTIC_FROM):
        z, total = z + 1, total - 1 / z
    inverse_square, series = 1 / (z * z), x.lift(0)
    for coefficient in reversed(DIGAMMA_SERIES):
        series = (series + coefficient) * inverse_square
    total = total + z.log() - 0.5 / z - series
    part = negative.select(x - x.call("trunc"), 0.5)
    reflected = part.eq(0).select(math.nan, total - math.pi / (part * math.pi).call("tan"))
    return negative.select(reflected, total).cast(operand.dtype)


@formula
def ndtr(x: Term) -> Term:
    return (x * -math.sqrt(0.5)).call("erfc") * 0.5


@formula
def sinc(x: Term) -> Term:
    angle = x.eq(0).select(1, x) * math.pi
    return x.eq(0).select(1, angle.call("sin") / angle)


class Logit(Differentiated):
    def compute(self, *terms: Term) -> Term:
        return (terms[0] / (1 - terms[0])).log()

    def slope(self, x: Term, out: Term) -> Term:
        return ((x < 0) | (x > 1)).select(math.nan, 1 / (x * (1 - x)).call("abs"))


class Entr(Differentiated):
    def compute(self, *terms: Term) -> Term:
        (x,) = terms
        return (x < 0).select(-math.inf, x.eq(0).select(0, -x * x.log()))

    def slope(self, x: Term, out: Term) -> Term:
        return -1 - x.log()


@formula
def hypot(x: Term, y: Term) -> Term:
    """Scaled by the larger side, so that the squares neither overflow nor vanish."""
    larger = detached(x.call("abs").call("maximum", y.call("abs")))
    scale = (larger > 0).select(larger, 1)
    a, b = x / scale, y / scale
    infinite = x.call("abs").eq(math.inf) | y.call("abs").eq(math.inf)
    return infinite.select(math.inf, (a * a + b * b).sqrt() * scale)


class Logaddexp(Formula):
    def compute(self, *terms: Term) -> Term:
        x, y = terms
        gap = x.eq(y).select(0, (x - y).call("abs"))  # equal infinities have no gap either
        return x.call("maximum", y) + (-gap).exp().call("log1p")

    def backward(self, use: Use) -> Gradients:
        x, y = (term.cast(self.dtype).widen() for term in use.inputs)
        return [
            (use.dout.widen() * lead.call("sigmoid")).sum_to(term.shape).cast(term.dtype) if wanted else None
            for term, lead, wanted in zip(use.inputs, (x - y, y - x), use.wants)
        ]


@formula
def xlogy(x: Term, y: Term) -> Term:
    return x * (x.eq(0) & ((y <= 0) | y.eq(math.inf))).select(0, y.log())


@formula
def xlog1py(x: Term, y: Term) -> Term:
    return x * (x.eq(0) & ((y <= -1) | y.eq(math.inf))).select(0, y.call("log1p"))
