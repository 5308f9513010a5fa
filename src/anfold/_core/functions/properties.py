"""What a tensor says about itself without reading its elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Hashable
from typing import Any, SupportsIndex, TypeGuard, overload

from anfold._core.ir.layout import Ints
from anfold._core.tensor.arguments import axis_of, refuse
from anfold._core.tensor.devices import MemoryFormat, contiguous_format, order_of
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import with_known_places

__all__ = ["Size", "conj", "get_device", "is_complex", "is_floating_point", "is_signed", "is_tensor", "numel"]


class Size(tuple[int, ...]):
    """The shape of a tensor: a tuple with the size of each axis."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements of a tensor of this shape."""
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, key: slice) -> Size: ...
    def __getitem__(self, key: Any) -> Any:
        found = tuple.__getitem__(self, key)
        return Size(found) if type(key) is slice else found

    def __add__(self, other: tuple[Any, ...]) -> Size:
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: tuple[Any, ...]) -> Size:
        return Size(tuple.__add__(other, self))

    def __mul__(self, count: SupportsIndex) -> Size:
        return Size(tuple.__mul__(self, count))

    def __repr__(self) -> str:
        return f"anfold.Size({list(map(operator.index, self))})"


def _entry(entries: Ints, dim: int) -> int:
    if not entries:
        raise refuse(f"dimension specified as {dim} but the tensor has no dimensions", IndexError)
    return entries[axis_of(dim, len(entries))]


@overload
def size(input: Tensor, dim: None = None) -> Size: ...
@overload
def size(input: Tensor, dim: int) -> int: ...
@public
def size(input: Tensor, dim: int | None = None) -> Size | int:
    """The shape, or the size of the axis `dim`."""
    return Size(input._shape) if dim is None else _entry(input._shape, dim)


@overload
def stride(input: Tensor, dim: None = None) -> Ints: ...
@overload
def stride(input: Tensor, dim: int) -> int: ...
@public
def stride(input: Tensor, dim: int | None = None) -> Ints | int:
    """The logical strides in elements, or that of the axis `dim`. They decide which reshapes are views."""
    strides = input._logical_layout().strides
    return strides if dim is None else _entry(strides, dim)


@public
def storage_offset(input: Tensor) -> int:
    """How many elements into its base a view starts, by the logical strides."""
    return with_known_places(input._view, input._logical_layout())[1].offset


@public
def is_contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    """Whether the logical strides leave no gaps and have the order of `memory_format`, by default row-major."""
    if memory_format is contiguous_format:
        return input._layout is None or input._layout.is_row_major()
    order = order_of(memory_format, len(input._shape))
    return len(order) == len(input._shape) and input._logical_layout().permute(order).is_row_major()


def dim(input: Tensor) -> int:
    """The number of axes."""
    return len(input._type.shape)


@public
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input._type.size


def element_size(input: Tensor) -> int:
    """The size of one element in bytes."""
    return input._dtype.itemsize


@public
def is_floating_point(input: Tensor) -> bool:
    """Whether the tensor's dtype is float16, bfloat16, float32 or float64."""
    return input._dtype.is_floating_point


@public
def is_complex(input: Tensor) -> bool:
    """Whether the tensor's dtype is complex, which none is."""
    return input._dtype.is_complex


@public
def is_signed(input: Tensor) -> bool:
    """Whether the tensor's dtype has negative numbers, as all have but bool and uint8."""
    return input._dtype.is_signed


def is_tensor(obj: object) -> TypeGuard[Tensor]:
    """Whether `obj` is a `Tensor`."""
    return isinstance(obj, Tensor)


@public
def conj(input: Tensor) -> Tensor:
    """The tensor itself, since every dtype is real."""
    return input


def get_device(input: Tensor) -> int:
    """The index of the tensor's GPU, or -1 for the CPU."""
    return input.get_device()


def elements_of(x: Tensor) -> Hashable:
    """Equal for tied tensors: those with the same elements in the same arrangement."""
    return x._storage, with_known_places(x._view, x._logical_layout())[1]
