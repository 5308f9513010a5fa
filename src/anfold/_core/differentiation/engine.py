"""Walks the tape backwards."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Collection, Iterable, Sequence
from typing import cast

from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.stretches import Arrived, can_start, run_stretch
from anfold._core.differentiation.tape import Edge, Entry, TapeNode, Tracked, eager
from anfold._core.ir.dtypes import HALVES
from anfold._core.ops.composite import Unrounded, added, rounded
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.support.errors import error

ADD = Add()


def backpropagate(
    roots: Sequence[tuple[Edge, Tracked]],
    targets: Collection[Edge] | None,
    retain: bool,
    create_graph: bool,
    floor: int = -1,
) -> dict[Edge, Tracked]:
    """Send the gradients in `roots` down the tape, and give what reaches `targets` or is retained on the way.

    Nodes run newest first, so each has all its gradients by its turn, and each lets go of its saved values at once.
    Those older than `floor` do not run at all, and what reaches them is given too.
    """
    walk, before = _Walk(roots, targets, retain, floor), mode.grad
    try:
        mode.grad = create_graph
        for edge, gradient in roots:
            walk.send(edge, gradient)
        walk.run_down_to(-1)
    finally:
        mode.grad = before
    return walk.found


class _Walk:
    def __init__(
        self, roots: Sequence[tuple[Edge, Tracked]], targets: Collection[Edge] | None, retain: bool, floor: int
    ) -> None:
        self.found: dict[Edge, Tracked] = {}
        self._targets, self._retain, self._floor = targets, retain, floor
        self._useful = set() if targets is None else leading_to(targets, (edge for edge, _ in roots))
        self._arrived: Arrived = {}
        self._queue: list[tuple[int, TapeNode]] = []

    def send(self, edge: Edge, gradient: Tracked) -> None:
        node, index = edge
        douts = self._arrived.get(node)
        if douts is None:
            douts = self._arrived[node] = [None] * len(node.types)
            heapq.heappush(self._queue, (-node.order, node))
        total = douts[index]
        if total is None:
            douts[index] = gradient
        elif type(total) is Tracked and total.type == gradient.type and total.type.dtype not in HALVES:
            douts[index] = eager.emit(ADD, (total, gradient))[0]  # as `added` would, by a shorter way
        else:
            douts[index] = added(total, gradient)

    def run_down_to(self, start: int) -> None:
        """Run the nodes that are newer than `start`."""
        queue, arrived, detect = self._queue, self._arrived, mode.detect_anomaly
        selective = self._targets is not None or self._floor >= 0
        # A stretch saves no inner value, so a gradient of its results would go through a second copy of it.
        joins = mode.trace is not None and mode.trace.stretches is not None and not (detect or mode.grad)
        while queue and (node := queue[0][1]).order > start:
            if type(node) is Entry and node.call and mode.trace is None and not detect:
                node.call.record(functools.partial(self.run_down_to, node.call.start))  # so its backward is compiled
                continue
            heapq.heappop(queue)
            douts = arrived.get(node)
            if douts is None:  # a stretch has passed through it
                continue
            if Unrounded in map(type, douts):
                douts[:] = [total and rounded(total) for total in douts]
            if (node.hooks or node.retained or selective or not node.edges) and not self._keep(node, douts):
                del arrived[node]
            elif joins and can_start(node):
                self._run_stretch(cast("Entry", node), max(start, self._floor))
            else:
                self._run(node, arrived.pop(node), detect)

    def _keep(self, node: TapeNode, douts: list[Tracked | None]) -> bool:
        """Call a node's hooks and keep those of its gradients that are asked for. Says whether it has to run."""
        found, targets = self.found, self._targets
        if node.order < self._floor:
            found.update({(node, index): dout for index, dout in enumerate(douts) if dout})
            return False
        for index, hook in node.hooks:
            if dout := douts[index]:
                douts[index] = hook(dout)
        for index, _ in node.retained:
            if dout := douts[index]:
                found[node, index] = dout
        if targets is None:
            return bool(node.edges)
        found.update({(node, i): dout for i, dout in enumerate(douts) if dout and (node, i) in targets})
        return node in self._useful

    def _wants(self, node: TapeNode) -> tuple[bool, ...]:
        useful, targets = self._useful, self._targets
        if targets is None:
            return tuple(map(bool, node.edges))
        return tuple([edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges])

    def _run(self, node: TapeNode, douts: Sequence[Tracked | None], detect: bool) -> None:
        wants = self._wants(node)
        for onward, wanted, result in zip(node.edges, wants, node.backward(douts, wants)):
            if wanted and onward is not None and result is not None:
                if detect:
                    _refuse_nan(node, result)
                self.send(onward, result)
        if not self._retain:
            node.release()

    def _run_stretch(self, first: Entry, floor: int) -> None:
        assert mode.trace is not None
        wants, stops = (None, ()) if self._targets is None else (self._wants, {node for node, _ in self._targets})
        sent, ran = run_stretch(mode.trace, first, self._arrived, wants, stops, floor)
        for edge, gradient in sent:
            self.send(edge, gradient)
        for entry in () if self._retain else ran:
            if entry.saved:
                entry.saved = None


def nodes_above(floor: int, roots: Iterable[Edge | None]) -> list[TapeNode]:
    """The nodes newer than `floor` that can be reached from `roots`, oldest first."""
    seen: set[TapeNode] = set()
    stack = list(roots)
    while stack:
        edge = stack.pop()
        if edge is not None and edge[0] not in seen and edge[0].order > floor:
            seen.add(edge[0])
            stack += edge[0].edges
    return sorted(seen, key=lambda node: node.order)


def frontier(floor: int, roots: Sequence[Edge | None]) -> list[Edge]:
    """The edges by which the history of `roots` leaves the part of the tape that is newer than `floor`."""
    edges = [*roots, *[edge for node in nodes_above(floor, roots) for edge in node.edges]]
    return list(dict.fromkeys(edge for edge in edges if edge is not None and edge[0].order < floor))


def leading_to(targets: Collection[Edge], roots: Iterable[Edge]) -> set[TapeNode]:
    """The nodes, reachable from `roots`, from whose operands a target can be reached."""
    useful: set[TapeNode] = set()
    for node in nodes_above(min(node.order for node, _ in targets), roots):
        if any(edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges):
            useful.add(node)
    return useful


def _refuse_nan(node: TapeNode, gradient: Tracked) -> None:
    plain = Tracked(gradient.value)
    if plain.type.size and eager.read(plain.ne(plain).cast(plain.dtype).sum(range(plain.rank))):
        where = "Its forward ran" if node.source() else "Run its forward under detect_anomaly too, to see its line"
        message = f"the gradient of `{node.name()}` returned nan values. {where}"
        raise error(RuntimeError, "backward", message, node.source())
