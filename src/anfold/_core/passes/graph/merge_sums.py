"""Turns a total of many small sums into one sum."""

import collections
from collections.abc import Sequence

from anfold._core.ir.dtypes import HALVES
from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, rewrite
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.ops.primitives.reductions import Sum, SumTo

LEAST_SUMS = 4  # with fewer, there is little to save
MOST_ELEMENTS = 1 << 15  # of each operand, since many stay alive together; a larger sum is worth its own kernel


def merge_sums(graph: Graph) -> Graph:
    """Add small tensors up before summing them, when their sums are only added up.

    sum(a1) + sum(a2) + sum(a3) + sum(a4)   ->   sum(a1 + a2 + a3 + a4)

    The gradient of a bias that a recurrent network uses at every step is such a total. The additions fuse, so
    a kernel for each step becomes one for all of them.
    """
    added = {value for node in graph.nodes if isinstance(node.op, Add) for value in node.inputs}
    # For each total, one of its sums.
    first = {value: value.node for value in added if value.node and _is_small_sum(value.node)}
    if len(first) < LEAST_SUMS:
        return graph
    reads = collections.Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
    parts = {value: [value] for value in first}  # of each whole total: its sums, and the totals on the way
    for node in graph.nodes:
        if isinstance(node.op, Add) and all(value in parts and reads[value] == 1 for value in node.inputs):
            right, left = sorted(node.inputs, key=lambda value: len(parts[value]))  # the longer list is not copied
            if _kind(first[left]) == _kind(first[right]):
                first[node.output], parts[node.output] = first[left], parts.pop(left)
                parts[node.output] += [*parts.pop(right), node.output]
    merged = {part for total in parts.values() if len(total) >= 2 * LEAST_SUMS - 1 for part in total}
    unsummed: dict[Value, Term] = {}

    def merge(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if node.output not in merged:
            return None
        model = first[node.output]
        unsummed[node.output] = inputs[0] if node is model else unsummed[node.inputs[0]] + unsummed[node.inputs[1]]
        return emit.copy(model, [unsummed[node.output]])

    return rewrite(graph, merge) if merged else graph


def _is_small_sum(node: Node) -> bool:
    """A sum is accumulated in at least float32, so half precision must not be added up before it."""
    if not isinstance(node.op, (Sum, SumTo)):
        return False
    dtype = node.output.dtype
    return dtype.is_floating_point and dtype not in HALVES and node.inputs[0].type.size <= MOST_ELEMENTS


def _kind(node: Node) -> tuple[object, ...]:
    return node.op, node.sizes, node.inputs[0].type
