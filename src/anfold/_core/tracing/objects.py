"""Looking into Python's objects without running any of the user's code."""

import array
import contextvars
import functools
import gc
import operator
import os
import pickle
import random
import sys
import sysconfig
import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable, MappingView
from types import (
    BuiltinMethodType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from anfold._core.support.errors import PACKAGE_FOLDER
from anfold._core.tensor.handle import Tensor
from anfold._core.tracing.guards import MISSING, fingerprint

SEARCH_LIMIT = 1024  # larger containers hold data, not the objects that a function counts in

_LIBRARIES = (PACKAGE_FOLDER, os.path.dirname(np.__file__) + os.sep, "<frozen ")
_GENERATED_IN = ("anfold.", "namedtuple_")  # generated constructors have no file, only the name of a module
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag for a class whose attributes cannot be set
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


@functools.cache
def is_user_file(file: str) -> bool:
    if file.startswith(_STANDARD_LIBRARY):
        return "-packages" in file and not file.startswith(_LIBRARIES)
    return not file.startswith(_LIBRARIES)


def is_user_frame(frame: FrameType) -> bool:
    return is_user_file(frame.f_code.co_filename) and not frame.f_globals.get("__name__", "").startswith(_GENERATED_IN)


def is_user_class(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    if module is None or kind.__module__ in ("__main__", "builtins"):  # as when a file is loaded without `import`
        return not kind.__flags__ & _IMMUTABLE_TYPE
    return is_user_file(getattr(module, "__file__", None) or PACKAGE_FOLDER)


def is_module(value: object) -> bool:
    return hasattr(type(value), "named_modules")


def holds_floats(value: object) -> bool:
    """Whether this is a float, or several such as Adam's betas."""
    members = value if isinstance(value, tuple | list) else [value]
    return bool(members) and all(isinstance(member, float) for member in members)


def attributes_of(owner: object) -> dict[str, Any] | None:
    try:
        attributes = object.__getattribute__(owner, "__dict__")
    except AttributeError:
        return None
    return None if isinstance(owner, type) or isinstance(attributes, MappingProxyType) else attributes


def reached_through(value: Any) -> list[Any]:
    """What a built-in wrapper or view gives access to."""
    match value:
        case MethodType() | BuiltinMethodType() | MethodWrapperType():
            return [] if isinstance(value.__self__, ModuleType) else [value.__self__]
        case functools.partial():
            return [value.func, value.args, value.keywords]
        case weakref.ref():
            return [value()]
        case contextvars.ContextVar():
            return [value.get(None)]
        case MappingProxyType() | MappingView():
            return gc.get_referents(value)
        case np.ndarray() if value.dtype.kind == "O":
            return list(value.flat)
    return []


def names_read_by(value: object) -> set[str]:
    """The attributes that an `attrgetter` or a `methodcaller` looks up."""
    if not isinstance(value, operator.attrgetter | operator.methodcaller):
        return set()
    held = [each for found in gc.get_referents(value) for each in (found if type(found) is tuple else [found])]
    return {name for each in held for name in (each if type(each) is tuple else [each]) if type(name) is str}


def gauge_of(value: Any) -> Callable[[], object] | None:
    """For an object whose state is in no attribute or entry, a function that reads that state."""
    match value:
        case np.ndarray():
            return lambda: (value.shape, value.tobytes())
        case array.array():
            return value.tobytes
        case bytearray():
            return value.copy
        case contextvars.ContextVar():
            return lambda: fingerprint(value.get(MISSING))
        case threading.Event():
            return value.is_set
    return None


def draws_of(value: object) -> Callable[[], object] | None:
    """For a random generator, a function whose result changes with each draw."""
    if isinstance(value, random.SystemRandom):
        return object  # it has no state to read, and no two of these are equal
    is_generator = isinstance(value, random.Random | np.random.RandomState | np.random.Generator)
    return functools.partial(pickle.dumps, value) if is_generator else None


def unreachable(places: set[int], roots: Iterable[object], passed: Container[int], known: Container[int]) -> set[int]:
    """Those of the ids in `places` whose objects `roots` do not lead to.

    The search goes round the objects in `passed`, and round large containers that are not among the `known`.
    """
    pending, seen, places = deque(roots), set(), set(places)
    while pending and places:
        value = pending.popleft()
        if id(value) in seen or id(value) in passed or isinstance(value, ModuleType | type):
            continue
        seen.add(id(value))
        places.discard(id(value))
        if isinstance(value, FunctionType):
            pending += (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        elif isinstance(value, Tensor):
            pending.append(vars(value))
        elif type(value).__module__.startswith("anfold._core") and not is_module(value):
            pending.append(getattr(value, "__wrapped__", None))
        elif id(value) in known or not isinstance(value, list | dict) or len(value) <= SEARCH_LIMIT:
            pending += gc.get_referents(value)
            pending.append(attributes_of(value))  # from Python 3.13 on, the referents may be only its values
            pending += [value()] if isinstance(value, weakref.ref) else []
    return places
