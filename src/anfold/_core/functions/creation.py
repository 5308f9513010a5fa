"""Making tensors from data, from shapes and from ranges."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from anfold._core.functions.conversion import to
from anfold._core.functions.exchange import can_share, dtype_of_array, from_numpy, number_of
from anfold._core.functions.properties import Size
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType, Kind
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites import elementary
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.ops.primitives.movement import Stack
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.runtime.device import CPU
from anfold._core.support.settings import MAX_RANK
from anfold._core.tensor import devices
from anfold._core.tensor.arguments import Dims, dtype_of, integer, refuse, shape_of
from anfold._core.tensor.building import filled, fresh, iota
from anfold._core.tensor.devices import DeviceLike, MemoryFormat, arranged, public_device, resolve_device
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import Operand, convert, defaults, element, evaluate, number_dtype, promote_types
from anfold._core.tensor.public import public

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "frombuffer", "full", "full_like", "linspace", "logspace",
    "ones", "ones_like", "scalar_tensor", "tensor", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords of every function that makes a tensor."""

    dtype: DType | None
    layout: devices.layout | None
    device: DeviceLike | None
    requires_grad: bool
    pin_memory: bool


def created(
    make: Callable[[DType], Tensor],
    default: DType,
    *,
    dtype: DType | None = None,
    layout: devices.layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """The tensor that `make` gives for the chosen dtype, once the options are found good."""
    dtype = dtype_of(dtype, default)
    place = resolve_device(device)
    if layout is not None and layout is not devices.strided:
        raise refuse(f"layout must be anfold.strided, got {layout!r}", TypeError)
    if pin_memory:
        raise refuse("pin_memory=True is not supported")
    if requires_grad and not dtype.is_floating_point:
        raise refuse(f"only tensors of a floating-point dtype can require gradients, got {dtype.name}")
    result = make(dtype)
    if device is not None:
        result = result._placed(place)
    if requires_grad:
        result._become_leaf()
    return result


def like(input: Tensor, options: Options) -> Options:
    """The options, with the device of `input` unless they name one."""
    return (
        options
        if options.get("device") is not None or input._device is CPU
        else options | {"device": public_device(input._device)}
    )


def _members(data: Any) -> list[Any]:
    """What nested sequences hold, in order."""
    level = [data]
    for _ in range(MAX_RANK + 1):
        if not level or not any(issubclass(kind, list | tuple | range) for kind in set(map(type, level))):
            return level
        if any(not hasattr(each, "__len__") or len(each) != len(level[0]) for each in level):
            raise refuse("the nested sequences are ragged: those at one depth differ in length", ValueError)
        level = [member for each in level for member in each]
    raise refuse(f"a tensor can have at most {MAX_RANK} dimensions, and the data is nested deeper", ValueError)


def _dtype_of_member(member: Any) -> DType:
    if isinstance(member, Tensor):
        return member._dtype
    if hasattr(member, "__array__") or isinstance(member, np.generic):
        return dtype_of_array(np.asarray(member))
    return number_dtype(member, "tensor")


def _inferred_dtype(members: list[Any]) -> DType:
    plain = {kind: kind() for kind in set(map(type, members)) if kind in (bool, int, float)}
    found = {_dtype_of_member(member) for member in [*plain.values(), *(m for m in members if type(m) not in plain)]}
    dtype = found.pop() if found else defaults.dtype
    for other in found:
        dtype = promote_types(dtype, other)
    return dtype


def _array_from(data: Any, dtype: DType) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        if isinstance(data, np.ndarray):
            return np.asarray(data, dtype.numpy)
        try:
            return np.asarray(data, np.float64 if dtype is dtypes.bfloat16 else dtype.numpy).astype(dtype.numpy)
        except OverflowError as failure:
            raise refuse(f"a value cannot be converted to {dtype.name} without overflow: {failure}") from None
        except ValueError as failure:
            raise refuse(str(failure), ValueError) from None


def _assembled(data: Any, dtype: DType) -> Tensor:
    """Data with tensors in it, put together by ops, so that `jit` need not read them."""
    if isinstance(data, Tensor):
        return convert(Tensor._alias(data), dtype)
    if isinstance(data, list | tuple):
        parts = [(_assembled(member, dtype), isinstance(member, Tensor)) for member in data]
        return apply(Stack(0), *[fresh(part, ()) if given and part._shape == (1,) else part for part, given in parts])
    return tensor(data, dtype=dtype)


@public
def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new tensor with a copy of `data`: a number, nested sequences, an array or a tensor.

    Every function that makes a tensor takes the options `dtype`, `device` and `requires_grad`. Here the dtype defaults
    to that of the data, where Python's floats have the default dtype and its ints int64.
    """
    if isinstance(data, Tensor):
        return created(lambda dtype: to(Tensor._alias(data), dtype, copy=True), data._dtype, **options)
    if hasattr(data, "__array__"):
        data = np.asarray(data)
    castable = isinstance(data, np.ndarray) and data.dtype.kind in "uf" and options.get("dtype") is not None
    members = [] if castable else _members(data)

    def make(dtype: DType) -> Tensor:
        if any(issubclass(kind, Tensor) for kind in set(map(type, members))):
            return apply(Copy(), _assembled(data, dtype))
        return Tensor._wrap(copy_from_numpy(_array_from(data, dtype)))

    return created(make, _inferred_dtype(members), **options)


@public
def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike | None = None) -> Tensor:
    """Like `tensor`, but shares an array's memory where it can, and converts a tensor as `Tensor.to` does."""
    if isinstance(data, np.ndarray) and data.dtype in dtypes.BY_NUMPY and can_share(data):
        data = from_numpy(data)
    return to(data, device, dtype) if isinstance(data, Tensor) else tensor(data, dtype=dtype, device=device)


def _full(shape: Ints, value: Operand, default: DType, options: Options) -> Tensor:
    number = Tensor._alias(value) if isinstance(value, Tensor) else value
    place = resolve_device(options.get("device"))
    return created(lambda dtype: filled(element(number, dtype)._placed(place), shape), default, **options)


@public
def full(size: Sequence[int], fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, filled with `fill_value`, whose kind decides the dtype unless one is given."""
    dtype = fill_value._dtype if isinstance(fill_value, Tensor) else number_dtype(fill_value, "full")
    default = {Kind.BOOL: dtypes.bool_, Kind.INTEGER: dtypes.int64, Kind.FLOAT: defaults.dtype}[dtype.kind]
    return _full(shape_of(size), fill_value, default, options)


@public
def zeros(*size: Dims, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, filled with 0. The options are `dtype`, `device` and `requires_grad`."""
    return _full(shape_of(size), 0, defaults.dtype, options)


@public
def ones(*size: Dims, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, filled with 1. The options are `dtype`, `device` and `requires_grad`."""
    return _full(shape_of(size), 1, defaults.dtype, options)


@public
def empty(*size: Dims, memory_format: MemoryFormat | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size` whose elements are unspecified. `memory_format` chooses its strides."""
    result = zeros(*size, **options)
    return arranged(result, memory_format, result)


@public
def full_like(
    input: Tensor, fill_value: Operand, *, memory_format: MemoryFormat | None = None, **options: Unpack[Options]
) -> Tensor:
    """A tensor filled with `fill_value`, with the shape of `input` and by default its dtype, device and strides."""
    return arranged(_full(input._shape, fill_value, input._dtype, like(input, options)), memory_format, input)


@public
def zeros_like(input: Tensor, *, memory_format: MemoryFormat | None = None, **options: Unpack[Options]) -> Tensor:
    """Zeros with the shape of `input`, and by default its dtype, device and order of strides."""
    return full_like(input, 0, memory_format=memory_format, **options)


@public
def ones_like(input: Tensor, *, memory_format: MemoryFormat | None = None, **options: Unpack[Options]) -> Tensor:
    """Ones with the shape of `input`, and by default its dtype, device and order of strides."""
    return full_like(input, 1, memory_format=memory_format, **options)


empty_like = public(zeros_like, "empty_like")
empty_like.__doc__ = "A tensor of unspecified elements, with the shape of `input` and by default its dtype and device."


@public
def new_full(input: Tensor, size: Sequence[int], fill_value: Operand, **options: Unpack[Options]) -> Tensor:
    """A tensor of the shape `size`, filled with `fill_value`, by default of this one's dtype and device."""
    return _full(shape_of(size), fill_value, input._dtype, like(input, options))


@public
def new_zeros(input: Tensor, *size: Dims, **options: Unpack[Options]) -> Tensor:
    """Zeros of the shape `size`, by default of this tensor's dtype and device."""
    return _full(shape_of(size), 0, input._dtype, like(input, options))


@public
def new_ones(input: Tensor, *size: Dims, **options: Unpack[Options]) -> Tensor:
    """Ones of the shape `size`, by default of this tensor's dtype and device."""
    return _full(shape_of(size), 1, input._dtype, like(input, options))


new_empty = public(new_zeros, "new_empty")
new_empty.__doc__ = "A tensor of the shape `size` and unspecified elements, by default of this one's dtype and device."


@public
def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`tensor(data)`, by default with this tensor's dtype and device."""
    options["dtype"] = options.get("dtype") or input._dtype
    return tensor(data, **like(input, options))


@public
def scalar_tensor(s: Operand, **options: Unpack[Options]) -> Tensor:
    """The number `s` as a 0-d tensor, of the default dtype unless one is given."""
    return _full((), s, defaults.dtype, options)


def _number(value: Any) -> Any:
    """A number that decides a shape."""
    if isinstance(value, Tensor):
        return number_of(value, "size")
    if value.__class__ is int:
        return value
    return float(value) if number_dtype(value, "size").is_floating_point else int(value)


@public
def arange(start: Any = 0, end: Any = None, step: Any = 1, **options: Unpack[Options]) -> Tensor:
    """The numbers from `start` up to, but without, `end`, `step` apart. `arange(end)` starts from 0.

    The dtype defaults to int64 if all three are ints.
    """
    start, end, step = bounds = [_number(value) for value in ((0, start, step) if end is None else (start, end, step))]
    if (
        not all(math.isfinite(each) for each in bounds if isinstance(each, float))
        or step == 0
        or (end - start) * step < 0
    ):
        raise refuse(f"cannot count from {start} to {end} in steps of {step}")
    whole = not any(isinstance(value, float) for value in bounds)

    def make(dtype: DType) -> Tensor:
        first, last, stride = bounds if whole or dtype.is_floating_point else map(int, bounds)
        if not stride:
            raise refuse(f"a step of {step} is zero in {dtype.name}", ValueError)
        # As in PyTorch, the length follows from the truncated bounds for int64, and from the given ones otherwise.
        count = -((first - last) // stride) if whole or dtype is dtypes.int64 else math.ceil((end - start) / step)
        steps = iota(count, None) if whole else convert(iota(count, None), dtypes.float64)
        steps = steps if stride == 1 else steps * stride
        return convert(steps + first if first else steps, dtype)

    return created(make, dtypes.int64 if whole else defaults.dtype, **options)


def _evenly_spaced(start: Operand, end: Operand, steps: int, whole_ends: bool = False) -> Tensor:
    if integer(steps, "steps") < 0:
        raise refuse(f"the number of steps cannot be negative, got {steps}")
    first, last = (Tensor._alias(element(value, dtypes.float64)) for value in (start, end))
    if whole_ends:
        first, last = first.trunc(), last.trunc()
    places = iota(steps, last if first._device is CPU else first)
    return evaluate(elementary.evenly_spaced, first, last, places, max(steps - 1, 1), max(steps // 2, 1))


@public
def linspace(start: Operand, end: Operand, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""

    def make(dtype: DType) -> Tensor:
        return convert(_evenly_spaced(start, end, steps, not dtype.is_floating_point), dtype)

    return created(make, defaults.dtype, **options)


@public
def logspace(start: Operand, end: Operand, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """`base ** linspace(start, end, steps)`: numbers that are evenly spaced on a logarithmic scale."""
    return created(lambda dtype: convert(base ** _evenly_spaced(start, end, steps), dtype), defaults.dtype, **options)


@public
def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """A matrix of `n` rows and `m` columns, by default `n`, with ones on its diagonal and zeros elsewhere."""
    rows, columns = shape_of((n, n if m is None else m))
    return created(lambda dtype: convert(iota(rows, None, 1) == iota(columns, None), dtype), defaults.dtype, **options)


def _from_sizes_or_data(dtype: DType, *args: Any, device: DeviceLike | None = None) -> Tensor:
    """What the constructors `Tensor(...)` and `LongTensor(...)` make."""
    if len(args) == 1 and isinstance(args[0], Tensor):
        return to(args[0], device, dtype).view(args[0]._shape)
    if len(args) == 1 and hasattr(args[0], "__len__") and not isinstance(args[0], Size):
        return as_tensor(args[0], dtype, device)
    return zeros(*args or (0,), dtype=dtype, device=device)


from_sizes_or_data = public(_from_sizes_or_data, "Tensor")


@public
def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A vector of `count` elements, by default all, on the memory of `buffer` from the byte `offset` on.

    `buffer` is any object with the buffer protocol. Memory that is read-only is copied.
    """

    def make(dtype: DType) -> Tensor:
        return as_tensor(np.frombuffer(buffer, dtype.numpy, count, offset))

    return created(make, dtype_of(dtype), requires_grad=requires_grad)
