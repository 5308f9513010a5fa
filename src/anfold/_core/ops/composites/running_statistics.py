"""The running statistics of batch norm."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite


class MoveStatistics(Composite):
    """`(running mean, running variance, mean, biased variance, count, momentum)` gives the first two, moved.

    The moments are over `count` values, and have a channel axis among axes of extent one. No values move nothing.
    """

    differentiable = False

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        mean, variance, count, momentum = (term.cast(inputs[2].dtype) for term in inputs[2:])
        moved = []
        for running, new in zip(inputs[:2], (mean, variance * (count / (count - 1)))):
            old = running.cast(mean.dtype)
            blend = old * (1 - momentum) + new.reshape(old.shape) * momentum
            moved.append(count.eq(0).select(running, blend.cast(running.dtype)))
        return moved
