"""Our tape as nodes of PyTorch's, for when PyTorch's engine runs backward.

A tensor that PyTorch has must get all of its gradient through its own node, or a hook on it would see only a part. So
the tape is cut after each such tensor that later ones were computed from. Each *span* between two cuts is one
`torch.autograd.Function`, and runs as one program.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from anfold._core.differentiation.tape import Edge, Entry, Leaf, TapeNode
from anfold._core.support.errors import error
from anfold._pytorch import private
from anfold._pytorch.memory import THEIR_DTYPES, LentBuffer


class Span(NamedTuple):
    outputs: Sequence[Edge]
    inputs: Mapping[Edge, torch.Tensor]  # older than `floor`, or leaves
    floor: int
    saved: Sequence[tuple[torch.Tensor, int]]  # PyTorch's tensors whose memory its entries read, and their versions


Backward: TypeAlias = Callable[[Span, Sequence[torch.Tensor | None]], Sequence[torch.Tensor | None]]
Computed: TypeAlias = tuple[Edge, torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]


class AnfoldFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, span: Span, backward: Backward, values: Sequence[torch.Tensor], *inputs: torch.Tensor) -> Any:
        ctx.span, ctx.run, ctx.inputs = span, backward, len(inputs)
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        span = ctx.span
        if span is None:
            message = "trying to go backward through the graph a second time. Pass retain_graph=True to the first call"
            raise error(RuntimeError, "backward", message)
        for tensor, version in span.saved:
            if private.version(tensor) != version:
                what = f"a tensor of {list(tensor.shape)}, which is needed for gradient computation,"
                raise error(RuntimeError, "backward", f"{what} has been modified by an inplace operation")
        found = ctx.run(span, gradients)
        if not private.keeps_graph():
            ctx.span = None
        return None, None, None, *found, *[None] * (ctx.inputs - len(found))


def with_history(
    computed: Sequence[Computed], sources: Mapping[Edge, torch.Tensor], floor: int, backward: Backward
) -> None:
    """Give each tensor of `computed` the history of its edge, and pass it to the function beside it.

    The tape ends at `sources`. A leaf that is not among them has been dropped, and so needs no gradient.
    """
    nodes = _reachable([edge for edge, _, _ in computed], sources)
    used = {edge for node in nodes for edge in node.edges}
    cuts = sorted({edge[0].order for edge, _, _ in computed if edge in used})
    spans: list[list[TapeNode]] = [[] for _ in range(len(cuts) + 1)]
    for node in nodes:
        spans[bisect.bisect_left(cuts, node.order)].append(node)
    floors = [floor, *[cut + 1 for cut in cuts]]
    entering = [
        dict.fromkeys(
            edge
            for node in span
            for edge in node.edges
            if edge and (edge in sources or (edge[0].order < lowest and not isinstance(edge[0], Leaf)))
        )
        for span, lowest in zip(spans, floors)
    ]
    known = dict(sources)
    for place, (span, lowest) in enumerate(zip(spans, floors)):
        members = set(span)
        given = [each for each in computed if each[0][0] in members]
        crossing = dict.fromkeys(edge for later in entering[place + 1 :] for edge in later if edge[0] in members)
        hidden = [edge for edge in crossing if edge not in known and all(edge != each[0] for each in given)]
        if edges := [edge for edge, _, _ in given] + hidden:
            inputs = {edge: private.with_present_history(known[edge]) for edge in entering[place]}
            values = [tensor for _, tensor, _ in given] + [_placeholder(edge) for edge in hidden]
            followed = list(inputs.values()) or [torch.zeros((), requires_grad=True)]
            results = AnfoldFunction.apply(Span(edges, inputs, lowest, _saved(span)), backward, values, *followed)  # type: ignore[no-untyped-call]
            settled = [settle(result) for (_, _, settle), result in zip(given, results)]
            known.update(zip(edges, [*settled, *results[len(given) :]]))


def _reachable(roots: Iterable[Edge | None], sources: Mapping[Edge, torch.Tensor]) -> list[TapeNode]:
    seen: dict[TapeNode, None] = {}
    stack = list(roots)
    while stack:
        edge = stack.pop()
        if edge is not None and edge[0] not in seen and edge not in sources and not isinstance(edge[0], Leaf):
            seen[edge[0]] = None
            stack += edge[0].edges
    return list(seen)


def _placeholder(edge: Edge) -> torch.Tensor:
    """Carries the gradient of a value that PyTorch never sees from one span to another."""
    dtype, shape = edge[0].types[edge[1]]
    return torch.empty_strided(shape, [0] * len(shape), dtype=THEIR_DTYPES[dtype], device="cpu")  # type: ignore[arg-type]


def _saved(nodes: Iterable[TapeNode]) -> list[tuple[torch.Tensor, int]]:
    buffers = {value.buffer for node in nodes if type(node) is Entry for value in node.saved or ()}
    found = [buffer for buffer in buffers if type(buffer) is LentBuffer and isinstance(buffer.block, torch.Tensor)]
    for buffer in found:  # the tensor's own history may later lead to this span, which must then not hold it
        buffer.block = buffer.block.detach()
    return [(buffer.block, private.version(buffer.block)) for buffer in found]
