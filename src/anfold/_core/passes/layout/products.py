"""Chooses how a contraction is computed."""

import math

from anfold._core.ir.dtypes import float32, widened
from anfold._core.ir.extents import leading_parts
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ops.lowered.physical import Product, RoundedContract
from anfold._core.ops.primitives.arithmetic import Mul
from anfold._core.ops.primitives.contraction import Contract, WideContract
from anfold._core.ops.primitives.reductions import Sum
from anfold._core.passes.layout.placement import Placer, View, first_loop, over_domain, reach
from anfold._core.support.recipes import least, one_step

# A deep product with a small result is cut along its depth, so that each thread reads a part of the operands.
DEEP = 8  # times the longer side of the result
LEAST_PART_DEPTH = 128
LEAST_PARTS, MOST_PARTS = 4, 64
OPERAND_SHARE = 4  # the partial results together are at most the operands' size divided by this
# The threads share a large batch by its matrices. Those that fit a cache stay whole, as attention's bands need them.
LARGE_BATCH, CACHED_DEPTH = 8, 4096


def place_contraction(placer: Placer, op: Contract, left: View, right: View, shape: Ints) -> View:
    axes = op.groups(len(left.layout.shape), len(right.layout.shape))
    rows, depth = (left.layout.permute(group).size for group in (axes.rows, axes.left_depth))
    columns, rounds = right.layout.permute(axes.columns).size, isinstance(op, RoundedContract)
    dtype = float32 if rounds else widened(left.dtype) if isinstance(op, WideContract) else left.dtype
    if depth == 0:
        return placer.filled(dtype, shape, 0)
    if not rounds:
        left, right = (placer.converted(operand, widened(dtype)) for operand in (left, right))
    if 1 in (rows, depth, columns) or not dtype.is_floating_point:
        return placer.converted(_as_loops(placer, op, left, right, shape), dtype)
    left = placer.stored(left) if left.is_generated else left
    if right.is_generated or len(right.layout.permute(axes.columns).coalesced().shape) > 1:
        right = placer.stored(right)
    batch = over_domain([x.layout.permute(axes.batch) for x in (left, right)], axes.batch)
    deep = over_domain([left.layout.permute(axes.left_depth), right.layout.permute(axes.right_depth)], range(op.depth))
    down, across = left.layout.permute(axes.rows).coalesced(), right.layout.permute(axes.columns).coalesced()
    operands = sum(least(reach(x.layout), x.source.type.size) for x in (left, right))
    limit = least(depth // LEAST_PART_DEPTH, operands // (OPERAND_SHARE * math.prod(shape)), MOST_PARTS)
    outermost = first_loop(left.layout.permute(axes.left_depth), deep[0])
    parts = _parts(outermost, limit, batch[0].size, rows, depth, columns)
    if parts >= LEAST_PARTS:
        length = deep[0].shape[0] // parts
        batch = tuple(_joined(Layout((parts,), (d.strides[0] * length,)), b) for b, d in zip(batch, deep))
        deep = over_domain([d.slice(0, 0, length) for d in deep], range(len(deep[0].shape)))
    product = Product(
        _joined(batch[0], down, deep[0])._replace(offset=left.layout.offset),
        _joined(batch[1], deep[1], across)._replace(offset=right.layout.offset),
        len(batch[0].shape),
        len(deep[0].shape),
        rounds,
    )
    result = placer.physical(product, [left.source, right.source])
    if parts >= LEAST_PARTS:
        partials = View(result, Layout.dense((parts, math.prod(shape))))
        result = placer.reduced(Sum((0,), True), partials, (0,), result.dtype).source
    return placer.converted(View(result, Layout.dense(shape)), dtype)


@one_step
def _parts(outermost: Ints, limit: int, batch: int, rows: int, depth: int, columns: int) -> int:
    if batch >= LARGE_BATCH and depth <= CACHED_DEPTH:
        return 1
    return leading_parts(outermost, limit) if depth >= DEEP * max(rows, columns) else 1


def _joined(*groups: Layout) -> Layout:
    return Layout(sum((group.shape for group in groups), ()), sum((group.strides for group in groups), ()))


def _as_loops(placer: Placer, op: Contract, left: View, right: View, shape: Ints) -> View:
    """A product and a sum, for contractions in which no operand is read twice, and for integers."""
    a, b = left.layout, right.layout
    axes = op.groups(len(a.shape), len(b.shape))
    a = Layout(a.shape + (1,) * len(axes.columns), a.strides + (0,) * len(axes.columns), a.offset)
    shape_b, strides_b = (
        each[: op.batch] + (fill,) * len(axes.rows) + each[op.batch :] for each, fill in zip(b[:2], (1, 0))
    )
    b = Layout(shape_b, strides_b, b.offset)
    domain = tuple(map(max, a.shape, b.shape))
    terms = placer.pointwise(Mul(), left.dtype, domain, [View(left.source, a), View(right.source, b)])
    total = placer.reduced(Sum(tuple(axes.left_depth), True), terms, tuple(axes.left_depth), left.dtype)
    return View(total.source, total.layout.permute([a for a in range(len(domain)) if a not in axes.left_depth]))
