"""Gathering and scattering along one axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, NamedTuple, ParamSpec

from anfold._core.differentiation.mode import mode
from anfold._core.functions.pointwise import widen
from anfold._core.functions.selection import check_mask, coordinates
from anfold._core.ir.dtypes import HALVES, bool_, extremes, int32, int64
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites import elementary
from anfold._core.ops.primitives.indexing import CheckIndex, Gather, Scatter
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Concat
from anfold._core.support.errors import OutOfRangeError, error
from anfold._core.tensor.arguments import (
    Dims,
    axis_of,
    check_choice,
    check_limits,
    check_same_dtype,
    joint_shape,
    refuse,
    shape_of,
    with_extent,
)
from anfold._core.tensor.building import (
    at_least_1d,
    beside,
    flattened,
    fresh,
    iota,
    repeated,
    reshaped,
    sliced,
    stretched,
)
from anfold._core.tensor.dispatch import apply, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, constant, convert, element, evaluate
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import has_windows, writing

__all__ = [
    "gather", "index_add", "index_copy", "index_fill", "index_reduce", "index_select", "masked_scatter", "scatter",
    "scatter_add", "scatter_reduce", "take", "take_along_dim", "unravel_index",
]  # fmt: skip

LEAST_SPARSE_SIZE = 1 << 16  # elements; a smaller tensor is copied in the time that a few more ops take
SPARSE_SHARE = 16  # reaching single elements costs this many times as much for each as a copy
P = ParamSpec("P")

REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


def checked(index: Tensor, extent: int, op: str, wrap: bool = False) -> Tensor:
    """`index` as int64 places in an axis of `extent`."""
    if index._dtype is not int64 and index._dtype is not int32:
        if 0 not in index._shape:
            raise error(OutOfRangeError, op, f"expected indices of int64 or int32, got {index._dtype.name}")
        index = convert(index, int64)
    return apply(CheckIndex(op, wrap), index, sizes=(extent,))


def _corner(x: Tensor, shape: Ints) -> Tensor:
    for axis, extent in enumerate(shape):
        x = sliced(x, axis, 0, extent)
    return x


def _check_covers(x: Tensor, index: Tensor, axis: int | None, role: str) -> None:
    """Refuse an index that reaches beyond `x` on an axis other than `axis`."""
    if len(x._shape) != len(index._shape) or any(n > x._shape[a] for a, n in enumerate(index._shape) if a != axis):
        raise refuse(f"an index of {list(index._shape)} does not fit the {role} of {list(x._shape)}")


def _gather(x: Tensor, dim: int, index: Tensor, op: str, wrap: bool = False) -> Tensor:
    axis, table, places = axis_of(dim, len(x._shape)), at_least_1d(x), at_least_1d(index)
    if 0 in index._shape:
        return fresh(sliced(flattened(x), 0, 0, 0), index._shape)
    _check_covers(table, places, axis, "input")
    extent = table._shape[axis]
    table = _corner(table, with_extent(places._shape, axis, extent))
    return reshaped(apply(Gather(axis, True), table, checked(places, extent, op, wrap)), index._shape)


@public
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """The elements that `index` picks along `dim`. For dim 0 of a matrix, `result[i, j] = input[index[i, j], j]`.

    `index` has the rank of `input`, and the result has its shape. `sparse_grad=True` is not supported.
    """
    if sparse_grad:
        raise refuse("sparse_grad=True is not supported", NotImplementedError)
    return _gather(input, dim, index, "gather")


@public
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Like `gather`, but `input` and `indices` broadcast on the other axes. Without `dim`, both are flattened."""
    if dim is None:
        return _gather(flattened(input), 0, flattened(indices), "take_along_dim", wrap=True)
    if len(input._shape) != len(indices._shape):
        raise refuse(f"input and indices must have one rank, got {list(input._shape)} and {list(indices._shape)}")
    axis, both = axis_of(dim, len(input._shape)), (at_least_1d(input), at_least_1d(indices))
    shape = joint_shape(*[with_extent(each._shape, axis, 1) for each in both])
    table, places = (stretched(each, with_extent(shape, axis, each._shape[axis])) for each in both)
    return reshaped(_gather(table, axis, places, "take_along_dim", wrap=True), places._shape if input._shape else ())


@public
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements of the flattened `input` at `index`, in the shape of `index`."""
    return apply(Gather(0, False), flattened(input), checked(index, input._type.size, "take", wrap=True))


def _slice_places(x: Tensor, dim: int, index: Tensor, op: str, wrap: bool = False) -> tuple[int, Tensor, Ints]:
    """The axis, the checked places along it, and the shape of the slices at those places."""
    axis, shape = axis_of(dim, len(x._shape)), x._shape or (1,)
    if len(index._shape) > 1:
        raise refuse(f"the index must be a vector, got the shape {list(index._shape)}", IndexError)
    places = checked(at_least_1d(index), shape[axis], op, wrap)
    return axis, places, check_limits(with_extent(shape, axis, *places._shape))


@public
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices of `input` along `dim` at the positions in the vector `index`."""
    axis, places, shape = _slice_places(input, dim, index, "index_select")
    return reshaped(apply(Gather(axis, False), at_least_1d(input), places), shape if input._shape else ())


class Scattering(NamedTuple):
    """Updates and their checked places, ready for a tensor of at least one dimension."""

    axis: int
    along: bool
    updates: Tensor
    places: Tensor
    reduce: str = ""  # a key of REDUCTIONS, or empty to replace
    include_self: bool = True

    def op(self, combine: str | None = None) -> Scatter:
        return Scatter(self.axis, self.along, REDUCTIONS.get(self.reduce, "") if combine is None else combine)

    def is_one_op(self, x: Tensor) -> bool:
        return bool(x._shape) and self.include_self and self.reduce != "mean" and self._reach(x) == x._shape

    def _reach(self, x: Tensor) -> Ints:
        return with_extent(self.updates._shape, self.axis, x._shape[self.axis])

    def _put(self, combine: str, into: Tensor, number: float) -> Tensor:
        updates = stretched(beside(constant(number, into._dtype), into), self.updates._shape)
        return apply(self.op(combine), into, updates, self.places)

    def applied_to(self, x: Tensor) -> Tensor:
        if not x._shape:
            return fresh(self.applied_to(at_least_1d(x)), ())
        if (reach := self._reach(x)) != x._shape:
            result = fresh(x)
            result[tuple(map(slice, reach))] = self.applied_to(_corner(x, reach))
            return result
        if self.reduce == "mean" and x._dtype in HALVES:  # the sum may overflow where the mean does not
            return convert(self._replace(updates=widen(self.updates)).applied_to(widen(x)), x._dtype)
        if not self.include_self:
            lowest, highest = extremes(x._dtype)
            x = self._put("", x, {"prod": 1, "amax": lowest, "amin": highest}.get(self.reduce, 0))
        result = apply(self.op(), x, self.updates, self.places)
        if self.reduce != "mean":
            return result
        counts = self._put("add", repeated(self.include_self, int64, x._shape, x), 1).clamp_min(1)
        return result / counts if x._dtype.is_floating_point else convert(result // counts, x._dtype)


def _scatterers(
    plan: Callable[Concatenate[Tensor, P], Scattering],
) -> tuple[Callable[Concatenate[Tensor, P], Tensor], Callable[Concatenate[Tensor, P], Tensor]]:
    """The public function that carries out `plan` and has its docstring, and the in-place form of that."""
    name = plan.__name__.removeprefix("_plan_")

    def copying(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return plan(input, *args, **kwargs).applied_to(input)

    def writing(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return scatter_into(input, plan(input, *args, **kwargs), name + "_")

    both: Any = [functools.wraps(plan)(function) for function in (copying, writing)]
    both[1].__doc__ = f"`{name}` in place: {plan.__doc__}"
    return public(both[0], name), public(both[1], name + "_")


def scatter_into(x: Tensor, scattering: Scattering, op: str) -> Tensor:
    with writing:
        if scattering.is_one_op(x):
            apply_in_place(scattering.op(), op, 1, x, scattering.updates, scattering.places)
            return x
        axis, along, updates, places, reduce, include_self = scattering
        if along and include_self and reduce != "mean" and are_few_of(x, updates._shape, updates):
            rank = len(x._shape)
            index = [iota(extent, x, rank - 1 - other) for other, extent in enumerate(places._shape)]
            write_elements(x, [*index[:axis], places, *index[axis + 1 :]], updates, REDUCTIONS.get(reduce, ""), op)
            return x
        return x._assign(scattering.applied_to(x), op)


def are_few_of(x: Tensor, picked: Ints, *others: Tensor) -> bool:
    """Whether an eager op on elements of the shape `picked` can reach them through `as_row`, and so spare a copy."""
    if mode.trace is not None or (mode.grad and any(each.requires_grad for each in (x, *others))):
        return False
    few = x._type.size >= max(LEAST_SPARSE_SIZE, SPARSE_SHARE * math.prod(picked))
    return few and x._logical_layout().is_dense() and not has_windows(x._view)


def as_row(x: Tensor, index: Sequence[Tensor], picked: Ints) -> tuple[Tensor, Tensor]:
    """A view of the memory of `x`, and where the elements lie in it that have the places `index` along each axis."""
    layout = x._logical_layout()
    steps = [places if stride == 1 else places * stride for places, stride in zip(index, layout.strides)]
    return x.permute(layout.order()).view(-1), stretched(functools.reduce(operator.add, steps), picked)


def write_elements(x: Tensor, index: Sequence[Tensor], updates: Tensor, combine: str, op: str) -> None:
    row, places = as_row(x, index, updates._shape)
    apply_in_place(Scatter(0, False, combine), op, 1, row, updates, places)


def _elements(x: Tensor, dim: int, index: Tensor, source: Operand, op: str) -> Scattering:
    axis, table = axis_of(dim, len(x._shape)), at_least_1d(x)
    places = reshaped(index, (0,) * len(table._shape)) if 0 in index._shape else at_least_1d(index)
    _check_covers(table, places, axis, "input")
    if not isinstance(source, Tensor):
        updates = stretched(beside(element(source, x._dtype), x), places._shape)
    elif 0 in index._shape:
        updates = reshaped(sliced(flattened(source), 0, 0, 0), places._shape)
    else:
        _check_covers(at_least_1d(source), places, None, "source")
        updates = _corner(at_least_1d(source), places._shape)
    check_same_dtype(x, updates)
    return Scattering(axis, True, updates, checked(places, table._shape[axis], op))


def _plan_scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Scattering:
    """`input` with `src` written at `index` along `dim`: for dim 0, `result[index[i, j], j] = src[i, j]`.

    A number `value` may take the place of `src`. `reduce`, "add" or "multiply", combines with what is there. Without
    it, the last of repeated indices wins.
    """
    check_choice(reduce, "reduce", (None, "add", "multiply"))
    source = value if src is None else src
    if source is None or (src is not None and value is not None):
        raise refuse("expected either src or value", TypeError)
    reduction = {None: "", "add": "sum", "multiply": "prod"}[reduce]
    return _elements(input, dim, index, source, "scatter")._replace(reduce=reduction)


def _plan_scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Scattering:
    """`input` with `src` added at `index` along `dim`: for dim 0, `result[index[i, j], j] += src[i, j]`."""
    return _elements(input, dim, index, src, "scatter_add")._replace(reduce="sum")


def _plan_scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Scattering:
    """Like `scatter_add`, but combines by `reduce`: "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element of `input` that gets updates does not take part in their reduction.
    """
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    check_choice(reduce, "reduce", tuple(REDUCTIONS))
    return _elements(input, dim, index, src, "scatter_reduce")._replace(reduce=reduce, include_self=include_self)


def _slices(x: Tensor, dim: int, index: Tensor, source: Tensor, op: str, reduce: str = "") -> Scattering:
    check_same_dtype(x, source)
    axis, places, shape = _slice_places(x, dim, index, op)
    if (source._shape or (1,)) != shape:
        raise error(
            OutOfRangeError, op, f"this input and index need a source of {list(shape)}, got {list(source._shape)}"
        )
    return Scattering(axis, False, at_least_1d(source), places, reduce)


def _plan_index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Operand = 1) -> Scattering:
    """`input` with `alpha` times slice i of `source` added to its slice `index[i]`, both along `dim`."""
    if type(alpha) is not int or alpha != 1:
        source = evaluate(elementary.scaled, source, then=[alpha])
    return _slices(input, dim, index, source, "index_add", "sum")


def _plan_index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Scattering:
    """`input` with slice i of `source` in the place of its slice `index[i]`, both along `dim`."""
    return _slices(input, dim, index, source, "index_copy")


def _plan_index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Scattering:
    """Like `index_add`, but combines by `reduce`: "prod", "mean", "amax" or "amin".

    Without `include_self`, a slice of `input` that gets updates does not take part in their reduction.
    """
    check_choice(reduce, "reduce", ("prod", "mean", "amax", "amin"))
    return _slices(input, dim, index, source, "index_reduce", reduce)._replace(include_self=include_self)


scatter, scatter_ = _scatterers(_plan_scatter)
scatter_add, scatter_add_ = _scatterers(_plan_scatter_add)
scatter_reduce, scatter_reduce_ = _scatterers(_plan_scatter_reduce)
index_add, index_add_ = _scatterers(_plan_index_add)
index_copy, index_copy_ = _scatterers(_plan_index_copy)
index_reduce, index_reduce_ = _scatterers(_plan_index_reduce)


@public
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`input` with the number `value` in its slices along `dim` at the positions in the vector `index`."""
    axis, places, _ = _slice_places(input, dim, index, "index_fill", wrap=True)
    unmarked = repeated(False, bool_, (input._shape or (1,))[axis : axis + 1], input)
    marked = apply(
        Scatter(0, False, ""), unmarked, stretched(beside(constant(True, bool_), input), places._shape), places
    )
    return input.masked_fill(
        reshaped(marked, input._shape[axis : axis + 1] + (1,) * len(input._shape[axis + 1 :])), value
    )


@public
def index_fill_(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`index_fill` in place: set the slices along `dim` at the positions in the vector `index` to `value`."""
    if isinstance(value, Tensor) and value._grad_edge() is not None:  # a repeated index must count once in its gradient
        with writing:
            return input._assign(index_fill(input, dim, index, value), "index_fill_")
    axis, places, shape = _slice_places(input, dim, index, "index_fill_", wrap=True)
    updates = stretched(beside(element(value, input._dtype), input), shape)
    return scatter_into(input, Scattering(axis, False, updates, places), "index_fill_")


@public
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the elements of `source`, one after the other, wherever `mask` is True."""
    check_mask(mask)
    check_same_dtype(input, source)
    shape = joint_shape(input._shape, mask._shape)
    taken = flattened(stretched(mask, shape)).cumsum(0)
    enough = Require(OutOfRangeError, "masked_scatter", "the mask has more true elements than the source's {0}")
    taken = apply(enough, taken, taken <= source._type.size, sizes=(source._type.size,))
    supply = apply(Concat(0), repeated(0, source._dtype, (1,), source), flattened(source))
    return reshaped(apply(Gather(0, False), supply, taken), shape).where(mask, input)


@public
def unravel_index(indices: Tensor, shape: Dims) -> tuple[Tensor, ...]:
    """The coordinates of the row-major `indices` into a tensor of `shape`, as one tensor per axis."""
    extents = shape_of(shape)
    return tuple(coordinates(checked(indices, math.prod(extents), "unravel_index"), extents))
