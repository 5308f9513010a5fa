"""Keeps a running total in memory between the rounds of a loop that each need much memory of their own."""

import collections
import itertools
import operator
from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, rewrite
from anfold._core.ir.layout import Ints
from anfold._core.ops.lowered.totals import Accumulate
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.support.sizes import pure

LEAST_BYTES = 256 << 10  # of a round or a total; below this, fewer kernels are worth more than less memory
LEAST_WAITS = 2  # in one total; a single one, such as a skip connection, cannot pile anything up


def keep_totals(graph: Graph) -> Graph:
    """Mark the terms of a total that must be computed in their own round, and not when the last is.

    t = g1 + g2; ...; t = t + g3; ...; t = t + g4   ->   t = accumulate(g1, g2); ...; t = accumulate(t, g3); ...

    Gradients that are accumulated over micro-batches are such totals. Later passes would turn each into one kernel at
    the end, and the operands of all its terms would stay alive until then. That suits a recurrent network, whose
    operands are alive anyway. The two differ in their use of memory: between the terms from two micro-batches it
    climbs by most of its peak, and between those from two steps of a recurrent network it falls.
    """
    reads = collections.Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])
    places = {node: place for place, node in enumerate(graph.nodes)}
    terms = {
        value: node
        for node in graph.nodes
        if type(node.op) is Add
        for value in node.inputs
        if value.node and reads[value] == 1 and value.type == node.output.type
    }
    totals: dict[Node, Node] = {}  # for each addition, the last one of its chain
    for node in reversed(terms.values()):
        totals[node] = totals.get(terms.get(node.output, node), node)
    if len(set(totals.values())) == len(totals):
        return graph
    lives: dict[Value, tuple[int, int]] = {}  # from the first read, since the parts of a batch are cut long before
    for place, node in enumerate(graph.nodes):
        for value in node.inputs:
            if value.node and value not in terms:
                lives[value] = lives.get(value, (place,))[0], place
    # What lives through most rounds, such as a weight in another dtype, belongs to none of them.
    brief = {value: (start, end) for value, (start, end) in lives.items() if 2 * (end - start) < len(places)}
    waits = [(places[value.node], places[node], places[totals[node]]) for value, node in terms.items() if value.node]
    sizes, term_sizes = (tuple([value.type.nbytes for value in values]) for values in (brief, terms))
    waiting = operator.index(_waiting_terms(tuple(brief.values()), sizes, tuple(waits), term_sizes))
    kept = {value for bit, value in enumerate(terms) if waiting >> bit & 1}

    def mark(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if kept.isdisjoint(node.inputs):
            return None
        return [emit(Accumulate(tuple([value in kept for value in node.inputs])), *inputs)]

    return rewrite(graph, mark) if kept else graph


@pure
def _waiting_terms(lives: Sequence[Ints], sizes: Ints, terms: Sequence[Ints], term_sizes: Ints) -> int:
    """A bit for each term, set if the memory in use climbs by half of its peak while the term waits to be added.

    `lives` has the places in the graph between which each other value is in use. `terms` has the places where each
    is made, where it is added, and where its total is complete.
    """
    changes = [0] * (max(end for _, end, *_ in (*lives, *terms)) + 2)
    for (start, end), size in zip(lives, sizes):
        changes[start] += size
        changes[end + 1] -= size
    used = list(itertools.accumulate(changes))
    peak = max(used)
    feet = _feet_of_climbs(used, peak // 2 + 1)
    waiting = [
        (bit, total)
        for bit, ((start, end, total), size) in enumerate(zip(terms, term_sizes))
        if feet[end] >= start and max(peak, size) >= LEAST_BYTES
    ]
    waits = collections.Counter([total for _, total in waiting])
    return sum(1 << bit for bit, total in waiting if waits[total] >= LEAST_WAITS)


def _feet_of_climbs(heights: Sequence[int], rise: int) -> list[int]:
    """For each place, the latest from which the heights have climbed by `rise` by then, or -1."""
    feet, foot = [], -1
    lows = collections.deque[int]()  # the places after `foot` that are lower than all later ones so far
    for place, height in enumerate(heights):
        while lows and heights[lows[-1]] >= height:
            lows.pop()
        while lows and height - heights[lows[0]] >= rise:
            foot = lows.popleft()
        lows.append(place)
        feet.append(foot)
    return feet
