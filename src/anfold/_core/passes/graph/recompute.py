"""Computes elementwise results again in the backward pass, instead of keeping them from the forward pass."""

import itertools
from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, rewrite
from anfold._core.ops.primitives.arithmetic import Recomputed
from anfold._core.ops.primitives.control import Wait
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.movement import Movement
from anfold._core.ops.primitives.sources import is_generated
from anfold._core.support.sizes import most

LEAST_ELEMENTS = 1 << 19  # smaller results may well stay in a cache, and add up to little
SMALL_SHARE = 16  # an operand this many times smaller than a result, such as each row's mean, is kept for it
MOST_OPS = 16  # that are repeated for one result
LEAST_PAUSE = 64  # nodes between two readers of a result


def recompute(graph: Graph) -> Graph:
    """Let go of a large result while nothing reads it, if it follows elementwise from values that are kept anyway.

    y = gelu(h); ...; dw = matmul(dz, y); dh = gelu'(h) * dy   ->   ...; dw = matmul(dz, gelu(h)); dh = gelu'(h) * dy

    A transformer so keeps over a third less for backward. This takes next to no time, since the forward pass no longer
    writes such a result to memory at all: it only passes through the cache, on its way to the next product.
    """
    if len(graph.nodes) < LEAST_PAUSE or most((0, *[node.output.type.size for node in graph.nodes])) < LEAST_ELEMENTS:
        return graph
    lifetimes = _Lifetimes(graph)
    if not lifetimes.resumes:
        return graph
    places = {node: place for place, node in enumerate(graph.nodes)}
    terms: dict[Value, Term] = {}
    copies: dict[Value, Term] = {}

    def again(emit: GraphEmitter, value: Value, result: Value) -> Term:
        """`value`, on the way to `result`, from nothing but what is still alive."""
        if lifetimes.is_at_hand(lifetimes.bases[value], result):
            return terms[value]
        if value not in copies:
            assert value.node is not None
            inputs, reader = [again(emit, operand, result) for operand in value.node.inputs], emit.source
            emit.source = value.node.source
            (copy,) = emit.copy(value.node, inputs)
            copies[value] = emit(Recomputed(), copy) if value in lifetimes.resumes else copy
            emit.source = reader
        return copies[value]

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term]:
        terms.update(zip(node.inputs, inputs))
        for number, value in enumerate(node.inputs):
            base = lifetimes.bases[value]
            if places[node] >= lifetimes.resumes.get(base, len(places)) and not isinstance(node.op, Movement):
                inputs[number] = again(emit, value, base)
        return emit.copy(node, inputs)

    return rewrite(graph, rule)


class _Lifetimes:
    """When each value is read, and which of them to drop meanwhile. Times are the places of nodes in the graph."""

    def __init__(self, graph: Graph) -> None:
        self.bases = {value: value for value in graph.inputs}  # what holds the elements of each value, if it is a view
        self.resumes: dict[Value, int] = {}  # for each value that is dropped, when it is needed again
        self._reads: dict[Value, list[int]] = {}  # of each value that takes memory, beginning with when it is made
        for place, node in enumerate(graph.nodes):
            if isinstance(node.op, Movement):
                self.bases[node.output] = self.bases[node.inputs[0]]
                continue
            for value in node.inputs:
                self._reads.get(self.bases[value], []).append(place)
            self.bases.update({value: value for value in node.outputs})
            self._reads.update({value: [place] for value in node.outputs if not is_generated(value)})
        results = {self.bases[value] for value in graph.outputs}
        for value, reads in self._reads.items():
            if value in results:
                reads.append(len(graph.nodes))
            elif reads[-1] - reads[0] >= LEAST_PAUSE and value.type.size >= LEAST_ELEMENTS:
                pause, resume = max((after - before, after) for before, after in itertools.pairwise(reads))
                self.resumes[value] = resume
                if pause < LEAST_PAUSE or not self._follows_cheaply(value):
                    del self.resumes[value]

    def is_at_hand(self, base: Value, result: Value) -> bool:
        """Whether `base` can be read when `result` is needed again, at no cost in memory that is worth counting."""
        if base in self.resumes:
            return False
        if base not in self._reads or base.type.size * SMALL_SHARE <= result.type.size:
            return True
        return self._reads[base][-1] >= self.resumes[result]

    def _follows_cheaply(self, result: Value) -> bool:
        pending, repeated = [result], set[Value]()
        while pending:
            base = pending.pop()
            if base not in repeated and not self.is_at_hand(base, result):
                if base.node is None or not _is_repeatable(base.node) or len(repeated) == MOST_OPS:
                    return False
                repeated.add(base)
                pending += [self.bases[value] for value in base.node.inputs]
        return True


def _is_repeatable(node: Node) -> bool:
    """Results that are no floats are left alone: a mask is small, and the random bits behind one are costly."""
    is_pure = isinstance(node.op, Elementwise) and not node.op.has_effect and not isinstance(node.op, Wait)
    return is_pure and node.output.dtype.is_floating_point
