"""Casts the operands of a function under autocast, by the rules of their device."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, cast

from anfold._core.differentiation.mode import autocast_mode, mode
from anfold._core.ir.dtypes import HALVES, DType, float32
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.runtime.autocast import Autocast
from anfold._core.runtime.device import Device, common_device
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor

F = TypeVar("F", bound=Callable[..., Any])

_ELIGIBLE = HALVES | {float32}


def _eligible(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        for each in value if type(value) in (list, tuple) else (value,):  # type: ignore[attr-defined]
            if isinstance(each, Tensor) and each._dtype in _ELIGIBLE:
                yield each


def cast_floats(value: Any, dtype: DType, device: Device) -> Any:
    """A tensor, or those in a list or tuple, as `dtype` if they are on that device and autocast applies to them."""
    if type(value) in (list, tuple):
        return type(value)(cast_floats(each, dtype, device) for each in value)
    if isinstance(value, Tensor) and value._dtype in _ELIGIBLE - {dtype} and value._device is device:
        return apply(Cast(dtype), value)
    return value


def autocasting(function: F) -> F:
    """For a function that autocast's rules name, but that is not `public`."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if mode.autocast is None:
            return function(*args, **kwargs)
        return call_autocast(mode.autocast, function.__name__, function, args, kwargs)

    return cast("F", call)


def call_autocast(state: Autocast, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a public function under autocast, which is off inside: how the function is composed must not matter."""
    tensors = list(_eligible([*args, *kwargs.values()]))
    device = common_device([tensor._device for tensor in tensors])
    lower, rules, dtype = state.dtype_on(device), device.backend.autocast, None
    if lower is not None and rules is not None and kwargs.get("out") is None and kwargs.get("dtype") is None:
        if name in rules.lowered:
            dtype = lower
        elif name in rules.full or (name in rules.widest and len({tensor._dtype for tensor in tensors}) > 1):
            dtype = float32
    with autocast_mode(None):
        if dtype is not None:
            args = cast_floats(args, dtype, device)
            kwargs = {key: cast_floats(value, dtype, device) for key, value in kwargs.items()}
        return function(*args, **kwargs)
