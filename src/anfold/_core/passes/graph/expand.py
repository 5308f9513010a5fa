"""Replaces composites with primitives."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ir.op import Op
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.indexing import Scatter, Update
from anfold._core.ops.primitives.movement import Concat, Movement
from anfold._core.ops.primitives.sources import Generated
from anfold._core.passes.graph.simplify import SimplifyingEmitter


class ExpandingEmitter(SimplifyingEmitter):
    """Shares only what merely arranges data. Where a gradient repeats arithmetic, it does so to save memory."""

    def __init__(self, keep_standalone: bool) -> None:
        super().__init__()
        self._keep_standalone = keep_standalone

    def simplified(self, op: Op, inputs: Sequence[Term], sizes: Shape, like: Node | None) -> Sequence[Term]:
        if isinstance(op, Composite) and not (op.standalone and self._keep_standalone):
            return [result.real() for result in op.expand(self, inputs, sizes)]
        if isinstance(op, (Scatter, Update)) and (wide := op.in_float32(inputs, sizes)) is not None:
            return [wide]
        if isinstance(op, (Movement, Concat, Generated)):
            return super().simplified(op, inputs, sizes, like)
        return self.copy(like, inputs) if like else op.fold(inputs, sizes) or GraphEmitter.emit(self, op, inputs, sizes)


def expand(graph: Graph, keep_standalone: bool = False) -> Graph:
    """Expand every composite, and those in its expansion, and make half-precision scatters accumulate in float32.

    y = silu(x)   ->   gate = sigmoid(x)
                       y = x * gate
    """
    emit = ExpandingEmitter(keep_standalone)
    return rewrite(graph, lambda _, node, inputs: emit.simplified(node.op, inputs, node.sizes, node), emit)
