"""Modules as functions of their parameters and buffers."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from anfold._core.functions.joining import stack
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor

_ABSENT = object()


def functional_call(
    module: Any,
    parameter_and_buffer_dicts: dict[str, Tensor] | Sequence[dict[str, Tensor]],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with the given tensors in the place of its parameters and buffers of those names.

    `args` that is not a tuple is the only argument. With `tie_weights`, a tensor that the module holds under several
    names is replaced under all of them. With `strict`, the names must be exactly the module's. The module gets its own
    tensors back afterwards, and no other thread may use it in the meantime.
    """
    if not hasattr(type(module), "named_modules"):
        raise error(TypeError, "functional_call", f"expected a module, got {type(module).__name__}")
    given = _merged(parameter_and_buffer_dicts)
    own = dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])
    values = _tied(given, own) if tie_weights else given
    if strict and set(values) != set(own):
        missing, unexpected = sorted(set(own) - set(values)), sorted(set(values) - set(own))
        raise error(RuntimeError, "functional_call", f"missing keys {missing}, unexpected keys {unexpected}")
    places = {name: _place(module, name) for name in values}
    before = [(attributes, key, attributes.get(key, _ABSENT)) for attributes, key in places.values()]
    try:
        for name, (attributes, key) in places.items():
            attributes[key] = values[name]
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for name in given if isinstance(parameter_and_buffer_dicts, dict) else ():  # the module may have assigned one
            attributes, key = places[name]
            given[name] = attributes.get(key, given[name])
        for attributes, key, value in before:
            if value is _ABSENT:
                attributes.pop(key, None)
            else:
                attributes[key] = value


def _merged(dicts: Any) -> dict[str, Any]:
    parts = list(dicts) if isinstance(dicts, list | tuple) else [dicts]
    if not all(isinstance(part, Mapping) for part in parts):
        raise error(ValueError, "functional_call", "expected a dict from names to tensors, or a sequence of such dicts")
    counts = collections.Counter(name for part in parts for name in part)
    if repeated := sorted(name for name, count in counts.items() if count > 1):
        raise error(ValueError, "functional_call", f"{repeated} appeared in several of the dicts")
    merged = dicts if isinstance(dicts, dict) else {name: value for part in parts for name, value in part.items()}
    for name, value in merged.items():
        if value is not None and not isinstance(value, Tensor):
            raise error(TypeError, "functional_call", f"{name!r} must be a tensor, got {type(value).__name__}")
    return merged


def _tied(given: dict[str, Any], own: dict[str, Tensor]) -> dict[str, Any]:
    """`given`, with an entry for every other name of each tensor that it replaces."""
    chosen: dict[int, str] = {}
    for name in [name for name in given if name in own]:
        first = chosen.setdefault(id(own[name]), name)
        if given[first] is not given[name]:
            message = f"{first!r} and {name!r} are tied, but got different tensors. Pass one, or tie_weights=False"
            raise error(ValueError, "functional_call", message)
    return {name: given[chosen[id(tensor)]] for name, tensor in own.items() if id(tensor) in chosen} | given


def _place(module: Any, name: str) -> tuple[dict[str, Any], str]:
    """The attributes of the module that holds `name`, and its key among them."""
    path, _, key = name.rpartition(".")
    attributes = vars(module.get_submodule(path))
    if attributes.get(key) is not None and not isinstance(attributes[key], Tensor):
        raise error(TypeError, "functional_call", f"{name!r} is a {type(attributes[key]).__name__}, not a tensor")
    return attributes, key


def stack_module_state(models: Sequence[Any]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of `models`, each stacked along a new first axis, for `vmap` of `functional_call`.

    The stacked parameters are new leaves, so an optimiser can train them.
    """
    if not len(models):
        raise error(RuntimeError, "stack_module_state", "expected at least one model")
    if len({type(model) for model in models}) > 1 or len({model.training for model in models}) > 1:
        raise error(RuntimeError, "stack_module_state", "the models must be of one class, and all training or none")
    parameters = [dict(model.named_parameters()) for model in models]
    leaves = {name: stacked.detach() for name, stacked in _stacked(parameters).items()}
    for name, leaf in leaves.items():
        if len({each[name].requires_grad for each in parameters}) > 1:
            raise error(RuntimeError, "stack_module_state", f"{name!r} must require grad in all models or in none")
        leaf.requires_grad_(parameters[0][name].requires_grad)
    return leaves, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    if any(state.keys() != states[0].keys() for state in states):
        raise error(RuntimeError, "stack_module_state", "the models must have parameters and buffers of the same names")
    return {name: stack([state[name] for state in states]) for name in states[0]}
