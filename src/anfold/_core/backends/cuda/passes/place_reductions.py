"""Cuts large reductions into enough parts to fill a GPU."""

import math

from anfold._core.backends.cuda.division import ENOUGH_BLOCKS, SECTOR
from anfold._core.ir.dtypes import widened
from anfold._core.ir.extents import leading_parts
from anfold._core.ir.graph import Node, Value
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ops.lowered.physical import Loop, PartialReduction
from anfold._core.ops.primitives.reductions import Reduction
from anfold._core.passes.layout.placement import Placer, View, reduction_loops
from anfold._core.support.sizes import least

# Each strip is one block's work, and this many give each multiprocessor of an H100 two. Narrow rows get twice as many.
STRIPS, NARROW_ROW = 264, 512
# The number of rows plays no part, so that all lengths share the kernel that adds up the strips.
MOST_PARTIALS = 1 << 20  # where rows are so wide that fewer strips make enough blocks
LEAST_STRIPS, LEAST_STRIP_ROWS = 8, 2
SMALL_OPERAND = 1 << 18  # elements that one launch reduces down the columns as soon as two would
BLOCK_ELEMENTS = 1 << 14  # that a block takes no longer to reduce than a second launch would
MOST_BLOCKS = 1024


def place_reduction(placer: Placer, node: Node, operands: list[View]) -> list[View] | None:
    """For `lay_out`. The first stage of a reduction down the columns can join the kernel that makes its terms.

    bias_gradient = sum(dy, rows)   ->   partial = partial_reduction(dy, strips of rows)
                                         bias_gradient = sum(partial, strips)
    """
    op = node.op
    if not isinstance(op, Reduction) or not operands[0].layout.size:
        return None
    view, along, result = reduction_loops(operands[0].layout, op.axes)
    if not along:
        return None
    source = _reduce(placer, op, View(operands[0].source, view), along, result.size)
    kept = [axis for axis in range(len(result.shape)) if op.keep or axis not in op.axes]
    return [View(source, result.permute(kept))]


def _reduce(placer: Placer, op: Reduction, x: View, along: Ints, results: int) -> Value:
    view, wide = x.layout, widened(x.dtype)
    if along[-1] == len(along) - 1 and results > 1 and view.size > SMALL_OPERAND:
        strips = 2 * STRIPS if results <= NARROW_ROW else least(STRIPS, MOST_PARTIALS // results)
        if strips >= LEAST_STRIPS and view.size >= LEAST_STRIP_ROWS * strips * results:
            partial = placer.physical(Loop(PartialReduction(op.function), wide, (view,), along, strips), [x.source])
            return placer.physical(Loop(op, x.dtype, (Layout.dense((strips, results)),), (0,)), [partial])
    blocks = results if along[-1] == len(view.shape) - 1 else -(-results // SECTOR)
    parts = 1
    if blocks < ENOUGH_BLOCKS and view.size > 2 * blocks * BLOCK_ELEMENTS:
        limit = least(MOST_BLOCKS // blocks, 2 * view.size // blocks // BLOCK_ELEMENTS)
        extents = tuple([view.shape[axis] for axis in along])
        parts = leading_parts(extents[:1], least(limit, math.prod(extents) // 4))
    return placer.reduced_in_parts(op, x, along, parts, wide, x.dtype)
