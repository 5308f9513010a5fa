"""Turns a trace and its tape into one graph whose gradient is the tape's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, cast

from anfold._core.differentiation.engine import nodes_above
from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, Entry, Leaf, TapeNode, Tracked, edge_of
from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Value
from anfold._core.ir.types import Types
from anfold._core.ops.control import StopGradient
from anfold._core.ops.rerouting import CustomGradient, Reroute
from anfold._core.tracing.trace import Outer, Trace, refusal

# An input of the trace, which has no gradient; or a *port*, the carrier of a history from outside the trace.
Operand: TypeAlias = "Value | Edge"
Backward: TypeAlias = Callable[[list[Tracked]], Sequence[Tracked | None]]


class Subgraph(NamedTuple):
    graph: Graph
    operands: list[Operand]  # what each input of the graph stands for

    @property
    def ports(self) -> list[Edge]:
        return [operand for operand in self.operands if isinstance(operand, tuple)]

    def over(self, operands: Iterable[Operand]) -> Graph:
        """The graph with these inputs, which include all of its own."""
        own, unused = dict(zip(self.operands, self.graph.inputs)), GraphEmitter()
        inputs = [own.get(x) or unused.input(x[0].types[x[1]] if isinstance(x, tuple) else x.type) for x in operands]
        return Graph(tuple(inputs), self.graph.nodes, self.graph.outputs)


class Histories:
    """Where the histories of a trace's outputs lead: out of the trace, into a freed part of the tape, or nowhere."""

    def __init__(self, trace: Trace, edges: Iterable[Edge | None]) -> None:
        self._trace = trace
        self.followed: dict[TapeNode, None] = {}  # oldest first
        self._freed: set[TapeNode] = set()
        for node in nodes_above(trace.floor, edges):
            if node.is_freed() or any(map(self.is_freed, node.edges)):
                self._freed.add(node)
            elif any(map(self.leaves_trace, node.edges)):
                self.followed[node] = None

    def is_port(self, edge: Edge) -> bool:
        node = edge[0]
        return node.order < self._trace.floor or (
            isinstance(node, Leaf) and id(node.retained[0][1]()) in self._trace.noted
        )

    def leaves_trace(self, edge: Edge | None) -> bool:
        return edge is not None and (edge[0] in self.followed or self.is_port(edge))

    def is_freed(self, edge: Edge | None) -> bool:
        return edge is not None and edge[0] in self._freed


def subgraph_of(trace: Trace, outputs: Sequence[Tracked]) -> Subgraph:
    """The graph that computes `outputs`. `trace` must still be active."""
    histories = Histories(trace, [output.edge for output in outputs])
    return _Linker(trace, histories).link_all(outputs)


class _Linker:
    def __init__(self, trace: Trace, histories: Histories) -> None:
        self.trace, self.histories, self.emit = trace, histories, GraphEmitter()
        self.operands: list[Operand] = []
        self.terms: dict[Value, Term] = {}
        self.carriers: dict[Edge, Term] = {}
        self.active: set[Term] = set()  # the terms through which the graph would send a gradient by itself
        self.linked: dict[tuple[Term, Term | None], Term] = {}

    def link_all(self, outputs: Sequence[Tracked]) -> Subgraph:
        emit = self.emit
        values = [self.trace.own(output.value) for output in outputs]
        custom = [node for node in reversed(self.histories.followed) if not isinstance(node, Entry)]
        for node in self.trace.emit.nodes:
            entry = self.trace.entries.get(node)
            while entry is not None and custom and custom[-1].order < entry.order:
                self.add_custom(custom.pop())
            emit.source = node.source
            edges = entry.edges if entry is not None else [None] * len(node.inputs)
            operands = [self.link(value, edge) for value, edge in zip(node.inputs, edges)]
            results = emit.copy(node, operands)
            self.terms.update(zip(node.outputs, results))
            if entry is not None and not self.active.isdisjoint(operands):
                self.set_carriers(entry, results)
        while custom:
            self.add_custom(custom.pop())
        graph = emit.finish([self.link(value, output.edge) for value, output in zip(values, outputs)])
        read = {value for node in graph.nodes for value in node.inputs}.union(graph.outputs)
        kept = {value: operand for value, operand in zip(graph.inputs, self.operands) if value in read}
        return Subgraph(Graph(tuple(kept), graph.nodes, graph.outputs), list(kept.values()))

    def link(self, value: Value, edge: Edge | None) -> Term:
        """`value`, such that its gradient goes where `edge` leads."""
        if value not in self.terms:
            if value.node is not None:
                raise refusal("a hook or custom backward that reads a later result", "Compute that result earlier")
            self.terms[value] = self.emit.input(value.type)
            self.operands.append(value)
        term, carrier = self.terms[value], self.carrier(edge)
        if term is carrier or (carrier is None and term not in self.active):
            return term
        if (term, carrier) not in self.linked:
            if carrier is None:
                self.linked[term, None] = self.emit(StopGradient(), term)
            else:
                self.linked[term, carrier] = self.emit(Reroute(), self.link(value, None), carrier)
                self.active.add(self.linked[term, carrier])
        return self.linked[term, carrier]

    def carrier(self, edge: Edge | None) -> Term | None:
        if edge is None:
            return None
        if edge not in self.carriers and self.histories.is_port(edge):
            self.carriers[edge] = self.emit.input(edge[0].types[edge[1]])
            self.operands.append(edge)
        return self.carriers.get(edge)

    def set_carriers(self, node: TapeNode, results: Sequence[Term]) -> None:
        for index, result in enumerate(results):
            if edge := edge_of(node, index):
                self.carriers[edge] = result
                self.active.add(result)
        if node in self.histories.followed:
            if any(owner() is not None for _, owner in node.retained):
                raise refusal("retain_grad() for a backward() outside the jitted function", "Call both inside")
            for index, hook in node.hooks:
                (self.carriers[node, index],) = self.add_rule(
                    lambda douts, hook=hook: [hook(douts[0])],  # type: ignore[misc]
                    [(node, index)],
                    (node.types[index],),
                    None,
                )

    def add_custom(self, node: TapeNode) -> None:
        wants = tuple([edge is not None for edge in node.edges])
        self.set_carriers(node, self.add_rule(lambda douts: node.backward(douts, wants), node.edges, node.types, node))

    def add_rule(
        self, backward: Backward, edges: Sequence[Edge | None], types: Types, node: TapeNode | None
    ) -> Sequence[Term]:
        """Trace the Python function `backward`, and give carriers whose gradients it turns into those of `edges`."""
        stand_in, inner = Outer((), types), Trace(self.trace)
        given = [inner.emit.input(type) for type in types]
        with inner.active(), grad_mode(True):
            cut = [inner.apply(StopGradient(), [dout], (), None)[0][0] for dout in given]
            gradients = backward([Tracked(dout, edge_of(stand_in, index)) for index, dout in enumerate(cut)])
            if inner.written:
                raise refusal(
                    "a write to a tensor by a hook, custom backward or checkpoint, for a backward() outside",
                    "Call backward() inside the jitted function",
                )
            found = [(self.carrier(edge), gradient) for edge, gradient in zip(edges, gradients)]
            pairs = [(carrier, gradient) for carrier, gradient in found if carrier and gradient]
            rule = subgraph_of(inner, [gradient for _, gradient in pairs])
        outer = {value: cast("Value", origin) for origin, value in inner.inputs.items()}
        operands, reads = [carrier for carrier, _ in pairs], []
        for operand in rule.operands:  # results and their gradients are counted from the end
            if isinstance(operand, Value) and operand in given:
                reads.append(given.index(operand) - len(types))
            elif isinstance(operand, tuple) and operand[0] in (stand_in, node):
                reads.append(operand[1] - len(types) * (1 if operand[0] is stand_in else 2))
            else:
                reads.append(len(operands))
                if isinstance(operand, Value):
                    operands.append(self.link(outer[operand], None))
                else:
                    operands.append(self.carrier(operand) or self.emit.full(operand[0].types[operand[1]], 0))
        return self.emit.apply(CustomGradient(rule.graph, types, tuple(reads)), operands)
