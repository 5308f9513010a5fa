"""Inverses that go through a factorisation, with gradients that do not."""

from collections.abc import Sequence

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.factorizations import Eigh, Svd
from anfold._core.ops.primitives.lapack import as_row, triangle
from anfold._core.ops.primitives.solvers import left_divide


class CholeskySolve(Composite):
    """`cholesky_solve(factor, b)`: the x with factor @ factor.T @ x = b, for a lower triangular factor."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[1:]

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        factor, b = inputs
        return [left_divide(factor.transpose(), left_divide(factor, b, upper=False), upper=True)]

    def backward(self, use: Use) -> Gradients:
        factor = use.inputs[0]
        db = use.emit(self, factor, use.dout)
        if not use.wants[0]:
            return None, db
        half = db @ use.out.transpose()
        return -((half + half.transpose()) @ triangle(factor, upper=False)), db


class Pseudoinverse(Composite):
    """`pseudoinverse(a, atol, rtol)`, with a tolerance of each kind for each matrix.

    It also gives the singular values, which have no gradient, which of them count, and `info`. The gradient is that
    of Golub and Pereyra, which unlike that of the singular vectors exists where singular values repeat.
    """

    symmetric: bool

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        a, atol, rtol = inputs
        if self.symmetric:
            s, u, info = emit.apply(Eigh(True), [a])
            vh = u.transpose()
        else:
            u, s, vh, info = emit.apply(Svd(False), [a])
        kept = significant(s.call("abs"), atol, rtol)
        return (vh.transpose() * as_row(kept.select(1 / s, 0))) @ u.transpose(), s, kept, info

    def backward(self, use: Use) -> Gradients:
        if isinstance(use.dout, Zero):
            return None, None, None
        a, inverse, dout = use.inputs[0], use.out, use.dout
        if a.shape[-2] > a.shape[-1]:
            return _wide_gradient(a.transpose(), inverse.transpose(), dout.transpose()).transpose(), None, None
        return _wide_gradient(a, inverse, dout), None, None


def _wide_gradient(a: Term, inverse: Term, dout: Term) -> Term:
    """With the products grouped so that every square matrix has the size of the shorter side, the rows."""
    turned = inverse.transpose()
    mixed = dout.transpose() @ inverse
    left = (mixed - (a @ inverse) @ mixed - mixed.transpose()) @ turned
    return left + (turned @ inverse) @ (dout.transpose() - mixed @ a)


def significant(values: Term, atol: Term, rtol: Term) -> Term:
    """Which singular values are above both the absolute tolerance and the relative one times the largest."""
    last = values.rank - 1
    if not values.shape[last]:
        return values > 0
    largest = values.reduce("amax", [last], keep=True)
    return values > atol.unsqueeze(last).call("maximum", rtol.unsqueeze(last) * largest)


class Significant(Composite):
    """`significant(singular_values, atol, rtol)`."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [significant(*inputs)]
