"""Turns contractions into matrix products, and gives routines their operands as they need them."""

import math
from collections.abc import Sequence

from anfold._core.backends.cuda import blas
from anfold._core.backends.cuda.builder import VECTOR_BYTES
from anfold._core.backends.cuda.ops import Affine, MatrixProduct
from anfold._core.ir.dtypes import HALVES, DType
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Node
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.lowered.physical import Assemble, Loop, Looped, Opaque
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.arithmetic import Add, Copy
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.control import Cond
from anfold._core.passes.layout.placement import Placer, View, over_domain
from anfold._core.support.settings import GpuFlags
from anfold._core.support.sizes import exact_dict

# cuBLASLt's fastest half-precision kernels want each extent along which a matrix is contiguous to fill whole vectors.
# The others take five times as long. Long extents are padded further, so that rows start on cache lines.
EXTENT_STEP, LONG_STEP, LONG_EXTENT = 8, 64, 1024
FLOPS_PER_COPY = 250  # that must be sped up to pay for copying one element
FLOPS_PER_LAUNCH = 1 << 29


class RoutinePlacer:
    """For `lay_out`."""

    def __init__(self, flags: GpuFlags) -> None:
        self._tf32 = flags.product_tf32
        self._copies: dict[tuple[View, Ints], View] = exact_dict()  # by their shape, which padding may have grown

    def __call__(self, placer: Placer, node: Node, operands: list[View]) -> list[View] | None:
        op = node.op
        if isinstance(op, Contract | Affine):
            if not all(value.type.size for value in (*node.inputs, node.output)):
                return [placer.filled(node.output.dtype, known(node.output.shape), 0)]
            return [self._contraction(placer, op if isinstance(op, Contract) else Contract(0, 1), operands, node)]
        if isinstance(op, Routine | Cond | Looped):
            types = tuple(value.type for value in node.outputs)
            return _opaque(placer, op, [self._ready(placer, x) for x in operands], types)
        return None

    def _contraction(self, placer: Placer, op: Contract, operands: list[View], node: Node) -> View:
        left, right, *bias = operands
        batch = math.prod(left.layout.shape[: op.batch])
        depth = math.prod(right.layout.shape[op.batch : op.batch + op.depth])
        rows, columns = (x.layout.size // batch // depth for x in (left, right))
        left = self._matrices(placer, left, (batch, rows, depth))
        right = self._matrices(placer, right, (batch, depth, columns))
        if extents := _padded_extents(left, right):
            left, right = self._padded(placer, left, extents[:2]), self._padded(placer, right, extents[1:])
            bias = [self._padded(placer, _as_row(x), (1, extents[2])) for x in bias]
        product = self._product(placer, left, right, bias, node.output.dtype)
        layout = product.layout.slice(1, 0, rows).slice(2, 0, columns).reshape(known(node.output.shape))
        assert layout is not None, "the result's axes only split those of the matrices"
        return View(product.source, layout)

    def _product(self, placer: Placer, left: View, right: View, bias: list[View], dtype: DType) -> View:
        """The library adds a bias before it rounds, if it can, and else the next kernel does."""
        shape, matrices = (*left.layout.shape[:2], right.layout.shape[2]), (left.dtype, left.layout, right.layout)
        types, flops = (TensorType(dtype, shape),), 2 * left.layout.size * shape[2]
        if bias and (call := blas.planned(blas.plan_product, *matrices, self._tf32, True)) is not None:
            operands = [left, right, self._ready(placer, bias[0])]
            return _opaque(placer, MatrixProduct(types, call, flops), operands, types)[0]
        call = blas.planned(blas.plan_product, *matrices, self._tf32, False, dtype is not left.dtype)
        (product,) = _opaque(placer, MatrixProduct(types, call, flops), [left, right], types)
        return placer.pointwise(Add(), dtype, shape, [product, *bias]) if bias else product

    def _ready(self, placer: Placer, x: View) -> View:
        aligned = x.layout.offset * x.dtype.itemsize % VECTOR_BYTES == 0
        return x if aligned and x.layout.is_row_major() and not x.is_generated else self._stored(placer, x)

    def _stored(self, placer: Placer, x: View) -> View:
        if (key := (x, x.layout.shape)) not in self._copies:
            self._copies[key] = placer.stored(x)
        return self._copies[key]

    def _matrices(self, placer: Placer, x: View, shape: Ints) -> View:
        layout = None if x.is_generated else x.layout.reshape(shape)
        if layout is None or not blas.is_matrix(layout):
            return View(self._stored(placer, x).source, Layout.dense(shape))
        return View(x.source, layout)

    def _padded(self, placer: Placer, x: View, extents: Ints) -> View:
        """One matrix, with zeros after it up to `extents`. The kernel that computes it can store it there at once."""
        _, rows, columns = x.layout.shape
        if (rows, columns) == extents:
            return x
        if _is_transposed(x):  # one copy then serves a product and its gradients
            return _turned(self._padded(placer, _turned(x), extents[::-1]))
        whole, x = Layout.dense((1, *extents)), View(x.source, x.layout.replace_axis(0, [(1, 0)]))
        if (key := (x, whole.shape)) not in self._copies:
            top, below = whole.slice(1, 0, rows), whole.slice(1, rows, extents[0] - rows)
            margins = [place for place in (top.slice(2, columns, extents[1] - columns), below) if place.size]
            pieces = [(x, top.slice(2, 0, columns)), *[(placer.filled(x.dtype, m.shape, 0), m) for m in margins]]
            loops = [over_domain([piece.layout, place], range(3)) for piece, place in pieces]
            parts = [
                placer.physical(Loop(Copy(), x.dtype, (view,)), [piece.source])
                for (piece, _), (view, _) in zip(pieces, loops)
            ]
            self._copies[key] = View(placer.physical(Assemble(tuple([place for _, place in loops])), parts), whole)
        return self._copies[key]


def _padded_extents(left: View, right: View) -> Ints | None:
    """The rows, depth and columns to which a product should be padded, if that pays."""
    (batch, rows, depth), columns = left.layout.shape, right.layout.shape[2]
    if left.dtype not in HALVES or batch != 1:
        return None
    contiguous = (_is_transposed(left), not _is_transposed(left) or _is_transposed(right), True)
    grows = [along and extent % EXTENT_STEP != 0 for extent, along in zip((rows, depth, columns), contiguous)]
    copied = sum(x.layout.size for x, axes in ((left, grows[:2]), (right, grows[1:])) if any(axes))
    if not any(grows) or 2 * rows * depth * columns < FLOPS_PER_LAUNCH + FLOPS_PER_COPY * copied:
        return None
    return tuple(
        n + -n % (LONG_STEP if n >= LONG_EXTENT else EXTENT_STEP) if grow else n
        for n, grow in zip((rows, depth, columns), grows)
    )


def _is_transposed(x: View) -> bool:
    return x.layout.strides[2] != 1 and x.layout.shape[2] != 1


def _turned(x: View) -> View:
    return View(x.source, x.layout.permute((0, 2, 1)))


def _as_row(x: View) -> View:
    return View(x.source, x.layout.broadcast((1, 1, *x.layout.shape)))


def _opaque(placer: Placer, op: Op, operands: Sequence[View], types: Types) -> list[View]:
    results = placer.emit(Opaque(op, tuple(x.layout for x in operands), types), [x.source for x in operands])
    return [View(result, Layout.dense(known(type.shape))) for result, type in zip(results, types)]  # type: ignore[arg-type]
