"""Matrix and tensor products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from anfold._core.functions.creation import eye
from anfold._core.ir.dtypes import bool_, widened
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites import elementary
from anfold._core.ops.primitives.contraction import Contract, Linear, WideContract
from anfold._core.tensor.arguments import (
    axes_of,
    axis_of,
    check_limits,
    check_rank,
    check_same_dtype,
    integer,
    joint_shape,
    refuse,
)
from anfold._core.tensor.building import fresh, permuted, reshaped, stretched
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, constant, convert, evaluate
from anfold._core.tensor.public import public

__all__ = [
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "cross", "dot", "ger", "inner", "kron", "matmul",
    "matrix_power", "mm", "mv", "outer", "tensordot", "vdot",
]  # fmt: skip


@public
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`: [..., n, k] times [..., k, m] gives [..., n, m], and the leading axes broadcast.

    A vector counts as a row on the left and as a column on the right, and the result lacks that axis.
    """
    return _multiply(Contract, input, other)


def wide_matmul(input: Tensor, other: Tensor) -> Tensor:
    """`matmul`, with the product of half-precision operands left in float32."""
    return _multiply(WideContract, input, other)


def _multiply(kind: type[Contract], input: Tensor, other: Tensor) -> Tensor:
    left, right = _check_depths(input, other)
    if len(right) <= 2:
        return apply(kind(0, 1), input, other)
    batch = left[:-2] if left[:-2] == right[:-2] else joint_shape(left[:-2], right[:-2])
    return apply(kind(len(batch), 1), stretched(input, batch + left[-2:]), stretched(other, batch + right[-2:]))


def _check_depths(input: Tensor, other: Tensor) -> tuple[Ints, Ints]:
    """The shapes of two operands, which must be fit to multiply."""
    left, right = input._shape, other._shape
    if not left or not right:
        raise refuse(f"both operands need at least one dimension, got {list(left)} and {list(right)}")
    depth = right[-2] if len(right) > 1 else right[0]
    if left[-1] != depth:
        hint = ". Did you mean to transpose the second operand?" if left[-1] == right[-1] else ""
        raise refuse(f"cannot multiply {list(left)} by {list(right)}: {left[-1]} != {depth}{hint}")
    return left, right


def _of_ranks(left: Tensor, left_rank: int, right: Tensor, right_rank: int) -> tuple[Tensor, Tensor]:
    """The two operands, which must have these ranks. If they are batches, those must be of one size."""
    if left_rank == 3 and left._shape[:1] != right._shape[:1]:
        raise refuse(f"the batches of {list(left._shape)} and {list(right._shape)} differ in size")
    check_rank(left, left_rank, left_rank)
    check_rank(right, right_rank, right_rank)
    return left, right


@public
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of a matrix of [n, k] and one of [k, m], as [n, m]."""
    return matmul(*_of_ranks(input, 2, mat2, 2))


@public
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of [batch, n, k] and [batch, k, m], as [batch, n, m]."""
    return matmul(*_of_ranks(input, 3, mat2, 3))


@public
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix of [n, k] and a vector of [k], as [n]."""
    return matmul(*_of_ranks(input, 2, vec, 1))


@public
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The sum of the products of the elements of two vectors."""
    return matmul(*_of_ranks(input, 1, tensor, 1))


@public
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """The same as `dot`, since every dtype is real."""
    return dot(input, other)


@public
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of `input[i] * vec2[j]`, from two vectors."""
    check_rank(input, 1, 1)
    check_rank(vec2, 1, 1)
    return reshaped(input, (*input._shape, 1)) * vec2


ger = outer


@public
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Dot products along the last axes. The result has the other axes of `input`, then those of `other`."""
    return tensordot(input, other, ([-1], [-1])) if input._shape and other._shape else input * other


def _wide_outer(first: Tensor, second: Tensor) -> Tensor:
    wide = widened(first._dtype)
    return outer(convert(first, wide), convert(second, wide))


def _wide_sum_of_products(first: Tensor, second: Tensor) -> Tensor:
    """The sum of the products of two batches of matrices, as one product that is deeper."""
    _check_depths(first, second)
    return apply(WideContract(0, 2), permuted(first, (1, 0, 2)), second)


def _plus(
    input: Tensor,
    product: Callable[[Tensor, Tensor], Tensor],
    first: Tensor,
    second: Tensor,
    beta: Operand,
    alpha: Operand,
) -> Tensor:
    """beta * input + alpha * product(first, second), rounded once. A zero beta or alpha keeps out NaN, as in BLAS."""
    check_same_dtype(input, first, second)
    term = product(first, second)
    if isinstance(alpha, int | float) and not alpha and product is not _wide_outer:
        term = term.masked_fill(constant(True, bool_), 0)
    start = stretched(convert(input, term._dtype), term._shape)
    if isinstance(beta, int | float) and beta in (0, 1):
        start = start if beta else start.masked_fill(constant(True, bool_), 0)
    else:
        start = evaluate(elementary.scaled, start, then=[beta])
    return convert(start.add(term, alpha=alpha), input._dtype)


@public
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * (mat1 @ mat2)`, for matrices. With `beta=0`, even NaN in `input` is ignored."""
    _, (_, columns) = _check_depths(*_of_ranks(mat1, 2, mat2, 2))
    unscaled = all(isinstance(factor, int | float) and factor == 1 for factor in (beta, alpha))
    if unscaled and input._shape in ((columns,), (1, columns)):  # a linear layer, as GPT-2 spells it
        check_same_dtype(input, mat1, mat2)
        return apply(Linear(True), mat1, mat2, reshaped(input, (columns,)))
    return _plus(input, wide_matmul, mat1, mat2, beta, alpha)


@public
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * (mat @ vec)`, for a matrix and a vector."""
    return _plus(input, wide_matmul, *_of_ranks(mat, 2, vec, 1), beta, alpha)


@public
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    return _plus(input, _wide_outer, vec1, vec2, beta, alpha)


@public
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _plus(input, wide_matmul, *_of_ranks(batch1, 3, batch2, 3), beta, alpha)


@public
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return _plus(input, _wide_sum_of_products, *_of_ranks(batch1, 3, batch2, 3), beta, alpha)


@public
def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] | Tensor = 2) -> Tensor:
    """Multiply `a` and `b` and sum over pairs of axes. The result has the other axes of `a`, then those of `b`.

    An int `dims` pairs that many last axes of `a` with the first ones of `b`. Two lists name the axes of each.
    """
    named: Any = (dims.item() if dims.numel() == 1 else dims.tolist()) if isinstance(dims, Tensor) else dims
    if not isinstance(named, tuple | list):
        if not 0 <= integer(named, "dims") <= min(len(a._shape), len(b._shape)):
            raise refuse(f"cannot contract {named} dimensions of {list(a._shape)} and {list(b._shape)}")
        named = list(range(-named, 0)), list(range(named))
    left, right = (axes_of(axes, len(x._shape)) for axes, x in zip(named, (a, b), strict=True))
    extents = [tuple(x._shape[axis] for axis in axes) for x, axes in ((a, left), (b, right))]
    if len(left) != len(right):
        raise refuse(f"cannot contract axes {list(left)} with axes {list(right)}")
    depth = joint_shape(*extents)
    rows, columns = ([axis for axis in range(len(x._shape)) if axis not in axes] for x, axes in ((a, left), (b, right)))
    first, second = permuted(a, (*rows, *left)), permuted(b, (*right, *columns))
    before, after = first._shape[: len(rows)], second._shape[len(right) :]
    check_limits(before + after)
    return apply(Contract(0, len(depth)), stretched(first, before + depth), stretched(second, depth + after))


@public
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block `x * other` in the place of each element x of `input`."""
    rank = max(len(input._shape), len(other._shape))
    left, right = ((1,) * (rank - len(x._shape)) + x._shape for x in (input, other))
    blocks = reshaped(input, tuple(n for extent in left for n in (extent, 1)))
    pattern = reshaped(other, tuple(n for extent in right for n in (1, extent)))
    return fresh(blocks * pattern, tuple(m * n for m, n in zip(left, right)))


@public
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, which by default is the first axis of size 3."""
    check_same_dtype(input, other)
    axis = axis_of(dim if dim is not None else input._shape.index(3) if 3 in input._shape else 0, len(input._shape))
    if len(input._shape) != len(other._shape) or any(x._shape[axis : axis + 1] != (3,) for x in (input, other)):
        raise refuse(f"expected one rank and size 3 along the axis, got {list(input._shape)} and {list(other._shape)}")
    return input.roll(-1, axis) * other.roll(1, axis) - input.roll(1, axis) * other.roll(-1, axis)


@public
def matrix_power(input: Tensor, n: int) -> Tensor:
    """Each square matrix of [..., m, m] to the power `n`, which must not be negative."""
    check_rank(input, 2)
    if input._shape[-1] != input._shape[-2]:
        raise refuse(f"expected square matrices, got {list(input._shape)}")
    if integer(n, "n") < 0:
        raise refuse(f"negative powers need an inverse, which is not supported, got n={n}", NotImplementedError)
    if n == 0:
        return input.clone().copy_(eye(input._shape[-1], dtype=input._dtype))
    result = fresh(input)
    for bit in f"{n:b}"[1:]:
        result = result @ result @ input if bit == "1" else result @ result
    return result
