"""Activations, dropout and recurrent gates that are composites so as to be one kernel and one tape entry."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.movement import Split


def softplus(x: Term) -> Term:
    """log(1 + exp(x)), without overflow, and with the right derivatives at zero."""
    positive = x > 0
    return positive.select(x, 0) + positive.select(-x, x).exp().call("log1p")


def clip(x: Term, low: Term | float, high: Term | float) -> Term:
    """Keeps NaN, and has no gradient at the bounds."""
    return (x <= low).select(low, (x >= high).select(high, x))


class Nonlinearity(Composite):
    """A function of its operands, computed in at least float32. The result has the first one's dtype."""

    formula: ClassVar[Callable[..., Term]]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [self.formula(*[term.widen() for term in inputs]).cast(inputs[0].dtype)]


class LeakyRelu(Nonlinearity):
    def formula(self, x: Term, slope: Term) -> Term:
        return (x > 0).select(x, x * slope)


class Elu(Nonlinearity):
    def formula(self, x: Term, alpha: Term, scale: Term, rate: Term) -> Term:
        positive = x > 0
        return positive.select(x, (positive.select(0, x) * rate).call("expm1") * alpha) * scale


class Softplus(Nonlinearity):
    def formula(self, x: Term, beta: Term, threshold: Term) -> Term:
        return (x * beta > threshold).select(x, softplus(x * beta) / beta)


class LogSigmoid(Nonlinearity):
    def formula(self, x: Term) -> Term:
        return -softplus(-x)


class Mish(Nonlinearity):
    def formula(self, x: Term) -> Term:
        return x * softplus(x).call("tanh")


class Hardtanh(Nonlinearity):
    def formula(self, x: Term, low: Term, high: Term) -> Term:
        return clip(x, low, high)


class Hardsigmoid(Nonlinearity):
    def formula(self, x: Term) -> Term:
        return clip(x + 3, 0, 6) / 6


class Hardswish(Nonlinearity):
    def formula(self, x: Term) -> Term:
        return x * clip(x + 3, 0, 6) / 6


class Threshold(Nonlinearity):
    def formula(self, x: Term, threshold: Term, value: Term) -> Term:
        return (x <= threshold).select(value, x)


class Shrink(Nonlinearity):
    """Zero up to `limit` on either side, and beyond it `x` moved towards zero by `step`."""

    def formula(self, x: Term, limit: Term, step: Term) -> Term:
        return (x.call("abs") <= limit).select(0, (x > 0).select(x - step, x + step))


class Dropout(Nonlinearity):
    """Backward keeps only the bool mask."""

    def formula(self, x: Term, kept: Term, scale: Term) -> Term:
        return x * kept.select(scale, 0)


class RmsNorm(Nonlinearity):
    """Divides by the root mean square over the last `count` axes."""

    count: int

    def formula(self, x: Term, weight: Term, eps: Term) -> Term:
        return x * (1 / ((x * x).mean(range(x.rank - self.count, x.rank), keep=True) + eps).sqrt()) * weight


def _gates(x: Term, count: int) -> list[Term]:
    """The equal parts of a [batch, count * width]."""
    width = x.shape[1] // count
    return list(x.emit.apply(Split(1), [x], (width,) * count))


class GruGates(Nonlinearity):
    """One step of a GRU, from its state and the projections of the input and of that state."""

    def formula(self, state: Term, from_input: Term, from_state: Term) -> Term:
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
