"""Turns contractions into matrix products."""

import math

from anfold._core.backends.cpu.ops import Product, RoundedContract
from anfold._core.ir.dtypes import DType, widened
from anfold._core.ir.extents import leading_parts
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.reductions import Sum
from anfold._core.passes.layout.placement import Placer, View, evened, first_loop, over_domain, reach
from anfold._core.support.sizes import least, most

# A deep product with a small result is cut along its depth, so that each thread reads a part of the operands.
DEEP = 8  # times the longer side of the result
LEAST_PART_DEPTH = 128
LEAST_PARTS, MOST_PARTS = 4, 64
OPERAND_SHARE = 4  # the partial results together are at most the operands' size divided by this
# The threads share a large batch by its matrices. Those that fit a cache stay whole, as attention's bands need them.
LARGE_BATCH, CACHED_DEPTH = 8, 4096


class ProductPlacer(Placer):
    """For `lay_out`: leaves to loops only the contractions of integers, and those that read no element twice."""

    def contracted(self, op: Contract, dtype: DType, shape: Ints, left: View, right: View) -> View:
        axes = op.groups(len(left.layout.shape), len(right.layout.shape))
        rows, depth = (left.layout.permute(group).size for group in (axes.rows, axes.left_depth))
        columns, rounds = right.layout.permute(axes.columns).size, isinstance(op, RoundedContract)
        if depth == 0 or 1 in (rows, depth, columns) or not dtype.is_floating_point:
            return super().contracted(op, dtype, shape, left, right)
        if not rounds:
            left, right = (self.converted(operand, widened(dtype)) for operand in (left, right))
        left = self.stored(left) if left.is_generated else left
        if right.is_generated or len(right.layout.permute(axes.columns).coalesced().shape) > 1:
            right = self.stored(right)
        batch = over_domain([x.layout.permute(axes.batch) for x in (left, right)], axes.batch)
        deep = over_domain(
            [left.layout.permute(axes.left_depth), right.layout.permute(axes.right_depth)], range(op.depth)
        )
        down, across = left.layout.permute(axes.rows).coalesced(), right.layout.permute(axes.columns).coalesced()
        operands = sum(least(reach(x.layout), x.source.type.size) for x in (left, right))
        limit = least(depth // LEAST_PART_DEPTH, operands // (OPERAND_SHARE * math.prod(shape)), MOST_PARTS)
        is_deep = depth >= DEEP * most(rows, columns) and (batch[0].size < LARGE_BATCH or depth > CACHED_DEPTH)

        def product(first: int, count: int, parts: int) -> Value:
            """Over `count` steps of the outermost axis of depth, in equal parts."""
            outer, inner = batch, tuple([d.slice(0, first, count // parts) for d in deep])
            if parts > 1:
                outer = tuple(
                    [_joined(Layout((parts,), (d.strides[0] * d.shape[0],)), b) for b, d in zip(outer, inner)]
                )
                inner = over_domain(inner, range(len(inner[0].shape)))
            op = Product(
                _joined(outer[0], down, inner[0])._replace(offset=left.layout.offset + first * deep[0].strides[0]),
                _joined(outer[1], inner[1], across)._replace(offset=right.layout.offset + first * deep[1].strides[0]),
                len(outer[0].shape),
                len(inner[0].shape),
                rounds,
            )
            result = self.physical(op, [left.source, right.source])
            if parts == 1:
                return result
            partials = View(result, Layout.dense((parts, math.prod(shape))))
            return self.reduced(Sum((0,), True), partials, (0,), result.dtype).source

        extent = deep[0].shape[0]
        if not is_deep or limit < LEAST_PARTS:
            result = product(0, extent, 1)
        elif even := evened(extent, limit):
            result = self.added(product(0, even, limit), product(even, extent - even, 1))
        else:
            parts = leading_parts(first_loop(left.layout.permute(axes.left_depth), deep[0]), limit)
            result = product(0, extent, parts if parts >= LEAST_PARTS else 1)
        return self.converted(View(result, Layout.dense(shape)), dtype)


def _joined(*groups: Layout) -> Layout:
    return Layout(sum((group.shape for group in groups), ()), sum((group.strides for group in groups), ()))
