"""Reading an image or a volume at points that a grid gives."""

import functools
import operator
from collections.abc import Sequence

from anfold._core.ir.dtypes import int64
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, known, product
from anfold._core.ops.composite import Composite
from anfold._core.ops.composites.resampling import _cubic
from anfold._core.ops.primitives.indexing import Gather


class GridSample(Composite):
    """`(x, grid)`, of [batch, channels, space...] and [batch, points..., coordinates from the last axis to the first].

    Each point reads `taps` elements along each axis: 1 for the nearest, 2 for linear and 4 for cubic interpolation.
    The taps are axes of one gather, which takes all channels of an element at once, so the gradient is one scatter.
    """

    taps: int
    padding: str  # "zeros", "border" or "reflection"
    align_corners: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, grid = (term.widen() for term in inputs)
        (batch, channels, *space), points = known(x.shape), grid.shape[1:-1]
        rank, count = len(space), product(points)
        grid = grid.reshape((batch, count, *[1] * (rank - 1), rank))
        row, weights, insides = emit.iota(batch, rank + 1), [], []
        for axis, extent in enumerate(space):
            point = self._in_elements(grid.slice(rank + 1, rank - 1 - axis, 1), extent)
            place, weight = self._taps(point, extent, rank - 1 - axis)
            row = row * extent + place.cast(int64).call("maximum", 0).call("minimum", extent - 1)
            weights.append(weight)
            insides.append((place >= 0) & (place < extent))
        table = x.permute((0, *range(2, x.rank), 1)).reshape((batch * product(space), channels))
        inside = functools.reduce(operator.and_, insides).unsqueeze(rank + 2)
        picked = inside.select(emit(Gather(0, False), table, row), 0)
        total = (picked * functools.reduce(operator.mul, weights).unsqueeze(rank + 2)).sum(range(2, rank + 2))
        return [total.permute((0, 2, 1)).reshape((batch, channels, *points)).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        dx, dgrid = super().backward(use)
        return dx, use.emit.full(use.inputs[1].type, 0) if self.taps == 1 else dgrid

    def _in_elements(self, coordinate: Term, extent: int) -> Term:
        """From -1 and 1, which are the centres of the outermost elements or else their outer edges."""
        return (coordinate + 1) * ((extent - 1) / 2) if self.align_corners else (coordinate + 1) * (extent / 2) - 0.5

    def _padded(self, point: Term, extent: int) -> Term:
        """The point that padding repeats at `point`. It stands still from the border outwards, and NaN goes to 0."""
        if self.padding == "zeros":
            return point
        start, span = (0, extent - 1) if self.align_corners else (-0.5, extent)
        if self.padding == "reflection" and span:
            folded = (point < start).select(start - point, point - start).call("fmod", 2 * span)
            point = (folded < span).select(folded, 2 * span - folded) + start
        return (point > 0).select((point < extent - 1).select(point, extent - 1), 0)

    def _taps(self, point: Term, extent: int, axes_after: int) -> tuple[Term, Term]:
        """The places that a point reads along one axis, and their weights."""
        if self.taps == 1:
            return self._padded(point, extent).call("round"), point.lift(1).broadcast(point.shape)
        point = self._padded(point, extent) if self.taps == 2 else point
        tap = (point.emit.iota(self.taps, axes_after) + (1 - self.taps // 2)).cast(point.dtype)
        whole = point.call("floor")
        distance = (tap > 0).select(tap - (point - whole), (point - whole) - tap)  # `abs` has no slope at a whole point
        if self.taps == 2:
            return whole + tap, 1 - distance
        return self._padded(whole + tap, extent), _cubic(distance, -0.75)
