"""Where tensors live: devices, and the orders in which PyTorch would store their elements."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from typing import TypeAlias

from anfold._core.backends.registry import backends
from anfold._core.ir.layout import Ints, Layout
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import error
from anfold._core.tensor.arguments import integer, refuse
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import arranged_like, without_gaps

__all__ = [
    "channels_last", "channels_last_3d", "contiguous_format", "device", "layout", "memory_format", "preserve_format",
    "strided",
]  # fmt: skip

DeviceLike: TypeAlias = "device | str | int"

UNSUPPORTED_DEVICES = ("mps", "xpu", "meta")  # programs name these to ask whether they are there
DEVICE_NAME = re.compile(r"([a-z]+)(?::(0|[1-9][0-9]{0,5}))?")


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class device:
    """Names a device, as in `device("cpu")` or `device("cuda", 0)`. The device need not exist."""

    type: str
    index: int | None

    def __init__(self, type: DeviceLike, index: int | None = None) -> None:
        if not isinstance(type, device | str | int):
            raise error(TypeError, "device", f"expected a device, a string or an index, got {type!r}")
        name = f"cuda:{type}" if isinstance(type, int) else str(type)
        name += "" if index is None else f":{integer(index, 'index')}"
        match = DEVICE_NAME.fullmatch(name)
        if match is None or not (match[1] in backends or match[1] in UNSUPPORTED_DEVICES):
            raise error(RuntimeError, "device", f"expected a name such as 'cpu' or 'cuda:0', got {name!r}")
        object.__setattr__(self, "type", match[1])
        object.__setattr__(self, "index", None if match[2] is None else int(match[2]))

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}" + (")" if self.index is None else f", index={self.index})")


def public_device(internal: Device) -> device:
    """What `Tensor.device` gives: the name, and the index if the device has one."""
    return _numbered(internal.name, internal.backend.index())


_numbered = functools.cache(device)


def resolve_device(wanted: DeviceLike | None, default: Device = CPU) -> Device:
    """The device that an argument names, which must be usable. The first index that is named becomes this process's."""
    if wanted is None:
        return default
    chosen = wanted if type(wanted) is device else device(wanted)
    if (backend := backends.get(chosen.type)) is None:
        usable = ", ".join(map(repr, backends))
        raise refuse(f"the device '{chosen}' is not available: tensors can be on {usable}")
    backend.take(chosen.index)
    return backend.device


class Named(enum.Enum):
    def __repr__(self) -> str:
        return f"anfold.{self.name}"

    __str__ = __repr__


class layout(Named):
    """All tensors are strided."""

    strided = enum.auto()


class memory_format(Named):
    """An order of strides. It decides which reshapes are views; the compiler chooses the real order in memory."""

    contiguous_format = enum.auto()
    preserve_format = enum.auto()
    channels_last = enum.auto()
    channels_last_3d = enum.auto()


MemoryFormat: TypeAlias = memory_format

strided = layout.strided
contiguous_format = memory_format.contiguous_format
preserve_format = memory_format.preserve_format
channels_last = memory_format.channels_last
channels_last_3d = memory_format.channels_last_3d

CHANNELS_LAST_ORDERS = {channels_last: (0, 2, 3, 1), channels_last_3d: (0, 2, 3, 4, 1)}


def order_of(format: MemoryFormat, rank: int) -> Ints:
    """The axes from outermost to innermost. The format may be for another rank."""
    if not isinstance(format, memory_format):
        raise refuse(f"memory_format must be an anfold.memory_format, got {format!r}", TypeError)
    return CHANNELS_LAST_ORDERS.get(format) or tuple(range(rank))


def arranged(result: Tensor, format: MemoryFormat | None, model: Tensor) -> Tensor:
    """Give a new tensor the strides of `format`, which by default are like those of `model`."""
    if format is None or format is preserve_format:
        return arranged_like(result, [model])
    order = order_of(format, len(result._shape))
    if len(order) != len(result._shape):
        raise refuse(f"{format} needs a tensor of {len(order)} dimensions, got the shape {list(result._shape)}")
    result._layout = None if format is contiguous_format else Layout.dense(result._shape, order)
    return result


def channels_last_like(result: Tensor, model: Tensor) -> Tensor:
    """Give a new tensor channels-last strides if `model`, of the same shape, has them. Otherwise it stays row-major."""
    if model._layout is not None and (layout := without_gaps(model._layout)):
        for order in CHANNELS_LAST_ORDERS.values():
            if len(order) == len(layout.shape) and layout.permute(order).is_row_major():
                result._layout = layout
    return result
