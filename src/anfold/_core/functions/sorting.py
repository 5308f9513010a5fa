"""Sorting, order statistics, and searching what is sorted. Every sort is stable."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from anfold._core.functions.comparison import isnan, where
from anfold._core.functions.pointwise import widen
from anfold._core.functions.reductions import ValuesAndIndices, amax, check_not_empty, reduced_shape
from anfold._core.ir.dtypes import bool_, float64, int32, int64, widened
from anfold._core.ir.layout import Ints
from anfold._core.ops.primitives.indexing import Bisect, Gather
from anfold._core.ops.primitives.random import PRECISION
from anfold._core.ops.primitives.reductions import Argsort, RunningMax
from anfold._core.tensor.arguments import axis_of, check_choice, check_floating, check_rank, integer, refuse
from anfold._core.tensor.building import (
    at_least_1d,
    beside,
    flattened,
    fresh,
    iota,
    moved,
    repeated,
    require,
    reshaped,
)
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, convert, result_dtype
from anfold._core.tensor.public import public

__all__ = [
    "argsort", "bucketize", "isin", "kthvalue", "median", "mode", "msort", "nanmedian", "nanquantile", "quantile",
    "searchsorted", "sort", "topk",
]  # fmt: skip


def _rows(x: Tensor, dim: int) -> tuple[Tensor, int]:
    return at_least_1d(x), axis_of(dim, len(x._shape))


def _order(x: Tensor, axis: int, descending: bool = False, ranks: Ints = ()) -> Tensor:
    """The places in sorted order. `ranks` are the first that is wanted and how many, by default all."""
    last = len(x._shape) - 1
    return moved(apply(Argsort(bool(descending)), moved(Tensor._alias(x), axis, last), sizes=ranks), last, axis)


def _picked(x: Tensor, axis: int, places: Tensor, shape: Ints) -> ValuesAndIndices:
    return ValuesAndIndices(reshaped(apply(Gather(axis, True), x, places), shape), reshaped(places, shape))


@public
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
    """The indices that sort `input` along `dim`, upwards unless `descending`. The sort is always stable."""
    return reshaped(_order(*_rows(input, dim), descending), input._shape)


@public
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = False) -> ValuesAndIndices:
    """`(values, indices)` sorted along `dim`, upwards unless `descending`. It is always stable, and NaN is greatest."""
    x, axis = _rows(input, dim)
    return _picked(x, axis, _order(x, axis, descending), input._shape)


@public
def msort(input: Tensor) -> Tensor:
    """The values of `input`, sorted upwards along axis 0."""
    return sort(input, 0).values


@public
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """`(values, indices)` of the `k` largest along `dim`, or the smallest if not `largest`. They are always sorted."""
    (x, axis), k = _rows(input, dim), integer(k, "k")
    if not 0 <= k <= x._shape[axis]:
        raise refuse(f"k={k} is out of range for an axis of size {x._shape[axis]}")
    places = _order(x, axis, largest, (0, k))
    return _picked(x, axis, places, places._shape if input._shape or not k else ())


def _ranked(input: Tensor, dim: int, keepdim: bool, find: Callable[[Tensor, int], Tensor]) -> ValuesAndIndices:
    """The element of each row at the place that `find` gives for the rows and their axis."""
    x, axis = _rows(input, dim)
    check_not_empty(x, (axis,), True)
    return _picked(x, axis, find(Tensor._alias(x), axis), reduced_shape(input._shape, (axis,), keepdim))


@public
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """`(values, indices)` of the `k`th smallest along `dim`, counted from 1. `keepdim` keeps that axis."""

    def find(x: Tensor, axis: int) -> Tensor:
        if not 1 <= integer(k, "k") <= x._shape[axis]:
            raise refuse(f"k={k} is out of range for an axis of size {x._shape[axis]}")
        return _order(x, axis, ranks=(integer(k, "k") - 1, 1))

    return _ranked(input, dim, keepdim, find)


def _median(input: Tensor, dim: int | None, keepdim: bool, skip_nan: bool) -> Any:
    def find(x: Tensor, axis: int) -> Tensor:
        middle = (x._shape[axis] - 1) // 2
        if not x._dtype.is_floating_point:
            return _order(x, axis, ranks=(middle, 1))
        if skip_nan:
            rank = ((~isnan(x)).sum(axis, keepdim=True) - 1).clamp_min(0) >> 1
            return apply(Gather(axis, True), _order(x, axis, ranks=(0, middle + 1)), rank)
        greatest, place = x.max(axis, keepdim=True)  # the first NaN, if there is one
        return where(isnan(greatest), place, _order(x, axis, ranks=(middle, 1)))

    if dim is not None:
        return _ranked(input, dim, keepdim, find)
    if keepdim:
        raise refuse("keepdim needs a dim", TypeError)
    if 0 in input._shape:
        return input.sum(dtype=input._dtype) * (math.nan if input._dtype.is_floating_point else 0)
    middle = _ranked(Tensor._alias(flattened(input)), 0, False, find).values
    if not input.requires_grad:
        return middle
    return amax(where((input == middle) | (isnan(input) & isnan(middle)), input, -math.inf))  # ties share the gradient


@public
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two; or `(values, indices)` of that along `dim`, which `keepdim` keeps."""
    return _median(input, dim, keepdim, skip_nan=False)


@public
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Like `median`, over only the elements that are not NaN."""
    return _median(input, dim, keepdim, skip_nan=True)


@public
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """`(values, indices)` of the most frequent value along `dim`: the smallest such value, and its last index."""

    def find(x: Tensor, axis: int) -> Tensor:
        ordered, order = sort(x, axis)
        places = iota(x._shape[axis], x, len(x._shape) - 1 - axis)
        run_starts = apply(RunningMax(axis), where(ordered != ordered.roll(1, axis), places, 0))
        return apply(Gather(axis, True), order, (places - run_starts).argmax(axis, keepdim=True))

    return _ranked(input, dim, keepdim, find)


def _quantile(
    input: Tensor, q: Tensor | float, dim: int | None, keepdim: bool, interpolation: str, skip_nan: bool
) -> Tensor:
    check_floating(input)
    check_choice(interpolation, "interpolation", ("linear", "lower", "higher", "midpoint", "nearest"))
    fractions = beside(convert(q, widened(input._dtype)), input)
    check_rank(fractions, 0, 1)
    valid = (fractions >= 0) & (fractions <= 1)
    fractions = require(fractions, valid, "quantile", "q must be between 0 and 1")
    x, axis = _rows(flattened(input) if dim is None else input, dim or 0)
    check_not_empty(x, tuple(range(len(x._shape))), False)
    last, length = len(x._shape) - 1, x._shape[axis]
    ordered = sort(moved(x, axis, last)).values
    numbers = (~isnan(ordered)).sum(-1, keepdim=True)
    if length > 2 ** PRECISION[fractions._dtype]:
        fractions = convert(fractions, float64)
    ranks = flattened(fractions) * (numbers - 1).clamp_min(0)
    if not skip_nan:
        ranks = ranks.masked_fill(numbers < length, length - 1)  # a row with a NaN gives NaN, which sorts last

    def at(places: Tensor) -> Tensor:
        return apply(Gather(last, True), ordered, convert(places, int64).clamp_max(length - 1))

    if interpolation in ("linear", "midpoint"):
        below, above = widen(at(ranks)), widen(at(ranks.ceil()))
        weight = convert(ranks.frac(), below._dtype) if interpolation == "linear" else 0.5
        result = convert(below.lerp(above, weight), input._dtype)
    else:
        result = at({"lower": Tensor.floor, "higher": Tensor.ceil, "nearest": Tensor.round}[interpolation](ranks))
    axes = tuple(range(len(input._shape))) if dim is None else (axis,)
    return fresh(moved(result, last, 0), fractions._shape + reduced_shape(input._shape, axes, keepdim))


@public
def quantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """The value below which the fraction `q` of the elements lie, along `dim` or in the whole tensor.

    A vector `q` adds a first axis, and `keepdim` keeps `dim` with size 1. Between two elements, `interpolation` is
    "linear", "lower", "higher", "midpoint" or "nearest".
    """
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=False)


@public
def nanquantile(
    input: Tensor, q: Tensor | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """Like `quantile`, over only the elements that are not NaN."""
    return _quantile(input, q, dim, keepdim, interpolation, skip_nan=True)


@public
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """The index at which each value of `input` would go into the last axis of `sorted_sequence` to keep it sorted.

    That is before equal elements, or after them with `right` or `side="right"`. The sequence is a vector, or has a row
    for each row of `input`; `sorter` has the indices that sort it, if it is not sorted. `out_int32` gives int32.
    """
    check_choice(side, "side", (None, "right") if right else (None, "left", "right"))
    check_rank(sorted_sequence, 1)
    dtype = result_dtype((sorted_sequence, input))
    edges, values = (Tensor._alias(convert(each, dtype)) for each in (sorted_sequence, input))
    if len(edges._shape) > 1 and edges._shape[:-1] != values._shape[:-1]:
        raise refuse(f"{list(edges._shape)} and {list(values._shape)} must agree in all but the last dimension")
    edges = edges if sorter is None else edges.gather(-1, sorter)
    return convert(apply(Bisect(bool(right) or side == "right"), edges, values), int32 if out_int32 else int64)


@public
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The bucket i of each value x, with `boundaries[i - 1] < x <= boundaries[i]`, for sorted `boundaries`.

    With `right`, a value on a boundary goes into the bucket above. `out_int32` gives int32 and not int64.
    """
    check_rank(boundaries, 1, 1)
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


@public
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """True where one of `elements` is among `test_elements`, or with `invert` is not.

    `assume_unique` changes nothing.
    """
    dtype = result_dtype((elements, test_elements))
    values, members = (Tensor._alias(convert(each, dtype)) for each in (elements, test_elements))
    members = flattened(members)
    if not members._shape[0]:
        return repeated(invert, bool_, values._shape, values)
    descending = sort(members, descending=True).values  # NaN first, where the search takes it for a low edge
    keys = [-each if dtype.is_floating_point else ~each for each in (descending, values)]
    places = apply(Bisect(False), *keys).clamp_max(members._shape[0] - 1)
    found = apply(Gather(0, False), descending, places) == values
    return ~found if invert else found
