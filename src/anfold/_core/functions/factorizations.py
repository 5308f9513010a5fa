"""Decompositions of matrices. Any axes before the last two are batch axes."""

from __future__ import annotations

from typing import NamedTuple

from anfold._core.differentiation.mode import FACTORISATION, Pending, run_pending
from anfold._core.ir.dtypes import float32, float64
from anfold._core.ops.primitives.factorizations import Cholesky, Eigh, Qr, SingularValues, Svd
from anfold._core.ops.primitives.logic import Require
from anfold._core.runtime.arrays import Array, on_host
from anfold._core.runtime.device import CPU
from anfold._core.support.errors import error
from anfold._core.tensor.arguments import check_choice, check_rank, check_same_dtype, refuse
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

NOT_POSITIVE = "the matrix is not positive-definite"
NO_EIGENVALUES = "the algorithm failed to converge"
NO_SINGULAR_VALUES = "the algorithm failed to converge, or the matrix contains NaN"


class LinAlgError(RuntimeError):
    """A matrix is singular, is not positive-definite, or could not be decomposed."""


class CholeskyResult(NamedTuple):
    """What `linalg.cholesky_ex` returns."""

    L: Tensor
    info: Tensor


class QrResult(NamedTuple):
    """What `qr` returns."""

    Q: Tensor
    R: Tensor


class EighResult(NamedTuple):
    """What `linalg.eigh` returns."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class SvdResult(NamedTuple):
    """What `linalg.svd` returns."""

    U: Tensor
    S: Tensor
    Vh: Tensor


class SvdWithV(NamedTuple):
    """What `anfold.svd` returns."""

    U: Tensor
    S: Tensor
    V: Tensor


def check_matrices(a: Tensor, *others: Tensor, square: bool = False) -> None:
    """`a` holds matrices that LAPACK takes, and the others have its dtype."""
    check_rank(a, 2)
    if a._dtype not in (float32, float64):
        raise refuse(f"expected float32 or float64, got {a._dtype.name}")
    check_same_dtype(a, *others)
    if square and a._shape[-1] != a._shape[-2]:
        raise refuse(f"expected square matrices, got the shape {list(a._shape)}")


def checked(result: Tensor, info: Tensor, caller: str, message: str) -> Tensor:
    """`result`, or a `LinAlgError` if the `info` of one of its matrices is not 0.

    People catch that error to try another way, so under `jit` on a CPU this is a read. Elsewhere the program checks.
    """
    if info._device is CPU and type(info._read()) is Pending:
        run_pending(FACTORISATION)
        if type(found := info._read()) is Array and on_host(found).any():
            raise error(LinAlgError, caller, message)
    fine = reshaped(info == 0, info._shape + (1,) * (len(result._shape) - len(info._shape)))
    return apply(Require(LinAlgError, caller, message), result, fine)


def _lower(a: Tensor, triangle: str) -> Tensor:
    check_matrices(a, square=True)
    check_choice(triangle.upper() if isinstance(triangle, str) else triangle, "UPLO", ("L", "U"))
    return a.mT if triangle.upper() == "U" else a


@public
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyResult:
    """`cholesky`, which raises only with `check_errors`, and an int32 `info` for each matrix.

    That is 0, or the order of the first leading minor that is not positive-definite; the factor then holds NaN.
    """
    factor, info = apply_all(Cholesky(), _lower(A, "U" if upper else "L"))
    factor = checked(factor, info, "cholesky", NOT_POSITIVE) if check_errors else factor
    return CholeskyResult(factor.mT if upper else factor, info)


@public
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ L.mT = A, from the lower triangle of A; with `upper`, L.mT from the upper one.

    Raises `LinAlgError` if A is not positive-definite.
    """
    return cholesky_ex(A, upper=upper, check_errors=True).L


@public
def qr(A: Tensor, mode: str = "reduced") -> QrResult:
    """Q with orthonormal columns and an upper triangular R, with Q @ R = A.

    For an m by n matrix, Q has min(m, n) columns if `mode` is "reduced", m if it is "complete", and is empty for "r".
    """
    check_matrices(A)
    check_choice(mode, "mode", ("reduced", "complete", "r"))
    q, r = apply_all(Qr(mode == "complete"), A)
    return QrResult(A.new_zeros(0) if mode == "r" else q, r)


@public
def eigh(A: Tensor, UPLO: str = "L") -> EighResult:
    """The eigenvalues of a symmetric matrix in rising order, and its eigenvectors as columns, each up to its sign.

    Only the lower triangle is read, or the upper one if `UPLO` is "U".
    """
    values, vectors, info = apply_all(Eigh(True), _lower(A, UPLO))
    return EighResult(checked(values, info, "eigh", NO_EIGENVALUES), vectors)


@public
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`. Their gradient is finite even where some are equal."""
    values, info = apply_all(Eigh(False), _lower(A, UPLO))
    return checked(values, info, "eigvalsh", NO_EIGENVALUES)


def _check_no_driver(driver: str | None) -> None:
    if driver is not None:
        raise refuse(f"driver={driver!r} is not supported: it chooses a routine of cuSOLVER, and LAPACK does the work")


@public
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SvdResult:
    """U, the singular values S in falling order, and Vh, with U @ diag(S) @ Vh = A. Vectors are known up to sign.

    With `full_matrices`, U and Vh are filled up to square matrices, by vectors that pass no gradient on.
    """
    check_matrices(A)
    _check_no_driver(driver)
    u, s, vh, info = apply_all(Svd(bool(full_matrices)), A)
    return SvdResult(u, checked(s, info, "svd", NO_SINGULAR_VALUES), vh)


@public
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, in falling order. Their gradient is finite even where some are equal."""
    check_matrices(A)
    _check_no_driver(driver)
    values, info = apply_all(SingularValues(), A)
    return checked(values, info, "svdvals", NO_SINGULAR_VALUES)


def _cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """`linalg.cholesky`."""
    return cholesky(input, upper=upper)


def _qr(input: Tensor, some: bool = True) -> QrResult:
    """`linalg.qr`, reduced if `some` and else complete."""
    return qr(input, "reduced" if some else "complete")


def _svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SvdWithV:
    """`linalg.svd` with V for Vh, and full matrices unless `some`. Without `compute_uv`, U and V are square zeros."""
    if compute_uv:
        u, s, vh = svd(input, not some)
        return SvdWithV(u, s, vh.mT)
    s = svdvals(input)
    u, v = (input.new_zeros(*input._shape[:-2], side, side) for side in input._shape[-2:])
    return SvdWithV(u, s, v)


# The top level and `Tensor` have these names with other arguments than `linalg` has.
top_cholesky = public(_cholesky, "cholesky")
top_qr = public(_qr, "qr")
top_svd = public(_svd, "svd")
