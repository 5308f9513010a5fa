"""Moves each region into a subgraph, and replaces it with one call."""

from collections.abc import Hashable, Iterable, Sequence

from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, live_nodes
from anfold._core.ir.verifier import MalformedError
from anfold._core.ops.lowered.physical import Fused, Loop
from anfold._core.passes.fusion.cluster import Region

NAMED_OPS = 5  # how many of its ops a kernel's name lists


def outline(graph: Graph, regions: Sequence[Region]) -> Graph:
    """Replace the loops of each region with a fused node.

    a = loop(exp, x); b = loop(add, a, 1); c = matmul(b, w)   ->   b = fused(exp_add, x); c = matmul(b, w)

    A kernel's results are the values that another region reads, and its parameters the values that it reads from
    memory, each once. Constants and counters stay inside. A node that is in several regions is computed in each.
    A kernel that was fused earlier is inlined, unless it is all of its region.
    Regions that are alike, as those of repeated layers are, call one subgraph.
    """
    order = {node: place for place, node in enumerate(graph.nodes)}
    stored = {value for region in regions for value in region.reads}
    kernels: dict[Hashable, Fused] = {}
    emit = GraphEmitter()
    values = {value: emit.input(value.type) for value in graph.inputs}
    for region in regions:
        nodes = sorted(region.nodes, key=order.__getitem__)
        if not nodes or any(value not in values for value in region.reads):
            raise MalformedError("a region is empty, or is part of a cycle")
        emit.source = nodes[-1].source
        if region.domain is None or (region.inlined and len(nodes) == 1):
            values.update(zip(nodes[0].outputs, emit.copy(nodes[0], [values[value] for value in nodes[0].inputs])))
            continue
        results = [value for node in nodes for value in node.outputs if value in stored]
        key = (region.domain, *_structure(nodes, region.reads, results))
        if key not in kernels:
            body = _subgraph(nodes, region.reads, results)
            kernels[key] = Fused(_name(body.nodes), body, *region.domain.loops())
        op = kernels[key]
        values.update(zip(results, emit.add(op, [values[v] for v in region.reads], (), [v.type for v in results])))
    return Graph(tuple(emit.inputs), tuple(emit.nodes), tuple(values[value] for value in graph.outputs))


def _structure(nodes: Sequence[Node], parameters: Iterable[Value], results: Sequence[Value]) -> list[Hashable]:
    """All that `_subgraph` depends on, with values numbered in order, and constants and counters spelt out."""
    numbers = {value: number for number, value in enumerate(parameters)}
    parts: list[Hashable] = [value.type for value in numbers]
    for node in nodes:
        parts += (node.op, node.sizes, node.source)
        for value in node.inputs:
            parts.append((value.node.op, value.type) if value.node and value not in numbers else numbers[value])
        for value in node.outputs:
            numbers[value] = len(numbers)
    return [*parts, tuple([numbers[value] for value in results])]


def _subgraph(nodes: Sequence[Node], parameters: Iterable[Value], results: Sequence[Value]) -> Graph:
    emit = GraphEmitter()
    values = {value: emit.input(value.type) for value in parameters}
    _copy_nodes(emit, nodes, values)
    outputs = tuple(values[value] for value in results)
    return Graph(tuple(emit.inputs), live_nodes(emit.nodes, outputs), outputs)


def _copy_nodes(emit: GraphEmitter, nodes: Iterable[Node], values: dict[Value, Value]) -> None:
    """Emit `nodes`, with the body of each fused one in its place, and add their results to `values`."""
    for node in nodes:
        emit.source = node.source
        for value in node.inputs:
            if value not in values and value.node is not None:
                (values[value],) = emit.copy(value.node, ())
        operands = [values[value] for value in node.inputs]
        if isinstance(node.op, Fused):
            inner = dict(zip(node.op.body.inputs, operands))
            _copy_nodes(emit, node.op.body.nodes, inner)
            values.update(zip(node.outputs, [inner[value] for value in node.op.body.outputs]))
        else:
            values.update(zip(node.outputs, emit.copy(node, operands)))


def _name(nodes: Sequence[Node]) -> str:
    labels = list({node.op.label: None for node in nodes if isinstance(node.op, Loop)})
    return "_".join(labels if len(labels) <= NAMED_OPS else [*labels[: NAMED_OPS - 1], "etc", labels[-1]])
