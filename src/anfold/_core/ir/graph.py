"""Graphs: flat, ordered lists of pure ops on immutable values, and the emitter that records them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from numpy.typing import NDArray

from anfold._core.ir.emitter import Emitter, Side, Term, UnknownValueError, named
from anfold._core.ir.extents import Shape, is_known, known
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.support.errors import Source, error

_type_of = operator.attrgetter("type")
_node_of = operator.attrgetter("node")


def inferred(op: Op, inputs: Iterable[Term], sizes: Shape) -> Types:
    """The types of an op's results. Layers repeat, and a composite has to be expanded to learn them."""
    types = tuple(map(_type_of, inputs))
    return _remembered_types(op, types, sizes) if op.interned else op.infer(types, sizes)


@functools.lru_cache(maxsize=4096)
def _remembered_types(op: Op, inputs: Types, sizes: Shape) -> Types:
    return op.infer(inputs, sizes)


class Value(Term):
    """A graph's input, or a result of one of its nodes."""

    __slots__ = ("node",)

    def __init__(self, emit: Emitter, type: TensorType, node: Node | None) -> None:
        self.emit = emit
        self.type = type
        self.node = node


class Node:
    __slots__ = ("inputs", "op", "outputs", "sizes", "source")
    outputs: tuple[Value, ...]

    def __init__(self, op: Op, inputs: tuple[Value, ...], sizes: Shape, source: Source | None) -> None:
        self.op = op
        self.inputs = inputs
        self.sizes = sizes
        self.source = source

    @property
    def output(self) -> Value:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    def users(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, in order and once per read."""
        users: dict[Value, list[Node]] = {value: [] for value in self.inputs}
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
            for value in node.outputs:
                users[value] = []
        return users


class GraphEmitter(Emitter):
    """Builds a graph. New nodes are marked with `source`."""

    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.source: Source | None = None

    def input(self, type: TensorType) -> Value:
        self.inputs.append(Value(self, type, None))
        return self.inputs[-1]

    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Term]:
        return self.add(op, inputs, sizes, inferred(op, inputs, sizes))

    def read(self, term: Term) -> NDArray[Any]:
        """A graph knows only the values of ops without operands, such as constants."""
        node = producer(term)
        if node is None or node.inputs or node.op.has_effect or not is_known(node.sizes):
            raise error(UnknownValueError, "read", f"a {term.type} has no value until its graph runs", self.source)
        return node.op.evaluate([], known(node.sizes))[0]

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        return emit_cond_node(self, predicate, if_true, if_false, operands)

    def add(self, op: Op, inputs: Sequence[Term], sizes: Shape, results: Sequence[TensorType]) -> tuple[Value, ...]:
        """Append a node whose result types are already known."""
        node = Node(op, tuple(inputs), sizes, self.source)  # type: ignore[arg-type]
        if len(results) == 1:  # nearly always, and this is the compiler's innermost loop
            node.outputs = (Value(self, results[0], node),)
        else:
            node.outputs = tuple([Value(self, type, node) for type in results])
        self.nodes.append(node)
        return node.outputs

    def copy(self, node: Node, inputs: Sequence[Term]) -> tuple[Value, ...]:
        return self.add(node.op, inputs, node.sizes, [*map(_type_of, node.outputs)])

    def finish(self, outputs: Iterable[Term]) -> Graph:
        """The graph that computes `outputs`, without the nodes that neither they nor an effect need."""
        results = cast("tuple[Value, ...]", tuple([term.real() for term in outputs]))
        return Graph(tuple(self.inputs), live_nodes(self.nodes, results), results)


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> tuple[Node, ...]:
    needed = {value.node for value in outputs}
    live = []
    for node in reversed(nodes):
        if node in needed or node.op.has_effect:
            live.append(node)
            needed.update(map(_node_of, node.inputs))
    return tuple(reversed(live))


def build_graph(function: Callable[..., Iterable[Term]], types: Types) -> Graph:
    """Record `function(emit, *inputs)` on inputs of these types."""
    emit = GraphEmitter()
    return emit.finish(function(emit, *[emit.input(type) for type in types]))


def emit_cond_node(
    emit: Emitter, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]
) -> Sequence[Term]:
    """Record each side of a conditional as a graph, and emit the node that chooses between them."""
    types = tuple(TensorType(term.dtype, known(term.shape)) for term in operands)  # nothing binds a subgraph's symbols
    return emit.apply(named("cond", _side_graph(if_true, types), _side_graph(if_false, types)), [predicate, *operands])


def _side_graph(side: Side, types: Types) -> Graph:
    emit = GraphEmitter()
    results = [term.real() for term in side(emit, *map(emit.input, types))]
    if any(term.emit is not emit for term in (*results, *[value for node in emit.nodes for value in node.inputs])):
        raise error(RuntimeError, "cond", "a side uses a term from outside. Pass it as an operand")
    return emit.finish(results)


def replay(graph: Graph, emit: Emitter, inputs: Sequence[Term]) -> dict[Value, Term]:
    """Emit every node of `graph` on `inputs`, and give what became of each value."""
    terms: dict[Value, Term] = dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        terms.update(zip(node.outputs, emit.apply(node.op, [terms[value] for value in node.inputs], node.sizes)))
    return terms


def inline(graph: Graph, emit: Emitter, inputs: Sequence[Term]) -> list[Term]:
    terms = replay(graph, emit, inputs)
    return [terms[value] for value in graph.outputs]


def rewrite(
    graph: Graph,
    rule: Callable[[GraphEmitter, Node, list[Term]], Sequence[Term] | None],
    emit: GraphEmitter | None = None,
) -> Graph:
    """Rebuild `graph` node by node. `rule` emits a node's replacement from its new operands; None keeps it."""
    emit = emit or GraphEmitter()
    terms: dict[Value, Term] = {value: emit.input(value.type) for value in graph.inputs}
    term_for = terms.__getitem__
    for node in graph.nodes:
        emit.source = node.source
        inputs = [*map(term_for, node.inputs)]
        results = rule(emit, node, inputs)
        for value, result in zip(node.outputs, emit.copy(node, inputs) if results is None else results):
            terms[value] = result if type(result) is Value else result.real()
    return emit.finish(terms[value] for value in graph.outputs)


def producer(term: Term) -> Node | None:
    return term.node if isinstance(term, Value) else None
