"""Arrays: immutable values held in buffers, at any strides."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.dtypes import BY_NUMPY, DType
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.runtime import background
from anfold._core.runtime.device import CPU, Device
from anfold._core.runtime.memory import Buffer, allocate
from anfold._core.support.references import holds_alone


class ArrayMeta:
    """A dtype, a shape, strides and a device. Equal metas are one object, which keys caches cheaply. See `meta_of`."""

    __slots__ = ("__weakref__", "dense", "device", "layout", "nbytes", "type")

    def __init__(self, dtype: DType, layout: Layout, device: Device) -> None:
        self.type = TensorType(dtype, layout.shape)
        self.layout = layout
        self.nbytes = layout.size * dtype.itemsize
        self.dense = layout.is_dense()
        self.device = device

    def byte_span(self) -> tuple[int, int]:
        """Where the elements begin and end, counted from the first."""
        low, high = self.layout.span() if self.nbytes else (0, 0)
        return low * self.type.dtype.itemsize, high * self.type.dtype.itemsize


_metas: weakref.WeakValueDictionary[tuple[DType, Layout, Device], ArrayMeta] = weakref.WeakValueDictionary()
_metas_lock = threading.RLock()  # since a weak dictionary's `setdefault` is not atomic
os.register_at_fork(before=_metas_lock.acquire, after_in_parent=_metas_lock.release, after_in_child=_metas_lock.release)


def meta_of(dtype: DType, layout: Layout, device: Device = CPU) -> ArrayMeta:
    """The meta of `layout`, whose offset is dropped, as are the strides that never move."""
    strides = tuple([stride if extent > 1 else 0 for extent, stride in zip(layout.shape, layout.strides)])
    key = (dtype, Layout(layout.shape, strides), device)
    if found := _metas.get(key):
        return found
    with _metas_lock:
        return _metas.setdefault(key, ArrayMeta(*key))


class Array:
    """Nothing writes to an array's elements while anything else can read them, unless its buffer is pinned."""

    __slots__ = ("buffer", "meta", "offset", "type")

    def __init__(self, buffer: Buffer, offset: int, meta: ArrayMeta) -> None:
        self.buffer = buffer
        self.offset = offset  # in bytes
        self.meta = meta
        self.type = meta.type

    @property
    def address(self) -> int:
        if background.unfinished:
            background.wait()
        return self.buffer.address + self.offset


def empty(meta: ArrayMeta) -> Array:
    """A new array of a dense meta, for the caller to fill."""
    return Array(meta.device.backend.allocate(meta.nbytes), 0, meta)


def moved(array: Array, device: Device) -> Array:
    """The same elements at the same strides on a device. Moving to the CPU raises any check that has failed."""
    meta = array.meta
    if meta.device is device:
        return array
    low, high = meta.byte_span()
    buffer = device.backend.allocate(high - low)
    if device is CPU:
        meta.device.backend.copy_out(buffer.address, array.address + low, high - low)
    else:
        array = moved(array, CPU)
        device.backend.copy_in(buffer.address, array.address + low, high - low, shared=bool(array.buffer.pins))
    return Array(buffer, -low, meta_of(meta.type.dtype, meta.layout, device))


def copy_from_numpy(source: NDArray[Any]) -> Array:
    meta = meta_of(BY_NUMPY[source.dtype], Layout.dense(source.shape))
    buffer = allocate(meta.nbytes)  # new, so no unfinished work can concern it
    np.ndarray(source.shape, source.dtype, buffer.block, buffer.address - buffer.block.ctypes.data)[...] = source
    return Array(buffer, 0, meta)


def share_numpy(source: NDArray[Any], device: Device = CPU) -> Array:
    """An array on the memory of `source`, whose strides are whole elements."""
    layout = Layout(source.shape, tuple(stride // source.itemsize for stride in source.strides))
    buffer = device.backend.borrow(source, source.ctypes.data, source.nbytes)
    return Array(buffer, 0, meta_of(BY_NUMPY[source.dtype], layout, device))


class _Export:
    """What a NumPy array holds on to: it describes an array's memory and keeps it alive."""

    def __init__(self, array: Array, address: int) -> None:
        size = array.type.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "typestr": f"|V{size}",
            "shape": array.meta.layout.shape,
            "strides": tuple([stride * size for stride in array.meta.layout.strides]),
        }
        self.buffer = array.buffer


class _PinningExport(_Export):
    def __init__(self, array: Array, address: int) -> None:
        super().__init__(array, address)
        self.buffer.pins += 1

    def __del__(self) -> None:
        self.buffer.pins -= 1


def as_numpy(array: Array, pin: bool = False) -> NDArray[Any]:
    """A NumPy view of the elements. With `pin`, the buffer stays pinned for as long as the view lives."""
    assert array.meta.device is CPU
    return np.asarray((_PinningExport if pin else _Export)(array, array.address)).view(array.type.dtype.numpy)


def peek(array: Array) -> NDArray[Any]:
    """The elements of an array on the CPU, to be read at once. Workers that are busy with other memory go on."""
    background.wait_to_read(array.buffer)
    return np.asarray(_Export(array, array.buffer.address + array.offset)).view(array.type.dtype.numpy)


def on_host(array: Array) -> NDArray[Any]:
    """The elements of an array on any device, to be read."""
    return as_numpy(moved(array, CPU))


class Holder:
    """Owns one reference to a value."""

    __slots__ = ("value",)
    value: Any

    def is_sole_owner(self) -> bool:
        """Whether nothing but this holder can read its array's memory, not even a caller's local variable."""
        if background.unfinished:
            background.wait()
        return holds_alone(self) and not self.value.buffer.pins

    def claim(self) -> None:
        """Become the sole owner of the array's memory, which must not be pinned. All other holders get a copy."""
        old = self.value
        self.value = Array(old.buffer.handed_over(old.meta.device.backend), old.offset, old.meta)
