"""A call of a jitted function as one node of the eager tape."""

from __future__ import annotations

from collections.abc import Sequence

from anfold._core.differentiation.backward_cache import BackwardGraph, Rule, backward_graph_for
from anfold._core.differentiation.tape import Edge, Entry, TapeNode, Tracked, freed_error, frozen
from anfold._core.ir.emitter import Term, Zero
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ops.composite import active_values, pullback
from anfold._core.ops.primitives.movement import Movement
from anfold._core.ops.primitives.sources import Generated
from anfold._core.passes.graph.simplify import SimplifyingEmitter
from anfold._core.runtime.arrays import Array
from anfold._core.support.lru import LruCache

PLANS_PER_GRAPH = 16  # one for each choice of the outputs that are used and the inputs that want a gradient


class Differentiable:
    """A graph whose last `ports` inputs carry histories. Its outputs are extended by what its backward reads."""

    def __init__(self, graph: Graph, ports: int) -> None:
        self._ports = graph.inputs[len(graph.inputs) - ports :]
        residuals = _residuals(graph, [value in self._ports for value in graph.inputs])
        known = {*graph.outputs, *self._ports}
        self.graph = Graph(graph.inputs, graph.nodes, graph.outputs + tuple(v for v in residuals if v not in known))
        self.types = tuple(value.type for value in self.graph.outputs)
        self._places = {value: place for place, value in enumerate(self._ports + self.graph.outputs)}
        self.saved = [self._places[value] for value in residuals]
        self._plans: LruCache[BackwardGraph] = LruCache(PLANS_PER_GRAPH)

    def backward_graph_for(self, wants: tuple[bool, ...], flows: tuple[bool, ...]) -> BackwardGraph:
        return self._plans.get((wants, flows)) or self._plans.put((wants, flows), self._make_plan(wants, flows))

    def _make_plan(self, wants: tuple[bool, ...], flows: tuple[bool, ...]) -> BackwardGraph:
        graph, emit = self.graph, SimplifyingEmitter()
        forward = [emit.input(value.type) for value in self._ports + graph.outputs]
        given = [emit.input(type) for type in self.types]
        kept = {value: forward[self._places[value]] for value in graph.outputs + self._ports}
        saved = {forward[place] for place in self.saved}
        # Rules also get values that were not kept. Usage analysis has shown that their results do not depend on those.
        terms: dict[Value, Term] = {value: kept.get(value) or Value(emit, value.type, None) for value in graph.inputs}
        for node in graph.nodes:
            if _is_free(node) and kept.get(node.output) not in saved:
                emit.source = node.source
                terms[node.output] = emit(node.op, *[terms[value] for value in node.inputs], sizes=node.sizes)
            else:
                terms.update({value: kept.get(value) or Value(emit, value.type, None) for value in node.outputs})
        douts = [dout if flowing else Zero(emit, dout.type) for dout, flowing in zip(given, flows)]
        data = len(graph.inputs) - len(wants)
        gradients = pullback(graph, emit, terms, douts, (False,) * data + wants)[data:]
        found = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        return BackwardGraph(Rule(emit.finish(found.values()), tuple(found)), len(forward))


def _is_free(node: Node) -> bool:
    """Whether doing it again in backward costs nothing."""
    return isinstance(node.op, Movement | Generated)


def _residuals(graph: Graph, wants: Sequence[bool]) -> list[Value]:
    """The values that gradients of any order read."""
    active = active_values(graph, wants)
    flowing = active.intersection(graph.outputs)
    residuals: dict[Value, None] = {}
    for node in reversed(graph.nodes):
        if flowing.isdisjoint(node.outputs):
            continue
        inputs, outputs = (tuple([value.type for value in values]) for values in (node.inputs, node.outputs))
        wanted, flows = (tuple([value in active for value in values]) for values in (node.inputs, node.outputs))
        plan = backward_graph_for((node.op, node.sizes, inputs, outputs, wanted, flows))
        flowing.update(active.intersection(node.inputs) if plan is None else [node.inputs[n] for n in plan.results])
        for place in range(len(inputs + outputs)) if plan is None else plan.saved:
            value = (node.inputs + node.outputs)[place]
            if value in active:
                flowing.add(value)
            while value.node is not None and isinstance(value.node.op, Movement):
                value = value.node.inputs[0]
            if value.node is None or not _is_free(value.node):
                residuals[value] = None
    return list(residuals)


class Call(Entry):
    __slots__ = ("_function",)

    def __init__(self, function: Differentiable, values: Sequence[Array], edges: Sequence[Edge | None]) -> None:
        """`values` are the ports and then the outputs."""
        TapeNode.__init__(self, edges, function.types)
        self._function = function
        self.saved = {place: frozen(values[place]) for place in function.saved}

    def name(self) -> str:
        return "jit"

    def _backward_graph(self, wants: tuple[bool, ...], flows: tuple[bool, ...]) -> BackwardGraph:
        return self._function.backward_graph_for(wants, flows)


class Freed(TapeNode):
    """The history of a result that the jitted function itself has gone backward through."""

    __slots__ = ()

    def name(self) -> str:
        return "jit"

    def is_freed(self) -> bool:
        return True

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        raise freed_error("jit")
