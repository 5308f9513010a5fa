"""Linear systems, inverses, determinants and least squares. Any axes before the last two are batch axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from anfold._core.functions.creation import eye
from anfold._core.functions.factorizations import NO_SINGULAR_VALUES, check_matrices, checked, eigvalsh, svdvals
from anfold._core.ir.dtypes import float64, float_limits, int64
from anfold._core.ir.layout import inverse_order
from anfold._core.ops.composites.inverses import CholeskySolve, Pseudoinverse, Significant
from anfold._core.ops.primitives.solvers import Determinant, Inverse, SignedLogDeterminant, Solve, SolveTriangular
from anfold._core.tensor.arguments import check_choice, check_rank, joint_shape, refuse
from anfold._core.tensor.building import permuted, reshaped, stretched
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert
from anfold._core.tensor.public import public

Tolerance: TypeAlias = float | Tensor | None

SINGULAR = "the matrix is singular"


class SlogdetResult(NamedTuple):
    """What `slogdet` returns."""

    sign: Tensor
    logabsdet: Tensor


class LstsqResult(NamedTuple):
    """What `linalg.lstsq` returns."""

    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _solved(solver: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    """Broadcast a system's batch axes. Right-hand sides that share a matrix become its columns, to factorise it once.

    Unless `left`, `solver` gets the transposes.
    """
    check_matrices(a, b, square=True)
    check_rank(b, 2)
    if b._shape[-2 if left else -1] != a._shape[-1]:
        equation = "AX = B" if left else "XA = B"
        raise refuse(f"A of {list(a._shape)} and B of {list(b._shape)} do not fit the equation {equation}")
    a, b = (a, b) if left else (a.mT, b.mT)
    batch, (rows, columns) = joint_shape(a._shape[:-2], b._shape[:-2]), b._shape[-2:]
    extents = (1,) * (len(batch) + 2 - len(a._shape)) + a._shape[:-2]
    shared = [axis for axis, extent in enumerate(extents) if extent != batch[axis]]
    own = [axis for axis in range(len(batch)) if axis not in shared]
    order, kept = (*own, len(batch), *shared, len(batch) + 1), tuple(batch[axis] for axis in own)
    b = permuted(stretched(b, (*batch, rows, columns)), order)
    wide = reshaped(b, (*kept, rows, math.prod(b._shape[len(own) + 1 :])))
    x = permuted(reshaped(solver(reshaped(a, (*kept, rows, rows)), wide), b._shape), inverse_order(order))
    return x if left else x.mT


def _holds_vectors(a: Tensor, b: Tensor) -> bool:
    return len(b._shape) == 1 or b._shape == a._shape[:-1]


@public
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with A @ X = B, or with X @ A = B unless `left`. Raises `LinAlgError` if A is singular.

    B holds vectors if it has one axis, or the shape of A without its last axis. Batch axes broadcast.
    """

    def solver(a: Tensor, b: Tensor) -> Tensor:
        x, info = apply_all(Solve(), a, b)
        return checked(x, info, "solve", SINGULAR)

    if not _holds_vectors(A, B):
        return _solved(solver, A, B, left)
    if not left:
        raise refuse(f"left=False needs matrices in B, and its shape {list(B._shape)} means vectors")
    return _solved(solver, A, B.unsqueeze(-1)).squeeze(-1)


@public
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve` for matrices in B that reads only the `upper` or else the lower triangle of A.

    With `unitriangular`, the diagonal is taken to be ones. A zero on it gives infinity or NaN, and no error.
    """
    op = SolveTriangular(bool(upper) == bool(left), bool(unitriangular))
    return _solved(lambda a, b: apply(op, a, b), A, B, left)


@public
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The X with A @ X = `input`, where `input2` is the lower or `upper` Cholesky factor of A."""
    check_matrices(input2)
    return _solved(lambda a, b: apply(CholeskySolve(), a, b), input2.mT if upper else input2, input)


@public
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose lower or `upper` Cholesky factor is `input`."""
    check_matrices(input, square=True)
    x = cholesky_solve(eye(input._shape[-1], dtype=input._dtype, device=input.device), input, upper)
    info = (input.diagonal(0, -2, -1) == 0).any(-1)
    return checked(x, info, "cholesky_inverse", SINGULAR)


@public
def inv(A: Tensor) -> Tensor:
    """The inverse. Raises `LinAlgError` if A is singular."""
    check_matrices(A, square=True)
    result, info = apply_all(Inverse(), A)
    return checked(result, info, "inv", SINGULAR)


@public
def inverse(input: Tensor) -> Tensor:
    """`linalg.inv`."""
    return inv(input)


@public
def det(A: Tensor) -> Tensor:
    """The determinant."""
    check_matrices(A, square=True)
    return apply(Determinant(), A)


@public
def slogdet(A: Tensor) -> SlogdetResult:
    """The determinant's sign and the logarithm of its absolute value: 0 and -inf if A is singular."""
    check_matrices(A, square=True)
    return SlogdetResult(*apply_all(SignedLogDeterminant(), A))


@public
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant: -inf where that is zero, and NaN where it is negative."""
    sign, logarithm = slogdet(input)
    return logarithm.masked_fill(sign < 0, math.nan)


def _rounding_noise(a: Tensor) -> float:
    return float(float_limits(a._dtype).eps) * max(a._shape[-2:])


def _tolerances(a: Tensor, atol: Tolerance, rtol: Tolerance) -> list[Tensor]:
    """The absolute and the relative tolerance of each matrix."""

    def each(tolerance: float | Tensor) -> Tensor:
        if isinstance(tolerance, Tensor):
            return convert(Tensor._alias(tolerance), a._dtype).expand(a._shape[:-2])
        return a.new_full(a._shape[:-2], tolerance)

    absolute = each(0 if atol is None else atol)
    return [absolute, each(_rounding_noise(a)).masked_fill(absolute > 0, 0) if rtol is None else each(rtol)]


@public
def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The Moore-Penrose pseudoinverse. Singular values up to max(`atol`, `rtol` times the largest) count as zero.

    `rcond` is NumPy's name for `rtol`, which without `atol` defaults to the dtype's epsilon times the longer side.
    With `hermitian`, A is taken to be symmetric and only its lower triangle is read.
    """
    check_matrices(A, square=hermitian)
    if rcond is not None and not (atol is None and rtol is None):
        raise refuse("expected rcond, or atol and rtol, not both", TypeError)
    tolerances = _tolerances(A, atol, rtol if rcond is None else rcond)
    result, _, _, info = apply_all(Pseudoinverse(bool(hermitian)), A, *tolerances)
    return checked(result, info, "pinv", NO_SINGULAR_VALUES)


@public
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """`linalg.pinv`, with `rcond` as the relative tolerance."""
    return pinv(input, rcond)


@public
def matrix_rank(
    A: Tensor, tol: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """The number of singular values that `pinv` would keep. `tol` is NumPy's name for `atol` with no `rtol`."""
    if tol is not None:
        if not (atol is None and rtol is None):
            raise refuse("expected tol, or atol and rtol, not both", TypeError)
        atol, rtol = tol, 0
    values = eigvalsh(Tensor._alias(A)).abs() if hermitian else svdvals(Tensor._alias(A))
    return apply(Significant(), values, *_tolerances(A, atol, rtol)).sum(-1)


@public
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LstsqResult:
    """The shortest X that minimises the length of A @ X - B. `rcond` is the relative tolerance of `pinv`.

    Every `driver` goes through the singular values, and chooses which other results are not empty. "gelsy", the
    default, gives the rank. "gels" takes the rank to be full, and gives the squared residuals of a tall system.
    "gelsd" and "gelss" give all three.
    """
    check_matrices(A, B)
    check_choice(driver, "driver", (None, "gels", "gelsy", "gelsd", "gelss"))
    vectors = _holds_vectors(A, B)
    b = B.unsqueeze(-1) if vectors else B
    if len(b._shape) != len(A._shape) or b._shape[-2] != A._shape[-2]:
        raise refuse(f"A of {list(A._shape)} and B of {list(B._shape)} do not fit the equation AX = B")
    batch = joint_shape(A._shape[:-2], b._shape[:-2])
    rcond = 0 if driver == "gels" else _rounding_noise(A) if rcond is None else rcond
    # A pseudoinverse that was rounded to float32 would lose digits of the solution.
    a, b = convert(A, float64), convert(b, float64)
    pseudoinverse, values, kept, info = apply_all(Pseudoinverse(False), a, *_tolerances(a, 0, rcond))
    x = checked(pseudoinverse, info, "lstsq", NO_SINGULAR_VALUES) @ b
    solution = convert(x.squeeze(-1) if vectors else x, A._dtype)
    residuals = solution.flatten()[:0].clone()  # which requires grad if the solution does, as in PyTorch
    if driver not in (None, "gelsy") and A._shape[-2] > A._shape[-1]:
        residuals = convert((a @ x - b).square().sum(-2), A._dtype)
    rank = A.new_zeros(0, dtype=int64) if driver == "gels" else stretched(kept.sum(-1), batch)
    if driver not in ("gelsd", "gelss"):
        return LstsqResult(solution, residuals, rank, A.new_zeros(0))
    values = convert(Tensor._alias(values), A._dtype)
    return LstsqResult(solution, residuals, rank, stretched(values, batch + values._shape[-1:]))
