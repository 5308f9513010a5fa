"""A jitted module: an object that shares all its attributes with a module, and calls that module compiled."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any, cast


def is_module(value: object) -> bool:
    return hasattr(type(value), "named_modules")


def jitted_module(jitted: Any) -> Any:
    """For a `Jitted` that wraps a module."""
    module = jitted.__wrapped__
    wrapper = object.__new__(_jitted_class(cast("Any", type(module))))
    for name, value in (("__dict__", vars(module)), ("_jitted", jitted), ("_jitted_parts", {})):
        object.__setattr__(wrapper, name, value)
    return wrapper


def _part(wrapper: Any, value: Any) -> Any:
    """What is reached through a jitted module is jitted too, if it is a module with parameters."""
    if not is_module(value) or hasattr(type(value), "_jitted"):
        return value
    parts = wrapper._jitted_parts
    if id(value) not in parts:
        if next(value.parameters(), None) is None:  # it gains little, and Lightning knows a metric by its identity
            return value
        children = {*map(id, wrapper._modules.values())}
        for number in parts.keys() - children:  # those that have been replaced, or that were slices
            del parts[number]
        parts[id(value)] = jitted_module(wrapper._jitted.like(value))
    return parts[id(value)]


@functools.lru_cache(maxsize=256)
def _jitted_class(original: Any) -> Any:
    class JittedModule(original):  # type: ignore[misc]
        __slots__ = ("_jitted", "_jitted_parts")

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            """A module that makes another of its own type gets a plain one."""
            return original(*args, **kwargs)

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self._jitted(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            if type(self._orig_mod) is not original:  # a parametrisation gives the module a class with more attributes
                return _part(self, getattr(self._orig_mod, name))
            return _part(self, super().__getattr__(name))

        def __setattr__(self, name: str, value: Any) -> None:
            is_part = any(value is each for each in self._jitted_parts.values())  # which the plain module must not get
            setattr(self._orig_mod, name, value._orig_mod if is_part else value)

        def __reduce_ex__(self, protocol: object) -> Any:
            return self._jitted.__reduce__()

        def __deepcopy__(self, memo: dict[int, Any]) -> Any:
            rebuild, (module,) = self._jitted.__reduce__()
            return rebuild(copy.deepcopy(module, memo))

        if hasattr(original, "__getitem__"):

            def __getitem__(self, key: Any) -> Any:
                return _part(self, super().__getitem__(key))

        if hasattr(original, "__iter__"):

            def __iter__(self) -> Iterator[Any]:
                return (_part(self, each) for each in super().__iter__())

        __class__ = property(lambda self: type(self._orig_mod))
        _orig_mod = property(lambda self: self._jitted.__wrapped__)

    JittedModule.__name__, JittedModule.__qualname__ = original.__name__, original.__qualname__
    return JittedModule
