"""Batch norm as a statistics stage and an update stage."""

import math
from collections.abc import Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import known, largest_divisor
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.ops.composites.normalization import BatchNorm, moments_in_stages

# How many values of a channel one part holds: enough to outweigh merging it, few enough to be read again from cache.
LEAST_PER_PART = 64
MOST_PER_PART = 1024


def split_batch_norm(graph: Graph) -> Graph:
    """Split training-mode batch norm so that each half can fuse with its neighbours.

    y = batch_norm(x, ...)   ->   parts = moments(each part of the batch)    beside what produced that part
                                  mean, variance = merge(parts)              beside the running statistics
                                  y = standardize(x, ..., mean, variance)    inside what reads y

    Backward is written as sums and an update already, and `lay_out` cuts those sums into parts likewise.
    Synchronised batch norm puts its one collective between the merge and the update.
    """
    return rewrite(graph, _split) if any(isinstance(node.op, BatchNorm) for node in graph.nodes) else graph


def _split(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
    if not isinstance(node.op, BatchNorm) or inputs[0].type.size == 0:
        return None
    x = inputs[0]
    batch, channels, *space = known(x.shape)
    height, *rest = space or [1]
    groups = largest_divisor(batch, batch * math.prod(space) // LEAST_PER_PART)
    bands = height // largest_divisor(height, MOST_PER_PART // math.prod(rest))
    if groups * bands == 1:
        return None
    parts = x.reshape((groups, batch // groups, channels, bands, height // bands, *rest))
    moments = moments_in_stages(parts, (1, *range(4, parts.rank)), (0, 3))
    mean, variance = (moment.reshape(node.outputs[1].shape) for moment in moments)
    return node.op.from_moments(inputs, mean, variance)
