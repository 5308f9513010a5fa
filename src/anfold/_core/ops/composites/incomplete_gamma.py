"""The gamma distribution's cumulative function, and how its quantiles move with the concentration. In float64.

Series and continued fractions take more steps the larger the concentration is. Both functions here come from one
quadrature of the shorter tail instead, whose cost is fixed.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.special import LogGamma, digamma
from anfold._core.ops.formula import detached

# The trapezoid rule in t, for u = exp(t - exp(-t)). These cover u from 2e-16 to 70, and give about twelve digits.
NODES, FIRST_NODE, SPACING = 63, -3.5, 0.125


class _Tail(NamedTuple):
    """With t = x * exp(v): the integrals of exp(a * v - (t - x)) and of v times that, from v = 0 outwards."""

    lower: Term  # whether v falls; a is then the concentration plus one, so that the integrand dies quickly
    mass: Term
    moment: Term


def _tail(concentration: Term, x: Term) -> _Tail:
    lower, last = x < concentration + 1, x.rank
    excess = lower.select(concentration + 1, concentration) - x
    width = detached(1 / (excess.call("abs") + x.sqrt()))  # over which the integrand falls by about e
    t = x.emit.iota(NODES).cast(float64) * SPACING + FIRST_NODE
    u = (t - (-t).exp()).exp()
    v = lower.select(-width, width).unsqueeze(last) * u
    density = (excess.unsqueeze(last) * v - x.unsqueeze(last) * (v.call("expm1") - v)).exp()
    parts = density * (u * (1 + (-t).exp()) * SPACING)
    return _Tail(lower, parts.sum([last]) * width, (parts * v).sum([last]) * width)


class GammaCdf(Composite):
    """`gamma_cdf(concentration, x)`, of one shape: the regularised lower incomplete gamma function."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        concentration, given = inputs
        at_end = given.eq(0) | given.eq(math.inf)
        x = at_end.select(1, given)
        lower, mass, _ = _tail(concentration, x)
        front = (concentration * x.log() - x - emit(LogGamma(float64), concentration)).exp()
        inside = lower.select(front * (1 + x * mass) / concentration, 1 - front * mass)
        return [at_end.select((given > 0).cast(float64), inside)]


class LogQuantileSlope(Composite):
    """`log_quantile_slope(concentration, log_x)`: how log_x must move with the concentration to keep its `gamma_cdf`.

    It is the implicit reparameterisation gradient of Figurnov, Mohamed and Mnih (2018).
    """

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        concentration, log_x = inputs
        x = log_x.exp()
        lower, mass, moment = _tail(concentration, x)
        centred = log_x - emit(digamma(float64), lower.select(concentration + 1, concentration))
        return [lower.select(-((1 + x * mass) * centred + x * moment) / concentration, mass * centred + moment)]
