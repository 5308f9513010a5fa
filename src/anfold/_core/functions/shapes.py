"""Views: other shapes and orders of a tensor's elements, and parts of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

from anfold._core.differentiation.mode import mode
from anfold._core.functions.properties import Size
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.arrangement import Diagonal
from anfold._core.ops.primitives.movement import Broadcast, Permute, Reshape, Slice, Windows
from anfold._core.ops.primitives.reductions import SumTo
from anfold._core.support.errors import error
from anfold._core.tensor import views as viewing
from anfold._core.tensor.arguments import (
    Dims,
    axes_of,
    axis_of,
    check_limits,
    check_rank,
    integer,
    integers,
    joint_shape,
    refuse,
    shape_of,
    with_extent,
)
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

__all__ = [
    "adjoint", "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_shapes", "broadcast_tensors", "broadcast_to",
    "diagonal", "flatten", "moveaxis", "movedim", "narrow", "permute", "ravel", "reshape", "select", "squeeze",
    "swapaxes", "swapdims", "t", "transpose", "unflatten", "unsqueeze",
]  # fmt: skip

P = ParamSpec("P")

RESHAPE = Reshape()


def _resolved(sizes: Any, count: int) -> Ints:
    """The shape of `count` elements that `sizes` describes, with one of them perhaps -1."""
    given = shape = integers(sizes, "a size")
    if -1 in shape and (others := -math.prod(shape)) > 0:
        shape = with_extent(shape, shape.index(-1), count // others)
    if math.prod(shape) != count or (shape and min(shape) < 0):
        raise refuse(f"shape {list(given)} is invalid for an input of {count} elements")
    return check_limits(shape)


def viewed_as(x: Tensor, shape: Ints) -> Tensor:
    return viewing.view(RESHAPE, x, shape)


@public
def reshape(input: Tensor, *shape: Dims) -> Tensor:
    """The same elements in row-major order, in `shape`, where one size may be -1. A view if the strides allow it."""
    return viewed_as(input, _resolved(shape, input._type.size))


@public
def view(input: Tensor, *size: Dims | DType) -> Tensor:
    """A view of the shape `size`, where one size may be -1. Like `reshape`, but an error where that would copy."""
    if size and type(size[0]) is DType:
        raise refuse(f"viewing the bits as another dtype is not supported, got {size[0]}", NotImplementedError)
    shape = _resolved(size, input._type.size)
    if input._layout is not None and input._layout.reshape(shape) is None:
        raise refuse(
            f"view size is not compatible with the input's size and stride: {list(input._shape)} with strides "
            f"{list(input._layout.strides)} cannot be seen as {list(shape)}. Use reshape instead"
        )
    return viewed_as(input, shape)


@public
def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return view(input, other._shape)


@public
def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    return reshape(input, other._shape)


@public
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`reshape` that joins the axes from `start_dim` to `end_dim`, both included, into one."""
    shape = input._shape
    first, last = axis_of(start_dim, len(shape)), axis_of(end_dim, len(shape))
    if first > last:
        raise refuse(f"start_dim {start_dim} comes after end_dim {end_dim}")
    if first == last and shape:
        return input
    return viewed_as(input, (*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :]))


@public
def ravel(input: Tensor) -> Tensor:
    """All elements in row-major order, as a contiguous vector."""
    return viewed_as(input.contiguous(), (input._type.size,))


@public
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with the axis `dim` split into axes of `sizes`, where one may be -1."""
    check_rank(input, 1)
    axis = axis_of(dim, len(input._shape))
    return viewed_as(input, check_limits(with_extent(input._shape, axis, *_resolved(sizes, input._shape[axis]))))


@public
def squeeze(input: Tensor, *dim: Dims) -> Tensor:
    """A view without the axes of size 1, or without those of them that `dim` names."""
    shape = input._shape
    axes = axes_of(dim, len(shape)) if dim else range(len(shape))
    return viewed_as(input, tuple([n for axis, n in enumerate(shape) if n != 1 or axis not in axes]))


@public
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new axis of size 1, which becomes axis `dim`."""
    shape = input._shape
    axis = axis_of(dim, len(shape) + 1)
    return viewed_as(input, check_limits((*shape[:axis], 1, *shape[axis:])))


def _at_least(rank: int, padded: Callable[[Ints], Ints], doc: str) -> Callable[..., Any]:
    def function(*tensors: Any) -> Any:
        if len(tensors) == 1 and not isinstance(tensors[0], tuple | list):
            return tensors[0] if len(tensors[0]._shape) >= rank else viewed_as(tensors[0], padded(tensors[0]._shape))
        return tuple(map(function, tensors[0] if len(tensors) == 1 else tensors))

    function.__doc__ = doc
    return public(function, f"atleast_{rank}d")


atleast_1d = _at_least(1, lambda shape: (1,), doc="Each of `tensors` with at least one axis: [] becomes [1].")
atleast_2d = _at_least(
    2, lambda shape: (1, *(shape or (1,))), doc="Each of `tensors` with at least two axes: [n] becomes [1, n]."
)
atleast_3d = _at_least(
    3,
    lambda shape: (*(1, 1, *shape)[-2:], 1),
    doc="Each of `tensors` with at least three axes: [n] becomes [1, n, 1], and [m, n] becomes [m, n, 1].",
)


@public
def permute(input: Tensor, *dims: Dims) -> Tensor:
    """A view with the axes reordered: its axis k is axis `dims[k]` of `input`."""
    order = axes_of(dims, len(input._shape))
    if len(order) != len(input._shape):
        raise refuse(f"{list(integers(dims, 'dims'))} is not an order of the axes of {list(input._shape)}")
    return viewing.view(Permute(order), input)


@public
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with the axes `dim0` and `dim1` swapped."""
    order = list(range(len(input._shape)))
    first, second = axis_of(dim0, len(order)), axis_of(dim1, len(order))
    if order:
        order[first], order[second] = second, first
    return viewing.view(Permute(tuple(order)), input)


swapdims = transpose


@public
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """A view with the axes `axis0` and `axis1` swapped, as by `transpose`."""
    return transpose(input, axis0, axis1)


@public
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view. A tensor of fewer axes keeps its shape."""
    check_rank(input, 0, 2)
    return transpose(input, 0, -1)


@public
def adjoint(input: Tensor) -> Tensor:
    """A view with the last two axes swapped."""
    if input._shape:
        check_rank(input, 2)
    return transpose(input, -1, -2 if input._shape else 0)


@public
def movedim(input: Tensor, source: Dims, destination: Dims) -> Tensor:
    """A view with the axes `source` moved to the positions `destination`. The others keep their order."""
    rank = len(input._shape)
    sources, destinations = axes_of(source, rank), axes_of(destination, rank)
    if len(sources) != len(destinations):
        raise refuse(f"source {source} and destination {destination} differ in length")
    placed, rest = dict(zip(destinations, sources)), (axis for axis in range(rank) if axis not in sources)
    return viewing.view(Permute(tuple([placed[axis] if axis in placed else next(rest) for axis in range(rank)])), input)


moveaxis = movedim


@public
def expand(input: Tensor, *size: Dims) -> Tensor:
    """A view broadcast to `size`: axes of size 1 repeat, new ones come in front, and -1 keeps a size."""
    sizes, old = integers(size, "a size"), input._shape
    added = len(sizes) - len(old)
    if added < 0:
        raise refuse(f"cannot broadcast {list(old)} to the fewer dimensions of {list(sizes)}")
    shape = [old[axis - added] if n == -1 and axis >= added else n for axis, n in enumerate(sizes)]
    return viewing.view(Broadcast(), input, shape_of(shape))


@public
def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """A view broadcast to the shape of `other`."""
    return expand(input, other._shape)


@public
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """A view broadcast to the shape `size`, as by `Tensor.expand`."""
    return expand(input, size)


@public
def broadcast_shapes(*shapes: Dims) -> Size:
    """The shape that tensors of these `shapes` broadcast to."""
    return Size(joint_shape(*map(shape_of, shapes)))


@public
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of `tensors`, all broadcast to one shape."""
    shape = joint_shape(*[tensor._shape for tensor in tensors])
    return tuple(expand(tensor, shape) for tensor in tensors)


@public
def sum_to_size(input: Tensor, *size: Dims) -> Tensor:
    """Sum over the axes along which the shape `size` would be broadcast to this tensor's, giving that shape."""
    shape = shape_of(size)
    if joint_shape(shape, input._shape) != input._shape:
        raise refuse(f"{list(shape)} does not broadcast to {list(input._shape)}")
    if shape and shape == input._shape:
        return input
    return apply(SumTo(), input if input._dtype.is_floating_point else input.long(), sizes=shape)


@public
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` slices along `dim`, from the index `start` on."""
    check_rank(input, 1)
    axis, start, length = axis_of(dim, len(input._shape)), integer(start, "start"), integer(length, "length")
    extent = input._shape[axis]
    if not -extent <= start <= extent:
        raise refuse(f"start {start} is out of range for size {extent}", IndexError)
    start += extent if start < 0 else 0
    if not 0 <= length <= extent - start:
        raise refuse(f"a length of {length} from {start} does not fit into size {extent}")
    return viewing.view(Slice((axis,), ()), input, (start, length, 1))


def place_in(index: int, extent: int, axis: int) -> int:
    if not -extent <= index < extent:
        raise error(IndexError, "index", f"index {index} is out of bounds for dimension {axis} with size {extent}")
    return index % extent


@public
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of the slice at `index` along `dim`, without that axis."""
    if not input._shape:
        raise refuse("cannot be applied to a 0-d tensor", IndexError)
    axis = axis_of(dim, len(input._shape))
    start = place_in(integer(index, "index"), input._shape[axis], axis)
    return viewing.view(Slice((axis,), (axis,)), input, (start, 1, 1))


@public
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the diagonal of the axes `dim1` and `dim2`, as a new last axis.

    `offset` counts upwards from the main.
    """
    first, second = axes_of((dim1, dim2), len(input._shape))
    row, column = max(-integer(offset, "offset"), 0), max(offset, 0)
    length = min(input._shape[first] - row, input._shape[second] - column)
    return viewing.view(Diagonal(first, second), input, (row, column, length) if length > 0 else (0, 0, 0))


@public
def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows of `size` along `dimension`, `step` apart. Each runs along a new last axis."""
    axis, size, step = axis_of(dimension, len(input._shape)), integer(size, "size"), integer(step, "step")
    extent = input._shape[axis] if input._shape else 1
    if not 0 <= size <= extent or step <= 0:
        raise refuse(f"cannot take windows of size {size} in steps of {step} from an axis of size {extent}")
    if not input._shape:
        return narrow(unsqueeze(input, 0), 0, 0, size)
    check_limits((*with_extent(input._shape, axis, (extent - size) // step + 1), size))
    return viewing.view(Windows((axis,)), input, (size, min(step, extent + 1), 1))


def in_place_view(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of a view function that makes its argument itself that view, such as `unsqueeze_`."""
    name = function.__name__ + "_"

    def become(input: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        input._check_changeable(name)
        result, base = function(input, *args, **kwargs), input._base
        if not mode.grad and input._grad_edge() is not None:
            input.data = result
            return input
        input._share(result)
        input._set_grad_edge(result._edge)
        if base is not None:
            input._base, input._base_edge = base, base._edge
        return input

    become.__doc__ = f"Turn the tensor itself into the result of `{function.__name__}`: {function.__doc__}"
    return public(become, name)
