"""Devices: where an array's elements are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from anfold._core.runtime.backend import Backend


class Device:
    """A kind of memory and its processor. A process uses one of each kind, so a name gives one object: use `is`."""

    __slots__ = ("backend", "name")
    name: str
    backend: Backend  # set when it is registered
    _interned: ClassVar[dict[str, Device]] = {}

    def __new__(cls, name: str) -> Device:
        device = super().__new__(cls)
        device.name = name
        return cls._interned.setdefault(name, device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name,)

    def __repr__(self) -> str:
        return self.name


CPU = Device("cpu")  # the host: Python and NumPy can read its memory
CUDA = Device("cuda")


def common_device(devices: Iterable[Device]) -> Device:
    """Where work on operands from these devices is done: the first that is not the CPU, or else the CPU."""
    for device in devices:
        if device is not CPU:
            return device
    return CPU
