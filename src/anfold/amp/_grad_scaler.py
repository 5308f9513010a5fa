"""Loss scaling. All that changes from step to step is in tensors, so a jitted step need not read it."""

import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from anfold._core.differentiation.mode import grad_mode, mode
from anfold._core.functions import api
from anfold._core.functions.exchange import number_of
from anfold._core.ir.dtypes import bool_, float32, float64, int32
from anfold._core.runtime.device import CUDA
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor

_SETTINGS = ("growth_factor", "backoff_factor", "growth_interval")


class _Unscaled(NamedTuple):
    """An optimiser's gradients in this iteration."""

    overflowed: Tensor
    stepped: bool = False


class GradScaler:
    """Scales the loss up so that float16 gradients do not vanish, and skips a step whose gradients overflowed."""

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and api.device(device).type == "cuda" and not CUDA.backend.is_available():
            warnings.warn("GradScaler: CUDA is not available, so the scaler is off", stacklevel=2)
            enabled = False
        if enabled and not growth_factor > 1 > backoff_factor:
            message = f"expected growth_factor > 1 > backoff_factor, got {growth_factor} and {backoff_factor}"
            raise error(AssertionError, "GradScaler", message)
        self._enabled, place = enabled, device if enabled else "cpu"
        self._scale = api.tensor(init_scale, dtype=float32, device=place)
        self._settings = api.tensor([growth_factor, backoff_factor, growth_interval], dtype=float64, device=place)
        self._good_steps = api.zeros((), dtype=int32, device=place)
        self._overflowed = api.zeros((), dtype=bool_, device=place)
        self._unscaled: dict[int, _Unscaled] = {}

    def scale(self, outputs: Any) -> Any:
        """A tensor, or each of several, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            return outputs * self._scale.to(outputs.device)
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise error(ValueError, "GradScaler.scale", "outputs must be a tensor or an iterable of tensors")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimiser's gradients by the scale, at most once between two updates."""
        if not self._enabled:
            return
        if done := self._unscaled.get(id(optimizer)):
            earlier = "step()" if done.stepped else "unscale_()"
            raise error(RuntimeError, "unscale_", f"{earlier} has already been called since the last update()")
        gradients = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if any(gradient.dtype is api.float16 for gradient in gradients):
            raise error(ValueError, "unscale_", "cannot unscale float16 gradients. Keep the parameters in float32")
        with grad_mode(False):
            inverse, overflowed = (1 / self._scale.double()).float(), api.zeros_like(self._overflowed)
            for gradient in gradients:
                overflowed = overflowed | ~gradient.isfinite().all().to(overflowed.device)
                gradient.mul_(inverse.to(gradient.device))
            self._overflowed.logical_or_(overflowed)
        self._unscaled[id(optimizer)] = _Unscaled(overflowed)

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients unless that was done, and step unless any of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise error(RuntimeError, "GradScaler.step", "a closure is not supported")
        if id(optimizer) not in self._unscaled:
            self.unscale_(optimizer)
        done = self._unscaled[id(optimizer)]
        if done.stepped:
            raise error(RuntimeError, "GradScaler.step", "step() has already been called since the last update()")
        self._unscaled[id(optimizer)] = done._replace(stepped=True)
        if mode.trace is not None and not (args or kwargs) and getattr(optimizer, "_can_skip_unread", bool)():
            return optimizer._step_unless(done.overflowed)
        return None if number_of(done.overflowed, "GradScaler.step") else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Back off after an overflow, and grow after `growth_interval` steps without one."""
        if not self._enabled:
            return
        with grad_mode(False):
            if new_scale is None:
                growth, backoff, interval = self._settings.unbind()
                count = (self._good_steps + 1).masked_fill(self._overflowed, 0)
                grown, shrunk = ((self._scale * factor).float() for factor in (growth, backoff))
                kept = grown.where((count >= interval) & (grown < math.inf), self._scale)
                self._scale.copy_(shrunk.where(self._overflowed, kept))
                self._good_steps.copy_(count.masked_fill(count >= interval, 0))
            else:
                self._scale.fill_(new_scale.reshape(()) if isinstance(new_scale, Tensor) else new_scale)
            self._overflowed.zero_()
        self._unscaled.clear()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return float(self._scale) if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return float(self._settings[0])

    def get_backoff_factor(self) -> float:
        return float(self._settings[1])

    def get_growth_interval(self) -> int:
        return int(self._settings[2])

    def set_growth_factor(self, new_factor: float) -> None:
        self._settings[0] = new_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._settings[1] = new_factor

    def set_growth_interval(self, new_interval: int) -> None:
        self._settings[2] = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        settings = {name: getattr(self, f"get_{name}")() for name in _SETTINGS}
        return {"scale": self.get_scale(), **settings, "_growth_tracker": int(self._good_steps)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise error(RuntimeError, "load_state_dict", "the state is empty, as that of a disabled GradScaler is")
        scale, steps, *settings = (state_dict[name] for name in ("scale", "_growth_tracker", *_SETTINGS))
        self._settings.copy_(api.tensor(settings, dtype=float64))
        self._scale.fill_(scale)
        self._good_steps.fill_(steps)
