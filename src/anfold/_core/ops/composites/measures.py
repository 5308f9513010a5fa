"""Reductions of several steps. Half precision is computed in float32 and rounded once."""

import itertools
import math
from collections.abc import Sequence

from anfold._core.ir.dtypes import HALVES
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.layout import Ints
from anfold._core.ops.composite import Composite
from anfold._core.ops.formula import detached
from anfold._core.ops.primitives.control import Wait
from anfold._core.ops.primitives.movement import Dense

ROWS_TOGETHER = 4  # whose distances one loop sums; with two vectors for each, that takes half of AVX2's registers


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


class Distances(Composite):
    """`distances(first, second, p)`: the p-norms of the differences between all pairs of rows, at equal batch axes.

    The differences are never stored: each sum, here and in the gradients, computes them again.
    """

    order: str  # "0", "1", "2" or "inf" if p is one of those, and else empty

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        first, second, p = (term.widen() for term in inputs)
        axis, columns = first.rank - 2, emit(Dense(), second.transpose()).unsqueeze(first.rank - 2)
        (rows,) = known([first.shape[axis]])
        share = rows // ROWS_TOGETHER if self.order and rows >= ROWS_TOGETHER**3 else 0
        parts = [self._measure(first.slice(axis, n * share, share), columns, p) for n in range(ROWS_TOGETHER) if share]
        # With a reader in common, the sums become one loop, which loads each vector of `columns` once for all of them.
        parts[1:] = [emit(Wait(), part, before) for before, part in itertools.pairwise(parts)]
        done = share * ROWS_TOGETHER
        if done < rows or not parts:
            parts.append(self._measure(first.slice(axis, done, rows - done), columns, p))
        return [emit.concat([part.cast(inputs[0].dtype) for part in parts], axis)]

    def _measure(self, rows: Term, columns: Term, p: Term) -> Term:
        """Over [batch..., rows, features, columns], so that the lanes of a vector need no summing."""
        gaps, features = rows.unsqueeze(rows.rank) - columns, [rows.rank - 1]
        if self.order == "2":
            return (gaps * gaps).sum(features).sqrt()
        if self.order == "inf":
            return gaps.call("abs").reduce("amax", features)
        if self.order:
            return (gaps.call("abs") if self.order == "1" else gaps.ne(0).cast(gaps.dtype)).sum(features)
        return gaps.call("abs").call("pow", p).sum(features).call("pow", 1 / p)

    def backward(self, use: Use) -> Gradients:
        first, second, p = (term.widen() for term in use.inputs)
        out, dout = use.emit(self, first, second, p) if use.out.dtype in HALVES else use.out, use.dout.widen()
        sides = ((first, second, out, dout), (second, first, out.transpose(), dout.transpose()))
        found = [
            use.emit(DistancesGradient(self.order), *side, p).cast(use.out.dtype) if wanted else None
            for side, wanted in zip(sides, use.wants)
        ]
        return *found, None


class DistancesGradient(Composite):
    """`(first, second, out, dout, p)`: the gradient of `first`. A difference of zero passes none on."""

    order: str

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        first, second, out, dout, p = inputs
        # [batch..., rows of the first, rows of the second, features]
        axis = first.rank - 1

        def gaps() -> Term:
            """Anew for each sum, which can then fuse with them."""
            return first.unsqueeze(axis) - second.unsqueeze(axis - 1)

        out, dout = out.unsqueeze(axis + 1), dout.unsqueeze(axis + 1)
        length, gap = out.eq(0).select(1, out), gaps()
        if self.order == "2":
            return [(gap * out.eq(0).select(0, dout / length)).sum([axis])]
        if self.order == "inf":  # ties share the gradient, as in `amax`
            ties = gaps().call("abs").eq(out).cast(out.dtype).sum([axis + 1], keep=True)
            dout = gap.call("abs").eq(out).select(dout / ties, 0)
        elif not self.order:
            dout = dout * (gap.eq(0).select(length, gap.call("abs")) / length).call("pow", p - 1)
        signed = gap.eq(0).select(0, (gap < 0).select(-dout, dout))
        return [emit.full(first.type, 0) if self.order == "0" else signed.sum([axis])]
