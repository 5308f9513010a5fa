"""Walks the tape backwards."""

import heapq
from collections.abc import Collection, Iterable, Sequence

from anfold._core.differentiation.mode import grad_mode
from anfold._core.differentiation.tape import Edge, TapeNode, Tracked, eager
from anfold._core.ops.arithmetic import Add

_ADD = Add()


def backpropagate(
    roots: Sequence[tuple[Edge, Tracked]], targets: Collection[Edge] | None, retain: bool, create_graph: bool
) -> dict[Edge, Tracked]:
    """Send the gradients in `roots` down the tape, and give what reaches `targets`, or else all that is retained.

    Nodes run newest first, so each has all its gradients by its turn, and each lets go of its saved values at once.
    """
    useful = None if targets is None else _leading_to(targets, (edge[0] for edge, _ in roots))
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
            if node.hooks:
                _run_hooks(node, douts)
            if targets is None or useful is None:
                for index, _ in node.retained:
                    if (dout := douts[index]) is not None:
                        found[node, index] = dout
                if not node.edges:
                    continue
                wants = tuple([edge is not None for edge in node.edges])
            else:
                found.update({(node, i): dout for i, dout in enumerate(douts) if dout and (node, i) in targets})
                if node not in useful:
                    continue
                wants = tuple([edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges])
            for onward, wanted, result in zip(node.edges, wants, node.backward(douts, wants)):
                if wanted and onward is not None and result is not None:
                    send(onward, result)
            if not retain:
                node.release()
    return found


def _run_hooks(node: TapeNode, douts: list[Tracked | None]) -> None:
    for index, hook in node.hooks:
        if (gradient := douts[index]) is not None:
            douts[index] = hook(gradient)


def _leading_to(targets: Collection[Edge], starts: Iterable[TapeNode]) -> set[TapeNode]:
    """The nodes, reachable from `starts`, from whose operands a target can be reached."""
    oldest = min((node.order for node, _ in targets), default=0)
    seen = set(starts)
    stack = list(seen)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None and edge[0] not in seen and edge[0].order > oldest:
                seen.add(edge[0])
                stack.append(edge[0])
    useful: set[TapeNode] = set()
    for node in sorted(seen, key=lambda node: node.order):
        if any(edge is not None and (edge[0] in useful or edge in targets) for edge in node.edges):
            useful.add(node)
    return useful
