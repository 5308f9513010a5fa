"""PyTorch's memory: how its tensors look to our compiler, and who else may be using them."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any, NamedTuple

import torch

from anfold._core.compiler.eager import copy_into
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of, moved
from anfold._core.runtime.device import Device
from anfold._pytorch import private
from anfold._pytorch.devices import Target
from anfold._pytorch.refusals import RefusedError

OUR_DTYPES: dict[torch.dtype, dtypes.DType] = {getattr(torch, dtype.name): dtype for dtype in dtypes.ALL}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}
MAPS = Path("/proc/self/maps")

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


@functools.lru_cache(maxsize=8192)
def geometry(dtype: torch.dtype, shape: Ints, strides: Ints) -> tuple[TensorType, Layout]:
    """Anfold has no complex numbers, and sees each as a pair of floats along one more axis."""
    if dtype in (torch.complex64, torch.complex128):
        dtype, shape, strides = dtype.to_real(), (*shape, 2), (*[2 * stride for stride in strides], 1)
    if dtype not in OUR_DTYPES:
        raise RefusedError(str(dtype))
    return TensorType(OUR_DTYPES[dtype], tuple(shape)), Layout(tuple(shape), strides)


class Form(NamedTuple):
    """How a tensor lies in memory, which is all that it takes to make an empty one."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Form:
        return Form(tensor.shape, tensor.stride(), tensor.dtype)

    @staticmethod
    def dense(shape: Ints, dtype: torch.dtype, order: Ints | None = None) -> Form:
        return Form(*Layout.dense(shape, order)[:2], dtype)

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


@functools.lru_cache(maxsize=8192)
def meta_for(form: Form, device: Device) -> ArrayMeta:
    type, layout = geometry(form.dtype, form.shape, form.strides)
    return meta_of(type.dtype, layout, device)


def borrowed(tensor: torch.Tensor, offset: int, meta: ArrayMeta) -> Array:
    """An array that begins `offset` bytes into a tensor, and keeps it alive."""
    return Array(meta.device.backend.borrow(tensor, tensor.data_ptr(), offset + meta.byte_span()[1]), offset, meta)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The address of the first element, and the one after the last."""
    start, layout = tensor.data_ptr(), Layout(tuple(tensor.shape), tensor.stride())
    return start, start + (layout.span()[1] * tensor.itemsize if layout.size else 0)


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides."""
    start, end = span(tensor)
    memory = tensor.detach().as_strided(((end - start) // tensor.itemsize,), (1,))
    return memory.clone().as_strided(tensor.shape, tensor.stride())


def is_unchanged(tensor: torch.Tensor, copy: torch.Tensor) -> bool:
    """Whether a tensor still has the bits of its `snapshot`. Comparing their whole memory is by far the quickest."""
    start, end = span(tensor)
    if tensor.is_cpu and Form.of(tensor) == Form.of(copy) and _memcmp(start, copy.data_ptr(), end - start) == 0:
        return True
    return torch.equal(*[each.detach().flatten().contiguous().view(torch.uint8) for each in (tensor, copy)])


def is_foreign(tensor: torch.Tensor, storage: Any) -> bool:
    """For a storage that cannot be resized, whether NumPy or another library may use it behind PyTorch's back.

    The one exception is a parameter that was loaded by mapping a file, as `transformers` does. No one else has that
    memory unless another tensor shares it.
    """
    if type(tensor) is not torch.nn.Parameter or private.other_holders(storage):
        return True
    if not hasattr(storage, "_anfold_mapped"):
        storage._anfold_mapped = _is_private_file_mapping(storage.data_ptr())
    return not storage._anfold_mapped


def _is_private_file_mapping(address: int) -> bool:
    for line in MAPS.read_bytes().splitlines() if MAPS.exists() else ():
        extent, permissions, _, _, inode = line.split()[:5]
        start, end = extent.split(b"-")
        if int(start, 16) <= address < int(end, 16):
            return inode != b"0" and permissions.endswith(b"p")
    return False


def copy_out(value: Array, form: Form, target: Target) -> torch.Tensor:
    """A new tensor of PyTorch's with the elements of an array."""
    tensor = form.empty(target.theirs)
    copy_into(borrowed(tensor, 0, meta_for(form, target.ours)), moved(value, target.ours))
    return tensor
