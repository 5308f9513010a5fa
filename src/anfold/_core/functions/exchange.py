"""Reading a tensor's values, and sharing its memory with NumPy and through DLPack."""

from __future__ import annotations

import ctypes
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.backends.cuda.driver import device_index, gpu, take_device
from anfold._core.compiler.eager import copy_as
from anfold._core.differentiation.mode import mode
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, as_numpy, copy_from_numpy, meta_of, on_host, share_numpy
from anfold._core.runtime.device import CPU, CUDA, Device
from anfold._core.support.errors import error
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.devices import DeviceLike, resolve_device
from anfold._core.tensor.dispatch import public
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage, steps_between

__all__ = ["from_dlpack", "from_numpy", "to_dlpack"]

DLPACK_CPU, DLPACK_CUDA = 1, 2
DLPACK_UNSIGNED, DLPACK_BFLOAT = 1, 4
DLPACK_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}  # in the struct of each capsule
DLPACK_DEVICE_OFFSET, DLPACK_TYPE_OFFSET = 8, 20  # in that tensor

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def check_not_traced(op: str, need: str = "reads the value of a tensor") -> None:
    if mode.trace is not None:
        raise error(
            RuntimeError,
            op,
            f"{need}, which is not known while jit traces a function. Branch with anfold.cond, select with "
            "anfold.where, or return the tensor and read it outside",
        )


def values_of(x: Tensor, op: str) -> NDArray[Any]:
    """The elements, to be read at once and not kept."""
    check_not_traced(op)
    array = x._read()
    assert isinstance(array, Array)
    return on_host(array)


def number_of(x: Tensor, op: str, kind: type[Exception] = RuntimeError) -> Any:
    if x._type.size != 1:
        raise error(kind, op, f"a tensor with {x._type.size} elements is ambiguous as one number")
    return values_of(x, op).item()


def item(input: Tensor) -> Any:
    """The only element, as a Python number."""
    return number_of(input, "item")


def tolist(input: Tensor) -> Any:
    """The elements as nested lists of Python numbers."""
    return values_of(input, "tolist").tolist()


def as_index(x: Tensor) -> int:
    if x._dtype.is_floating_point:
        raise error(TypeError, "index", f"only an integer tensor can be used as an int, got {x._dtype.name}")
    return operator.index(int(number_of(x, "index", TypeError)))


def _settled(x: Tensor, op: str) -> Array:
    """The elements of `x`, once its storage alone holds them, where the logical strides say. Views then share them."""
    check_not_traced(op)
    storage = x._storage
    storage.read()
    assert isinstance(storage.value, Array)
    if not storage.value.buffer.pins:
        dtype, shape = storage.value.type.dtype, storage.value.meta.layout.shape
        layout = x._layout if x._view is None else steps_between(None, x._view)[0].source
        meta = meta_of(dtype, Layout.dense(shape, layout.order() if layout else None), x._device)
        if storage.value.meta is not meta or not storage.is_sole_owner():
            storage.value = copy_as(storage.value, meta)
            storage.version += 1
    array = x._read()
    assert isinstance(array, Array)
    return array


def _shared(x: Tensor, op: str, kind: type[Exception] = RuntimeError) -> NDArray[Any]:
    if x._grad_edge() is not None and mode.grad and mode.trace is None:
        raise error(kind, op, f"can't call {op}() on a tensor that requires grad. Use tensor.detach().{op}() instead")
    array = _settled(x, op)
    if array.meta.device is not CPU:  # NumPy only describes the memory for a capsule, and never reads it
        array = Array(array.buffer, array.offset, meta_of(array.type.dtype, array.meta.layout))
    return as_numpy(array, pin=True)


def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """A NumPy array on the same memory. bfloat16 becomes the type of that name in `ml_dtypes`."""
    if input._device is not CPU and not force:
        raise error(TypeError, "numpy", f"can't convert a tensor on {input._device} to NumPy. Use Tensor.cpu() first")
    return _shared(Tensor._alias(input)._placed(CPU) if force else input, "numpy")


def data_ptr(input: Tensor) -> int:
    """The address of the first element. A write may move it, unless the memory is shared with another library."""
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


def _on_memory_of(array: NDArray[Any], writable: bool, place: Device = CPU) -> Tensor:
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
    return _on_memory_of(np.asarray(ndarray), ndarray.flags.writeable)


def _description(capsule: object) -> int:
    name = _capsule_name(capsule)
    if name not in DLPACK_TENSOR_OFFSETS:
        raise refuse("expected a DLPack capsule that has not been used yet")
    return int(_capsule_pointer(capsule, name) + DLPACK_TENSOR_OFFSETS[name])


def dlpack_device(place: Device) -> tuple[int, int]:
    return (DLPACK_CPU, 0) if place is CPU else (DLPACK_CUDA, device_index())


def _device_of(capsule: object) -> Any:
    """The kind and index of a capsule's device, to be changed, since NumPy's DLPack support knows only the CPU."""
    return (ctypes.c_int32 * 2).from_address(_description(capsule) + DLPACK_DEVICE_OFFSET)


def _takes_gpu(kind: int, index: int) -> bool:
    """Whether a DLPack device is a GPU, which must then be this process's."""
    if kind == DLPACK_CUDA:
        take_device(index)
    return kind == DLPACK_CUDA


def _retype(capsule: object, old: int, new: int) -> bool:
    """Change the type code of a capsule of 16-bit elements, since NumPy's DLPack support does not know bfloat16."""
    code_and_bits = (ctypes.c_uint8 * 2).from_address(_description(capsule) + DLPACK_TYPE_OFFSET)
    found = list(code_and_bits) == [old, 16]
    if found:
        code_and_bits[0] = new
    return found


def to_dlpack(input: Tensor, **options: Any) -> object:
    """A DLPack capsule on the same memory. The options are those of the array API's `__dlpack__`."""
    return _capsule(input, **options) if input._device is CPU else _gpu_capsule(input, **options)


def _gpu_capsule(
    x: Tensor, *, stream: object = None, max_version: object = None, dl_device: Any = None, copy: bool | None = None
) -> object:
    """All queued work has ended by the time this returns, so it is ordered before that of any `stream`."""
    if dl_device is not None and tuple(dl_device) != dlpack_device(x._device):
        raise error(
            BufferError, "__dlpack__", f"cannot export from {x.device} to the device {dl_device}. Use Tensor.to"
        )
    capsule = _capsule(x.clone() if copy else x, max_version=max_version)
    _device_of(capsule)[:] = dlpack_device(x._device)
    gpu().synchronize()
    return capsule


def _capsule(input: Tensor, **options: Any) -> object:
    array = _shared(input, "__dlpack__", BufferError)
    if input._dtype is not dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _retype(capsule, DLPACK_UNSIGNED, DLPACK_BFLOAT)
    return capsule


class _Offer:
    """Presents a capsule as the object that NumPy wants to take one from."""

    def __init__(self, capsule: object) -> None:
        self.capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


@public
def from_dlpack(ext_tensor: Any, *, device: DeviceLike | None = None, copy: bool | None = None) -> Tensor:
    """A tensor on the memory of another library's array, or of a DLPack capsule."""
    resolve_device(device)
    capsule = ext_tensor
    if hasattr(ext_tensor, "__dlpack__"):
        is_cuda = hasattr(ext_tensor, "__dlpack_device__") and _takes_gpu(*ext_tensor.__dlpack_device__())
        order = {"stream": int(gpu().stream)} if is_cuda else {}
        try:
            capsule = ext_tensor.__dlpack__(max_version=(1, 0), **order)
        except TypeError:  # a producer from before DLPack 1.0
            capsule = ext_tensor.__dlpack__(**order)
    if type(capsule).__name__ != "PyCapsule":
        raise refuse(f"expected an object with __dlpack__ or a capsule, got {type(ext_tensor).__name__}", TypeError)
    place = CUDA if _takes_gpu(*_device_of(capsule)) else CPU
    if place is not CPU:
        _device_of(capsule)[:] = dlpack_device(CPU)
    is_bfloat = _retype(capsule, DLPACK_BFLOAT, DLPACK_UNSIGNED)
    has_flags = _capsule_name(capsule) != b"dltensor"
    array = np.from_dlpack(_Offer(capsule))
    writable = array.flags.writeable or not has_flags
    if copy is False and not writable:
        raise refuse("copy=False cannot be met, since the memory is read-only", ValueError)
    if copy is False and resolve_device(device, place) is not place:
        raise refuse(f"copy=False cannot be met, since the memory is not on {device}", ValueError)
    array = array.view(dtypes.bfloat16.numpy) if is_bfloat else array
    return _on_memory_of(array, writable and not copy, place)._placed(resolve_device(device, place))
