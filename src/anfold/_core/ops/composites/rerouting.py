"""Ops that make the gradient of a traced graph follow the tape that was recorded with it.

The tape follows handles, and a graph's gradient follows values. A *carrier* bridges the two: it is a value that
stands for one history, and only its gradient matters, never its elements.
"""

from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, inline
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite


class Reroute(Composite):
    """`reroute(x, carrier)` is `x`, but its gradient goes to `carrier`."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[:1]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs[:1]

    def backward(self, use: Use) -> Gradients:
        return None, use.dout


class CustomGradient(Composite):
    """Carriers of `types` whose gradient rule is the graph `rule`: a user's own backward, or a hook.

    `reads` places the rule's inputs among the operands, the results and the results' gradients. Its outputs are the
    gradients of the first operands.
    """

    rule: Graph
    types: Types
    reads: tuple[int, ...]
    interned = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.types

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [emit.full(type, 0) for type in self.types]

    def backward(self, use: Use) -> Gradients:
        terms = (*use.inputs, *use.outputs, *use.douts)
        found = inline(self.rule, use.emit, [terms[place].real() for place in self.reads])
        return [*found, *[None] * (len(use.inputs) - len(found))]
