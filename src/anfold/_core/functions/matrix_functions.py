"""Norms and powers in all their cases, including those that need singular values or an inverse."""

from __future__ import annotations

import math

from anfold._core.functions import products, statistics
from anfold._core.functions.factorizations import check_matrices, svdvals
from anfold._core.functions.reductions import reduced_shape
from anfold._core.functions.solvers import inv
from anfold._core.ir.dtypes import DType
from anfold._core.ops.primitives.solvers import Inverse
from anfold._core.tensor.arguments import Dims, axes_of, check_choice, check_rank, dtype_of, integer, refuse
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert
from anfold._core.tensor.public import public

ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


@public
def matrix_norm(
    A: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """A norm of the matrices along the two axes `dim`, computed in `dtype`.

    "fro" is the root of the sum of squares, and "nuc" the sum of the singular values. 2 is the largest singular
    value, 1 the largest sum of a column's absolute values and inf that of a row's; -2, -1 and -inf are the smallest.
    """
    check_choice(ord, "ord", ORDERS)
    if ord not in ("nuc", 2, -2):
        return statistics.matrix_norm(A, ord, dim, keepdim, dtype=dtype)
    check_rank(A, 2)
    axes = axes_of(dim, len(A._shape))
    if len(axes) != 2:
        raise refuse(f"a matrix norm needs two dimensions, got {dim}")
    values = svdvals(convert(A, dtype_of(dtype, A._dtype)).movedim(axes, (-2, -1)))
    result = values.amin(-1) if ord == -2 else values.amax(-1) if ord == 2 and values._shape[-1] else values.sum(-1)
    return reshaped(result, reduced_shape(A._shape, axes, keepdim))


@public
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """The vector norm of order `p` over `dim`, by default over all axes; or with "nuc" the nuclear norm over two."""
    if p == "nuc":
        return matrix_norm(input, "nuc", tuple(range(len(input._shape))) if dim is None else dim, keepdim, dtype=dtype)
    return statistics.norm(input, p, dim, keepdim, dtype)


@public
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """The condition number: the `matrix_norm` of order `p`, by default 2, of A times that of its inverse."""
    check_choice(p, "p", (None, *ORDERS))
    check_matrices(A, square=p not in (None, 2, -2))
    if not A._shape[-1] * A._shape[-2]:
        return A.sum((-2, -1))
    if p is None or p in (2, -2):
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = apply_all(Inverse(), A)
    singular = info != 0
    inverse = inverse.masked_fill(singular[..., None, None], 0)
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(singular, math.inf)


@public
def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of each square matrix, or of -`n` copies of its inverse."""
    return products.matrix_power(inv(input), -n) if integer(n, "n") < 0 else products.matrix_power(input, n)
