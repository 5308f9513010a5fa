"""The base class of all layers and models."""

from __future__ import annotations

import textwrap
from collections import OrderedDict
from collections.abc import Callable, ItemsView, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from anfold._core.support.errors import error
from anfold._core.support.foreign import is_from_pytorch, type_name
from anfold._core.tensor.handle import Tensor
from anfold.nn.modules._conversion import Convertible
from anfold.nn.modules._hooks import Hooked
from anfold.nn.modules._loading import EXTRA_STATE, IncompatibleKeys, load_own_state, load_state, own_state
from anfold.nn.parameter import Buffer, Parameter

__all__ = ["Module"]

Member = TypeVar("Member")

_NAME_SETS = ("_parameter_names", "_buffer_names", "_module_names", "_transient_names")


class _Members(MutableMapping[str, Member], Generic[Member]):
    """A module's attributes of one kind. Their values live only in its `__dict__`, which makes reading them cheap."""

    def __init__(self, module: Module, names: dict[str, None]) -> None:
        self._attributes: dict[str, Member] = vars(module)
        self._names = names

    def __getitem__(self, name: str) -> Member:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: Member) -> None:
        self._names[name] = None
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._names[name], self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def items(self) -> ItemsView[str, Member]:
        return {name: self._attributes[name] for name in self._names}.items()


class Module(Hooked, Convertible):
    """Subclass this and define `forward`. Parameters and modules that are assigned as attributes are registered."""

    training: bool
    _parameter_names: dict[str, None]  # these are ordered sets
    _buffer_names: dict[str, None]
    _module_names: dict[str, None]
    _transient_names: dict[str, None]  # the buffers that are not saved
    _version: ClassVar[int] = 1  # saved beside the state, for `_load_from_state_dict` to tell old states by
    _optional_state: ClassVar[tuple[str, ...]] = ()  # what checkpoints from elsewhere may lack

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)
        vars(module).update({names: {} for names in _NAME_SETS}, training=True, _call_hooks=())
        return module

    def __init__(self) -> None:
        pass

    def __copy__(self) -> Self:
        copy = type(self).__new__(type(self))
        vars(copy).update(self._copied_attributes())
        return copy

    def _copied_attributes(self) -> dict[str, Any]:
        return vars(self) | {names: vars(self)[names].copy() for names in _NAME_SETS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_call_hooks" not in state:  # the first pickles call them `_hooks`
            self._call_hooks = vars(self).pop("_hooks", self._call_hooks)

    # Registration

    @property
    def _parameters(self) -> _Members[Parameter | None]:
        return _Members(self, self._parameter_names)

    @property
    def _buffers(self) -> _Members[Tensor | None]:
        return _Members(self, self._buffer_names)

    @property
    def _modules(self) -> _Members[Any]:
        return _Members(self, self._module_names)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add `param` as the parameter `name`. None reserves the name, and is left out of `parameters()`."""
        _register(self, "register_parameter", self._parameter_names, name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add `tensor` as the buffer `name`: state that is not trained. `state_dict` has it if it is `persistent`."""
        _register(self, "register_buffer", self._buffer_names, name, tensor, Tensor)
        self._transient_names.pop(name, None)
        if not persistent:
            self._transient_names[name] = None

    def add_module(self, name: str, module: Module | None) -> None:
        """Add `module` as the child `name`."""
        _register(self, "add_module", self._module_names, name, module, Module)

    register_module = add_module

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter) or name in self._parameter_names:
            _make_way(self, name, self._parameter_names, isinstance(value, Parameter))
            self.register_parameter(name, value)
        elif isinstance(value, Module) or name in self._module_names:
            _make_way(self, name, self._module_names, isinstance(value, Module))
            self.add_module(name, value)
        elif isinstance(value, Buffer):
            _make_way(self, name, self._buffer_names, True)
            self.register_buffer(name, value, value.persistent)
        elif name in self._buffer_names:
            self.register_buffer(name, value, name not in self._transient_names)
        elif is_from_pytorch(value, "Module", "Parameter"):
            message = f"{name!r} is {type_name(value)}, so it would never be trained or saved with this module"
            raise error(TypeError, self._get_name(), message)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        _forget(self, name)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    # Walking

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """This module and all below it, each with its dotted name after `prefix`.

        Those in `memo` are skipped. One that has several names comes under each, unless `remove_duplicate`.
        """
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            children = self._modules
            yield prefix, self
            for name, child in children.items():
                if child is not None:
                    yield from child.named_modules(memo, _dotted(prefix, name), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """The modules directly below this one, each once, with its name."""
        return _distinct(iter(self._modules.items()), True)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """The parameters with their dotted names after `prefix`, those of the children too if `recurse`.

        A tied one comes under each of its names, unless `remove_duplicate`.
        """
        return _named_tensors(self, "_parameters", prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """As `named_parameters`, for the buffers."""
        return _named_tensors(self, "_buffers", prefix, recurse, remove_duplicate)

    def modules(self, remove_duplicate: bool = True) -> Iterator[Module]:
        """This module and all below it, each only once if `remove_duplicate`."""
        return (module for _, module in self.named_modules(remove_duplicate=remove_duplicate))

    def children(self) -> Iterator[Module]:
        """The modules directly below this one, each once."""
        return (child for _, child in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """The parameters, each once, and those of the children too if `recurse`."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """The buffers, each once, and those of the children too if `recurse`."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Module:
        """The module with the dotted name `target`."""
        module = self
        for name in target.split(".") if target else ():
            module = _member(module, "get_submodule", module._modules, name)
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put `module` at the dotted name `target`. If `strict`, a module must be there already."""
        path, _, name = target.rpartition(".")
        if not name or not isinstance(module, Module):
            raise error(ValueError, "set_submodule", f"expected a name and a module, got {target!r} and {module!r}")
        parent = self.get_submodule(path)
        if strict or hasattr(parent, name):
            _member(parent, "set_submodule", parent._modules, name)
        setattr(parent, name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter with the dotted name `target`."""
        path, _, name = target.rpartition(".")
        return _member(owner := self.get_submodule(path), "get_parameter", owner._parameters, name)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer with the dotted name `target`."""
        path, _, name = target.rpartition(".")
        return _member(owner := self.get_submodule(path), "get_buffer", owner._buffers, name)

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    # Modes and gradients

    def train(self, mode: bool = True) -> Self:
        """Set `training` to `mode` here and in all modules below. Dropout and batch norm follow it."""
        if not isinstance(mode, bool):
            raise error(ValueError, "train", f"the mode must be a bool, got {mode!r}")
        children = self.children()
        self.training = mode
        for child in children:
            child.train(mode)
        return self

    def eval(self) -> Self:
        """Leave training mode: the same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze all parameters, or freeze them if `requires_grad` is false."""
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients of all parameters, or unless `set_to_none` fill them with zeros."""
        for parameter in self.parameters():
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad = parameter.grad.detach().zero_()

    # State

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Add this module's own entries, without its children's. A subclass may override it."""
        for name, tensor in own_state(self).items():
            destination[prefix + name] = tensor if keep_vars else tensor.detach()
        if hasattr(type(self), "get_extra_state"):
            destination[prefix + EXTRA_STATE] = self.get_extra_state()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Take this module's own entries, and add to the three lists what does not fit. A subclass may override it."""
        load_own_state(self, state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def state_dict(
        self, *, destination: dict[str, Any] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Parameters and persistent buffers by their dotted names. The entries share the module's elements.

        They are added to `destination`, if given, with `prefix` before each name, and are detached unless `keep_vars`.
        """
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = {}
        getattr(destination, "_metadata", {})[prefix[:-1]] = {"version": self._version}
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                child.state_dict(destination=destination, prefix=f"{prefix}{name}.", keep_vars=keep_vars)
        return destination

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy the entries into the module's tensors. If it fails, it lists every fault and changes nothing.

        Unless `strict`, missing and unexpected keys are only returned. With `assign` the entries replace the tensors,
        and so keep their dtype and device. Tied tensors stay tied, unless their entries differ.
        """
        return load_state(self, state_dict, strict, assign, Module._load_from_state_dict)

    # Printing

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """The settings to show when the module is printed."""
        return ""

    def _child_lines(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        extra, children = self.extra_repr().splitlines(), self._child_lines()
        if len(extra) <= 1 and not children:
            return f"{self._get_name()}({''.join(extra)})"
        body = textwrap.indent("\n".join(extra + children), "  ")
        return f"{self._get_name()}(\n{body}\n)"


# Functions, not methods, so that a subclass's private names cannot hide them.


def _register(module: Module, op: str, names: dict[str, None], name: str, value: object, kind: type) -> None:
    if not isinstance(name, str):
        raise error(TypeError, op, f"a name must be a string, got {type(name).__name__}")
    if not name or "." in name:
        raise error(KeyError, op, f"a name must not be empty or contain a dot, got {name!r}")
    if name not in names and hasattr(module, name):
        raise error(KeyError, op, f"attribute {name!r} already exists")
    if value is not None and not isinstance(value, kind):
        got = type_name(value)
        raise error(TypeError, op, f"cannot assign {got} to {name!r}: expected a {kind.__name__} or None")
    names[name] = None
    vars(module)[name] = value


def _make_way(module: Module, name: str, names: dict[str, None], fits: bool) -> None:
    """Let a new member hide whatever had its name, even a default that the class declares."""
    if fits and name not in names and name and "." not in name:
        _forget(module, name)
        names[name] = None


def _forget(module: Module, name: str) -> None:
    for names in _NAME_SETS:
        vars(module)[names].pop(name, None)


def _named_tensors(module: Module, kind: str, prefix: str, recurse: bool, unique: bool) -> Iterator[tuple[str, Any]]:
    owners = module.named_modules(None, prefix, unique) if recurse else [(prefix, module)]
    found = ((_dotted(path, name), x) for path, owner in owners for name, x in getattr(owner, kind).items())
    return _distinct(found, unique)


def _member(module: Module, op: str, members: Mapping[str, Member | None], name: str) -> Member:
    if (member := members.get(name)) is None:
        raise error(AttributeError, op, f"{module._get_name()} has no {name!r} among {list(members)}")
    return member


def _dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _distinct(members: Iterator[tuple[str, Any]], unique: bool) -> Iterator[tuple[str, Any]]:
    """The members that are not None, and if `unique` each only under its first name."""
    seen: dict[int, object] = {}
    for name, member in members:
        if member is not None and not (unique and id(member) in seen):
            seen[id(member)] = member
            yield name, member
