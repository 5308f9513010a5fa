"""Turns a trace and its tape into one graph whose gradient is the tape's."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from anfold._core.differentiation.engine import nodes_above
from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, Entry, Hook, Leaf, TapeNode, Tracked, edge_of
from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Value
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composites.rerouting import CustomGradient, Reroute
from anfold._core.ops.primitives.control import StopGradient
from anfold._core.runtime.device import common_device
from anfold._core.tensor.backward import zeros
from anfold._core.tracing.trace import Outer, Trace, recording, refusal

# An input of the trace, which has no gradient; or a *port*, the carrier of a history from outside the trace.
Operand: TypeAlias = "Value | Edge"
Backward: TypeAlias = Callable[[list[Tracked]], Sequence[Tracked | None]]


class Subgraph(NamedTuple):
    graph: Graph
    operands: list[Operand]  # what each input of the graph stands for

    @property
    def ports(self) -> list[Edge]:
        return [operand for operand in self.operands if isinstance(operand, tuple)]

    def seen_from_parent(self, trace: Trace) -> Subgraph:
        """With the values that the inputs of `trace` stand for in the place of those inputs."""
        outer: dict[object, Any] = {value: origin for origin, value in trace.inputs.items()}
        return Subgraph(self.graph, [outer.get(operand, operand) for operand in self.operands])

    def over(self, operands: Iterable[Operand]) -> Graph:
        """The graph with these inputs, which include all of its own."""
        own, unused = dict(zip(self.operands, self.graph.inputs)), GraphEmitter()
        inputs = [own.get(operand) or unused.input(type_of(operand)) for operand in operands]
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


class _Rule:
    """The trace of a hook or of a custom backward, which turns gradients of `types` into those of `edges`.

    One rule may leave a tensor for another in Python state, as the hooks of a module do. Each such value travels as
    the gradient of a further carrier, which the rule that reads it makes and the rule that leaves it takes.
    """

    def __init__(
        self, parent: Trace, siblings: Container[object], backward: Backward, edges: Sequence[Edge | None], types: Types
    ) -> None:
        self.edges, self.stand_in, self.trace = edges, Outer((), types), Trace(parent)
        self.leaves: list[tuple[Term, Operand]] = []  # for other rules: each carrier, and what to send it
        trace = self.trace
        trace.siblings = siblings
        self.given = [trace.new_input(type, common_device(trace.devices.values())) for type in types]
        with trace.active(), grad_mode(True):
            cut = [trace.apply(StopGradient(), [dout], (), None)[0][0] for dout in self.given]
            self.gradients = backward([Tracked(dout, edge_of(self.stand_in, index)) for index, dout in enumerate(cut)])
        if trace.written:
            raise side_effect_error("a write to a tensor")


def side_effect_error(what: str) -> RuntimeError:
    return refusal(
        f"{what} by a hook, custom backward or checkpoint, for a backward() outside",
        "Call backward() inside the jitted function",
    )


def type_of(operand: Operand) -> TensorType:
    return operand.type if isinstance(operand, Value) else operand[0].types[operand[1]]


def term_of(operand: Operand) -> Tracked:
    """The operand as a term of the running trace."""
    return Tracked(operand) if isinstance(operand, Value) else Tracked(zeros(type_of(operand))._read(), operand)


class _Linker:
    def __init__(self, trace: Trace, histories: Histories) -> None:
        self.trace, self.histories, self.emit = trace, histories, GraphEmitter()
        self.operands: list[Operand] = []
        self.terms: dict[Value, Term] = {}
        self.carriers: dict[Edge, Term] = {}
        self.active: set[Term] = set()  # the terms through which the graph would send a gradient by itself
        self.linked: dict[tuple[Term, Term | None], Term] = {}
        self.rules: list[_Rule] = []  # in the order in which backward would run them
        self.hooks: dict[TapeNode, list[tuple[int, _Rule]]] = {}
        self.custom: dict[TapeNode, _Rule] = {}
        self.authors: dict[object, _Rule] = {}  # by emitter
        for node in reversed(histories.followed):
            self.trace_rules(node)

    def trace_rules(self, node: TapeNode) -> None:
        def add(backward: Backward, edges: Sequence[Edge | None], types: Types) -> _Rule:
            rule = _Rule(self.trace, self.authors, backward, edges, types)
            self.rules.append(rule)
            self.authors[rule.trace.emit] = rule
            return rule

        if any(owner() is not None for _, owner in node.retained):
            raise refusal("retain_grad() for a backward() outside the jitted function", "Call both inside")
        for index, hook in node.hooks:
            rule = add(functools.partial(_run_hook, hook), [(node, index)], (node.types[index],))
            self.hooks.setdefault(node, []).append((index, rule))
        if not isinstance(node, Entry):
            wants = tuple([edge is not None for edge in node.edges])
            self.custom[node] = add(lambda douts: node.backward(douts, wants), node.edges, node.types)

    def link_all(self, outputs: Sequence[Tracked]) -> Subgraph:
        emit = self.emit
        values = [self.trace.own(output.value) for output in outputs]
        custom = list(self.custom)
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
            self.carriers[edge] = self.emit.input(type_of(edge))
            self.operands.append(edge)
        return self.carriers.get(edge)

    def set_carriers(self, node: TapeNode, results: Sequence[Term]) -> None:
        for index, result in enumerate(results):
            if edge := edge_of(node, index):
                self.carriers[edge] = result
                self.active.add(result)
        for index, rule in reversed(self.hooks.get(node, ())):
            (self.carriers[node, index],) = self.add_rule(rule, None)

    def add_custom(self, node: TapeNode) -> None:
        self.set_carriers(node, self.add_rule(self.custom[node], node))

    def add_rule(self, rule: _Rule, node: TapeNode | None) -> Sequence[Term]:
        """The carriers whose gradients `rule` takes. `node` is the one whose own backward it is."""
        found = [(self.carrier(edge), gradient) for edge, gradient in zip(rule.edges, rule.gradients)]
        with recording(rule.trace):
            sent = [(carrier, gradient) for carrier, gradient in found if carrier and gradient]
            sent += [(carrier, term_of(operand)) for carrier, operand in rule.leaves]
            subgraph = subgraph_of(rule.trace, [gradient for _, gradient in sent]).seen_from_parent(rule.trace)
        left = {operand: author for operand in subgraph.operands if (author := self.author(operand, rule))}
        types = (*rule.stand_in.types, *map(type_of, left))
        # The results and then their gradients follow the operands, so they are counted from the end.
        places: dict[object, int] = {each: place - len(types) for place, each in enumerate([*rule.given, *left])}
        for index in range(len(rule.given)):
            places[rule.stand_in, index], places[node, index] = index - len(types), index - 2 * len(types)
        operands = [carrier for carrier, _ in sent]
        for operand in subgraph.operands:
            if operand not in places:
                places[operand] = len(operands)
                carrier = self.link(operand, None) if isinstance(operand, Value) else self.carrier(operand)
                operands.append(carrier or self.emit.full(type_of(operand), 0))
        op = CustomGradient(subgraph.graph, types, tuple([places[operand] for operand in subgraph.operands]))
        results = self.emit.apply(op, operands)
        for (operand, author), carrier in zip(left.items(), results[len(rule.given) :]):
            author.leaves.append((carrier, operand))
        return results[: len(rule.given)]

    def author(self, operand: Operand, reader: _Rule) -> _Rule | None:
        """The other rule that made `operand`, if one did."""
        if isinstance(operand, Value):
            found = self.authors.get(operand.emit)
        else:
            later = bisect.bisect(self.rules, operand[0].order, key=lambda rule: rule.stand_in.order)
            found = self.rules[later - 1] if later else None
        return None if found is reader else found


def _run_hook(hook: Hook, douts: list[Tracked]) -> list[Tracked]:
    return [hook(douts[0])]
