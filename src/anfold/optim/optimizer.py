"""The base class of optimisers: parameter groups, state, and saving both."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from anfold._core.functions import api
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.handle import Tensor

__all__ = ["Optimizer", "ParamsT", "required"]

ParamsT: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()  # the default of a setting that each group must give


class Optimizer:
    """Holds groups of parameters with their settings, and a dict of state for each parameter.

    A subclass defines `step`.
    """

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        name = type(self).__name__
        if isinstance(params, Tensor):
            raise error(TypeError, name, "params must be an iterable of tensors or of dicts, got one tensor")
        self.defaults = defaults
        self.state: defaultdict[Tensor, Any] = defaultdict(dict)
        self.param_groups: list[dict[str, Any]] = []
        given: list[Any] = list(params)
        if not given:
            raise error(ValueError, name, "got an empty parameter list")
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [""] * bool(number) + [f"Parameter Group {number}"]
            lines += [f"    {key}: {group[key]}" for key in sorted(group) if key != "params"]
        return "\n".join([*lines, ")"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. `closure` computes the loss and its gradients, and its result is returned."""
        raise error(NotImplementedError, type(self).__name__, "does not define step")

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of all parameters, or else fill them with zeros."""
        for group in self.param_groups:
            for parameter in group["params"]:
                if set_to_none:
                    parameter._grad = None
                elif (grad := parameter.grad) is not None:
                    grad.detach_().zero_()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with settings of their own. Those that the group leaves out take their defaults."""
        name = type(self).__name__
        if not isinstance(param_group, dict):
            raise error(TypeError, name, f"a parameter group must be a dict, got {type(param_group).__name__}")
        members = _read_members(name, param_group["params"])
        if self.param_groups and ("param_names" in members) != ("param_names" in self.param_groups[0]):
            raise error(ValueError, name, "either all parameter groups have names for their parameters, or none")
        if not {p for group in self.param_groups for p in group["params"]}.isdisjoint(members["params"]):
            raise error(ValueError, name, "some parameters appear in more than one parameter group")
        for key, default in self.defaults.items():
            if default is required and key not in param_group:
                raise error(ValueError, name, f"a parameter group gives no value for the required setting {key}")
        param_group.update(members)
        for key, default in self.defaults.items():
            param_group.setdefault(key, default)
        self.param_groups.append(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, with each parameter replaced by its number. Tensors are shared, not copied."""
        numbers: dict[Any, int] = {}
        groups = [
            group | {"params": [numbers.setdefault(parameter, len(numbers)) for parameter in group["params"]]}
            for group in self.param_groups
        ]
        return {"state": {numbers.get(key, key): value for key, value in self.state.items()}, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take on a copy of what `state_dict` returned, without loss of precision.

        Nothing changes if it does not fit.
        """
        saved_groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes, sizes = ([len(group["params"]) for group in gs] for gs in (saved_groups, self.param_groups))
        if saved_sizes != sizes:
            message = f"the state has parameter groups of sizes {saved_sizes}, but the optimizer's have {sizes}"
            raise error(ValueError, "load_state_dict", message)
        parameters: dict[int, Tensor] = {}
        groups = []
        for saved, group in zip(saved_groups, self.param_groups):
            parameters.update(zip(saved["params"], group["params"]))
            groups.append(group | saved | {"params": group["params"]})
        state: defaultdict[Tensor, Any] = defaultdict(dict)
        for key, value in state_dict["state"].items():
            if key in parameters:
                state[parameters[key]] = _copy_for(parameters[key], value)
            else:
                state[key] = copy.deepcopy(value)
        self.__setstate__({"state": state, "param_groups": groups})


def _read_members(name: str, params: Any) -> dict[str, list[Any]]:
    """A group's `params`, and its `param_names` if they came as pairs of name and tensor."""
    if isinstance(params, set | frozenset):
        raise error(TypeError, name, "parameters must come in a fixed order, but got a set. Use a list")
    given = [params] if isinstance(params, Tensor) else list(params)
    tensors = [entry[1] if isinstance(entry, tuple) else entry for entry in given]
    names = [entry[0] for entry in given if isinstance(entry, tuple)]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise error(TypeError, name, f"can only optimize tensors, got {type_name(tensor)}")
        if not (tensor.is_leaf or tensor.retains_grad):
            raise error(ValueError, name, "can't optimize a non-leaf tensor")
    if names and len(names) != len(tensors):
        raise error(ValueError, name, "either all parameters of a group have names, or none")
    if len(set(tensors)) != len(tensors):
        warnings.warn("the optimizer has a parameter group with duplicate parameters", stacklevel=2)
    return {"params": tensors, "param_names": names} if names else {"params": tensors}


def _copy_for(parameter: Tensor, value: Any, key: object = None) -> Any:
    """A copy of saved state on the device of `parameter`, with floats other than the step count at least as wide.

    State is never narrowed: a half-precision parameter may have float32 moments, or a float32 master copy.
    """
    if isinstance(value, Tensor):
        widens = key != "step" and value.is_floating_point()
        dtype = api.promote_types(value.dtype, parameter.dtype) if widens else value.dtype
        return value.detach().to(parameter.device, dtype).clone()
    if isinstance(value, dict):
        return {name: _copy_for(parameter, entry, name) for name, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_for(parameter, entry) for entry in value)
    return copy.deepcopy(value)
