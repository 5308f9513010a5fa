"""Loading a state dict: everything is checked before anything is written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from anfold._core.differentiation.mode import grad_mode
from anfold._core.frontend.tensor import Tensor
from anfold._core.support.errors import error
from anfold.nn.parameter import Parameter

if TYPE_CHECKING:
    from anfold.nn.modules.module import Module

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


class _Slot(NamedTuple):
    """Where one entry goes."""

    owner: Module
    name: str
    tensor: Tensor | None  # None for the owner's extra state

    def fault(self, key: str, value: object, assign: bool) -> str | None:
        if self.tensor is None:
            return None
        if not isinstance(value, Tensor):
            return f"{key} must be an anfold tensor, got {type(value).__module__}.{type(value).__name__}"
        if value.shape != self.tensor.shape and (self.tensor.ndim, tuple(value.shape)) != (0, (1,)):
            return f"size mismatch for {key}: {list(value.shape)} was given, the model has {list(self.tensor.shape)}"
        if assign and self.tensor.requires_grad and not value.is_floating_point():
            return f"{key} requires grad, so it cannot be assigned a tensor of {value.dtype.name}"
        return None

    def write(self, value: Any, assign: bool) -> None:
        if self.tensor is None:
            self.owner.set_extra_state(value)
        elif not assign:
            self.tensor.copy_(value.reshape(self.tensor.shape))
        elif isinstance(self.tensor, Parameter):
            parameter = value if isinstance(value, Parameter) else Parameter(value, False)
            setattr(self.owner, self.name, parameter.requires_grad_(self.tensor.requires_grad))
        else:
            setattr(self.owner, self.name, value)


def _slots(model: Module) -> dict[str, _Slot]:
    slots = {}
    for path, owner in model.named_modules(remove_duplicate=False):
        extra = {EXTRA_STATE: None} if hasattr(type(owner), "set_extra_state") else {}
        for name, tensor in {**owner._own_state(), **extra}.items():
            slots[f"{path}.{name}" if path else name] = _Slot(owner, name, tensor)
    return slots


def load_state(model: Module, state: Mapping[str, Any], strict: bool, assign: bool) -> IncompatibleKeys:
    if not isinstance(state, Mapping):
        raise error(TypeError, "load_state_dict", f"expected a dict of tensors, got {type(state).__name__}")
    slots, complete = _slots(model), hasattr(state, "_metadata")
    needed = [key for key, slot in slots.items() if complete or slot.name not in slot.owner._optional_state]
    result = IncompatibleKeys([key for key in needed if key not in state], [key for key in state if key not in slots])
    found = {key: slot for key, slot in slots.items() if key in state}
    faults = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in keys)
        for kind, keys in zip(("Missing", "Unexpected"), result)
        if keys and strict
    ]
    faults += filter(None, (slot.fault(key, state[key], assign) for key, slot in found.items()))
    if faults:
        heading = f"the state does not fit {model._get_name()}, so nothing was loaded"
        raise error(RuntimeError, "load_state_dict", "\n  ".join([heading, *faults]))
    with grad_mode(False):
        # Extra state goes first, because its setter is the user's code and may refuse.
        for key, slot in sorted(found.items(), key=lambda item: item[1].tensor is not None):
            slot.write(state[key], assign)
    return result
