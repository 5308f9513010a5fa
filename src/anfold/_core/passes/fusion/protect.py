"""Makes it safe for each scatter to write into its first operand."""

from collections.abc import Mapping, Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, rewrite
from anfold._core.ir.layout import Layout
from anfold._core.ops.lowered.physical import Fused, Loop
from anfold._core.ops.primitives.arithmetic import Copy

PROTECTIVE_COPY = "protective_copy"


def protect(graph: Graph, donated: Mapping[int, int], in_place: bool = True) -> Graph:
    """Copy a scatter's first operand, once, if anything could still read its old elements.

    y = fused(scatter_add, h, ...); z = fused(exp, h)   ->   c = fused(copy, h); y = fused(scatter_add, c, ...); ...

    Readers are later nodes, the graph's outputs, the scatter's own kernel, and the caller who keeps an input. Views
    are strides by now, so an alias is the same value. A donated input may be overwritten only on the way to its new
    value, and only after the last check that could fail.
    """
    writers = {node: place for node in graph.nodes if (place := _overwritten(node)) is not None}
    if not writers:
        return graph
    users = graph.users()
    free = _donated_in_place(graph, donated)

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if node not in writers:
            return None
        assert isinstance(node.op, Fused)
        place, body = writers[node], node.op.body
        base = node.inputs[place]
        read_inside = sum(inner.inputs.count(body.inputs[place]) for inner in body.nodes) > 1
        if in_place and users[base][-1] is node and not read_inside and (base.node or free.get(base) is node):
            return None
        copy = emit(_copy_kernel(base), inputs[place])
        return emit.add(_with_own_base(node.op), [*inputs, copy], (), [value.type for value in node.outputs])

    return rewrite(graph, rule)


def _overwritten(node: Node) -> int | None:
    return node.op.overwritten if isinstance(node.op, Fused) else None


def _donated_in_place(graph: Graph, donated: Mapping[int, int]) -> dict[Value, Node]:
    """The donated inputs whose new value is themselves after some scatters, each with the first of those."""
    position = {node: place for place, node in enumerate(graph.nodes)}
    last_check = max((place for node, place in position.items() if node.op.may_fail), default=-1)
    free = {}
    for source, output in donated.items():
        result, first = graph.outputs[output].node, None
        assert result is not None
        value = result.inputs[0]
        while value.node and value is value.node.outputs[-1] and (place := _overwritten(value.node)) is not None:
            first, value = value.node, value.node.inputs[place]
        if first is not None and value is graph.inputs[source] and position[first] > last_check:
            free[value] = first
    return free


def _copy_kernel(value: Value) -> Fused:
    emit, layout = GraphEmitter(), Layout.dense((value.type.size,)).coalesced()
    body = emit.finish([emit(Loop(Copy(), value.dtype, (layout,)), emit.input(value.type))])
    return Fused(PROTECTIVE_COPY, body, layout.shape, ())


def _with_own_base(op: Fused) -> Fused:
    """The kernel with one more parameter, into which it scatters instead."""
    last = op.body.nodes[-1]

    def redirect(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        return emit.copy(node, [emit.input(inputs[0].type), *inputs[1:]]) if node is last else None

    return Fused(op.label, rewrite(op.body, redirect), op.domain, op.axes)
