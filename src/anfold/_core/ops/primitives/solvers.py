"""Linear systems, inverses and determinants."""

import numpy as np

from anfold._core.ir.emitter import Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Arrays
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.primitives.lapack import (
    Lapack,
    Matrices,
    attempt,
    attempt_finite,
    info_type,
    per_matrix,
    triangle,
)

BLOCK_ROWS = 32  # up to here, one call of the general solver is quicker than halving a triangular system again


class Solve(Lapack):
    """`solve(a, b)`: the x with a @ x = b, and `info`."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[1], info_type(inputs[0])

    def compute(self, *operands: Matrices) -> Arrays:
        (x,), singular = attempt(np.linalg.solve, *operands)
        return x, singular

    def backward(self, use: Use) -> Gradients:
        db = use.emit(self, use.inputs[0].transpose(), use.dout)
        return -(db @ use.out.transpose()) if use.wants[0] else None, db


class SolveTriangular(Lapack):
    """`solve` that reads one triangle of the matrix, and with `unit` takes its diagonal to be ones."""

    upper: bool
    unit: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[1:]

    def compute(self, *operands: Matrices) -> Arrays:
        a, b = operands
        if self.upper:
            return [self._substitute(a, b)]
        return [self._substitute(a[..., ::-1, ::-1].copy(), b[..., ::-1, :].copy())[..., ::-1, :]]

    def _substitute(self, a: Matrices, b: Matrices) -> Matrices:
        """Back substitution by halves. NumPy lacks it, but its general solver swaps no rows of an upper triangle."""
        rows = a.shape[-1]
        if rows <= BLOCK_ROWS:
            block = np.triu(a, 1) + np.eye(rows) if self.unit else np.triu(a)
            if rows <= 1:
                return b / block if rows else b
            if np.isfinite(block).all() and block.diagonal(0, -2, -1).all():  # it would refuse, or spread the NaN
                return np.asarray(np.linalg.solve(block, b), np.float64)
        half = rows // 2
        last = self._substitute(a[..., half:, half:], b[..., half:, :])
        first = self._substitute(a[..., :half, :half], b[..., :half, :] - a[..., :half, half:] @ last)
        return np.concatenate([first, last], -2)

    def backward(self, use: Use) -> Gradients:
        db = use.emit(SolveTriangular(not self.upper, self.unit), use.inputs[0].transpose(), use.dout)
        return triangle(-(db @ use.out.transpose()), self.upper, self.unit) if use.wants[0] else None, db


def left_divide(a: Term, b: Term, upper: bool) -> Term:
    """inverse(a) @ b, for a triangular `a`."""
    return a.emit(SolveTriangular(upper, False), a, b)


def right_divide(b: Term, a: Term, upper: bool) -> Term:
    """b @ inverse(a), for a triangular `a`."""
    return left_divide(a.transpose(), b.transpose(), not upper).transpose()


class Inverse(Lapack):
    """The inverse, and `info`."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[0], info_type(inputs[0])

    def compute(self, *operands: Matrices) -> Arrays:
        (inverse,), singular = attempt(np.linalg.inv, *operands)
        return inverse, singular

    def backward(self, use: Use) -> Gradients:
        turned = use.out.transpose()
        return [-(turned @ use.dout @ turned)]


def _one_number_each(matrices: TensorType) -> TensorType:
    return TensorType(matrices.dtype, matrices.shape[:-2])


class Determinant(Lapack):
    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (_one_number_each(inputs[0]),)

    def compute(self, *operands: Matrices) -> Arrays:
        return [np.linalg.det(*operands)]

    def backward(self, use: Use) -> Gradients:
        return [per_matrix(use.dout) * use.emit(Cofactors(), *use.inputs)]


class Cofactors(Lapack):
    """The derivative of the determinant, which exists at a singular matrix too."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs

    def compute(self, *operands: Matrices) -> Arrays:
        (a,) = operands
        (inverse,), singular = attempt(np.linalg.inv, a)
        cofactors = np.linalg.det(a)[..., None, None] * inverse.mT
        if singular.any():
            (u, s, vh), _ = attempt_finite(np.linalg.svd, a[singular])
            others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[:, None, :]).prod(-1)
            cofactors[singular] = np.linalg.det(u @ vh)[:, None, None] * (u * others[:, None, :]) @ vh
        return [cofactors]

    def backward(self, use: Use) -> Gradients:
        (a,), cofactors, dout = use.inputs, use.out, use.dout
        inverse = use.emit(Inverse(), a).transpose()
        along = (dout * cofactors).sum((a.rank - 2, a.rank - 1), keep=True)
        return [along * inverse - cofactors @ dout.transpose() @ inverse]


class SignedLogDeterminant(Lapack):
    """The determinant's sign, and the logarithm of its size."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (_one_number_each(inputs[0]),) * 2

    def compute(self, *operands: Matrices) -> Arrays:
        sign, logarithm = np.linalg.slogdet(*operands)
        return np.where(np.isnan(logarithm), 0, sign), logarithm

    def backward(self, use: Use) -> Gradients:
        (a,), dlogarithm = use.inputs, use.douts[1]
        if isinstance(dlogarithm, Zero):
            return [use.emit.full(a.type, 0)]
        return [per_matrix(dlogarithm) * use.emit(Inverse(), a).transpose()]
