"""Sums, products, extremes and scans along axes, and softmax."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from typing import Any, NamedTuple, overload

from anfold._core.functions.arithmetic import maximum, minimum
from anfold._core.functions.comparison import isnan, truth, where
from anfold._core.functions.pointwise import floating
from anfold._core.ir.dtypes import DType, bool_, int64, uint8, widened
from anfold._core.ir.layout import Ints
from anfold._core.ir.op import Op
from anfold._core.ops.composites.measures import Logsumexp
from anfold._core.ops.composites.softmax import LogSoftmax, Softmax
from anfold._core.ops.primitives.indexing import Gather
from anfold._core.ops.primitives.movement import Concat
from anfold._core.ops.primitives.reductions import Amax, Amin, ArgExtreme, Cumprod, Cumsum, Mean, Prod, RunningMax, Sum
from anfold._core.tensor.arguments import Dims, axis_of, check_floating, dtype_of, reduced_axes, refuse
from anfold._core.tensor.building import at_least_1d, flattened, fresh, iota, repeated, reshaped, sliced
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert
from anfold._core.tensor.public import public

__all__ = [
    "all", "amax", "amin", "aminmax", "any", "argmax", "argmin", "count_nonzero", "cummax", "cummin", "cumprod",
    "cumsum", "log_softmax", "logcumsumexp", "logsumexp", "max", "mean", "min", "nanmean", "nansum", "prod", "softmax",
    "sum",
]  # fmt: skip


class ValuesAndIndices(NamedTuple):
    """The elements that a function such as `max` or `sort` picked along an axis, and their indices along it."""

    values: Tensor
    indices: Tensor


class Extremes(NamedTuple):
    """The least and the greatest elements, from `aminmax`."""

    min: Tensor
    max: Tensor


def reduced(op: Callable[[Ints, bool], Op], x: Tensor, axes: Ints, keepdim: bool) -> Tensor:
    return apply(op(axes, bool(keepdim)), x) if axes else fresh(x)


def reduced_shape(shape: Ints, axes: Ints, keepdim: bool) -> Ints:
    return tuple([1 if axis in axes else n for axis, n in enumerate(shape) if keepdim or axis not in axes])


def _accumulated(x: Tensor, dtype: DType | None) -> Tensor:
    """`x` in the dtype that it is summed or multiplied in."""
    if dtype is None:
        return x if x._type.dtype.is_floating_point else convert(x, int64)
    return convert(x, dtype_of(dtype))


@public
def sum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum over the axes `dim`, by default all, which `keepdim` keeps with size 1.

    The input is first converted to `dtype`. Without one, integers and bools are summed as int64.
    """
    return reduced(Sum, _accumulated(input, dtype), reduced_axes(dim, len(input._shape)), keepdim)


@public
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product along `dim`, by default of all elements. `keepdim` and `dtype` are as in `sum`."""
    return reduced(Prod, _accumulated(input, dtype), reduced_axes(dim, len(input._shape)), keepdim)


@public
def mean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean over the axes `dim`, by default all, which `keepdim` keeps with size 1. `dtype` converts first."""
    x = convert(input, dtype_of(dtype, input._dtype))
    check_floating(x)
    return reduced(Mean, x, reduced_axes(dim, len(x._shape)), keepdim)


@public
def nansum(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Like `sum`, with each NaN counted as 0."""
    return sum(input.masked_fill(isnan(input), 0), dim, keepdim, dtype=dtype)


@public
def nanmean(input: Tensor, dim: Dims | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """Like `mean`, over only the elements that are not NaN."""
    check_floating(input)
    dtype = dtype_of(dtype, input._dtype)
    return convert(nansum(input, dim, keepdim, dtype=widened(dtype)) / sum(~isnan(input), dim, keepdim), dtype)


@public
def count_nonzero(input: Tensor, dim: Dims | None = None) -> Tensor:
    """How many elements are not zero, over the axes `dim`, by default all."""
    return sum(truth(input), dim)


def _quantifier(name: str, op: type[Amax | Amin], vacuous: bool, doc: str) -> Callable[..., Tensor]:
    def quantify(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
        axes = () if dim in ((), []) else reduced_axes(dim, len(input._shape))
        if 0 in input._shape:
            result = repeated(vacuous, bool_, reduced_shape(input._shape, axes, keepdim), input)
        else:
            result = reduced(op, truth(input), axes, keepdim)
        return convert(result, uint8) if input._dtype is uint8 else result

    quantify.__doc__ = doc
    return public(quantify, name)


all = _quantifier("all", Amin, vacuous=True, doc="Whether all elements are nonzero, over `dim` as in `sum`.")
any = _quantifier("any", Amax, vacuous=False, doc="Whether any element is nonzero, over `dim` as in `sum`.")


def check_not_empty(x: Tensor, axes: Ints, named: bool) -> None:
    if builtins.any(x._shape[axis] == 0 for axis in axes):
        raise refuse(f"cannot reduce an axis of size 0, in {list(x._shape)}", IndexError if named else RuntimeError)


def _extreme(op: type[Amax | Amin], x: Tensor, dim: Dims | None, keepdim: bool) -> Tensor:
    axes = reduced_axes(dim, len(x._shape))
    check_not_empty(x, axes, dim not in (None, (), []))
    return reduced(op, x, axes, keepdim)


@public
def amax(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The maximum over the axes `dim`, by default all, which `keepdim` keeps. Ties share the gradient."""
    return _extreme(Amax, input, dim, keepdim)


@public
def amin(input: Tensor, dim: Dims | None = None, keepdim: bool = False) -> Tensor:
    """The minimum over the axes `dim`, by default all, which `keepdim` keeps. Ties share the gradient."""
    return _extreme(Amin, input, dim, keepdim)


@public
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """`(min, max)` along `dim`, by default of all elements. `keepdim` keeps that axis with size 1."""
    return Extremes(amin(input, dim, keepdim), amax(input, dim, keepdim))


def _placed_extreme(x: Tensor, dim: int, keepdim: bool, greatest: bool) -> ValuesAndIndices:
    axis = axis_of(dim, len(x._shape))
    rows = at_least_1d(x)
    check_not_empty(rows, (axis,), True)
    return ValuesAndIndices(*apply_all(ArgExtreme(axis, bool(keepdim) and rows is x, greatest), rows))


@overload
def max(input: Tensor, other: Tensor | None = None, /) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@public
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The greatest element; or `(values, indices)` of the greatest along `dim`; or `maximum` with a tensor `other`."""
    if isinstance(dim, Tensor) or other is not None:
        return maximum(input, dim if other is None else other)
    return amax(input, None, keepdim) if dim is None else _placed_extreme(input, dim, keepdim, True)


@overload
def min(input: Tensor, other: Tensor | None = None, /) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@public
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """The least element; or `(values, indices)` of the least along `dim`; or `minimum` with a tensor `other`."""
    if isinstance(dim, Tensor) or other is not None:
        return minimum(input, dim if other is None else other)
    return amin(input, None, keepdim) if dim is None else _placed_extreme(input, dim, keepdim, False)


def _place_of_extreme(x: Tensor, dim: int | None, keepdim: bool, greatest: bool) -> Tensor:
    x = Tensor._alias(x)
    if dim is not None:
        return _placed_extreme(x, dim, keepdim, greatest).indices
    return reshaped(_placed_extreme(flattened(x), 0, False, greatest).indices, (1,) * len(x._shape) if keepdim else ())


@public
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first maximum along `dim`, which `keepdim` keeps; or, without `dim`, in the flattened tensor."""
    return _place_of_extreme(input, dim, keepdim, True)


@public
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first minimum along `dim`, which `keepdim` keeps; or, without `dim`, in the flattened tensor."""
    return _place_of_extreme(input, dim, keepdim, False)


@public
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(x)))` over the axes `dim`, without overflow. `keepdim` keeps them with size 1."""
    x, axes = floating(input), reduced_axes(dim, len(input._shape))
    return reduced(Sum, x, axes, keepdim).log() if 0 in x._shape else reduced(Logsumexp, x, axes, keepdim)


def _along(op: Callable[[int], Op], x: Tensor, dim: int) -> Tensor:
    return reshaped(apply(op(axis_of(dim, len(x._shape))), at_least_1d(x)), x._shape)


@public
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sums along `dim`. The input is first converted to `dtype`, for integers by default int64."""
    return _along(Cumsum, _accumulated(input, dtype), dim)


@public
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running products along `dim`. The input is first converted to `dtype`, for integers by default int64."""
    return _along(Cumprod, _accumulated(input, dtype), dim)


def _running_extreme(x: Tensor, keys: Tensor, dim: int) -> ValuesAndIndices:
    """The elements of `x` at the latest places where `keys` was greatest so far."""
    axis, keys = axis_of(dim, len(x._shape)), at_least_1d(keys)
    leads = (keys == apply(RunningMax(axis), keys)) | isnan(keys)
    places = apply(RunningMax(axis), where(leads, iota(keys._shape[axis], keys, len(keys._shape) - 1 - axis), 0))
    values = apply(Gather(axis, True), at_least_1d(x), places)
    return ValuesAndIndices(reshaped(values, x._shape), reshaped(places, x._shape))


@public
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """`(values, indices)` of the running maximum along `dim`. Of equal elements, the last counts."""
    return _running_extreme(input, input, dim)


@public
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """`(values, indices)` of the running minimum along `dim`. Of equal elements, the last counts."""
    return _running_extreme(input, -input if input._dtype.is_floating_point else ~input, dim)


@public
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(x)))` along `dim`, without overflow."""
    check_floating(input)
    axis, x = axis_of(dim, len(input._shape)), convert(at_least_1d(input), widened(input._dtype))
    length = x._shape[axis]
    # A scan of `logaddexp` in doubling steps: subtracting one maximum would make the early sums underflow.
    for reach in (2**level for level in range(math.ceil(math.log2(length or 1)))):
        joined = sliced(x, axis, reach, length - reach).logaddexp(sliced(x, axis, 0, length - reach))
        x = apply(Concat(axis), sliced(x, axis, 0, reach), joined)
    return fresh(convert(x, input._dtype), input._shape)


def _normalised(op: Callable[[int], Op], x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = x if dtype is None else convert(x, dtype_of(dtype))
    check_floating(x)
    return _along(op, x, dim)


@public
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(x) / sum(exp(x))`, with the sum along `dim`. The input is first converted to `dtype`, if given."""
    return _normalised(Softmax, input, dim, dtype)


@public
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`x - log(sum(exp(x)))`, with the sum along `dim`. The input is first converted to `dtype`, if given."""
    return _normalised(LogSoftmax, input, dim, dtype)
