"""Turns a sum of many thin matrix products into one deep product."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, rewrite
from anfold._core.ops.composite import WideAdd
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.ops.primitives.contraction import Contract

LEAST_PRODUCTS = 3  # with fewer, joining the operands costs as much as it saves


def merge_products(graph: Graph) -> Graph:
    """Join along the depth the products that are only added up, when their operands are smaller than their results.

    a1 @ b1 + a2 @ b2 + a3 @ b3   ->   concat(a1, a2, a3) @ concat(b1, b2, b3)

    The gradient of a weight that a recurrent network uses at every step is such a sum. A backward makes its terms
    last step first, so they are joined the other way round. The gradient of the sequence then often joins the same.
    """
    if sum(isinstance(node.op, Contract) for node in graph.nodes) < LEAST_PRODUCTS:
        return graph
    users, outputs = graph.users(), set(graph.outputs)
    sums: dict[Value, list[Node]] = {}  # values that are nothing but a sum of thin products
    for node in graph.nodes:
        if _is_thin_product(node):
            sums[node.output] = [node]
        elif isinstance(node.op, Add | WideAdd) and all(
            v in sums and len(users[v]) == 1 and v not in outputs for v in node.inputs
        ):
            first, second = node.inputs
            if _shapes(sums[first][0]) == _shapes(sums[second][0]):
                sums[node.output] = sums.pop(first)
                sums[node.output] += sums.pop(second)
    merged = {value: products for value, products in sums.items() if len(products) >= LEAST_PRODUCTS}
    operands: dict[Node, list[Term]] = {}

    def merge(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if isinstance(node.op, Contract):
            operands[node] = inputs
        if node.output not in merged:
            return None
        op = merged[node.output][0].op
        assert isinstance(op, Contract)
        lefts, rights = zip(*[operands[product] for product in reversed(merged[node.output])])
        total = emit(op, emit.concat(lefts, lefts[0].rank - op.depth), emit.concat(rights, op.batch))
        return [total.cast(node.output.dtype)]

    return rewrite(graph, merge) if merged else graph


def _is_thin_product(node: Node) -> bool:
    if not isinstance(node.op, Contract) or not node.op.depth:
        return False
    return sum(value.type.size for value in node.inputs) < 2 * node.output.type.size


def _shapes(product: Node) -> tuple[object, ...]:
    return product.op, *[value.type for value in product.inputs]
