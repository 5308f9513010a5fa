"""Gives public functions and classes their public paths, which pickles then hold and `help()` shows."""

import inspect
import sys
from types import ModuleType
from typing import Any

from anfold._core.functions.api import Tensor


def name_publicly() -> None:
    """Rename what the imported public modules offer, unless it has a public path already.

    Pickle stores a function or class as `__module__` and `__qualname__`. With a private path there, moving a file would
    make stored data unreadable.
    """
    paths = [path for path in list(sys.modules) if path.partition(".")[0] == "anfold" and "._" not in path]
    for path in sorted(paths, key=lambda path: (path.count("."), path)):
        module = sys.modules[path]
        for name in getattr(module, "__all__", [name for name in vars(module) if name[0] != "_"]):
            _rename(getattr(module, name), module, name)
    for name, member in vars(Tensor).items():
        if name[0] != "_":
            _rename(member, sys.modules["anfold"], f"Tensor.{name}")


def _rename(value: Any, module: ModuleType, name: str) -> None:
    if not (inspect.isclass(value) or inspect.isfunction(inspect.unwrap(value))) or inspect.ismethod(value):
        return
    home, path = sys.modules.get(value.__module__), f"{value.__module__}.{value.__qualname__}"
    if value.__module__.partition(".")[0] != "anfold" or ("._" not in path and _holds(home, value)):
        return
    value.__module__ = module.__name__
    # An alias, such as `special.psi`, leaves the name that the function was made with.
    if value.__qualname__.startswith("_") or not _holds(module, value):
        value.__qualname__ = name


def _holds(owner: Any, value: Any) -> bool:
    """Whether `value` is found in `owner` under its qualified name."""
    for part in value.__qualname__.split("."):
        owner = getattr(owner, part, None)
    return owner is value
