"""Walks the tape backwards."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from anfold._core.differentiation.mode import grad_mode, mode
from anfold._core.differentiation.tape import Edge, TapeNode, Tracked, eager
from anfold._core.ops.primitives.arithmetic import Add
from anfold._core.runtime.arrays import on_host
from anfold._core.support.errors import error

_ADD = Add()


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
    trace, detect = mode.trace, mode.detect_anomaly
    if trace is not None and floor < 0:
        trace.will_backpropagate([edge for edge, _ in roots], targets)
    useful = set() if targets is None else leading_to(targets, (edge for edge, _ in roots))
    pending: dict[TapeNode, list[Tracked | None]] = {}
    queue: list[tuple[int, TapeNode]] = []
    found: dict[Edge, Tracked] = {}

    def send(edge: Edge, gradient: Tracked) -> None:
        node, index = edge
        douts = pending.get(node)
        if douts is None:
            douts = pending[node] = [None] * len(node.types)
            heapq.heappush(queue, (-node.order, node))
        total = douts[index]
        douts[index] = gradient if total is None else eager.emit(_ADD, (total, gradient))[0]

    with grad_mode(create_graph):
        for edge, gradient in roots:
            send(edge, gradient)
        while queue:
            node = heapq.heappop(queue)[1]
            douts = pending.pop(node)
            if node.order < floor:
                found.update({(node, index): dout for index, dout in enumerate(douts) if dout})
                continue
            for index, hook in node.hooks:
                if dout := douts[index]:
                    douts[index] = hook(dout)
            for index, _ in node.retained:
                if dout := douts[index]:
                    found[node, index] = dout
            if targets is None:
                wants = tuple([edge is not None for edge in node.edges])
            else:
                found.update({(node, i): dout for i, dout in enumerate(douts) if dout and (node, i) in targets})
                if node not in useful:
                    continue
                wants = tuple([edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges])
            results = node.backward(douts, wants) if trace is None else trace.differentiate(node, douts, wants)
            for onward, wanted, result in zip(node.edges, wants, results):
                if wanted and onward is not None and result is not None:
                    if detect:
                        _refuse_nan(node, result)
                    send(onward, result)
            if not retain:
                node.release()
    return found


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
    if gradient.type.size:
        plain = Tracked(gradient.value)
        any_nan: Any = plain.ne(plain).cast(gradient.dtype).sum(range(gradient.rank))
        if on_host(any_nan.value):
            where = "Its forward ran" if node.source else "Run its forward under detect_anomaly too, to see its line"
            message = f"the gradient of `{node.name()}` returned nan values. {where}"
            raise error(RuntimeError, "backward", message, node.source)
