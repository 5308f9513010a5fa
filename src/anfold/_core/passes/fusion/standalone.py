"""Fuses a standalone composite once for all its uses on operands of one kind."""

from typing import Any

from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ops.composite import Composite
from anfold._core.ops.lowered.physical import Strided
from anfold._core.passes.fusion.cluster import cluster
from anfold._core.passes.fusion.outline import outline
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.layout.lay_out import lay_out
from anfold._core.passes.layout.placement import Placer, View
from anfold._core.support.lru import LruCache
from anfold._core.support.sizes import exact_dict

_graphs: LruCache[Graph] = LruCache(256)  # they serve later programs too: parameters keep their shapes when data do not


class StandalonePlacer:
    """Places, for `lay_out`, the composites that `expand` left whole.

    a = move(p, ...); b = move(q, ...)   ->   a = fused(k, p, ...); b = fused(k, q, ...)

    An optimiser's updates are over half of a training step's ops, and most of them share their shape with others.
    """

    def __init__(self) -> None:
        self._stored: dict[View, View] = exact_dict()

    def __call__(self, placer: Placer, node: Node, operands: list[View]) -> list[View] | None:
        if not isinstance(node.op, Composite):
            return None
        for x in operands:
            if x.is_generated and x not in self._stored:
                self._stored[x] = placer.stored(x)
        operands = [self._stored[x] if x.is_generated else x for x in operands]
        types, layouts = tuple([value.type for value in node.inputs]), [x.layout for x in operands]
        key: Any = (type(placer), node.op, node.sizes, node.source, types, *layouts)
        graph = _graphs.get(key)
        if graph is None:
            expansion = node.op.expansion(types, node.sizes)
            for inner in expansion.nodes:
                inner.source = node.source
            graph = lay_out(expand(expansion), layouts, {}, placer=type(placer)())
            graph = _graphs.put(key, outline(graph, cluster(graph, [])))
        values: dict[Value, Value] = dict(zip(graph.inputs, [x.source for x in operands]))
        results = {}
        for inner in graph.nodes:
            inputs = [values[value] for value in inner.inputs]
            if isinstance(inner.op, Strided):
                results[inner.output] = View(inputs[0], inner.op.layout)
            else:
                values.update(zip(inner.outputs, placer.copy(inner, inputs)))
        return [results[value] for value in graph.outputs]
