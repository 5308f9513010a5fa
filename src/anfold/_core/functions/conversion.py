"""Copies of a tensor, and changes of its dtype, device or memory format."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anfold._core.functions.properties import is_contiguous
from anfold._core.ir.dtypes import DType
from anfold._core.ops.primitives.arithmetic import Cast, Copy
from anfold._core.tensor.arguments import PYTHON_DTYPES, dtype_of, refuse
from anfold._core.tensor.building import fresh
from anfold._core.tensor.devices import (
    DeviceLike,
    MemoryFormat,
    arranged,
    contiguous_format,
    preserve_format,
    resolve_device,
)
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

__all__ = ["clone"]


@public
def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy that shares no elements with `input`, and passes gradients back. `memory_format` chooses its strides."""
    return arranged(apply(Copy(), input), memory_format, input)


@public
def contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    """The tensor itself if its strides are those of `memory_format`, by default row-major, and else such a copy."""
    return input if is_contiguous(input, memory_format) else arranged(fresh(input), memory_format, input)


@public
def to(
    input: Tensor,
    *args: Any,
    device: DeviceLike | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Convert, as `to(dtype)`, `to(device, dtype=None)` or `to(other)`, which takes both from another tensor.

    Gives the tensor itself if nothing would change, unless `copy`. `memory_format` chooses the strides. `non_blocking`
    changes nothing: the source of a transfer may always be overwritten as soon as this returns.
    """
    if args:
        first, *rest = args
        if isinstance(first, Tensor):
            device, dtype = first.device, first._dtype
        elif type(first) is DType or (isinstance(first, type) and first in PYTHON_DTYPES):
            dtype = dtype_of(first)
        else:
            device, dtype = first, rest.pop(0) if rest and not isinstance(rest[0], bool) else dtype
        if len(rest) > 2 or not all(isinstance(flag, bool) for flag in rest):
            raise refuse(f"expected only non_blocking and copy after the device and dtype, got {rest}", TypeError)
        copy = rest[1] if len(rest) == 2 else copy
    dtype = dtype_of(dtype, input._dtype)
    if device is not None and (there := input._placed(resolve_device(device))) is not input:
        input, copy = arranged(there, None, input), False
    if dtype is not input._dtype:
        return arranged(apply(Cast(dtype), input), memory_format, input)
    if copy:
        return clone(input, memory_format=memory_format)
    return input if memory_format is None or memory_format is preserve_format else contiguous(input, memory_format)


@public
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """The tensor converted to the dtype and device of `other`."""
    return to(input, other.device, other._dtype)


@public
def cpu(input: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
    """The tensor itself if it is on the CPU, and else a copy there."""
    return to(input, "cpu", memory_format=memory_format)


@public
def cuda(input: Tensor, device: DeviceLike | None = None, non_blocking: bool = False) -> Tensor:
    """The tensor itself if it is on this process's GPU, and else a copy there. `device` names that GPU."""
    return to(input, "cuda" if device is None else device, non_blocking=non_blocking)


def converter(dtype: DType) -> Callable[..., Tensor]:
    """The method that converts to `dtype`, such as `float`."""

    def convert(input: Tensor, memory_format: MemoryFormat | None = None) -> Tensor:
        if memory_format is None and input._type.dtype is dtype:
            return input
        return to(input, dtype=dtype, memory_format=memory_format)

    convert.__doc__ = f"The tensor converted to {dtype.name}, as by `to({dtype}, memory_format=memory_format)`."
    return convert
