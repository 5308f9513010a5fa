"""The family of ops on batches of matrices that NumPy's LAPACK computes, and what their gradient rules share."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import ThreadpoolController

from anfold._core.ir.dtypes import int32
from anfold._core.ir.emitter import Term
from anfold._core.ir.op import Arrays
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.in_numpy import InNumpy

Matrices: TypeAlias = NDArray[np.float64]

_turn = threading.Lock()  # BLAS has one thread count for the whole process
os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


@functools.cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """BLAS's workers would spin on the cores that ours need, and their number would change the bits of a result."""
    with _turn, _blas().limit(limits=1):
        yield


class Lapack(InNumpy):
    """All operands and results begin with the same batch axes, and each matrix is treated on its own, in float64.

    A bad matrix raises nothing here, since a gradient may meet one too. Its results are NaN, and an op whose callers
    must know gives a last result, `info`, which is 0 where all went well.
    """

    def compute(self, *operands: Matrices) -> Arrays:
        raise NotImplementedError

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        with _on_one_thread():
            return self.compute(*[x.astype(np.float64, copy=False) for x in inputs])


def info_type(matrices: TensorType) -> TensorType:
    return TensorType(int32, matrices.shape[:-2])


def attempt(routine: Callable[..., Any], *operands: Matrices) -> tuple[list[Matrices], NDArray[np.bool_]]:
    """The results of a NumPy routine, with NaN for the matrices that it refuses, and which those are."""

    def results(*given: Matrices) -> list[Matrices]:
        found = routine(*given)
        return list(found) if isinstance(found, tuple) else [found]

    first, *others = operands
    failed = np.zeros(first.shape[:-2], bool)
    try:
        return results(*operands), failed
    except np.linalg.LinAlgError:  # NumPy does not say for which matrix
        found = results(np.broadcast_to(np.eye(*first.shape[-2:]), first.shape), *others)
    for place in np.ndindex(failed.shape):
        try:
            parts: Any = results(*[x[place] for x in operands])
        except np.linalg.LinAlgError:
            parts, failed[place] = [np.nan] * len(found), True
        for whole, part in zip(found, parts):
            whole[place] = part
    return found, failed


def attempt_finite(routine: Callable[..., Any], a: Matrices) -> tuple[list[Matrices], NDArray[np.bool_]]:
    """`attempt` for a routine that iterates, which must not see infinity or NaN. Such a matrix just gives NaN."""
    finite = np.asarray(np.isfinite(a).all((-2, -1)))
    found, failed = attempt(routine, a if finite.all() else np.where(finite[..., None, None], a, 0))
    for result in found:
        result[~finite] = np.nan
    return found, failed


def diagonal_distance(x: Term) -> Term:
    """For each place in a matrix like those of `x`, how far above the diagonal it is."""
    return x.emit.iota(x.shape[-1]) - x.emit.iota(x.shape[-2], 1)


def triangle(x: Term, upper: bool, strict: bool = False) -> Term:
    """One triangle of each matrix, without the diagonal if `strict`."""
    distance = diagonal_distance(x)
    return (distance >= int(strict) if upper else distance <= -int(strict)).select(x, 0)


def mirrored(x: Term, upper: bool) -> Term:
    """The symmetric matrices that have this triangle of `x`."""
    return (diagonal_distance(x) >= 0).select(*((x, x.transpose()) if upper else (x.transpose(), x)))


def as_row(vectors: Term) -> Term:
    return vectors.unsqueeze(vectors.rank - 1)


def as_column(vectors: Term) -> Term:
    return vectors.unsqueeze(vectors.rank)


def per_matrix(numbers: Term) -> Term:
    """One number for each matrix, shaped to broadcast over it."""
    return numbers.unsqueeze(numbers.rank, numbers.rank + 1)
