"""Backward under `jit`: a run of tape entries with no user code between them becomes one op.

Such a *stretch* is known by the tape that it walks: each entry's backward graph, and how the edges join them. A step
that walks the same tape as an earlier one finds the joined graph ready, and emits nothing entry by entry.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any, TypeAlias

from anfold._core.differentiation.mode import Trace
from anfold._core.differentiation.tape import Edge, Entry, TapeNode, Tracked, eager
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Graph, inline
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite, Total, added, parts, rounded
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.passes.graph.simplify import SimplifyingEmitter

Arrived: TypeAlias = dict[TapeNode, list[Any]]  # for each node that waits its turn, each result's `Total` or None
Wants: TypeAlias = Callable[[TapeNode], tuple[bool, ...]]  # which of a node's operands need a gradient


class Stretch(Composite):
    """From the entries' saved values, and then the gradients that had arrived, to the gradients that leave."""

    graph: Graph
    exits: tuple[tuple[int, int], ...]  # where each result goes: a node's number in the walk, and which of its results
    reached: tuple[int, ...]  # the places of the entries that a gradient really passes through
    interned = differentiable = False

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return tuple([value.type for value in self.graph.outputs])

    def expansion(self, inputs: Types, sizes: Shape) -> Graph:
        return self.graph

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inline(self.graph, emit, inputs)


def can_start(node: TapeNode) -> bool:
    """Whether a node's backward is a graph on one device, with all that it reads still there."""
    return (
        type(node) is Entry
        and node.saved is not None
        and node.template.cached is not None
        and type(node.template.key[0]) is not Transfer
    )


def run_stretch(
    trace: Trace, first: Entry, arrived: Arrived, wants: Wants | None, stops: Container[TapeNode], floor: int
) -> tuple[list[tuple[Edge, Tracked]], list[Entry]]:
    """Go backward from `first` until a node needs the engine: one with user code, one in `stops`, or one below `floor`.

    Takes the entries that it passes out of `arrived`, and gives the gradients to send on and the entries that ran.
    Without `wants`, every operand that has an edge needs a gradient.
    """
    numbers = {node: number for number, node in enumerate(arrived)}
    waiting = [(-node.order, node) for node in arrived if node.edges and node is not first]
    heapq.heapify(waiting)
    entries: list[Entry] = []
    signature: list[Hashable] = []
    node: Any = first
    while True:
        entries.append(node)
        signature += node.template.cached, numbers[node]
        for edge in (
            node.edges if wants is None else [e if wanted else None for e, wanted in zip(node.edges, wants(node))]
        ):
            if edge is None:
                signature.append(None)
                continue
            onward = edge[0]
            if onward not in numbers:
                numbers[onward] = len(numbers)
                if onward.edges:  # a leaf can wait for the end, since nothing comes after it
                    heapq.heappush(waiting, (-onward.order, onward))
            signature += numbers[onward], edge[1]
        if not waiting:
            break
        node = heapq.heappop(waiting)[1]
        if node.hooks or node.retained or node.order < floor or node in stops or not can_start(node):
            break
    members = set(entries)
    given: list[tuple[Edge, Any]] = [
        ((node, index), part)
        for node in [node for node in arrived if node in members]
        for index, total in enumerate(arrived.pop(node))
        if total
        for part in parts(total)
    ]
    key = (*signature, *[(numbers[node], index, part.dtype) for (node, index), part in given])
    known = trace.stretches
    assert known is not None
    stretch = known.get(key) or known.setdefault(key, _joined(entries, given, wants, numbers))
    results = _applied(trace, stretch, entries, [part for _, part in given])
    nodes = list(numbers)
    sent = [((nodes[number], index), result) for (number, index), result in zip(stretch.exits, results)]
    return sent, [entries[place] for place in stretch.reached]


def _applied(trace: Trace, stretch: Stretch, entries: Sequence[Entry], given: list[Tracked]) -> Sequence[Tracked]:
    values = [value for entry in entries for value in entry.saved or ()] + [dout.value for dout in given]
    if len({dout.value.meta.device for dout in given}) == 1:
        return [Tracked(result) for result in trace.apply(stretch, values, (), None)[0]]
    return eager.emit(stretch, [*map(Tracked, values)])  # which moves what has started on the CPU


def _joined(
    entries: Sequence[Entry], given: Sequence[tuple[Edge, Term]], wants: Wants | None, numbers: dict[TapeNode, int]
) -> Stretch:
    emit, reached = SimplifyingEmitter(), []
    saved = [
        {place: emit.input(value.type) for place, value in zip(entry.template.places, entry.saved or ())}
        for entry in entries
    ]
    totals: dict[Edge, Total] = {}
    for start, part in [(start, emit.input(part.type)) for start, part in given]:
        totals[start] = added(totals.get(start), part)
    for place, (entry, values) in enumerate(zip(entries, saved)):
        douts: list[Any] = [totals.pop((entry, index), None) for index in range(len(entry.types))]
        wanted = entry.template.key[4] if wants is None else wants(entry)
        if not any(douts) or not any(wanted):
            continue
        reached.append(place)
        backward = entry.backward_graph(wanted, tuple(map(bool, douts)))
        assert backward is not None
        emit.source = entry.source()
        operands = [values[each] for each in backward.saved] + [rounded(douts[each]) for each in backward.douts]
        for operand, gradient in zip(backward.results, inline(backward.graph, emit, operands)):
            edge = entry.edges[operand]
            assert edge is not None
            totals[edge] = added(totals.get(edge), gradient)
    exits = tuple([(numbers[node], index) for (node, index), total in totals.items() for _ in parts(total)])
    return Stretch(emit.finish([part for total in totals.values() for part in parts(total)]), exits, tuple(reached))
