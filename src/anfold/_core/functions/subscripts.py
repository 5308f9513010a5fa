"""`x[key]` and `x[key] = value`. Ints, slices, None and ... make a view, in which tensors then gather or scatter."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anfold._core.differentiation.mode import mode
from anfold._core.functions.creation import tensor
from anfold._core.functions.exchange import item
from anfold._core.functions.indexing import are_few_of, as_row, checked, write_elements
from anfold._core.functions.mutation import overwrite
from anfold._core.functions.selection import coordinates, true_places
from anfold._core.functions.shapes import place_in, viewed_as
from anfold._core.ir.dtypes import bool_, int64, uint8
from anfold._core.ir.layout import Ints, inverse_order
from anfold._core.ops.primitives.indexing import Gather, Scatter
from anfold._core.ops.primitives.movement import Slice
from anfold._core.runtime.device import CPU
from anfold._core.tensor.arguments import check_limits, check_same_dtype, joint_shape, refuse, tensors_of, with_extent
from anfold._core.tensor.building import at_least_1d, beside, fresh, iota, permuted, repeated, reshaped, stretched
from anfold._core.tensor.dispatch import apply, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert, element
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import has_windows, writing
from anfold._core.tensor.views import pending_select, view

__all__ = ["index_put"]

FIRST_AXIS = Slice((0,), (0,))
SHORT_LIST = 32  # PyTorch reads a list shorter than this as a tuple of indices, if it holds more than numbers
PLAIN_PARTS = frozenset({int, type(None), type(...)})

_Plan = tuple[Slice | None, Ints, Ints, dict[int, Tensor]]  # a slice with its sizes, the shape then, and the tensors


def _entry(part: Any) -> Any:
    """One part of a key as an int, a slice, None, ..., a bool or a tensor."""
    if part.__class__ in (int, slice, bool) or part is None or part is ...:
        return part
    if isinstance(part, list | tuple | range | np.ndarray | np.bool_):
        part = tensor(part)
        if part._dtype not in (bool_, uint8) and (0 in part._shape or not part._dtype.is_floating_point):
            part = convert(part, int64)
    if not isinstance(part, Tensor):
        if not hasattr(part, "__index__"):
            raise refuse(
                f"only ints, slices, None, ... and integer or bool tensors are indices, got {part!r}", IndexError
            )
        return operator.index(part)
    if part._dtype.is_floating_point:
        raise refuse(f"tensors used as indices must be of integers or bools, got {part._dtype.name}", IndexError)
    if part._dtype is uint8:
        return convert(part, bool_)
    if not part._shape and part._dtype is not bool_:
        return item(part) if mode.trace is None else convert(part, int64)
    return part


def _axes_used(entry: Any) -> int:
    if isinstance(entry, Tensor):
        return len(entry._shape) if entry._dtype is bool_ else 1
    return entry.__class__ in (int, slice)


def _entries(key: Any, rank: int) -> list[Any]:
    """The parts of a key, with slices in the place of `...`."""
    if type(key) is list and len(key) < SHORT_LIST and not all(np.isscalar(part) for part in key):
        key = tuple(key)
    entries = [_entry(part) for part in (key if isinstance(key, tuple) else (key,))]
    spare = rank - sum(map(_axes_used, entries))
    if spare < 0:
        raise refuse(f"too many indices for a tensor of {rank} dimensions", IndexError)
    ellipses = [place for place, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise refuse("an index can only have one ellipsis", IndexError)
    for place in ellipses:
        entries[place : place + 1] = [slice(None)] * spare
    return entries


def _bounds(part: slice, extent: int) -> Ints:
    """The start, length and step."""
    if part.step is not None and operator.index(part.step) <= 0:
        raise refuse(
            f"the step of a slice must be greater than zero, got {part.step}. To reverse, use flip", ValueError
        )
    step = 1 if part.step is None else operator.index(part.step)
    start, stop = _clipped(part.start, 0, extent), _clipped(part.stop, extent, extent)
    length = max(0, (stop - start + step - 1) // step)
    return start, length, step if length > 1 else 1


def _clipped(bound: Any, missing: int, extent: int) -> int:
    """As in `slice.indices`, which would tie a recipe to the present sizes."""
    if bound is None:
        return missing
    place: int = bound if bound.__class__ is int else operator.index(bound)
    return max(0, place + extent) if place < 0 else min(place, extent)


def _basic_view(x: Tensor, key: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """What the ints, slices and None pick (`x` itself if that is all), and the key's tensors by their axis there."""
    plain = _plain_key(key)
    op, sizes, final, tensors = _plan(x._shape, key, x) if plain is None else _plain_plan(x._type.shape, plain)
    if op is not None:
        x = view(op, x, sizes)
    if tensors and x._device is not CPU:
        tensors = {axis: index._placed(x._device) for axis, index in tensors.items()}
    return x if final == x._type.shape else viewed_as(x, check_limits(final)), tensors


def _plain_key(key: Any) -> tuple[Any, ...] | None:
    """A key of only ints, None, ... and slices of ints, in a form that can be hashed."""
    parts = []
    for part in key if type(key) is tuple else (key,):
        fields = (part.start, part.stop, part.step) if type(part) is slice else (part,)
        if not PLAIN_PARTS.issuperset(map(type, fields)):
            return None
        parts.append(fields)
    return tuple(parts)


@functools.lru_cache(maxsize=1024)
def _plain_plan(shape: Ints, key: tuple[Any, ...]) -> _Plan:
    return _plan(shape, tuple([slice(*fields) if len(fields) > 1 else fields[0] for fields in key]), None)


def _plan(old: Ints, key: Any, x: Any) -> _Plan:
    """`x` is needed only for a bool in the key."""
    axis = 0
    axes: list[int] = []
    dropped: list[int] = []
    sizes: list[int] = []
    shape: list[int] = []
    tensors: dict[int, Tensor] = {}
    for entry in _entries(key, len(old)):
        if entry.__class__ is int:
            axes.append(axis)
            dropped.append(axis)
            sizes += (place_in(entry, old[axis], axis), 1, 1)
        elif type(entry) is slice:
            bounds = _bounds(entry, old[axis])
            shape.append(bounds[1])
            if bounds[1] != old[axis]:
                axes.append(axis)
                sizes += bounds
        elif not (used := _axes_used(entry)):
            if entry is not None:
                tensors[len(shape)] = repeated(entry, bool_, (1,), x) if type(entry) is bool else at_least_1d(entry)
            shape.append(1)
        else:
            if entry._dtype is bool_ and entry._shape != old[axis : axis + used]:
                raise refuse(
                    f"a mask of {list(entry._shape)} does not match {list(old)} at dimension {axis}", IndexError
                )
            tensors[len(shape)] = entry
            shape += old[axis : axis + used]
        axis += _axes_used(entry)
    return Slice(tuple(axes), tuple(dropped)) if axes else None, tuple(sizes), (*shape, *old[axis:]), tensors


class Addressing(NamedTuple):
    """Index tensors as places along one axis of a table: the tensor in `order`, with its indexed axes merged."""

    order: Ints
    table_shape: Ints
    axis: int
    places: Tensor
    indices: dict[int, Tensor]  # by the tensor's own axes, and checked

    @property
    def picked_shape(self) -> Ints:
        return check_limits(with_extent(self.table_shape, self.axis, *self.places._shape))

    def along_each_axis(self, shape: Ints) -> list[Tensor]:
        """The picked elements' places along each axis of a tensor of `shape`, which broadcast to `picked_shape`."""
        rank, found = len(self.picked_shape), {}
        after = rank - self.axis - len(self.places._shape)
        for place, axis in enumerate(self.order):
            if (index := self.indices.get(axis)) is not None:
                found[axis] = reshaped(index, index._shape + (1,) * after)
            else:
                found[axis] = iota(shape[axis], self.places, (rank if place < self.axis else len(shape)) - 1 - place)
        return [found[axis] for axis in range(len(shape))]

    def table_is_a_copy(self, x: Tensor) -> bool:
        return len(self.indices) > 1 and x._logical_layout().permute(self.order).reshape(self.table_shape) is None

    def table(self, x: Tensor) -> Tensor:
        return reshaped(permuted(x, self.order), self.table_shape)


def _addressing(shape: Ints, tensors: dict[int, Tensor]) -> Addressing:
    indices: dict[int, Tensor] = {}
    for axis, index in tensors.items():
        if index._dtype is bool_:
            indices.update(enumerate(coordinates(true_places(index, "index"), index._shape), axis))
        else:
            indices[axis] = index
    joint = joint_shape(*[index._shape for index in indices.values()], kind=IndexError)
    places = None
    for axis, index in indices.items():
        index = indices[axis] = checked(
            stretched(index, joint) if 0 in joint else index, shape[axis], "index", wrap=True
        )
        places = index if places is None else places * shape[axis] + index
    assert places is not None
    # The indices' axes stay where the indexed ones were if those are neighbours, and else come first.
    # A 0-d index acts as an int: it removes its axis, and does not separate its neighbours.
    kept = [axis for axis in range(len(shape)) if axis not in indices]
    ranks = {sum(other < axis for other in kept) for axis, index in indices.items() if index._shape or not joint}
    at = ranks.pop() if len(ranks) == 1 else 0
    extents = [shape[axis] for axis in kept]
    merged = math.prod(shape[axis] for axis in indices)
    return Addressing((*kept[:at], *indices, *kept[at:]), (*extents[:at], merged, *extents[at:]), at, places, indices)


def _selected(x: Tensor, places: dict[int, Tensor]) -> Tensor:
    """The view at 0-d tensors, by their axis. Only `jit` has any, since it would have to read them."""
    for dropped, (axis, place) in enumerate(places.items()):
        x = pending_select(x, axis - dropped, checked(place, x._shape[axis - dropped], "index", wrap=True))
    return x


def _getitem(x: Tensor, key: Any) -> Tensor:
    shape = x._shape
    if type(key) is int and shape:
        return view(FIRST_AXIS, x, (place_in(key, shape[0], 0), 1, 1))
    picked, tensors = _basic_view(x, key)
    if not any(index._shape for index in tensors.values()):
        picked = _selected(picked, tensors)
        return viewed_as(x, shape) if picked is x else picked
    addressing = _addressing(picked._shape, tensors)
    shape = addressing.picked_shape
    if addressing.table_is_a_copy(picked) and are_few_of(picked, shape):
        return apply(Gather(0, False), *as_row(picked, addressing.along_each_axis(picked._shape), shape))
    return apply(Gather(addressing.axis, False), addressing.table(picked), addressing.places)


def _fitted(value: Tensor, shape: Ints) -> Tensor:
    """`value` without the leading axes of size one that `shape` has no room for."""
    own = value._shape
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    if len(own) > len(shape) or any(n not in (1, wanted) for n, wanted in zip(reversed(own), reversed(shape))):
        raise refuse(f"a value of {list(value._shape)} cannot be broadcast to the indexed shape {list(shape)}")
    return reshaped(value, own)


def _put(x: Tensor, tensors: dict[int, Tensor], value: Tensor, accumulate: bool, op: str) -> None:
    value, ((axis, first), *others) = beside(value, x), tensors.items()
    if first._dtype is bool_ and not others and not accumulate:
        after = x._shape[axis + len(first._shape) :]
        before = value._shape[: max(len(value._shape) - len(after), 0)]
        if math.prod(before) == 1:  # all masked places get one value, so their number need not be read
            mask = reshaped(first, first._shape + (1,) * len(after))
            x._assign(_fitted(value, after).where(mask, x), op)
            return
    addressing = _addressing(x._shape, tensors)
    updates = stretched(_fitted(value, addressing.picked_shape), addressing.picked_shape)
    scatter = Scatter(addressing.axis, False, "add" if accumulate else "")
    if len(addressing.indices) == 1:
        apply_in_place(scatter, op, 1, x, updates, addressing.places)
    elif are_few_of(x, updates._shape, updates):
        write_elements(x, addressing.along_each_axis(x._shape), updates, scatter.combine, op)
    else:
        result = apply(scatter, addressing.table(x), updates, addressing.places)
        result = reshaped(result, tuple([x._shape[axis] for axis in addressing.order]))
        x._assign(permuted(result, inverse_order(addressing.order)), op)


def _setitem(x: Tensor, key: Any, value: Any) -> None:
    if isinstance(value, list | tuple | np.ndarray):
        value = tensor(value, dtype=x._dtype)
    source = convert(value, x._dtype) if isinstance(value, Tensor) else element(value, x._dtype)
    picked, tensors = _basic_view(x, key)
    # One scatter is cheaper than a write through views, but only the views can write an element that shows twice.
    repeats = picked._repeated_axes() or has_windows(picked._view)
    if any(index._shape for index in tensors.values()) or (tensors and not repeats):
        with writing:
            _put(picked, tensors, source, False, "setitem")
    else:
        picked = _selected(picked, tensors)
        overwrite(picked, _fitted(source, picked._shape), "setitem")


getitem = public(_getitem, "index")
setitem = public(_setitem, "setitem")


@public
def index_put_(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input[indices] = values`, for a tuple of index tensors. With `accumulate` it adds, repeated indices included."""
    check_same_dtype(input, values)
    key = tuple(
        reshaped(index, (1,)) if index._dtype is not bool_ and not index._shape else index
        for index in tensors_of(indices)
    )
    picked, tensors = _basic_view(input, key)
    with writing:
        _put(picked, tensors, values, accumulate, "index_put_")
    return input


@public
def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `input` with `values` at the index tensors `indices`, or with them added there if `accumulate`."""
    return index_put_(fresh(input), indices, values, accumulate)
