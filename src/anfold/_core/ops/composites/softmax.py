"""Softmax and the losses built on it."""

from collections.abc import Sequence

from anfold._core.ir.dtypes import int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.indexing import CheckIndex, ChecksIndices, Gather, IndexRule


def greatest(x: Term, axis: int) -> Term:
    """What to subtract before exponentiating. An empty axis needs nothing."""
    return x.lift(0) if x.shape[axis] == 0 else x.reduce("amax", [axis], keep=True)


class Softmax(Composite):
    axis: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0].widen()
        weights = (x - greatest(x, self.axis)).exp()
        return [(weights * (1 / weights.sum([self.axis], keep=True))).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        out, dout = use.out.widen(), use.dout.widen()
        return [(out * (dout - (dout * out).sum([self.axis], keep=True))).cast(use.out.dtype)]


class LogSoftmax(Composite):
    axis: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0].widen()
        shifted = x - greatest(x, self.axis)
        return [(shifted - shifted.exp().sum([self.axis], keep=True).log()).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        dout = use.dout.widen()
        return [(dout - use.out.widen().exp() * dout.sum([self.axis], keep=True)).cast(use.out.dtype)]


class CrossEntropy(ChecksIndices):
    """`cross_entropy(logits, target)`: the loss at each position, for class indices along axis one of the logits.

    Positions whose target is `ignored` have no loss. The loss is float32 for half-precision logits. The other results
    are each position's greatest logit and log-sum-exp above it, from which backward rebuilds the probabilities.
    """

    ignored: int

    def index_rule(self, inputs: Types, sizes: Shape) -> IndexRule:
        return IndexRule(1, "cross_entropy", known(inputs[0].shape)[1], ignored=self.ignored)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        logits, target = inputs[0].widen(), inputs[1].cast(int64).unsqueeze(1)
        counted = target.ne(self.ignored)
        index = emit(CheckIndex("cross_entropy", False), counted.select(target, 0), sizes=logits.shape[1:2])
        top = greatest(logits, 1).broadcast(target.shape)
        excess = (logits - top).exp().sum([1], keep=True).log()
        loss = counted.select(excess - (emit(Gather(1, True), logits, index) - top), 0)
        return loss.reshape(inputs[1].shape), top, excess

    def backward(self, use: Use) -> Gradients:
        # Only the sum of `top` and `excess` matters to any reader, so the first counts as a constant.
        (_, top, excess), (dloss, _, dexcess) = use.recomputed(self), use.douts
        logits, target = use.inputs[0].widen(), use.inputs[1].cast(int64).unsqueeze(1)
        dloss = target.ne(self.ignored).select(dloss.unsqueeze(1), 0)
        picked = use.emit.iota(logits.shape[1], logits.rank - 2).eq(target)
        spread = (logits - top - excess).exp() * (dloss + dexcess)
        return picked.select(spread - dloss, spread).cast(use.inputs[0].dtype), None
