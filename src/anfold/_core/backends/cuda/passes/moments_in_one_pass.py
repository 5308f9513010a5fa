"""Computes the moments of a batch norm's parts while reading them once."""

import math
from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ops.composites.normalization import Moments
from anfold._core.passes.graph.split_batch_norm import MOST_PER_PART

LEAST_ELEMENTS = 1 << 18  # fewer are read again from cache, at next to no cost


def moments_in_one_pass(graph: Graph) -> Graph:
    """Take the moments of a few values about the first of them, where `Moments` would first find a rough mean.

    rough = mean(x); offset = x - rough; ...   ->   offset = x - x[0]; ...

    No value lies further from the mean of n than sqrt(n) standard deviations. So for the few values of a part the
    variance loses few digits to cancellation, however large the mean. Rows stay in registers, and are left alone.
    """
    return rewrite(graph, _about_first) if any(isinstance(node.op, Moments) for node in graph.nodes) else graph


def _about_first(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
    if not isinstance(node.op, Moments) or inputs[0].type.size < LEAST_ELEMENTS:
        return None
    (x,), axes = inputs, node.op.axes
    is_row = all(axis >= x.rank - len(axes) for axis in axes)
    if is_row or math.prod(known([x.shape[axis] for axis in axes])) > MOST_PER_PART:
        return None
    first = x
    for axis in axes:
        first = first.slice(axis, 0, 1)
    first = first.widen()
    return node.op.about(x.widen(), (first - first).eq(0).select(first, 0))  # an infinity must stay the mean
