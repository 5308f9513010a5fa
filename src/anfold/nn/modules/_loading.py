"""Loading a state dict. A load that fails lists every fault, and leaves the model as it was."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions.properties import elements_of
from anfold._core.support.errors import error
from anfold._core.tensor.building import fresh
from anfold._core.tensor.handle import Tensor
from anfold.nn.parameter import Parameter

if TYPE_CHECKING:
    from anfold.nn.modules.module import Module

EXTRA_STATE = "_extra_state"


class IncompatibleKeys(NamedTuple):
    """The module's keys that a state lacked, and the state's keys that the module lacks."""

    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if self.missing_keys or self.unexpected_keys:
            return f"_IncompatibleKeys(missing_keys={self.missing_keys}, unexpected_keys={self.unexpected_keys})"
        return "<All keys matched successfully>"


def own_state(module: Module) -> dict[str, Tensor]:
    """The parameters and persistent buffers of `module` itself."""
    members = (*module._parameters.items(), *module._buffers.items())
    return {name: tensor for name, tensor in members if tensor is not None and name not in module._transient_names}


def _fault(key: str, tensor: Tensor, value: object, assign: bool) -> str | None:
    if not isinstance(value, Tensor):
        return f"{key} must be an anfold tensor, got {type(value).__module__}.{type(value).__name__}"
    if value.shape != tensor.shape and (tensor.ndim, tuple(value.shape)) != (0, (1,)):
        return f"size mismatch for {key}: {list(value.shape)} was given, the model has {list(tensor.shape)}"
    if assign and tensor.requires_grad and not value.is_floating_point():
        return f"{key} requires grad, so it cannot be assigned a tensor of {value.dtype.name}"
    return None


@grad_mode(False)
def _write(module: Module, name: str, tensor: Tensor, value: Tensor, assign: bool) -> None:
    value = value if value.shape == tensor.shape else value[0]
    if not assign:
        tensor.copy_(value)
    elif isinstance(tensor, Parameter):
        parameter = value if isinstance(value, Parameter) else Parameter(value, False)
        setattr(module, name, parameter.requires_grad_(tensor.requires_grad))
    else:
        setattr(module, name, value)


def load_own_state(
    module: Module,
    state: Mapping[str, Any],
    prefix: str,
    metadata: Mapping[str, Any],
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    faults: list[str],
    dry_run: bool = False,
) -> None:
    """What `Module._load_from_state_dict` does unless it is overridden."""
    tensors, assign = own_state(module), metadata.get("assign_to_params_buffers", False)
    names = [*tensors, EXTRA_STATE] if hasattr(type(module), "set_extra_state") else list(tensors)
    for name in names:
        key = prefix + name
        if key not in state:
            if strict and ("version" in metadata or name not in module._optional_state):
                missing.append(key)
        elif name in tensors and (fault := _fault(key, tensors[name], state[key], assign)):
            faults.append(fault)
        elif dry_run:
            continue
        elif name in tensors:
            _write(module, name, tensors[name], state[key], assign)
        else:
            module.set_extra_state(state[key])
    for key in _under(state, prefix) if strict else ():
        name, dot, _ = key.removeprefix(prefix).partition(".")
        if (module._modules.get(name) is None) if dot else (name not in names):
            unexpected.append(key)


def _under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key.startswith(prefix)}


def _walk(model: Module, state: Mapping[str, Any], strict: bool, assign: bool, dry_run: bool) -> IncompatibleKeys:
    """Each module gets a dict of its own, and its children see what it has changed there."""
    keys, versions = IncompatibleKeys([], []), getattr(state, "_metadata", {})
    faults: list[str] = []

    def visit(module: Module, entries: dict[str, Any], prefix: str) -> None:
        metadata = versions.get(prefix[:-1], {}) | ({"assign_to_params_buffers": True} if assign else {})
        load = functools.partial(load_own_state, module, dry_run=True) if dry_run else module._load_from_state_dict
        load(entries, prefix, metadata, True, keys.missing_keys, keys.unexpected_keys, faults)
        for name, child in module._modules.items():
            if child is not None:
                visit(child, _under(entries, f"{prefix}{name}."), f"{prefix}{name}.")

    visit(model, dict(state), "")
    faults[:0] = [
        f"{kind} key(s) in state_dict: " + ", ".join(f'"{key}"' for key in found)
        for kind, found in zip(("Missing", "Unexpected"), keys)
        if found and strict
    ]
    if faults:
        heading = f"the state does not fit {model._get_name()}, so nothing was loaded"
        raise error(RuntimeError, "load_state_dict", "\n  ".join([heading, *faults]))
    return keys


def _restorer(tensor: Tensor) -> Callable[[], None]:
    handle = tensor.detach()
    elements, version = fresh(handle), handle._storage.version

    def restore() -> None:
        if handle._storage.version != version:
            handle.copy_(elements)
        if (tensor._storage, tensor._view) != (handle._storage, handle._view):
            tensor.data = handle

    return restore


@contextlib.contextmanager
def _undone_on_failure(modules: list[Module]) -> Iterator[None]:
    """Puts back the modules' attributes and the elements of their tensors."""
    attributes = [(vars(module), module._copied_attributes()) for module in modules]
    restorers = [_restorer(tensor) for module in modules for tensor in own_state(module).values()]
    try:
        yield
    except BaseException:
        for restore in restorers:
            restore()
        for now, before in attributes:
            now.clear()
            now.update(before)
        raise


def _ties(modules: list[Module]) -> list[tuple[Tensor, list[tuple[Module, str]]]]:
    """Each tensor that several attributes hold, with their modules and names."""
    holders: dict[int, tuple[Tensor, list[tuple[Module, str]]]] = {}
    for module in modules:
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                holders.setdefault(id(tensor), (tensor, []))[1].append((module, name))
    return [tie for tie in holders.values() if len(tie[1]) > 1]


def _tie_again(old: Tensor, holders: list[tuple[Module, str]]) -> None:
    """A file may hold tied tensors under one name only, or as equal copies. Where they differ, both are kept."""
    held = [getattr(module, name, None) for module, name in holders]
    new = next((tensor for tensor in held if isinstance(tensor, Tensor) and tensor is not old), None)
    for (module, name), tensor in zip(holders, held):
        if new is not None and isinstance(tensor, Tensor) and (tensor is old or _are_equal(tensor, new)):
            vars(module)[name] = new


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return elements_of(a) == elements_of(b) or ((a.dtype, a.device) == (b.dtype, b.device) and a.equal(b))


def load_state(
    model: Module, state: Mapping[str, Any], strict: bool, assign: bool, default: object
) -> IncompatibleKeys:
    """`default` is the `_load_from_state_dict` whose faults can be found before anything is written."""
    if not isinstance(state, Mapping) or not all(isinstance(key, str) for key in state):
        raise error(TypeError, "load_state_dict", f"expected a dict of tensors by name, got {type(state).__name__}")
    modules = list(model.modules())
    overridden = any(getattr(module._load_from_state_dict, "__func__", None) is not default for module in modules)
    if not overridden:
        _walk(model, state, strict, assign, dry_run=True)
    # Being able to undo keeps the old elements in memory, so that is only for when the user's code has a say.
    may_fail = overridden or any(hasattr(type(module), "set_extra_state") for module in modules)
    with _undone_on_failure(modules if may_fail else []):
        ties = _ties(modules) if assign else []
        keys = _walk(model, state, strict, assign, dry_run=False)
        for tie in ties:
            _tie_again(*tie)
        return keys
