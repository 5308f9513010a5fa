"""Modules that hold other modules or parameters, as a list or as a dict."""

from __future__ import annotations

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from anfold._core.support.errors import error
from anfold._core.support.foreign import is_from_pytorch, type_name
from anfold._core.tensor.handle import Tensor
from anfold.nn.modules.module import Module
from anfold.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _OfModules(Module):
    """A container whose entries are attributes. `_keys` lists their names, in order."""

    @property
    def _keys(self) -> dict[str, None]:
        return self._module_names

    def _put(self, key: str, value: Any) -> None:
        self.add_module(key, value)

    def _accept(self, value: Any) -> Any:
        """`value` as an entry."""
        if value is not None and not isinstance(value, Module):
            whose = f": it is {type_name(value)}" if is_from_pytorch(value) else ""
            raise error(TypeError, self._get_name(), f"{type(value).__name__} is not a Module subclass{whose}")
        return value

    def _entries(self) -> list[Any]:
        attributes = self.__dict__
        return [attributes[key] for key in self._keys]

    def __len__(self) -> int:
        return len(self._keys)


class _OfParameters(_OfModules):
    """Tensors become parameters, and anything else is kept as it is."""

    def __init__(self) -> None:
        self._entry_names: dict[str, None] = {}

    @property
    def _keys(self) -> dict[str, None]:
        return self._entry_names

    def _put(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise error(TypeError, self._get_name(), f"a key must be a string, got {type(key).__name__}")
        if key not in self._keys and hasattr(self, key):
            raise error(KeyError, self._get_name(), f"attribute {key!r} already exists")
        setattr(self, key, self._accept(value))
        self._keys[key] = None

    def _accept(self, value: Any) -> Any:
        return Parameter(value) if isinstance(value, Tensor) and not isinstance(value, Parameter) else value

    def __copy__(self) -> Self:
        copy = super().__copy__()
        copy._entry_names = self._entry_names.copy()
        return copy

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._keys.pop(name, None)

    def _child_lines(self) -> list[str]:
        return [f"({key}): {_summary(entry)}" for key, entry in zip(self._keys, self._entries())]


def _summary(entry: object) -> str:
    if not isinstance(entry, Tensor):
        return repr(entry)
    return f"Parameter containing: [{entry.dtype} of size {'x'.join(map(str, entry.shape))}]"


class _List(_OfModules):
    def _like(self, keys: list[str]) -> Self:
        """A container of the entries at `keys`."""
        return type(self)([getattr(self, key) for key in keys])  # type: ignore[call-arg]

    def _key(self, index: int) -> str:
        try:
            return list(self._keys)[operator.index(index)]
        except IndexError:
            message = f"index {index} is out of range for {len(self)} entries"
            raise error(IndexError, self._get_name(), message) from None

    def _renumber(self, entries: list[Any]) -> None:
        for key in list(self._keys):
            delattr(self, key)
        self.extend(entries)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries())

    def __getitem__(self, index: int | slice) -> Any:
        keys = [*self._keys]
        if isinstance(index, slice):
            return self._like(keys[index])
        return getattr(self, keys[index] if type(index) is int and 0 <= index < len(keys) else self._key(index))

    def __setitem__(self, index: int, value: Any) -> None:
        self._put(self._key(index), value)

    def __delitem__(self, index: int | slice) -> None:
        entries = self._entries()
        del entries[index]
        self._renumber(entries)

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def append(self, value: Any, /) -> Self:
        return self.extend([value])

    def extend(self, values: Iterable[Any], /) -> Self:
        if not isinstance(values, Iterable) or isinstance(values, Tensor):
            raise error(TypeError, self._get_name(), f"expected an iterable of entries, got {type(values).__name__}")
        free = (str(number) for number in itertools.count(len(self)) if str(number) not in self._keys)
        for value in [self._accept(value) for value in values]:
            self._put(next(free), value)
        return self

    def insert(self, index: int, module: Any) -> Self:
        entries = self._entries()
        entries.insert(index, self._accept(module))
        self._renumber(entries)
        return self

    def pop(self, key: int | slice) -> Any:
        entry = self[key]
        del self[key]
        return entry


class Sequential(_List):
    """Runs its modules in order, each on the result of the one before. An `OrderedDict` gives them names."""

    def __init__(self, *args: Module | OrderedDict[str, Module]) -> None:
        if len(args) == 1 and isinstance(args[0], OrderedDict):
            for name, module in args[0].items():
                self.add_module(name, module)
        else:
            self.extend(args)

    def _like(self, keys: list[str]) -> Self:
        return type(self)(OrderedDict((key, getattr(self, key)) for key in keys))

    def __add__(self, other: Sequential) -> Sequential:
        return Sequential(*self, *other) if isinstance(other, Sequential) else NotImplemented

    def __mul__(self, count: int) -> Sequential:
        return Sequential(*self._entries() * count)

    __rmul__ = __mul__

    def __imul__(self, count: int) -> Self:
        self._renumber(self._entries() * count)
        return self

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list of `modules` that registers them, so that their parameters belong to the module that holds the list."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        self.extend(() if modules is None else modules)

    def __add__(self, other: Iterable[Module]) -> ModuleList:
        return ModuleList([*self, *other])

    def _child_lines(self) -> list[str]:
        lines, start = [], 0
        for text, run in itertools.groupby(map(repr, self)):
            count = len(list(run))
            lines.append(f"({start}): {text}" if count == 1 else f"({start}-{start + count - 1}): {count} x {text}")
            start += count
        return lines


class ParameterList(_OfParameters, _List):
    """A list of `values` that registers each tensor as a parameter, and keeps anything else as it is."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class _Dict(_OfModules, MutableMapping[str, Any]):
    __eq__, __hash__ = object.__eq__, object.__hash__  # a module equals only itself

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return self.__dict__[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._put(key, value)

    def __delitem__(self, key: str) -> None:
        if key not in self._keys:
            raise KeyError(key)
        delattr(self, key)


class ModuleDict(_Dict):
    """An ordered dict that registers its modules. `modules` is a mapping, or pairs of name and module."""

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        self.update(modules or ())


class ParameterDict(_OfParameters, _Dict):
    """An ordered dict that registers each tensor as a parameter.

    `parameters` is a mapping, or pairs of name and value. As in PyTorch, a plain dict's keys are sorted.
    """

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or ())

    def popitem(self) -> tuple[str, Any]:
        """Remove and return the last entry."""
        key = next(reversed(self._keys), "")
        return key, self.pop(key)

    def update(self, parameters: Any) -> None:  # type: ignore[override]
        unordered = isinstance(parameters, Mapping) and not isinstance(parameters, OrderedDict | ParameterDict)
        super().update(sorted(parameters.items()) if unordered else parameters)
