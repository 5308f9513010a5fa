"""Gives the copies that change a tensor's order in memory a kernel of their own."""

from collections.abc import Sequence

from anfold._core.backends.cpu.ops import Transposition
from anfold._core.backends.cpu.target import SHUFFLE_BYTES, host
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.passes.layout.placement import Placer, View, over_domain, packed, reach

LEAST_ELEMENTS = 16_384  # a loop gathers fewer in about the time that one more launch takes


class TransposingPlacer(Placer):
    """For `lay_out`: transposes a large operand first if a loop would read it across its order in memory.

    p = loop(sub, p, g transposed)   ->   t = transposition(g)
                                          p = loop(sub, p, t)

    A loop reads such an operand one element at a time, each from another cache line. The gradient of a convolution's
    filters meets its parameter like that, since their axes lie in opposite orders.
    """

    def pointwise(self, op: Op, dtype: DType, shape: Ints, operands: Sequence[View], sizes: Ints = ()) -> View:
        if len(operands) > 1 and len(shape) > 1:
            order = max([x.layout.broadcast(shape) for x in operands], key=reach).order()
            operands = [(x.layout.shape == shape and self._transposed(x, order)) or x for x in operands]
        return super().pointwise(op, dtype, shape, operands, sizes)

    def stored(self, x: View, order: Sequence[int] | None = None) -> View:
        return self._transposed(x, range(len(x.layout.shape)) if order is None else order) or super().stored(x, order)

    def _transposed(self, x: View, order: Sequence[int]) -> View | None:
        """A copy of `x` with its axes in `order`, if that is work for the transposing kernel."""
        if 1 not in x.layout.strides or x.layout.order() == tuple(order) or x.layout.size < LEAST_ELEMENTS:
            return None
        (view,) = over_domain([x.layout], order)
        if x.is_generated or not _fills_tiles(view, x.dtype):
            return None
        return View(self.physical(Transposition(view), [x.source]), packed(x.layout.shape, order))


def _fills_tiles(view: Layout, dtype: DType) -> bool:
    """Whether `view` repeats nothing, and has enough rows and columns for the kernel's shuffles."""
    if dtype.itemsize == 1 or 0 in view.strides or 1 not in view.strides[:-1] or abs(view.strides[-1]) == 1:
        return False
    axis = view.strides.index(1)
    columns = view.permute(range(axis + 1, len(view.shape))).size
    return view.shape[axis] * dtype.itemsize >= SHUFFLE_BYTES and columns * dtype.itemsize >= host.vector_bytes
