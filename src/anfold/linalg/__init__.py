"""Linear algebra: products, norms, solvers and decompositions, on batches of matrices and differentiable."""

from anfold._core.functions.factorizations import LinAlgError, cholesky, cholesky_ex, eigh, eigvalsh, qr, svd, svdvals
from anfold._core.functions.matrix_functions import cond, matrix_norm, matrix_power
from anfold._core.functions.products import matmul
from anfold._core.functions.solvers import det, inv, lstsq, matrix_rank, pinv, slogdet, solve, solve_triangular
from anfold.linalg._vectors import cross, diagonal, multi_dot, norm, vecdot, vector_norm

__all__ = [
    "LinAlgError", "cholesky", "cholesky_ex", "cond", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "multi_dot", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "vecdot", "vector_norm",
]  # fmt: skip
