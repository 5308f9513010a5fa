"""Norms and products of vectors and matrices. There are no decompositions or solvers."""

import functools as _functools
from collections.abc import Sequence as _Sequence

from anfold._core.functions import products as _products
from anfold._core.functions import statistics as _statistics
from anfold._core.functions.products import matmul, matrix_power
from anfold._core.ir import dtypes as _dtypes
from anfold._core.tensor import arguments as _arguments
from anfold._core.tensor.dispatch import public as _public
from anfold._core.tensor.handle import Tensor as _Tensor

__all__ = ["cross", "diagonal", "matmul", "matrix_norm", "matrix_power", "multi_dot", "norm", "vecdot", "vector_norm"]

vector_norm = _public(_statistics.vector_norm)
matrix_norm = _public(_statistics.matrix_norm)


@_public
def norm(
    input: _Tensor,
    ord: float | str | None = None,
    dim: _arguments.Dims | None = None,
    keepdim: bool = False,
    *,
    dtype: _dtypes.DType | None = None,
) -> _Tensor:
    """A vector norm over one axis or a matrix norm over two. Without `ord`, the Euclidean norm over any number."""
    if ord is None:
        return vector_norm(input, 2, dim, keepdim, dtype=dtype)
    axes = tuple(range(len(input._shape))) if dim is None else _arguments.integers(dim, "dim")
    if len(axes) == 1 and not isinstance(ord, str):
        return vector_norm(input, ord, axes, keepdim, dtype=dtype)
    return matrix_norm(input, ord, axes, keepdim, dtype=dtype)


@_public
def cross(input: _Tensor, other: _Tensor, *, dim: int = -1) -> _Tensor:
    return _products.cross(input, other, dim)


@_public
def diagonal(A: _Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> _Tensor:
    return _Tensor.diagonal(A, offset, dim1, dim2)


@_public
def vecdot(x: _Tensor, y: _Tensor, *, dim: int = -1) -> _Tensor:
    _arguments.check_floating(x)
    _arguments.check_same_dtype(x, y)
    wide = _dtypes.widened(x._dtype)
    return (x.to(wide) * y.to(wide)).sum(dim).to(x._dtype)


@_public
def multi_dot(tensors: _Sequence[_Tensor]) -> _Tensor:
    """The product of matrices, from the left. The first and the last may be vectors."""
    if len(_arguments.tensors_of(tensors)) < 2:
        raise _arguments.refuse(f"expected at least two tensors, got {len(tensors)}")
    for place, tensor in enumerate(tensors):
        _arguments.check_rank(tensor, 1 if place in (0, len(tensors) - 1) else 2, 2)
    return _functools.reduce(matmul, tensors)
