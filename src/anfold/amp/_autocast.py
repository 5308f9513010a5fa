"""Switching autocast on and off."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

from anfold._core.backends.registry import backends
from anfold._core.differentiation.mode import autocast_mode, mode
from anfold._core.ir.dtypes import HALVES, DType
from anfold._core.runtime.autocast import Autocast, AutocastRules
from anfold._core.runtime.device import Device
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import cast_floats


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` knows `device_type`, as it does "cpu" and "cuda"."""
    return any(device_type == name and backend.autocast is not None for name, backend in backends.items())


def _rules_for(device_type: str) -> AutocastRules:
    if not isinstance(device_type, str):
        raise error(ValueError, "autocast", f"expected device_type to be a string, got {type(device_type).__name__}")
    if device_type not in backends or (rules := backends[device_type].autocast) is None:
        known = " or ".join(map(repr, filter(is_autocast_available, backends)))
        raise error(RuntimeError, "autocast", f"expected the device_type {known}, got {device_type!r}")
    return rules


def _dtype_in_use(device_type: str) -> DType | None:
    _rules_for(device_type)
    return None if mode.autocast is None else mode.autocast.dtype_on(backends[device_type].device)


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside an enabled `autocast` for `device_type`."""
    return _dtype_in_use(device_type) is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The dtype of the enabled `autocast` for `device_type`, or else the default: bfloat16, or float16 for "cuda"."""
    return _dtype_in_use(device_type) or _rules_for(device_type).default


def _changed(device_type: str, dtype: DType | None) -> Autocast | None:
    device = backends[device_type].device
    others = [pair for pair in mode.autocast or () if pair[0] is not device]
    return Autocast(others if dtype is None else [*others, (device, dtype)]) or None


class autocast(contextlib.ContextDecorator):
    """A context or decorator in which products run in half precision, and functions that need the range in float32.

    It applies to tensors on `device_type`, "cpu" or "cuda". `dtype` is bfloat16 or float16, and defaults to
    `get_autocast_dtype(device_type)`. `enabled=False` suspends an outer autocast. `cache_enabled` changes nothing:
    `jit` casts each weight once, and eager mode casts it at each use.
    """

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        default = get_autocast_dtype(device_type)
        self.device, self.fast_dtype = device_type, default if dtype is None else dtype
        if enabled and not Device(device_type).backend.is_available():
            warnings.warn(f"autocast: {device_type.upper()} is not available, so autocast is off for it", stacklevel=2)
            enabled = False
        if enabled and self.fast_dtype not in HALVES:
            warnings.warn(f"autocast: is off, since it takes only bfloat16 and float16, got {dtype}", stacklevel=2)
            enabled = False
        self._enabled = enabled

    def __enter__(self) -> "autocast":
        mode.outer_autocasts += (mode.autocast,)
        mode.autocast = _changed(self.device, self.fast_dtype if self._enabled else None)
        return self

    def __exit__(self, *failure: object) -> None:
        mode.autocast, mode.outer_autocasts = mode.outer_autocasts[-1], mode.outer_autocasts[:-1]


def custom_fwd(fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DType | None = None) -> Any:
    """Decorates a `Function`'s forward, to note the autocast state of `device_type` for `custom_bwd`.

    Under autocast, `cast_inputs` converts the floating-point arguments to that dtype, and turns autocast off inside.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        ctx._autocast = _dtype_in_use(device_type)
        if cast_inputs is not None and ctx._autocast is not None:
            ctx._autocast, args = None, cast_floats(args, cast_inputs, Device(device_type))
        with autocast_mode(_changed(device_type, ctx._autocast)):
            return fwd(ctx, *args)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates a `Function`'s backward, to run it with the autocast state of `device_type` that its forward had."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *args: Any) -> Any:
        with autocast_mode(_changed(device_type, ctx._autocast)):
            return bwd(ctx, *args)

    return backward
