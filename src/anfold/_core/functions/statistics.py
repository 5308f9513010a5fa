"""Variances, norms, distances, differences and histograms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anfold._core.functions.exchange import item
from anfold._core.functions.joining import cat
from anfold._core.functions.pointwise import floating, widen
from anfold._core.functions.reductions import amax, amin, mean, reduced_shape, sum
from anfold._core.ir.dtypes import DType, bool_, int64, widened
from anfold._core.ops.composites.measures import Deviation, Distances, EuclideanNorm, PowerNorm, Variance
from anfold._core.ops.primitives.indexing import Scatter
from anfold._core.tensor.arguments import (
    Dims,
    axes_of,
    axis_of,
    check_floating,
    check_limits,
    check_rank,
    dtype_of,
    integer,
    joint_shape,
    reduced_axes,
    refuse,
)
from anfold._core.tensor.building import flattened, fresh, repeated, require, reshaped, sliced, stretched
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant, convert, promote_types
from anfold._core.tensor.public import public

__all__ = [
    "cdist", "corrcoef", "cov", "cumulative_trapezoid", "diff", "dist", "histc", "norm", "renorm", "std",
    "std_mean", "trapezoid", "trapz", "var", "var_mean",
]  # fmt: skip


def _spread(name: str, op: type[Variance], doc: str) -> Callable[..., Tensor]:
    def spread(
        input: Tensor,
        dim: Dims | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Tensor:
        check_floating(input)
        if isinstance(dim, bool):
            dim, unbiased = None, dim
        if unbiased is not None and correction is not None:
            raise refuse("expected unbiased or correction, not both", TypeError)
        lost = correction if correction is not None else 1 if unbiased is None else int(unbiased)
        axes = reduced_axes(dim, len(input._shape))
        freedom = max(math.prod(input._shape[axis] for axis in axes) - lost, 0)
        return apply(op(axes, bool(keepdim)), input, constant(freedom, widened(input._dtype)))

    spread.__doc__ = doc
    return public(spread, name)


def _with_mean(spread: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def both(
        input: Tensor,
        dim: Dims | None = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        first = spread(input, dim, unbiased, keepdim, correction=correction)
        return first, mean(input, None if isinstance(dim, bool) else dim, keepdim)

    both.__doc__ = f"The pair of `{spread.__name__}`, whose arguments it takes, and the mean over the same axes."
    return public(both, f"{spread.__name__}_mean")


var = _spread(
    "var",
    Variance,
    doc="""`sum((x - mean) ** 2) / (count - correction)` over the axes `dim`, by default all, which `keepdim` keeps.

    `correction` defaults to 1, and `unbiased=False` makes it 0.
    """,
)
std = _spread("std", Deviation, doc="The standard deviation: the square root of `var`, whose arguments it takes.")
var_mean = _with_mean(var)
std_mean = _with_mean(std)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    check_floating(x)
    x, axes = convert(x, dtype_of(dtype, x._dtype)), reduced_axes(dim, len(x._shape))
    check_floating(x)
    if isinstance(ord, str):
        raise refuse(f"the order of a vector norm must be a number, got {ord!r}", TypeError)
    if (ord < 0 or ord == math.inf) and any(x._shape[axis] == 0 for axis in axes):
        raise refuse(f"the norm of order {ord} is not defined for an axis of size 0, in {list(x._shape)}")
    if ord == 2:
        return apply(EuclideanNorm(axes, bool(keepdim)), x)
    if ord in (0, 1):  # a count has a gradient of zero, and not none
        return sum(x.abs() if ord else x.sign().abs().masked_fill(x.isnan(), 1), axes, keepdim, dtype=x._dtype)
    if math.isinf(ord):
        return (amax if ord > 0 else amin)(x.abs(), axes, keepdim)
    return apply(PowerNorm(axes, bool(keepdim)), x, constant(ord, widened(x._dtype)))


def matrix_norm(
    A: Tensor, ord: float | str = "fro", dim: Dims = (-2, -1), keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    check_rank(A, 2)
    axes = axes_of(dim, len(A._shape))
    if len(axes) != 2:
        raise refuse(f"a matrix norm needs two dimensions, got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise refuse(f"the matrix norm of order {ord!r} is not supported; 'fro', 1, -1, inf and -inf are")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(A, 1, summed, True, dtype=dtype)
    extreme = sum if ord > 0 and not sums._shape[compared] else amax if ord > 0 else amin
    return reshaped(extreme(sums, compared, True), reduced_shape(A._shape, axes, keepdim))


@public
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(|x| ** p) ** (1 / p)` over the axes `dim`, by default all, which `keepdim` keeps with size 1.

    "fro" means 2, inf gives the greatest |x|, -inf the least, and 0 the count of nonzeros. `dtype` converts first.
    """
    if isinstance(p, str) and p != "fro":
        raise refuse(f"p={p!r} is not supported; 'fro' and numbers are")
    return vector_norm(input, 2 if p is None or isinstance(p, str) else p, dim, keepdim, dtype=dtype)


@public
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of all elements of `input - other`."""
    return vector_norm(input - other, p)


@public
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The `p`-norm distance of each row of [..., n, k] from each row of [..., m, k], as [..., n, m].

    Every `compute_mode` subtracts the rows, which is precise also for nearby ones.
    """
    check_rank(x1, 2)
    check_rank(x2, 2)
    if x1._shape[-1] != x2._shape[-1] or p < 0:
        raise refuse(f"expected rows of one length and p >= 0, got {list(x1._shape)}, {list(x2._shape)} and p={p}")
    if compute_mode.removeprefix("donot_").removesuffix("_if_necessary") != "use_mm_for_euclid_dist":
        raise refuse(f"{compute_mode!r} is not a valid compute_mode", ValueError)
    check_floating(x1)
    check_floating(x2)
    dtype, batch = promote_types(x1._dtype, x2._dtype), joint_shape(x1._shape[:-2], x2._shape[:-2])
    check_limits((*batch, x1._shape[-2], x2._shape[-2]))
    first, second = (stretched(convert(x, dtype), batch + x._shape[-2:]) for x in (x1, x2))
    order = {0: "0", 1: "1", 2: "2", math.inf: "inf"}.get(p if x1._shape[-1] else 2, "")
    return apply(Distances(order), first, second, constant(p, widened(dtype)))


@public
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale each slice along `dim` whose `p`-norm exceeds `maxnorm` down to that norm."""
    check_rank(input, 2)
    if p <= 0 or maxnorm < 0:
        raise refuse(f"expected p > 0 and maxnorm >= 0, got {p} and {maxnorm}")
    axis = axis_of(dim, len(input._shape))
    x = widen(input)
    norms = vector_norm(x, p, [other for other in range(len(x._shape)) if other != axis], True)
    return convert(x * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1), input._dtype)


def _neighbours(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    length = max(x._shape[axis] - 1, 0)
    return sliced(x, axis, 0, length), sliced(x, axis, 1, length)


@public
def diff(
    input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None
) -> Tensor:
    """`x[i + 1] - x[i]` along `dim`, taken `n` times, after `prepend` and `append` are joined to the input."""
    check_rank(input, 1)
    if integer(n, "n") < 0:
        raise refuse(f"the order cannot be negative, got {n}")
    axis = axis_of(dim, len(input._shape))
    x = cat([part for part in (prepend, input, append) if part is not None], axis) if n else fresh(input)
    for _ in range(min(n, x._shape[axis])):
        before, after = _neighbours(x, axis)
        x = after ^ before if x._dtype is bool_ else after - before
    return x


def _trapezoids(y: Tensor, x: Tensor | None, dx: Any, dim: int) -> Tensor:
    check_rank(y, 1)
    axis = axis_of(dim, len(y._shape))
    if x is not None:
        if dx != 1:
            raise refuse("expected x or dx, not both", TypeError)
        if len(x._shape) == 1:
            x = reshaped(x, x._shape + (1,) * (len(y._shape) - 1 - axis))
        dx = diff(reshaped(x, (1,) * (len(y._shape) - len(x._shape)) + x._shape), dim=dim)
    before, after = _neighbours(y, axis)
    areas: Tensor = (before + after) * dx / 2
    return areas


@public
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The integral of the samples `y` along `dim` by the trapezoid rule. They lie at `x`, or else `dx` apart."""
    return _trapezoids(y, x, dx, dim).sum(dim)


@public
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1, dim: int = -1) -> Tensor:
    """The integrals that `trapezoid` gives from the first sample to each later one."""
    return _trapezoids(y, x, dx, dim).cumsum(dim)


trapz = trapezoid


@public
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """The covariance matrix of the rows of `input`, whose columns are the observations.

    `correction` is taken from the number of observations in the divisor. `fweights` says how often each observation
    occurred, and `aweights` how much it counts.
    """
    check_rank(input, 0, 2)
    rows = floating(reshaped(input, (1, 1, *input._shape)[-2:]))
    x = widen(rows)
    weights = x.new_ones(x._shape[1])
    for given in (fweights, aweights):
        if given is not None:
            if (given._shape or (1,)) != weights._shape:
                raise refuse(f"expected {x._shape[1]} weights, got the shape {list(given._shape)}")
            weights = weights * require(given, given >= 0, "cov", "weights cannot be negative")
    total = weights.sum()
    centred = x - (x * weights).sum(1, keepdim=True) / total
    freedom = total - (correction if aweights is None else correction * (weights * aweights).sum() / total)
    covariances = (centred * weights) @ centred.T / freedom.clamp_min(0)
    return fresh((covariances if x is rows else convert(covariances, rows._dtype)).squeeze())


@public
def corrcoef(input: Tensor) -> Tensor:
    """The matrix of Pearson's correlations between the rows of `input`, whose columns are the observations."""
    x = floating(input)
    covariances = cov(widen(x))
    if not covariances._shape:
        return convert(covariances / covariances, x._dtype)
    deviations = covariances.diagonal().sqrt()
    return convert((covariances / deviations[:, None] / deviations).clamp(-1, 1), x._dtype)


@public
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts of elements in `bins` equal bins from `min` to `max`, or over the data's range if those are equal."""
    check_floating(input)
    x, low, high = widen(Tensor._alias(flattened(input))), min, max
    if low == high and x._shape[0]:
        low, high = item(x.min()), item(x.max())
    if low == high:
        low, high = low - 1, high + 1
    if integer(bins, "bins") <= 0 or not -math.inf < low < high < math.inf:
        raise refuse(f"cannot divide the range from {low} to {high} into {bins} bins")
    inside = (x >= low) & (x <= high)
    places = convert(((x - low) * bins / (high - low)).where(inside, 0), int64).clamp(0, bins - 1)
    counts = apply(Scatter(0, False, "add"), repeated(0, int64, (bins,), x), convert(inside, int64), places)
    return convert(counts, input._dtype)
