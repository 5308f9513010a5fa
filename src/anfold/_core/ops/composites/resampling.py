"""Padding, averaging and interpolation: ops that change a tensor's spatial extents."""

import math
from collections.abc import Sequence

from anfold._core.ir.dtypes import int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Extent, Shape, known
from anfold._core.ir.layout import Ints
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.convolution import Sliding, SumPool
from anfold._core.ops.primitives.indexing import Gather
from anfold._core.ops.primitives.movement import pad


def _inside(index: Term, extent: Extent) -> Term:
    return index.call("maximum", 0).call("minimum", extent - 1)


class Pad(Composite):
    """`pad(x, fill)`. The sizes are an amount before and one after each of `axes`; negative ones cut."""

    axes: Ints

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        shape = list(inputs[0].shape)
        for axis, before, after in zip(self.axes, sizes[::2], sizes[1::2]):
            shape[axis] = shape[axis] + before + after
        return (TensorType(inputs[0].dtype, tuple(shape)),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        amounts = dict(zip(self.axes, zip(known(sizes[::2]), known(sizes[1::2]))))
        return [pad(inputs[0], amounts, inputs[1])]

    def backward(self, use: Use) -> Gradients:
        return use.emit(self, use.dout, use.dout.lift(0), sizes=tuple(0 - size for size in use.sizes)), None


class Extend(Composite):
    """Like `Pad`, with elements of the operand: by "reflect", "replicate" or "circular", at most once around."""

    axes: Ints
    mode: str
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        (x,) = inputs
        for axis, before, after in zip(self.axes, sizes[::2], sizes[1::2]):
            extent = x.shape[axis]
            place = emit.iota(extent + before + after) - before
            if self.mode == "reflect":
                place = place.lift(extent - 1) - (place.call("abs") - (extent - 1)).call("abs")
            elif self.mode == "circular":
                place = (place < 0).select(place + extent, (place >= extent).select(place - extent, place))
            x = emit(Gather(axis, False), x, _inside(place, extent))
        return [x]


class AveragePool(Composite):
    """Divides each window's sum by `divisor`, or if that is zero by how much of it is input or `counted` padding."""

    window: Ints
    sliding: Sliding
    counted: Ints
    divisor: int
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0].widen()
        total = emit(SumPool(self.window, self.sliding), x)
        if self.divisor or self.sliding.padding == tuple(zip(self.counted, self.counted)):
            return [(total / (self.divisor or math.prod(self.window))).cast(inputs[0].dtype)]
        count = emit.constant(1, int64)
        for axis, (length, counted, stride, (before, _), _) in enumerate(
            zip(self.window, self.counted, *self.sliding), 2
        ):
            start = emit.iota(total.shape[axis], x.rank - 1 - axis) * stride - before
            count = count * (
                (start + length).call("minimum", x.shape[axis] + counted) - start.call("maximum", -counted)
            )
        return [(total / count.cast(x.dtype)).cast(inputs[0].dtype)]


class AdaptiveAverage(Composite):
    """Averages equal ranges, rounded outwards, of each of the last axes.

    The sizes are a pair for each of those axes: its new extent, and the most elements that a range has.
    """

    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, count = inputs[0].widen(), emit.constant(1, int64)
        for axis, (size, length) in enumerate(zip(sizes[::2], sizes[1::2]), x.rank - len(sizes) // 2):
            extent, ones = x.shape[axis], [1] * (x.rank - 1 - axis)
            start = emit.iota(size, 1) * extent
            first, last = start.call("quotient", size), (start + (extent - 1)).call("quotient", size)
            place = first + emit.iota(length)
            picked = emit(Gather(axis, False), x, _inside(place, extent))
            x = (place <= last).reshape((size, length, *ones)).select(picked, 0).sum([axis + 1])
            count = count * (last - first + 1).reshape((size, *ones))
        return [(x / count.cast(x.dtype)).cast(inputs[0].dtype)]


class Interpolate(Composite):
    """`(x, step, offset, step, offset...)` with a pair for each spatial axis, whose new extents are the sizes.

    Place i of the result is read at `(i + offset) * step`, in coordinates that put element j at `j + offset`.
    `taps` is 1 for the element at or before that point, 2 for linear and 4 for cubic interpolation.
    """

    taps: int

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x = inputs[0] if self.taps == 1 else inputs[0].widen()
        for axis, (extent, step, offset) in enumerate(zip(sizes, inputs[1::2], inputs[2::2]), 2):
            point = (emit.iota(extent).cast(step.dtype) + offset) * step
            if self.taps == 1:
                x = emit(Gather(axis, False), x, _inside(point.cast(int64), x.shape[axis]))
            else:
                x = self._blend(x, axis, point - offset)
        return [x.cast(inputs[0].dtype)]

    def _blend(self, x: Term, axis: int, point: Term) -> Term:
        point = point.call("maximum", 0) if self.taps == 2 else point
        whole, parts = point.call("floor"), []
        for tap in range(1 - self.taps // 2, 1 + self.taps // 2):
            distance = (point - whole - tap).call("abs").reshape((*point.shape, *[1] * (x.rank - 1 - axis)))
            weight = 1 - distance if self.taps == 2 else _cubic(distance, -0.75)
            parts.append(x.emit(Gather(axis, False), x, _inside(whole.cast(int64) + tap, x.shape[axis])) * weight)
        return sum(parts[1:], parts[0])


class Antialias(Composite):
    """`(x, step)`: linear or cubic interpolation along `axis` with a filter that widens when `step` exceeds one.

    The sizes are the new extent and the most elements that the filter covers.
    """

    axis: int
    cubic: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, step, extent = inputs[0].widen(), inputs[1], inputs[0].shape[self.axis]
        width, radius = step.call("maximum", 1), 2 if self.cubic else 1
        centre = (emit.iota(sizes[0], 1).cast(x.dtype) + 0.5) * step
        place = (centre - width * radius + 0.5).cast(int64).call("maximum", 0) + emit.iota(sizes[1])
        distance = ((place.cast(x.dtype) - centre + 0.5) / width).call("abs")
        weight = ((distance < radius) & (place < extent)).select(
            _cubic(distance, -0.5) if self.cubic else 1 - distance, 0
        )
        weight = (weight / weight.sum([1], keep=True)).reshape((*sizes, *[1] * (x.rank - 1 - self.axis)))
        picked = emit(Gather(self.axis, False), x, _inside(place, extent))
        return [(picked * weight).sum([self.axis + 1]).cast(inputs[0].dtype)]


def _cubic(distance: Term, slope: float) -> Term:
    """Keys' interpolation kernel, which has `slope` at a distance of one."""
    near = (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
    return (distance <= 1).select(near, (((distance - 5) * distance + 8) * distance - 4) * slope)
