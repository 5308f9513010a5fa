"""Moves slices, transposes and broadcasts from an elementwise result to its operands, so that they fuse."""

import math
from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, producer, rewrite
from anfold._core.ir.layout import Layout, dense_strides
from anfold._core.ops.lowered.physical import Loop, flat, is_identity
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.sources import Generated

MOST_PULLED = 16  # levels of ops that one view is moved through
MOST_REPEATED = 3  # cheap ops that may be computed again for each element that a broadcast repeats


def pull_views(graph: Graph) -> Graph:
    """Compute a pointwise value in the domain of the loop that reads it through a view.

    y = exp(x); z = y[1::2] + 1   ->   y = exp(x[1::2]); z = y + 1

    This is done if no element is then computed twice, or if it spares a kernel for a few cheap ops on inputs.
    """
    read: dict[Value, float] = dict.fromkeys(graph.outputs, math.inf)  # elements read by all users together
    viewed: list[tuple[Node, Value]] = []  # the loops that read a pointwise value other than in order
    for node in graph.nodes:
        loop = node.op
        for place, value in enumerate(node.inputs):
            if not isinstance(loop, Loop) or place < loop.stored_operands:
                read[value] = math.inf
                continue
            read[value] = read.get(value, 0) + loop.views[place].size
            if value.node and value.type.size not in (1, loop.in_order[place]) and _pointwise(value):
                viewed.append((node, value))
    viewers = {node for node, x in viewed if read[x] <= x.type.size or _repeatable(x) <= MOST_REPEATED}
    if not viewers:
        return graph
    once: set[Term] = set()  # new values of which no element is read twice

    def pull(emit: GraphEmitter, value: Term, view: Layout, depth: int) -> tuple[Term, Layout]:
        node, size = _pointwise(value), value.type.size
        if node is None or size == 1 or is_identity(view, size) or depth > MOST_PULLED:
            return value, view
        if not (value in once and view.size <= size) and _repeatable(value) > MOST_REPEATED:
            return value, view
        assert isinstance(node.op, Loop)
        fine = _cut_at(view, dense_strides(node.op.domain))
        views = [own.through(fine) for own in node.op.views]
        if None in views:
            return value, view
        return rebuild(emit, node, node.inputs, [v for v in views if v], depth + 1)[0], Layout.dense(view.shape)

    def rebuild(
        emit: GraphEmitter, node: Node, inputs: Sequence[Term], views: Sequence[Layout], depth: int
    ) -> Sequence[Term]:
        op = node.op
        assert isinstance(op, Loop)
        pairs = list(zip(inputs, views))
        pairs[op.stored_operands :] = [pull(emit, *pair, depth) for pair in pairs[op.stored_operands :]]
        loop = Loop(op.op, op.dtype, tuple([view for _, view in pairs]), op.axes, op.pitch)
        result = flat(op.dtype, views[0].size) if depth else node.output.type
        return emit.add(loop, [value for value, _ in pairs], node.sizes, [result])

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if not isinstance(node.op, Loop):
            return None
        results = rebuild(emit, node, inputs, node.op.views, 0) if node in viewers else emit.copy(node, inputs)
        if read.get(node.output, 0) <= node.output.type.size:
            once.add(results[0])
            once.update(v for v, old in zip(emit.nodes[-1].inputs, inputs) if v is not old)
        return results

    return rewrite(graph, rule)


def _cut_at(view: Layout, cuts: Sequence[int]) -> Layout:
    """`view` with its axes split wherever one of them steps evenly over one of `cuts`, which come largest first."""
    dims = []
    for extent, stride in zip(view.shape, view.strides):
        for cut in cuts:
            if 0 < stride < cut < extent * stride and cut % stride == 0 and extent * stride % cut == 0:
                dims.append((extent * stride // cut, cut))
                extent = cut // stride
        dims.append((extent, stride))
    return view.replace_axes(range(len(view.shape)), dims)


def _pointwise(value: Term) -> Node | None:
    node = producer(value)
    return node if node and isinstance(node.op, Loop) and node.op.is_pointwise and not node.op.has_effect else None


def _repeatable(value: Term, budget: int = MOST_REPEATED) -> int:
    """How many cheap ops compute `value` from the graph's inputs alone; more than `budget` if that is not how."""
    node = producer(value)
    if node is None or isinstance(node.op, Generated):
        return 0
    op = node.op.op if isinstance(node.op, Loop) else None
    if budget < 1 or not isinstance(op, Elementwise) or op.costly or op.has_effect:
        return MOST_REPEATED + 1
    assert isinstance(node.op, Loop)
    if any(view.strides[-1] not in (0, 1) for view in node.op.views if view.shape):
        return MOST_REPEATED + 1  # it gathers its operand into order, which is the very thing not to repeat
    return 1 + sum(_repeatable(operand, budget - 1) for operand in node.inputs)
