"""Reductions of several steps. Half precision is computed in float32 and rounded once."""

import math
from collections.abc import Sequence

from anfold._core.ir.dtypes import HALVES
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.formulas import detached


class Statistic(Composite):
    """Reduces `axes` of its first operand. Any others are 0-d parameters."""

    axes: Ints
    keep: bool

    def compute(self, x: Term, *parameters: Term) -> Term:
        raise NotImplementedError

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [self.compute(*[term.widen() for term in inputs]).cast(inputs[0].dtype)]


def _root(square: Term) -> Term:
    """The square root, with the subgradient zero at zero."""
    zero = square.eq(0)
    return zero.select(0, zero.select(1, square).sqrt())


class Variance(Statistic):
    """`variance(x, degrees_of_freedom)`, from the deviations, which do not cancel when the mean is large."""

    def compute(self, x: Term, *parameters: Term) -> Term:
        deviation = x - x.mean(self.axes, keep=True)
        return (deviation * deviation).sum(self.axes, self.keep) / parameters[0]


class Deviation(Variance):
    def compute(self, x: Term, *parameters: Term) -> Term:
        return _root(super().compute(x, *parameters))


class EuclideanNorm(Statistic):
    def compute(self, x: Term, *parameters: Term) -> Term:
        return _root((x * x).sum(self.axes, self.keep))


class PowerNorm(Statistic):
    """`power_norm(x, p)`. Elements that are zero get no gradient."""

    def compute(self, x: Term, *parameters: Term) -> Term:
        (p,), size = parameters, x.call("abs")
        total = size.eq(0).select(0, size).call("pow", p).sum(self.axes, self.keep)
        return total.eq(0).select(0, total).call("pow", 1 / p)


class Logsumexp(Statistic):
    def compute(self, x: Term, *parameters: Term) -> Term:
        top = detached(x.reduce("amax", self.axes, keep=True))
        shift = (top.call("abs") < math.inf).select(top, 0)
        total = (x - shift).exp().sum(self.axes, keep=True).log() + shift
        return total if self.keep else total.reshape(n for axis, n in enumerate(x.shape) if axis not in self.axes)

    def backward(self, use: Use) -> Gradients:
        # Rounded to bfloat16, a result near 100 is off by up to a quarter, and so would every gradient be.
        x = use.inputs[0].widen()
        out = use.emit(self, x) if use.out.dtype in HALVES else use.out
        out, dout = (term if self.keep else term.unsqueeze(*self.axes) for term in (out, use.dout.widen()))
        return [(dout * (x - out).exp()).cast(use.out.dtype)]
