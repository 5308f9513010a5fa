"""Lowers a product with rounded operands to its two launches: one packs the right operand, and one multiplies."""

import math
from collections.abc import Sequence

from anfold._core.backends.cpu.kernels import SQUARE, TileMultiply, TilePack
from anfold._core.backends.cpu.ops import Product
from anfold._core.ir.dtypes import bfloat16
from anfold._core.ir.layout import Ints, Layout
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin
from anfold._core.passes.layout.placement import packed

PRODUCTS_PER_CYCLE = 128  # a quarter of the unit's peak, which allows for packing the left operand
PACKED_PER_CYCLE = 4


def pack_tiles(op: Product, right: Allocation, origin: Origin) -> tuple[Allocation, Launch]:
    """The packed operand, which has each distinct matrix of the batch once, and the launch that writes it."""
    batch = [axis for axis in range(op.batch) if op.right.strides[axis]]
    source = op.right.permute([*batch, *range(op.batch, len(op.right.shape))])
    written = _whole_matrices(op, source.shape[: len(batch)], range(len(batch)), len(source.shape))
    tiles = Allocation(bfloat16, written.size)
    operands = [Operand(right, source), Operand(tiles, written, writes=True)]
    kernel = TilePack(right.dtype, _reads_along_depth(source.strides[-2], source.strides[-1]))
    cost = written.size // PACKED_PER_CYCLE
    return tiles, Launch(kernel, source.shape, operands, origin, cost, len(batch), True, (len(batch), op.depth))


def multiply_tiles(op: Product, left: Allocation, right: Allocation, out: Allocation, origin: Origin) -> Launch:
    """`right` is what `pack_tiles` wrote."""
    parallel, columns = len(op.left.shape) - op.depth, op.right.shape[-1]
    depth = op.left.permute(range(parallel, len(op.left.shape))).coalesced()
    rows = op.left.replace_axes(range(parallel, len(op.left.shape)), zip(depth.shape, depth.strides))
    shape, batch = (*rows.shape, columns), [axis for axis in range(op.batch) if op.right.strides[axis]]
    operands = [
        Operand(left, rows),
        Operand(right, _whole_matrices(op, shape[:parallel], batch, len(shape))),
        Operand(out, packed(shape, [*range(parallel), len(rows.shape)]), writes=True),
    ]
    kernel = TileMultiply(left.dtype, _reads_along_depth(rows.strides[-1], rows.strides[parallel - 1]))
    cost = rows.size * _padded(columns) // PRODUCTS_PER_CYCLE
    details = (op.batch, parallel - op.batch, len(depth.shape))
    return Launch(kernel, shape, operands, origin, cost, parallel, True, details)


def _whole_matrices(op: Product, leading: Ints, batch_axes: Sequence[int], rank: int) -> Layout:
    """The packed operand for a launch of `rank` axes, the first of them `leading`. Its last axis is a whole matrix."""
    depth = math.prod(op.right.shape[op.batch : -1])
    shape = (*leading, *[1] * (rank - len(leading) - 1), _padded(depth) * _padded(op.right.shape[-1]))
    return packed(shape, [*batch_axes, rank - 1])


def _padded(extent: int) -> int:
    return -(-extent // SQUARE) * SQUARE


def _reads_along_depth(depth_stride: int, line_stride: int) -> bool:
    return depth_stride == 1 or line_stride != 1
