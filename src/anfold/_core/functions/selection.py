"""Functions whose result has a shape that depends on values, so that under `jit` each is a read."""

from __future__ import annotations

from typing import Any, Literal, overload

from anfold._core.functions.comparison import truth, where
from anfold._core.functions.exchange import item, number_of
from anfold._core.functions.joining import cat, stack
from anfold._core.ir.dtypes import INTEGERS, bool_, float32, float64, int64
from anfold._core.ir.layout import Ints, dense_strides
from anfold._core.ops.primitives.indexing import Gather, Scatter
from anfold._core.tensor.arguments import axis_of, integer, joint_shape, refuse
from anfold._core.tensor.building import at_least_1d, flattened, iota, moved, repeated, reshaped, sliced, stretched
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert
from anfold._core.tensor.public import public

__all__ = ["argwhere", "bincount", "masked_select", "nonzero", "unique", "unique_consecutive"]


def true_places(mask: Tensor, op: str) -> Tensor:
    """The row-major places where a bool tensor is true."""
    return true_places_of_count(mask, number_of(mask.sum(), op))


def true_places_of_count(mask: Tensor, count: int) -> Tensor:
    flat = flattened(mask)
    slots = where(flat, flat.cumsum(0), 0)  # false elements all go to slot 0, which is then cut off
    places = apply(Scatter(0, False, ""), repeated(0, int64, (count + 1,), flat), iota(flat._shape[0], flat), slots)
    return sliced(places, 0, 1, count)


def coordinates(places: Tensor, shape: Ints) -> list[Tensor]:
    """With one division for each axis but the last, since no processor divides integers in vectors."""
    found = []
    for stride in dense_strides(shape)[:-1]:
        found.append(places.div(max(stride, 1), rounding_mode="trunc"))
        places = places.sub(found[-1], alpha=stride)
    return [*found, places] if shape else []


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
@public
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The coordinates of the nonzero elements, as [count, axes], or with `as_tuple` as one vector per axis."""
    places = true_places(truth(input), "nonzero")
    if as_tuple:
        return tuple(coordinates(places, input._shape or (1,)))
    if not input._shape:
        return repeated(0, int64, (places._shape[0], 0), input)
    return stack(coordinates(places, input._shape), 1)


@public
def argwhere(input: Tensor) -> Tensor:
    """The coordinates of the nonzero elements in row-major order, as [count, axes]."""
    return nonzero(input)


def check_mask(mask: Tensor) -> None:
    if mask._dtype is not bool_:
        raise refuse(f"expected a bool mask, got {mask._dtype.name}")


@public
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements of `input` where the bool tensor `mask` is True. The two broadcast."""
    check_mask(mask)
    shape = joint_shape(input._shape, mask._shape)
    places = true_places(stretched(mask, shape), "masked_select")
    return apply(Gather(0, False), flattened(stretched(input, shape)), places)


def _by_counting(x: Tensor, least: int, greatest: int, inverse_shape: Ints | None, with_counts: bool) -> list[Tensor]:
    """The results of `unique` for a vector of integers from a range so narrow that a table of it beats a sort."""
    offsets = convert(x, int64) - least
    ones = stretched(repeated(1, int64, (), x), x._shape)
    counts = apply(Scatter(0, False, "add"), repeated(0, int64, (greatest - least + 1,), x), ones, offsets)
    present = true_places(counts > 0, "unique")
    results = [convert(present + least, x._dtype)]
    if inverse_shape is not None:
        results.append(reshaped(apply(Gather(0, False), (counts > 0).cumsum(0) - 1, offsets), inverse_shape))
    return [*results, counts[present]] if with_counts else results


def _distinct(input: Tensor, dim: int | None, adjacent_only: bool, return_inverse: bool, return_counts: bool) -> Any:
    """Groups equal elements, or equal slices along `dim`."""
    axis = 0 if dim is None else axis_of(dim, len(input._shape))
    x = Tensor._alias(flattened(input) if dim is None else at_least_1d(input))
    count = x._shape[axis]
    if len(x._shape) == 1 and x._dtype in INTEGERS and count and not adjacent_only:
        least, greatest = item(x.min()), item(x.max())
        if greatest - least < count:
            counted = _by_counting(x, least, greatest, input._shape if return_inverse else None, return_counts)
            return tuple(counted) if len(counted) > 1 else counted[0]
    rows = reshaped(moved(x, axis, 0), (count, x._type.size // max(count, 1)))
    columns = () if adjacent_only else rows.unbind(1)
    order = columns[-1].argsort() if columns else iota(count, x)
    for column in reversed(columns[:-1]):
        order = order[column[order].argsort()]
    ordered = apply(Gather(0, False), rows, order) if columns else rows
    starts = (ordered != ordered.roll(1, 0)).any(1) | (iota(count, x) == 0)
    firsts = true_places(starts, "unique")
    results = [apply(Gather(axis, False), x, order[firsts] if columns else firsts)]
    if return_inverse:
        inverse = apply(Scatter(0, False, ""), order, starts.cumsum(0) - 1, order)
        results.append(reshaped(inverse, input._shape) if dim is None else inverse)
    if return_counts:
        results.append(cat([firsts, repeated(count, int64, (1,), x)]).diff())
    return tuple(results) if len(results) > 1 else results[0]


@public
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or distinct slices along `dim`, in ascending order whatever `sorted` says.

    `return_inverse` also gives the index in the result of each one of `input`, and `return_counts` how often each
    occurs.
    """
    return _distinct(input, dim, False, return_inverse, return_counts)


@public
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Like `unique`, but merges only runs of equal neighbours, and keeps their order."""
    return _distinct(input, dim, True, return_inverse, return_counts)


@public
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each of 0, 1, 2... occurs in the vector `input`, or the sum of its `weights` there.

    The result reaches to the greatest value, and has at least `minlength` elements.
    """
    if len(input._shape) != 1 or (input._shape[0] and (input._dtype not in INTEGERS or item(input.min()) < 0)):
        raise refuse(f"expected a vector of integers that are not negative, got {input._type}")
    if integer(minlength, "minlength") < 0:
        raise refuse(f"minlength cannot be negative, got {minlength}")
    if weights is None:
        weights = repeated(1, int64, input._shape, input)
    elif weights._shape != input._shape:
        raise refuse(f"expected weights of {list(input._shape)}, got {list(weights._shape)}")
    elif weights._dtype is not float32:
        weights = convert(weights, float64)
    bins = max(minlength, item(input.max()) + 1 if input._shape[0] else 0)
    return apply(Scatter(0, False, "add"), repeated(0, weights._dtype, (bins,), input), weights, convert(input, int64))
