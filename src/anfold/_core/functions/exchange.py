"""Reading a tensor's values, and sharing its memory with NumPy."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.compiler.eager import copy_as
from anfold._core.differentiation.mode import Pending, mode, run_pending, untraced, value_of
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Layout
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, as_numpy, copy_from_numpy, meta_of, on_host, share_numpy
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import error
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public
from anfold._core.tensor.storage import Storage, steps_between, with_known_places, writing

__all__ = ["from_numpy"]


def values_of(x: Tensor, op: str) -> NDArray[Any]:
    """The elements, to be read at once and not kept. Under `jit`, what they depend on runs now."""
    return on_host(value_of(x._read(), op))


def number_of(x: Tensor, op: str, kind: type[Exception] = RuntimeError) -> Any:
    if x._type.size != 1:
        raise error(kind, op, f"a tensor with {x._type.size} elements is ambiguous as one number")
    return values_of(x, op).item()


def item(input: Tensor) -> Any:
    """The only element of a tensor, as a Python number."""
    return number_of(input, "item")


def tolist(input: Tensor) -> Any:
    """The elements as nested lists of Python numbers, or as one number for a 0-d tensor."""
    return values_of(input, "tolist").tolist()


def as_index(x: Tensor) -> int:
    if x._dtype.is_floating_point:
        raise error(TypeError, "index", f"only an integer tensor can be used as an int, got {x._dtype.name}")
    return operator.index(int(number_of(x, "index", TypeError)))


def _settled(x: Tensor, op: str) -> Array:
    """The elements of `x`, once its storage alone holds them, where the logical strides say. Views then share them."""
    storage = x._storage
    with writing:
        if type(storage.read()) is Pending:
            run_pending(op)
        if any(step.place is not None for step in steps_between(None, x._view)):
            x._view, x._layout = with_known_places(x._view, x._logical_layout())
        if not storage.value.buffer.pins:
            dtype, shape = storage.value.type.dtype, storage.value.meta.layout.shape
            layout = x._layout if x._view is None else steps_between(None, x._view)[0].source
            meta = meta_of(dtype, Layout.dense(shape, layout.order() if layout else None), x._device)
            if storage.value.meta is not meta or not storage.is_sole_owner():
                storage.value = copy_as(storage.value, meta)
                storage.version += 1
        x._cached = Tensor._cached
        with untraced():
            return x._read()


def shared_array(x: Tensor, op: str, kind: type[Exception] = RuntimeError) -> NDArray[Any]:
    if x._grad_edge() is not None and mode.grad:
        raise error(kind, op, f"can't call {op}() on a tensor that requires grad. Use tensor.detach().{op}() instead")
    array = _settled(x, op)
    if array.meta.device is not CPU:  # NumPy only describes the memory for a capsule, and never reads it
        array = Array(array.buffer, array.offset, meta_of(array.type.dtype, array.meta.layout))
    return as_numpy(array, pin=True)


def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """A NumPy array on the same memory. bfloat16 becomes the type of that name in `ml_dtypes`.

    With `force`, a tensor that requires grad is first detached, and one on a GPU is copied to the CPU.
    """
    if input._device is not CPU and not force:
        raise error(TypeError, "numpy", f"can't convert a tensor on {input._device} to NumPy. Use Tensor.cpu() first")
    return shared_array(Tensor._alias(input)._placed(CPU) if force else input, "numpy")


def data_ptr(input: Tensor) -> int:
    """The address of the first element. A write may move it, unless the memory is shared with another library."""
    background.forbid()
    return _settled(input, "data_ptr").address


def dtype_of_array(array: NDArray[Any]) -> DType:
    dtype = dtypes.BY_NUMPY.get(array.dtype.newbyteorder("=") if not array.dtype.isnative else array.dtype)
    if dtype is None:
        names = ", ".join(sorted(dtype.name for dtype in dtypes.ALL))
        raise refuse(f"can't convert an array of {array.dtype}. The supported types are {names}", TypeError)
    return dtype


def can_share(array: NDArray[Any]) -> bool:
    whole = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return whole and array.dtype.isnative and array.flags.aligned


def on_memory_of(array: NDArray[Any], writable: bool, place: Device = CPU) -> Tensor:
    dtype_of_array(array)
    if not can_share(array):
        raise refuse(
            "cannot share an array that has negative strides, is unaligned or has a foreign byte order. "
            "Copy it with anfold.tensor",
            ValueError,
        )
    if not array.size or (place is CPU and not writable):
        return Tensor._wrap(copy_from_numpy(array))._placed(place)
    tensor, value = object.__new__(Tensor), share_numpy(array, place)
    if not writable:
        return Tensor._wrap(value)  # which copies
    tensor._storage, tensor._type, tensor._edge = Storage(value), value.type, None
    layout = Layout(array.shape, tuple(stride // array.itemsize for stride in array.strides))
    tensor._layout = None if layout.is_row_major() else layout
    return tensor


@public
def from_numpy(ndarray: NDArray[Any]) -> Tensor:
    """A tensor on the memory of an array. A read-only array is copied."""
    if not isinstance(ndarray, np.ndarray):
        raise refuse(f"expected a NumPy array, got {type(ndarray).__name__}", TypeError)
    return on_memory_of(np.asarray(ndarray), ndarray.flags.writeable)
