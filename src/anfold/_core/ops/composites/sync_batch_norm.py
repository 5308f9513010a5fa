"""Batch norm over the batches of all ranks of a group."""

from collections.abc import Sequence

from anfold._core.ir.dtypes import float64, int64
from anfold._core.ir.emitter import Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composites.normalization import BatchNorm
from anfold._core.ops.primitives.collectives import AllGather, AllReduce, Communicator
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Stack, Unbind


class SyncBatchNorm(BatchNorm):
    """Has a fourth result: how many values of a channel the ranks hold together. Any rank may hold none."""

    group: Communicator
    has_effect = True
    mergeable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return *super().infer(inputs, sizes), TensorType(int64, ())

    def moments(self, x: Term) -> Sequence[Term]:
        if x.type.size:
            return super().moments(x)
        return [x.emit.full(type, 0) for type in super().infer((x.type,), ())[1:]]

    def from_moments(self, inputs: Sequence[Term], mean: Term, variance: Term) -> Sequence[Term]:
        """Merges (count, mean, M2), which unlike sums of squares does not cancel at a large mean."""
        emit, own = mean.emit, inputs[0].count(self.axes)
        parts = (emit.constant(own, float64).broadcast(mean.shape), mean.cast(float64), variance.cast(float64) * own)
        gathered = emit(AllGather(self.group, "SyncBatchNorm(forward)"), emit(Stack(0), *parts))
        counts, means, spreads = emit.apply(Unbind(1, len(parts)), [gathered])
        count = counts.sum([0])
        divisor = count.call("maximum", 1)
        merged = (counts * means).sum([0]) / divisor
        offsets = means - merged
        spread = (spreads + counts * offsets * offsets).sum([0]) / divisor
        total = counts.reshape((self.group.size, mean.type.size)).slice(1, 0, 1).sum([0, 1]).cast(int64)
        message = "expected more than 1 value per channel when training, got 1 on all ranks together"
        total = emit(Require(ValueError, "SyncBatchNorm", message), total, total.ne(1))
        return *super().from_moments(inputs, merged.cast(mean.dtype), spread.cast(mean.dtype)), total

    def per_value(self, use: Use, *sums: Term) -> Sequence[Term]:
        if not use.wants[0]:  # only the gradient of `x` reads them
            return sums
        emit, (_, mean, _, count) = use.emit, use.outputs
        stacked = emit(Stack(0), *[total.broadcast(mean.shape) for total in sums])
        totals = emit(AllReduce(self.group, "SyncBatchNorm(backward)", "sum"), stacked)
        return emit.apply(Unbind(0, len(sums)), [totals / count.call("maximum", 1).cast(mean.dtype)])
