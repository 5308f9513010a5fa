"""Drawing categories by a race: each waits an exponential time at the rate of its weight."""

import math
from collections.abc import Sequence

from anfold._core.ir.dtypes import float64
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.reductions import ArgExtreme


class CheckedWeights(Composite):
    """Rows of weights as float64. `check` fails unless they are finite and not negative, with a positive sum."""

    check: Require
    differentiable = False
    has_effect = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        weights = inputs[0].cast(float64)
        valid = (weights >= 0) & (weights < math.inf) & (weights.sum([weights.rank - 1], keep=True) > 0)
        return [emit(self.check, weights, valid)]


class Speeds(Composite):
    """From weights and uniform numbers, the reciprocals of the times at which the categories arrive."""

    differentiable = False

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        weights, uniform = inputs
        return [weights / -uniform.call("maximum", 2.0**-54).log()]


class Winner(Composite):
    """The place of the greatest of each row's `Speeds`. As one op, it spares a policy's every action a program."""

    differentiable = False

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        speeds = emit.apply(Speeds(), inputs)
        return emit.apply(ArgExtreme(speeds[0].rank - 1, True, True), speeds)[1:]
