"""Sends a gradient another way than its value came."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite


class Reroute(Composite):
    """`reroute(x, carrier)` is `x`, but its gradient goes to `carrier`, whose elements are never read."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[:1]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs[:1]

    def backward(self, use: Use) -> Gradients:
        return None, use.dout
