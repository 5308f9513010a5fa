"""Local simplification, common subexpressions and dead code."""

from collections.abc import Hashable, Iterable, Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ir.op import Op
from anfold._core.ops.primitives.sources import Constant
from anfold._core.support.sizes import exact_dict


class SimplifyingEmitter(GraphEmitter):
    """Lets each op fold itself away, and gives the earlier results when the same op is emitted again."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Hashable, Sequence[Term]] = exact_dict()

    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Term]:
        return self.simplified(op, inputs, sizes, None)

    def simplified(self, op: Op, inputs: Sequence[Term], sizes: Shape, like: Node | None) -> Sequence[Term]:
        """`like` is a node with the same result types, which spares running the type rule."""
        key = (op.dtype, op.bits) if type(op) is Constant else (op, sizes, *inputs)
        results = self._seen.get(key)
        if results is None:
            results = op.fold(inputs, sizes)
            if results is None:
                results = self.copy(like, inputs) if like else super().emit(op, inputs, sizes)
            if op.mergeable:
                self._seen[key] = results
        return results

    def finish(self, outputs: Iterable[Term]) -> Graph:
        graph = super().finish(outputs)
        self._seen = exact_dict()  # or the graph, which keeps its emitter alive, would keep all this too
        return graph


def simplify(graph: Graph) -> Graph:
    """Fold ops that change nothing, compute equal nodes once, and drop what no output needs.

    a = x * 1; b = exp(a); c = exp(x); d = -x; return b + c   ->   b = exp(x); return b + b
    """
    emit = SimplifyingEmitter()
    return rewrite(graph, lambda _, node, inputs: emit.simplified(node.op, inputs, node.sizes, node), emit)
