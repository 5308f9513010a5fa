"""Losses, each with its reduction, so that the loss at each element is never stored."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from anfold._core.ir.dtypes import DType, int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.activations import log1p_exp
from anfold._core.ops.primitives.indexing import CheckIndex, ChecksIndices, Gather, IndexRule
from anfold._core.ops.primitives.logic import Require

LOG_FLOOR = -100  # binary cross-entropy's definition of log(0)
VARIANCE_FLOOR = 1e-12  # and of the least p(1 - p) that its gradient divides by


class Loss(Composite):
    """`formula` of the operands, in at least float32, under a `reduction` of "none", "sum" or "mean"."""

    reduction: str
    formula: ClassVar[Callable[..., Term]]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        losses = self.formula(*[term.widen() for term in inputs])
        if self.reduction != "none":
            axes = range(losses.rank)
            losses = losses.mean(axes) if self.reduction == "mean" else losses.sum(axes)
        return [losses.cast(inputs[0].dtype)]


class SquaredError(Loss):
    def formula(self, x: Term, target: Term) -> Term:
        difference = x - target
        return difference * difference


class AbsoluteError(Loss):
    def formula(self, x: Term, target: Term) -> Term:
        return (x - target).call("abs")


class Huber(Loss):
    """Quadratic up to a distance of `delta` and linear beyond, times `scale`."""

    def formula(self, x: Term, target: Term, delta: Term, scale: Term) -> Term:
        difference = x - target
        distance = difference.call("abs")
        return (distance < delta).select(difference * difference * 0.5, (distance - delta * 0.5) * delta) * scale


class LogisticLoss(Loss):
    """Binary cross-entropy from logits."""

    def formula(self, x: Term, target: Term, weight: Term, positive_weight: Term) -> Term:
        return ((1 - target) * log1p_exp(x) + target * positive_weight * log1p_exp(-x)) * weight


class SoftMargin(Loss):
    def formula(self, x: Term, target: Term) -> Term:
        return log1p_exp(-x * target)


class Divergence(Loss):
    """Kullback-Leibler, from log-probabilities. A target of zero adds nothing."""

    log_target: bool

    def formula(self, x: Term, target: Term) -> Term:
        if self.log_target:
            return target.exp() * (target - x)
        return target * target.eq(0).select(1, target).log() - target * x


class BinaryCrossEntropy(Composite):
    """At each element, from probabilities. Loss and gradient stay finite at zero and one."""

    has_effect = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        require = Require(
            RuntimeError, "binary_cross_entropy", "all elements of input and target must be between 0 and 1"
        )
        x, target = (emit(require, term, (term >= 0) & (term <= 1)) for term in (each.widen() for each in inputs))
        yes, no = (log.call("maximum", LOG_FLOOR) for log in (x.log(), (-x).call("log1p")))
        return [((target - 1) * no - target * yes).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        x, target, dout = (term.widen() for term in (*use.inputs, use.dout))
        dx = dout * (x - target) / (x * (1 - x)).call("maximum", VARIANCE_FLOOR)
        return [term.cast(use.out.dtype) for term in (dx, dout * ((-x).call("log1p") - x.log()))]


class PickTargets(ChecksIndices):
    """`(table, target)`: the entry of each position's class, along axis one, or zero where that class is `ignored`."""

    caller: str
    ignored: int

    def index_rule(self, inputs: Types, sizes: Shape) -> IndexRule:
        return IndexRule(1, self.caller, known(inputs[0].shape)[1], ignored=self.ignored)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        table, target = inputs[0], inputs[1].cast(int64).unsqueeze(1)
        counted = target.ne(self.ignored)
        index = emit(CheckIndex(self.caller, False), counted.select(target, 0), sizes=table.shape[1:2])
        return [counted.select(emit(Gather(1, True), table, index), 0).reshape(inputs[1].shape)]


class MeanOverCounted(Composite):
    """`(losses, target)`: the sum of the losses over the number of targets that are not `ignored`, as a `dtype`."""

    ignored: int
    dtype: DType

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        losses, axes = inputs[0].widen(), range(inputs[0].rank)
        count = inputs[1].cast(int64).ne(self.ignored).cast(int64).sum(axes)
        return [(losses.sum(axes) / count.cast(losses.dtype)).cast(self.dtype)]
