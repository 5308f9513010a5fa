"""The Cholesky, QR, symmetric eigenvalue and singular value decompositions."""

import functools

import numpy as np

from anfold._core.ir.emitter import Gradients, Term, Use, Zero
from anfold._core.ir.extents import Extent, Shape, known
from anfold._core.ir.op import Arrays
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.lapack import (
    Lapack,
    Matrices,
    as_column,
    as_row,
    attempt,
    attempt_finite,
    diagonal_distance,
    info_type,
    mirrored,
)
from anfold._core.ops.primitives.solvers import left_divide, right_divide
from anfold._core.support.errors import error


def _batch_of(matrices: TensorType, *shape: Extent) -> TensorType:
    return TensorType(matrices.dtype, (*matrices.shape[:-2], *shape))


class Cholesky(Lapack):
    """The lower factor, from the lower triangle. `info` is the order of the first minor that is not positive."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[0], info_type(inputs[0])

    def compute(self, *operands: Matrices) -> Arrays:
        (a,) = operands
        factor, failed = self._attempt(a)
        info = np.zeros(failed.shape, np.int32)
        for place in map(tuple, np.argwhere(failed)):
            good, bad = 0, a.shape[-1]
            while bad - good > 1:
                order = (good + bad) // 2
                good, bad = (good, order) if self._attempt(a[place][:order, :order])[1] else (order, bad)
            info[place] = bad
        return factor, info

    def _attempt(self, a: Matrices) -> Arrays:
        """Some builds of LAPACK let NaN through, so failure is read from the diagonal."""
        (factor,), _ = attempt(np.linalg.cholesky, a)
        return factor, np.asarray(np.isnan(factor.diagonal(0, -2, -1)).any(-1))

    def backward(self, use: Use) -> Gradients:
        factor = use.out
        inner = mirrored(factor.transpose() @ use.dout, upper=False) * 0.5
        return [right_divide(left_divide(factor.transpose(), inner, upper=True), factor, upper=False)]


class Qr(Lapack):
    """Q and R. For a tall matrix, Q is square only if `complete`."""

    complete: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        rows, columns = known(inputs[0].shape[-2:])
        inner = rows if self.complete else min(rows, columns)
        return _batch_of(inputs[0], rows, inner), _batch_of(inputs[0], inner, columns)

    def compute(self, *operands: Matrices) -> Arrays:
        return np.linalg.qr(operands[0], "complete" if self.complete else "reduced")

    def backward(self, use: Use) -> Gradients:
        (a,), (q, r), (dq, dr) = use.inputs, use.outputs, (dout.real() for dout in use.douts)
        (rows, columns), last = known(a.shape[-2:]), a.rank - 1
        if self.complete and rows > columns:
            raise error(NotImplementedError, "qr", "has no derivative with mode='complete' and more rows than columns")
        if rows >= columns:
            return [_qr_gradient(q, r, dq, dr)]
        # The first columns decide Q, and the rest of R is Q's transpose times the others.
        others, dothers = (x.slice(last, rows, columns - rows) for x in (a, dr))
        first = _qr_gradient(q, r.slice(last, 0, rows), dq + others @ dothers.transpose(), dr.slice(last, 0, rows))
        return [use.emit.concat([first, q @ dothers], last)]


def _qr_gradient(q: Term, r: Term, dq: Term, dr: Term) -> Term:
    """For a square R."""
    inner = mirrored(dr @ r.transpose() - q.transpose() @ dq, upper=True)
    return right_divide(dq + q @ inner, r.transpose(), upper=False)


def _over_gaps(x: Term, gaps: Term) -> Term:
    """The antisymmetric part of `x`, doubled and divided by `gaps`, whose diagonal is zero and is left out."""
    return (x - x.transpose()) / diagonal_distance(x).eq(0).select(1, gaps)


class Eigh(Lapack):
    """From the lower triangle of a symmetric matrix: rising eigenvalues, eigenvectors if `vectors`, and `info`."""

    vectors: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        (a,) = inputs
        return _batch_of(a, a.shape[-1]), *[a] * self.vectors, info_type(a)

    def compute(self, *operands: Matrices) -> Arrays:
        found, failed = attempt_finite(np.linalg.eigh if self.vectors else np.linalg.eigvalsh, *operands)
        return *found, failed

    def backward(self, use: Use) -> Gradients:
        values, vectors, _ = use.outputs if self.vectors else use.recomputed(Eigh(True))
        left = vectors * as_row(use.dout)
        if self.vectors and not isinstance(use.douts[1], Zero):
            turning = _over_gaps(vectors.transpose() @ use.douts[1], as_row(values) - as_column(values))
            left = left + vectors @ (turning * 0.5)
        return [left @ vectors.transpose()]


class SingularValues(Lapack):
    """Falling singular values, and `info`."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        (a,) = inputs
        return _batch_of(a, min(known(a.shape[-2:]))), info_type(a)

    def compute(self, *operands: Matrices) -> Arrays:
        return _svd(operands[0], compute_uv=False)

    def backward(self, use: Use) -> Gradients:
        u, _, vh, _ = use.recomputed(Svd(False))
        return [(u * as_row(use.dout)) @ vh]


class Svd(Lapack):
    """U, the singular values, V's transpose, and `info`. The vectors that `full` adds pass no gradient on."""

    full: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        (a,), (rows, columns) = inputs, known(inputs[0].shape[-2:])
        count = min(rows, columns)
        left, right = (rows, columns) if self.full else (count, count)
        return _batch_of(a, rows, left), _batch_of(a, count), _batch_of(a, right, columns), info_type(a)

    def compute(self, *operands: Matrices) -> Arrays:
        return _svd(operands[0], full_matrices=self.full)

    def backward(self, use: Use) -> Gradients:
        (u, s, vh, _), (du, ds, dvh, _) = use.outputs, use.douts
        (count,), last = known(s.shape[-1:]), s.rank
        u, du, v, dv = (x.slice(last, 0, count) for x in (u, du, vh.transpose(), dvh.transpose()))
        total = (u * as_row(ds)) @ v.transpose() if not isinstance(ds, Zero) else Zero(use.emit, use.inputs[0].type)
        if not isinstance(du, Zero):
            total = total + _turning(u, s, du) @ v.transpose()
        if not isinstance(dv, Zero):
            total = total + u @ _turning(v, s, dv).transpose()
        return [total]


def _svd(a: Matrices, **options: bool) -> Arrays:
    found, failed = attempt_finite(functools.partial(np.linalg.svd, **options), a)
    return *found, failed | np.isnan(a).any((-2, -1))


def _turning(u: Term, s: Term, du: Term) -> Term:
    """What the gradient of the left singular vectors gives the matrix, before the product with the right ones."""
    within, row, column = u.transpose() @ du, as_row(s), as_column(s)
    total = u @ (_over_gaps(within, (row - column) * (row + column)) * row)
    return total + (du - u @ within) / row if u.shape[-2] > u.shape[-1] else total
