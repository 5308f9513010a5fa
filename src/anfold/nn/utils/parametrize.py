"""Parametrizations: a module's tensor that is computed, whenever it is read, from others that are trained instead."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from anfold._core.support.errors import error
from anfold._core.tensor.grad_modes import no_grad
from anfold._core.tensor.handle import Tensor
from anfold.nn.modules.container import ModuleDict, ModuleList
from anfold.nn.modules.module import Module
from anfold.nn.parameter import Parameter

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization", "remove_parametrizations",
    "type_before_parametrizations",
]  # fmt: skip

M = TypeVar("M", bound=Module)

REGISTER = "register_parametrization"


class _Cache(threading.local):
    values: dict[Module, Tensor] | None = None


_cache = _Cache()


@contextlib.contextmanager
def cached() -> Iterator[None]:
    """Inside, each parametrized tensor is computed only the first time that this thread reads it."""
    outer = _cache.values
    _cache.values = {} if outer is None else outer
    try:
        yield
    finally:
        _cache.values = outer


def _described(value: object) -> str:
    return str(value._type) if isinstance(value, Tensor) else type(value).__name__


def _check_alike(found: object, model: Tensor, what: str) -> None:
    if not isinstance(found, Tensor) or found._type != model._type:
        message = f"{what} must give a tensor of {model._type}, got {_described(found)}"
        raise error(ValueError, REGISTER, f"{message}. Pass unsafe=True if that is meant")


@no_grad()
def _inverse_if_any(parametrization: Module, value: Any) -> Any:
    """A parametrization without an inverse starts from the value itself."""
    if hasattr(parametrization, "right_inverse"):
        with contextlib.suppress(NotImplementedError):
            return parametrization.right_inverse(value)
    return value


class ParametrizationList(ModuleList):
    """The `modules` that compute one tensor, in order, and what they start from.

    That is `original`, or `original0`, `original1`... if the first module's `right_inverse` gives several tensors.
    Unless `unsafe`, the result must have the shape and dtype of the tensor `original`, whose place it takes.
    """

    def __init__(self, modules: Sequence[Module], original: Tensor, unsafe: bool = False) -> None:
        if not modules:
            raise error(ValueError, "ParametrizationList", "needs at least one module")
        super().__init__(modules)
        start: Any = functools.reduce(lambda value, module: _inverse_if_any(module, value), reversed(modules), original)
        self.unsafe, self.is_tensor = unsafe, isinstance(start, Tensor)
        parts = [start] if self.is_tensor else start
        if not isinstance(parts, Sequence) or not all(isinstance(part, Tensor) for part in parts):
            raise error(ValueError, REGISTER, "right_inverse must give a tensor or a sequence of tensors")
        if self.is_tensor and start.dtype is not original.dtype:
            raise error(ValueError, REGISTER, f"right_inverse must keep {original.dtype.name}, got {start.dtype.name}")
        self.ntensors = len(parts)
        if not unsafe:
            _check_alike(self._computed(parts), original, "the parametrization")
        if self.is_tensor:  # the same object, so that an optimiser which holds it goes on training it
            if start is not original:
                original.data = start.detach()
            _hold(self, "original", original)
        else:
            for name, part in zip(self._original_names(), parts):
                part = Parameter(part) if isinstance(original, Parameter) else part.detach()
                _hold(self, name, part.requires_grad_(original.requires_grad))

    def _original_names(self) -> list[str]:
        return ["original"] if self.is_tensor else [f"original{place}" for place in range(self.ntensors)]

    def _computed(self, originals: Sequence[Tensor]) -> Any:
        first, *others = self
        return functools.reduce(lambda value, module: module(value), others, first(*originals))

    def forward(self) -> Any:
        """The tensor's value."""
        return self._computed([getattr(self, name) for name in self._original_names()])

    @no_grad()
    def right_inverse(self, value: Any) -> None:
        """Set the originals so that `forward` gives `value`, by each module's `right_inverse` from last to first."""
        for module in reversed(list(self)):
            if not hasattr(module, "right_inverse"):
                raise error(
                    RuntimeError, "right_inverse", f"{module.__class__.__name__} has none, so it cannot be assigned"
                )
            value = module.right_inverse(value)
        originals = [getattr(self, name) for name in self._original_names()]
        parts = value if isinstance(value, Sequence) and not self.is_tensor else [value]
        if [getattr(part, "dtype", None) for part in parts] != [original.dtype for original in originals]:
            wanted, got = (", ".join(map(_described, each)) for each in (originals, parts))
            raise error(ValueError, "right_inverse", f"must give tensors like {wanted}, got {got}")
        for original, part in zip(originals, parts):
            original.data = part.detach()


def _hold(module: Module, name: str, tensor: Tensor) -> None:
    if isinstance(tensor, Parameter):
        module.register_parameter(name, tensor)
    else:
        module.register_buffer(name, tensor)


def _computed_attribute(name: str) -> property:
    def read(module: Module) -> Any:
        steps, values = module.parametrizations[name], _cache.values
        if values is None:
            return steps()
        if steps not in values:
            values[steps] = steps()
        return values[steps]

    return property(read, lambda module, value: module.parametrizations[name].right_inverse(value))


@functools.lru_cache(maxsize=256)
def _parametrized_class(base: Any, names: frozenset[str]) -> Any:
    """A subclass of `base` whose attributes `names` are computed. Modules share it, so it is never changed."""

    class Parametrized(base):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            if name in names and isinstance(value, Parameter | Module):
                raise error(KeyError, base.__name__, f"{name!r} is parametrized. Assign a tensor, or remove that first")
            super().__setattr__(name, value)

        def __getstate__(self) -> None:
            raise error(RuntimeError, base.__name__, "a parametrized module cannot be pickled. Save its state_dict()")

        def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
            for name, steps in self.parametrizations.items():
                keys = [prefix + name + suffix for suffix in getattr(steps[0], "_older_suffixes", ())]
                if all(key in state_dict for key in keys):
                    for key, original in zip(keys, steps._original_names()):
                        state_dict[f"{prefix}parametrizations.{name}.{original}"] = state_dict.pop(key)
            super()._load_from_state_dict(state_dict, prefix, *others)

    for name in names:
        setattr(Parametrized, name, _computed_attribute(name))
    Parametrized.__deepcopy__ = getattr(base, "__deepcopy__", _deep_copy)  # the default would ask `__getstate__`
    Parametrized.__name__ = Parametrized.__qualname__ = f"Parametrized{base.__name__}"
    return Parametrized


def _deep_copy(module: Module, memo: dict[int, Any]) -> Module:
    copied = memo[id(module)] = module.__class__.__new__(module.__class__)
    vars(copied).update(copy.deepcopy(vars(module), memo))
    return copied


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether the tensor `tensor_name` of `module`, or by default any of its own, is parametrized."""
    held = getattr(module, "parametrizations", None)
    return isinstance(held, ModuleDict) and (len(held) > 0 if tensor_name is None else tensor_name in held)


def type_before_parametrizations(module: Module) -> type:
    """The class that `module` had before it was parametrized."""
    return module.__class__.__bases__[0] if is_parametrized(module) else module.__class__


def register_parametrization(module: M, tensor_name: str, parametrization: Module, *, unsafe: bool = False) -> M:
    """From now on, `module.<tensor_name>` is `parametrization` of what it was. Returns `module`.

    The parameter or buffer moves to `module.parametrizations.<tensor_name>.original`, through the parametrization's
    `right_inverse` if it has one; assigning a tensor to the attribute goes through that too. Several parametrizations
    of one tensor apply in order. Unless `unsafe`, each must keep the shape and dtype.
    """
    parametrization.train(module.training)
    if is_parametrized(module, tensor_name):
        steps = module.parametrizations[tensor_name]
        if not unsafe:
            value = getattr(module, tensor_name)
            _check_alike(parametrization(value), value, "the parametrization")
            _check_alike(_inverse_if_any(parametrization, value), value, "the right_inverse of a later parametrization")
        steps.append(parametrization)
        steps.unsafe |= unsafe
        return module
    original = {**module._parameters, **module._buffers}.get(tensor_name)
    if original is None:
        raise error(ValueError, REGISTER, f"{module._get_name()} has no parameter or buffer {tensor_name!r}")
    base, steps = type_before_parametrizations(module), ParametrizationList([parametrization], original, unsafe)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict().train(module.training)
    steps.training = module.training
    module.parametrizations[tensor_name] = steps
    delattr(module, tensor_name)
    module.__class__ = _parametrized_class(base, frozenset(module.parametrizations))
    return module


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Make `tensor_name` a plain parameter or buffer again. Returns `module`.

    It keeps its computed value if `leave_parametrized`, and else takes that of its original, which must be one tensor.
    """
    if not is_parametrized(module, tensor_name):
        raise error(ValueError, "remove_parametrizations", f"{tensor_name!r} is not parametrized")
    base, steps = type_before_parametrizations(module), module.parametrizations[tensor_name]
    if steps.is_tensor:
        tensor = steps.original
        if leave_parametrized:
            with no_grad():
                tensor.data = steps()
    elif leave_parametrized:
        value = steps().detach()
        tensor = Parameter(value, steps.original0.requires_grad) if isinstance(steps.original0, Parameter) else value
    else:
        raise error(ValueError, "remove_parametrizations", f"{tensor_name!r} has several originals to go back to")
    del module.parametrizations[tensor_name]
    if names := frozenset(module.parametrizations):
        module.__class__ = _parametrized_class(base, names)
    else:
        module.__class__ = base
        del module.parametrizations
    _hold(module, tensor_name, tensor)
    return module
