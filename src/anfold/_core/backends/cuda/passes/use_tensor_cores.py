"""Keeps the products inside half-precision composites on the tensor cores."""

from collections.abc import Sequence

from anfold._core.ir.dtypes import HALVES, DType, float32
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, Node, producer, rewrite
from anfold._core.ir.op import Op
from anfold._core.ops.composites.attention import Attention, AttentionBackward
from anfold._core.ops.composites.convolution import Convolving
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.contraction import Contract, Linear, WideContract
from anfold._core.ops.primitives.movement import Concat, Movement
from anfold._core.passes.graph.expand import ExpandingEmitter


def use_tensor_cores(graph: Graph) -> Graph:
    """Expand the graph, and give the products of a half-precision layer operands in that precision.

    s = matmul(cast(q, float32), cast(k, float32))   ->   s = wide_contract(q, k)

    An expansion widens its operands, so that it rounds only once. This pass meets the layers that no library took
    whole, such as attention with a mask. That then rounds its weights before it multiplies them, as cuDNN's does.
    """
    if not any(value.dtype in HALVES for node in graph.nodes for value in node.inputs):
        return graph
    emit = _NarrowingEmitter()
    return rewrite(graph, lambda _, node, inputs: emit.simplified(node.op, inputs, node.sizes, node), emit)


class _NarrowingEmitter(ExpandingEmitter):
    def __init__(self) -> None:
        super().__init__(keep_standalone=False)
        self._dtype = float32  # of the layer that is being expanded
        self._narrow_terms: dict[tuple[Term, DType], Term] = {}

    def simplified(self, op: Op, inputs: Sequence[Term], sizes: Shape, like: Node | None) -> Sequence[Term]:
        outer = self._dtype
        if type(op) is Contract and outer in HALVES:
            return [self(WideContract(op.batch, op.depth), *map(self._narrowed, inputs))]
        if isinstance(op, Linear | Attention | AttentionBackward | Convolving):
            self._dtype = inputs[0].dtype
        try:
            return super().simplified(op, inputs, sizes, like)
        finally:
            self._dtype = outer

    def _narrowed(self, term: Term) -> Term:
        """`term` in the layer's dtype. If it only arranges widened elements, it arranges the original ones."""
        key, node = (term, self._dtype), producer(term)
        if key not in self._narrow_terms:
            if node and isinstance(node.op, Cast) and node.inputs[0].dtype is self._dtype:
                self._narrow_terms[key] = node.inputs[0]
            elif node and isinstance(node.op, Movement | Concat):
                self._narrow_terms[key] = self(node.op, *map(self._narrowed, node.inputs), sizes=node.sizes)
            else:
                self._narrow_terms[key] = term.cast(self._dtype)
        return self._narrow_terms[key]
