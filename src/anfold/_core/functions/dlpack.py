"""Sharing memory with other libraries through DLPack.

NumPy makes and reads the capsules. It knows only the CPU and lacks bfloat16, so their fields are edited on the way.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from anfold._core.backends.registry import backends
from anfold._core.functions.exchange import on_memory_of, shared_array
from anfold._core.ir import dtypes
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import error
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.devices import DeviceLike, resolve_device
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

UNSIGNED, BFLOAT = 1, 4  # type codes
VERSIONED = b"dltensor_versioned"  # the name of a capsule of DLPack 1.0 or later, which has flags
TENSOR_OFFSETS = {b"dltensor": 0, VERSIONED: 32}  # in the struct of each capsule
FLAGS_OFFSET, IS_COPIED = 24, 2  # in a versioned struct
DEVICE_OFFSET, TYPE_OFFSET = 8, 20  # in its tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def dlpack_device(device: Device) -> tuple[int, int]:
    """DLPack's numbers for a device: its kind and its index."""
    if device.backend.dlpack_type is None:
        raise error(BufferError, "__dlpack__", f"DLPack has no name for the device {device}. Use Tensor.cpu() first")
    return device.backend.dlpack_type, device.backend.index() or 0


def to_dlpack(
    input: Tensor, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> object:
    """A DLPack capsule on the memory of `input`, or on a copy if `copy` is true or `dl_device` asks for the CPU.

    The options are those of the array API's `__dlpack__`. All work queued on the tensor's device has ended by the time
    this returns, so it is ordered before that of any `stream`.
    """
    device = input._device
    if dl_device is not None and tuple(dl_device) != dlpack_device(device):
        if tuple(dl_device) != dlpack_device(CPU) or copy is False:
            way = "without a copy" if copy is False else "directly. Use Tensor.to"
            message = f"cannot export from {input.device} to the device {tuple(map(int, dl_device))} {way}"
            raise error(BufferError, "__dlpack__", message)
        device = CPU
    exported = input._placed(device) if device is not input._device else input.clone() if copy else input
    where, array = dlpack_device(device), shared_array(exported, "__dlpack__", BufferError)
    is_bfloat = input._dtype is dtypes.bfloat16
    array = array.view(np.uint16) if is_bfloat else array
    capsule = array.__dlpack__(max_version=max_version, stream=stream if device is CPU else None)
    _device_field(capsule)[:] = where
    if is_bfloat:
        _retype(capsule, UNSIGNED, BFLOAT)
    if exported is not input and _capsule_name(capsule) == VERSIONED:
        ctypes.c_uint64.from_address(_capsule_pointer(capsule, VERSIONED) + FLAGS_OFFSET).value |= IS_COPIED
    device.backend.synchronize()
    return capsule


@public
def from_dlpack(ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of `ext_tensor`, another library's array or a DLPack capsule, moved to `device` if given.

    `copy=True` always copies, and `copy=False` makes a need to copy an error.
    """
    wanted = None if device is None else resolve_device(device)
    capsule = _request_capsule(ext_tensor, wanted, copy) if hasattr(ext_tensor, "__dlpack__") else ext_tensor
    if type(capsule).__name__ != "PyCapsule":
        raise refuse(f"expected an object with __dlpack__ or a capsule, got {type(ext_tensor).__name__}", TypeError)
    source = _device_named(*_device_field(capsule))
    if source is not None:  # NumPy judges the others, some of which are host memory under another name
        _device_field(capsule)[:] = dlpack_device(CPU)
    source = source or CPU
    is_bfloat, has_flags = _retype(capsule, BFLOAT, UNSIGNED), _capsule_name(capsule) == VERSIONED
    array = np.from_dlpack(_Producer(capsule))
    writable = array.flags.writeable or not has_flags
    if copy is False and not writable:
        raise refuse("copy=False cannot be met, since the memory is read-only", ValueError)
    if copy is False and wanted not in (None, source):
        raise refuse(f"copy=False cannot be met, since the memory is not on {device}", ValueError)
    array = array.view(dtypes.bfloat16.numpy) if is_bfloat else array
    return on_memory_of(array, writable and not copy, source)._placed(wanted or source)


def _request_capsule(producer: Any, wanted: Device | None, copy: bool | None) -> object:
    """For the CPU, the producer is asked to move the elements, which works even from a device that we cannot use."""
    kind, index = producer.__dlpack_device__() if hasattr(producer, "__dlpack_device__") else dlpack_device(CPU)
    if wanted is CPU and kind != CPU.backend.dlpack_type and copy is not False:
        try:
            return producer.__dlpack__(max_version=(1, 0), dl_device=dlpack_device(CPU), copy=copy)
        except (TypeError, BufferError):  # it predates these options, or declines: we copy from its memory ourselves
            pass
    stream = (_device_named(kind, index) or CPU).backend.dlpack_stream()
    order = {} if stream is None else {"stream": stream}
    try:
        return producer.__dlpack__(max_version=(1, 0), **order)
    except TypeError:  # a producer from before DLPack 1.0
        return producer.__dlpack__(**order)


def _device_named(kind: int, index: int) -> Device | None:
    """Our device of this kind, if we have one. It must be the one that this process uses."""
    for backend in backends.values():
        if backend.dlpack_type == kind:
            backend.take(index)
            return backend.device
    return None


def _tensor_address(capsule: object) -> int:
    name = _capsule_name(capsule)
    if name not in TENSOR_OFFSETS:
        raise refuse("expected a DLPack capsule that has not been used yet")
    return int(_capsule_pointer(capsule, name) + TENSOR_OFFSETS[name])


def _device_field(capsule: object) -> Any:
    """The kind and index of a capsule's device, in place."""
    return (ctypes.c_int32 * 2).from_address(_tensor_address(capsule) + DEVICE_OFFSET)


def _retype(capsule: object, old: int, new: int) -> bool:
    """Change the type code of a capsule of 16-bit elements from `old` to `new`, and say whether it had `old`."""
    code_and_bits = (ctypes.c_uint8 * 2).from_address(_tensor_address(capsule) + TYPE_OFFSET)
    found = list(code_and_bits) == [old, 16]
    if found:
        code_and_bits[0] = new
    return found


class _Producer:
    """Presents a capsule as the object that NumPy wants to take one from."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule
