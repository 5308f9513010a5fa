"""Walks the tape of a translation backwards, and so adds the gradients' ops to its graph."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any, cast

from anfold._core.differentiation import tape
from anfold._core.differentiation.backward_cache import backward_graph_for
from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.tape import Edge, Entry, TapeNode, Tracked, eager
from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Node, Value, inline
from anfold._core.ops.composite import Total, added, rounded
from anfold._core.runtime.arrays import Array
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.tracer import Tracer

Saved = Callable[[Any, Tracked], Sequence[Array]]  # the values that an entry has saved, once a gradient has reached it


class Walk:
    """Takes the nodes newest first, as PyTorch's engine does, so that each has all its gradients by its turn."""

    def __init__(self, tracer: Tracer, saved: Saved, wanted: Callable[[Edge], bool] = bool) -> None:
        self._tracer, self._saved, self._wanted = tracer, saved, wanted
        self._arrived: dict[TapeNode, list[Total | None]] = {}
        self._queue: list[tuple[int, TapeNode]] = []

    def send(self, edge: Edge, gradient: Tracked | None) -> None:
        """None adds nothing, but still gives the node its turn."""
        node, index = edge
        totals = self._arrived.get(node)
        if totals is None:
            totals = self._arrived[node] = [None] * len(node.types)
            heapq.heappush(self._queue, (-node.order, node))
        if gradient is not None:
            totals[index] = added(totals[index], gradient)

    def __iter__(self) -> Walk:
        return self

    def __next__(self) -> tuple[TapeNode, list[Tracked | None]]:
        """The newest node that a gradient has reached, with the gradient of each of its results."""
        if not self._queue:
            raise StopIteration
        _, node = heapq.heappop(self._queue)
        return node, [None if total is None else cast("Tracked", rounded(total)) for total in self._arrived.pop(node)]

    def pass_through(self, entry: Entry, douts: Sequence[Tracked | None]) -> None:
        """Send on the gradients of an entry's operands. In grad mode these have a history themselves."""
        key, graph, places, _ = entry.template
        wants = tuple([edge is not None and self._wanted(edge) for edge in entry.edges])
        flows = tuple([dout is not None for dout in douts])
        if True not in wants or True not in flows:
            for edge in itertools.compress(entry.edges, wants):
                self.send(cast("Edge", edge), None)
            return
        if graph is not None and (wants, flows) != key[4:]:
            graph = backward_graph_for((*key[:4], wants, flows), True)
        if graph is None:
            raise RefusedError(f"the gradient of {entry.name()} needs values")
        saved = dict(zip(places, self._saved(entry, next(filter(None, douts)))))
        incoming = cast("list[Tracked]", [douts[place] for place in graph.douts])
        self._tracer.mark(entry.origin.source)  # type: ignore[attr-defined]
        results: Sequence[Term]
        if mode.grad:
            recalled = [Tracked(saved[place], entry.edge_at(place)) for place in graph.saved]
            results = inline(graph.graph, eager, recalled + incoming)
        else:
            operands = [saved[place] for place in graph.saved] + [dout.value for dout in incoming]
            results = [*map(Tracked, self._tracer.inline(graph.graph, operands))]
        for place, result in zip(graph.results, results):
            self.send(cast("Edge", entry.edges[place]), cast("Tracked", result))


def to_repeat(values: Sequence[Value], repeats: Callable[[Node], bool], done: Collection[Value]) -> list[Node]:
    """The nodes, in an order in which they can run, that give `values` again from those that are not repeated."""
    order: dict[Node, None] = {}
    stack = [(value, False) for value in values]
    while stack:
        value, is_ready = stack.pop()
        node = value.node
        if is_ready:
            order[cast("Node", node)] = None
        elif node is not None and node not in order and value not in done and repeats(node):
            stack += [(value, True), *[(operand, False) for operand in node.inputs]]
    return [*order]


def repeat(nodes: Sequence[Node], arrays: dict[Value, Array], kept: Callable[[Value], Array]) -> None:
    """Apply the ops of these nodes again, and note their results in `arrays`. `kept` gives their other operands."""
    for node in nodes:
        operands = [arrays.get(value) or arrays.setdefault(value, kept(value)) for value in node.inputs]
        arrays.update(zip(node.outputs, tape.apply(node.op, operands, node.sizes)[0]))
