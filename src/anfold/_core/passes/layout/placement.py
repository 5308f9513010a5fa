"""Emits physical ops on strided views, choosing the order in which each result lies in memory."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import DType, Number, encode, widened
from anfold._core.ir.extents import leading_parts
from anfold._core.ir.graph import GraphEmitter, Value
from anfold._core.ir.layout import Ints, Layout, coalesce
from anfold._core.ir.op import Op
from anfold._core.ir.types import Types
from anfold._core.ops.lowered.physical import Loop, Physical
from anfold._core.ops.primitives.arithmetic import Add, Cast, Copy, Mul
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.reductions import Reduction, Sum
from anfold._core.ops.primitives.sources import Constant, is_generated
from anfold._core.support.sizes import least

# A reduction along its outermost axis is cut into parts that threads can share and caches can hold.
PART_ELEMENTS = 4096
LEAST_PART_ROWS = 32  # keeps the partial results small beside the operand
MOST_PARTS = 1024
ROUND = 8  # an extent that is no multiple of this may have no divisor that makes good parts


class View(NamedTuple):
    """A tensor of the original graph: the elements at `layout` in the flat value `source`."""

    source: Value
    layout: Layout

    @property
    def dtype(self) -> DType:
        return self.source.dtype

    @property
    def is_generated(self) -> bool:
        return is_generated(self.source)

    @property
    def is_whole(self) -> bool:
        """Whether this is all of a value in memory, in some order."""
        layout = self.layout
        return (
            not self.is_generated and not layout.offset and layout.size == self.source.type.size and layout.is_dense()
        )


def reach(layout: Layout) -> int:
    """How many elements `layout` visits, not counting those that it repeats by broadcasting."""
    return math.prod([extent for extent, stride in zip(layout.shape, layout.strides) if stride])


def over_domain(layouts: Sequence[Layout], order: Sequence[int]) -> tuple[Layout, ...]:
    """Layouts of one shape, walked in `order` with as few loops as they allow."""
    shape = layouts[0].shape
    domain, strides = coalesce([shape[a] for a in order], [[each.strides[a] for a in order] for each in layouts])
    return tuple([Layout(domain, steps, layout.offset) for layout, steps in zip(layouts, strides)])


def first_loop(layout: Layout, coalesced: Layout) -> Ints:
    """The extents of the axes of `layout` that were joined into the first of `coalesced`."""
    sizes = itertools.accumulate(layout.shape, operator.mul)
    return tuple(extent for extent, size in zip(layout.shape, sizes) if size <= coalesced.shape[0])


def evened(extent: int, parts: int) -> int | None:
    """How much of an awkward extent makes `parts` equal parts. None if a divisor will do, or the parts would be short.

    The few rows that are left over are taken on their own. There are always at least two, so that one plan serves all
    awkward extents: the number of nodes in a sampled graph would otherwise need a plan for each pattern of divisors.
    """
    if parts < 2 or extent % ROUND == 0 or extent < parts * LEAST_PART_ROWS:
        return None
    return (extent - 2) // parts * parts


def packed(shape: Ints, order: Sequence[int]) -> Layout:
    """Dense along the axes in `order`, and repeating along any others."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return Layout(shape, tuple(strides))


def reduction_loops(layout: Layout, axes: Ints) -> tuple[Layout, Ints, Layout]:
    """The loops that walk `layout` in the order of memory, those that reduce `axes`, and the result's layout."""
    shape, order = layout.shape, layout.order()
    result = packed(tuple(1 if a in axes else n for a, n in enumerate(shape)), [a for a in order if a not in axes])
    view, spread = over_domain([layout, Layout(shape, result.strides)], order)
    return view, tuple(axis for axis, stride in enumerate(spread.strides) if not stride), result


@functools.lru_cache(maxsize=4096)
def _pointwise(op: Op, dtype: DType, shape: Ints, layouts: tuple[Layout, ...]) -> tuple[Loop, Types, Layout]:
    """The result follows its largest operand, and repeats along any axis along which all operands do."""
    spread = [layout.broadcast(shape) for layout in layouts]
    order = [axis for axis in max(spread, key=reach).order() if any(each.strides[axis] for each in spread)]
    loop = Loop(op, dtype, over_domain(spread, order))
    return loop, loop.infer((), ()), packed(shape, order)


class Placer(GraphEmitter):
    def physical(self, op: Physical, sources: Sequence[Value], sizes: Ints = ()) -> Value:
        return self.add(op, sources, sizes, op.infer(tuple([source.type for source in sources]), sizes))[0]

    def filled(self, dtype: DType, shape: Ints, number: Number) -> View:
        op = Constant(dtype, encode(number, dtype))
        return View(self.add(op, (), (), op.infer((), ()))[0], packed(shape, ()))

    def pointwise(self, op: Op, dtype: DType, shape: Ints, operands: Sequence[View], sizes: Ints = ()) -> View:
        sources, layouts = zip(*operands)
        loop, types, result = _pointwise(op, dtype, shape, layouts)
        return View(self.add(loop, sources, sizes, types)[0], result)

    def converted(self, x: View, dtype: DType) -> View:
        return x if x.dtype is dtype else self.pointwise(Cast(dtype), dtype, x.layout.shape, [x])

    def added(self, first: Value, second: Value) -> Value:
        """Of two values whose elements lie alike."""
        flat = Layout.dense((first.type.size,))
        return self.pointwise(Add(), first.dtype, flat.shape, [View(first, flat), View(second, flat)]).source

    def stored(self, x: View, order: Sequence[int] | None = None) -> View:
        """A copy of `x` in memory of its own, row-major or with its axes in `order`."""
        order = range(len(x.layout.shape)) if order is None else order
        copy = self.physical(Loop(Copy(), x.dtype, over_domain([x.layout], order)), [x.source])
        return View(copy, packed(x.layout.shape, order))

    def row_major(self, x: View) -> View:
        return x if x.layout.is_row_major() and not x.is_generated else self.stored(x)

    def reduced(self, op: Reduction, x: View, axes: Ints, wide: DType) -> View:
        """`x` reduced along `axes`, which stay with extent one. Partial results are kept as `wide`."""
        view, along, result = reduction_loops(x.layout, axes)
        if not along:
            return View(x.source, x.layout)
        limit = least(view.size // PART_ELEMENTS, view.size // result.size // LEAST_PART_ROWS, MOST_PARTS)
        if along[0] == 0 and type(op) is Sum and (even := evened(view.shape[0], limit)):
            most, others = (View(x.source, view.slice(0, *rows)) for rows in ((0, even), (even, view.shape[0] - even)))
            totals = [
                self.reduced_in_parts(op, *each, wide, wide) for each in ((most, along, limit), (others, along, 1))
            ]
            return self.converted(View(self.added(*totals), result), x.dtype)
        parts = leading_parts(first_loop(x.layout.permute(x.layout.order()), view), limit) if along[0] == 0 else 1
        return View(self.reduced_in_parts(op, View(x.source, view), along, parts, wide, x.dtype), result)

    def reduced_in_parts(self, op: Reduction, x: View, along: Ints, parts: int, wide: DType, dtype: DType) -> Value:
        """One loop over `x`, or else one for `parts` equal parts of the first of `along`, and one over those parts."""
        view, first = x.layout, along[0]
        if parts == 1:
            return self.physical(Loop(op, dtype, (view,), along), [x.source])
        rows, stride = view.shape[first] // parts, view.strides[first]
        cut = view.replace_axis(first, [(parts, rows * stride), (rows, stride)] if rows > 1 else [(parts, stride)])
        along = tuple(axis + 1 for axis in along) if rows > 1 else along[1:]
        assert along, "each part has several rows"
        partial = self.physical(Loop(op, wide, (cut,), along), [x.source])
        after = partial.type.size // math.prod(view.shape[:first]) // parts
        each = Layout.dense((*view.shape[:first], parts, *[after] * (after > 1)))
        return self.physical(Loop(op, dtype, (each,), (first,)), [partial])

    def contracted(self, op: Contract, dtype: DType, shape: Ints, left: View, right: View) -> View:
        """A contraction as a multiplication and a sum. A backend that has kernels for products places those itself."""
        axes, wide = op.groups(len(left.layout.shape), len(right.layout.shape)), widened(dtype)
        if left.layout.permute(axes.left_depth).size == 0:
            return self.filled(dtype, shape, 0)
        left, right = (self.converted(operand, wide) for operand in (left, right))
        a, b, depth = left.layout, right.layout, tuple(axes.left_depth)
        a = Layout(a.shape + (1,) * len(axes.columns), a.strides + (0,) * len(axes.columns), a.offset)
        shape_b, strides_b = (
            each[: op.batch] + (fill,) * len(axes.rows) + each[op.batch :] for each, fill in zip(b[:2], (1, 0))
        )
        b = Layout(shape_b, strides_b, b.offset)
        domain = tuple(map(max, a.shape, b.shape))
        terms = self.pointwise(Mul(), wide, domain, [View(left.source, a), View(right.source, b)])
        source, layout = self.reduced(Sum(depth, True), terms, depth, wide)
        return self.converted(View(source, layout.permute([n for n in range(len(domain)) if n not in depth])), dtype)
