"""Activation functions and dropout. ReLU is a primitive."""

import math
from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.formula import formula

GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715  # from the definition of the tanh form


class Gelu(Composite):
    """x times the normal distribution function, or with `approximate` its tanh form, written as a sigmoid."""

    approximate: bool

    def _gate(self, x: Term) -> Term:
        if self.approximate:
            return (x * (x * x * (2 * GELU_SLOPE * GELU_CUBIC) + 2 * GELU_SLOPE)).call("sigmoid")
        return (x * math.sqrt(0.5)).call("erf") * 0.5 + 0.5

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0].widen()
        return [(x * self._gate(x)).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        x = use.inputs[0].widen()
        gate = self._gate(x)
        if self.approximate:
            slope = gate * (1 - gate) * (x * x * (6 * GELU_SLOPE * GELU_CUBIC) + 2 * GELU_SLOPE)
        else:
            slope = (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))
        return [(use.dout.widen() * (gate + x * slope)).cast(use.out.dtype)]


class Silu(Composite):
    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0].widen()
        return [(x * x.call("sigmoid")).cast(inputs[0].dtype)]


def log1p_exp(x: Term) -> Term:
    """log(1 + exp(x)), without overflow, and with the right derivatives at zero."""
    positive = x > 0
    return positive.select(x, 0) + positive.select(-x, x).exp().call("log1p")


def _clip(x: Term, low: Term | float, high: Term | float) -> Term:
    """Keeps NaN, and has no gradient at the bounds."""
    return (x <= low).select(low, (x >= high).select(high, x))


@formula
def leaky_relu(x: Term, slope: Term) -> Term:
    return (x > 0).select(x, x * slope)


@formula
def elu(x: Term, alpha: Term, scale: Term, rate: Term) -> Term:
    positive = x > 0
    return positive.select(x, (positive.select(0, x) * rate).call("expm1") * alpha) * scale


@formula
def softplus(x: Term, beta: Term, threshold: Term) -> Term:
    return (x * beta > threshold).select(x, log1p_exp(x * beta) / beta)


@formula
def logsigmoid(x: Term) -> Term:
    return -log1p_exp(-x)


@formula
def mish(x: Term) -> Term:
    return x * log1p_exp(x).call("tanh")


@formula
def hardtanh(x: Term, low: Term, high: Term) -> Term:
    return _clip(x, low, high)


@formula
def hardsigmoid(x: Term) -> Term:
    return _clip(x + 3, 0, 6) / 6


@formula
def hardswish(x: Term) -> Term:
    return x * _clip(x + 3, 0, 6) / 6


@formula
def threshold(x: Term, limit: Term, value: Term) -> Term:
    return (x <= limit).select(value, x)


@formula
def shrink(x: Term, limit: Term, step: Term) -> Term:
    """Zero up to `limit` on either side, and beyond it `x` moved towards zero by `step`."""
    return (x.call("abs") <= limit).select(0, (x > 0).select(x - step, x + step))


@formula
def dropout(x: Term, kept: Term, scale: Term) -> Term:
    """`kept` is passed as a bool, so that backward holds one byte for each element."""
    return x * (kept * scale)
