"""The norms and products that only `linalg` has, or has with other arguments than the top level."""

import functools
from collections.abc import Sequence

from anfold._core.functions import products, statistics
from anfold._core.functions.matrix_functions import matrix_norm
from anfold._core.ir.dtypes import DType, widened
from anfold._core.tensor.arguments import (
    Dims,
    check_floating,
    check_rank,
    check_same_dtype,
    integers,
    refuse,
    tensors_of,
)
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

vector_norm = public(statistics.vector_norm)


@public
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one axis or a matrix norm over two. Without `ord`, the Euclidean norm over any number."""
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    axes = tuple(range(len(input._shape))) if dim is None else integers(dim, "dim")
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(input, ord, axes, keepdim, dtype=dtype)
    return matrix_norm(input, ord, axes, keepdim, dtype=dtype)


@public
def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of the vectors along `dim`, which has size 3."""
    return products.cross(input, other, dim)


@public
def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonal that lies `offset` above the main one of the axes `dim1` and `dim2`."""
    return Tensor.diagonal(A, offset, dim1, dim2)


@public
def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The dot products of the vectors along `dim`. The other axes broadcast."""
    check_floating(x)
    check_same_dtype(x, y)
    wide = widened(x._dtype)
    return (x.to(wide) * y.to(wide)).sum(dim).to(x._dtype)


@public
def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, from the left. The first and the last may be vectors."""
    if len(tensors_of(tensors)) < 2:
        raise refuse(f"expected at least two tensors, got {len(tensors)}")
    for place, tensor in enumerate(tensors):
        check_rank(tensor, 1 if place in (0, len(tensors) - 1) else 2, 2)
    return functools.reduce(products.matmul, tensors)
