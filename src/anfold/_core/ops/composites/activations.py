"""Activations whose gradient is cheaper than that of their parts."""

import math
from collections.abc import Sequence

import numpy as np

from anfold._core.ir.dtypes import NUMBERS
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Arrays
from anfold._core.loops.scalars import LoopBuilder, Scalar
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.elementwise import Unary

GELU_SLOPE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715  # from the definition of the tanh form


class Relu(Unary):
    dtypes = NUMBERS

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [np.where(inputs[0] < 0, 0, inputs[0])]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        (x,) = operands
        zero = loop.literal(0, x.dtype)
        return loop.apply("select", loop.apply("lt", x, zero), zero, x)

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return (out <= 0).select(0, dout)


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
