"""The classes that stand for tensors of one dtype, such as `LongTensor`."""

from __future__ import annotations

from typing import Any

from anfold._core.functions.conversion import to
from anfold._core.functions.creation import from_sizes_or_data
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.runtime.device import CPU
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.devices import DeviceLike
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import public

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor", "HalfTensor",
    "IntTensor", "LongTensor", "ShortTensor",
]  # fmt: skip

_by_dtype: dict[DType, TypedTensor] = {}


class TypedTensor(type):
    """Calling one makes a plain tensor, and every tensor of its dtype is an instance of it."""

    dtype: DType

    def __call__(cls, *args: Any, device: DeviceLike | None = None) -> Tensor:
        return from_sizes_or_data(cls.dtype, *args, device=device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance._dtype is cls.dtype and instance._device is CPU


def _declare(name: str, dtype: DType) -> TypedTensor:
    doc = f"Makes a tensor of {dtype.name} from sizes or data. Every CPU tensor of that dtype is an instance of it."
    return _by_dtype.setdefault(dtype, TypedTensor(name, (), {"dtype": dtype, "__module__": "anfold", "__doc__": doc}))


BoolTensor = _declare("BoolTensor", dtypes.bool_)
ByteTensor = _declare("ByteTensor", dtypes.uint8)
CharTensor = _declare("CharTensor", dtypes.int8)
ShortTensor = _declare("ShortTensor", dtypes.int16)
IntTensor = _declare("IntTensor", dtypes.int32)
LongTensor = _declare("LongTensor", dtypes.int64)
HalfTensor = _declare("HalfTensor", dtypes.float16)
BFloat16Tensor = _declare("BFloat16Tensor", dtypes.bfloat16)
FloatTensor = _declare("FloatTensor", dtypes.float32)
DoubleTensor = _declare("DoubleTensor", dtypes.float64)


def _type(input: Tensor, dtype: DType | TypedTensor | str | None = None, non_blocking: bool = False) -> Any:
    """The name of the tensor's type; or the tensor converted to a dtype, one of these classes or such a name."""
    if dtype is None:
        module = "anfold" if input._device is CPU else f"anfold.{input._device}"
        return f"{module}.{_by_dtype[input._dtype].__name__}"
    if isinstance(dtype, str):
        named = [each for each in _by_dtype.values() if dtype in (f"anfold.{each.__name__}", f"torch.{each.__name__}")]
        if not named:
            raise refuse(f"expected a name such as 'anfold.FloatTensor', got {dtype!r}", ValueError)
        (dtype,) = named
    device, dtype = ("cpu", dtype.dtype) if isinstance(dtype, TypedTensor) else (None, dtype)
    return to(input, device=device, dtype=dtype, non_blocking=non_blocking)


type_method = public(_type, "type")
