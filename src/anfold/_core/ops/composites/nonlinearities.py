"""Activations, dropout and recurrent gates that are composites so as to be one kernel and one tape entry."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.formulas import formula
from anfold._core.ops.primitives.movement import Split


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


class RmsNorm(Composite):
    """`(x, weight, eps)`: divides by the root mean square over the last `count` axes."""

    count: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, weight, eps = (term.widen() for term in inputs)
        square = (x * x).mean(range(x.rank - self.count, x.rank), keep=True)
        return [(x * (1 / (square + eps).sqrt()) * weight).cast(inputs[0].dtype)]


def _gates(x: Term, count: int) -> Sequence[Term]:
    """The equal parts of a [batch, count * width]."""
    return x.emit.apply(Split(1), [x], (x.shape[1] // count,) * count)


@formula
def gru_gates(state: Term, from_input: Term, from_state: Term) -> Term:
    """One step of a GRU, from its state and the projections of the input and of that state."""
    inputs, states = _gates(from_input, 3), _gates(from_state, 3)
    reset, update = ((inputs[gate] + states[gate]).call("sigmoid") for gate in (0, 1))
    new = (inputs[2] + reset * states[2]).call("tanh")
    return new + update * (state - new)


class LstmGates(Composite):
    """One step of an LSTM, from its cell and the projections of input and state: the new state and the new cell."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        cell, from_input, from_state = (term.widen() for term in inputs)
        write, keep, new, read = _gates(from_input + from_state, 4)
        cell = keep.call("sigmoid") * cell + write.call("sigmoid") * new.call("tanh")
        return [term.cast(inputs[0].dtype) for term in (read.call("sigmoid") * cell.call("tanh"), cell)]
