"""Errors for the parts of PyTorch that Anfold lacks, which say how to use them all the same."""

import functools
import sys
from collections.abc import Callable
from typing import Any

WAY_OUT = (
    "Anfold lacks it. If it is a part of PyTorch, keep `import torch` and run that code unchanged under `anfold.jit`, "
    "which compiles what it can and leaves the rest to PyTorch"
)


def explain_missing_names() -> None:
    """Make the imported public modules explain an attribute or a submodule that they do not have."""
    for path, module in list(sys.modules.items()):
        if _is_public(path):
            names = vars(module)
            names["__getattr__"] = functools.partial(_missing_attribute, path, names.get("__getattr__"))
    sys.meta_path.append(_LastFinder())


def _is_public(path: str) -> bool:
    return path.partition(".")[0] == "anfold" and "._" not in path


def _missing_attribute(path: str, own_lookup: Callable[[str], Any] | None, name: str) -> Any:
    if own_lookup is not None:
        try:
            return own_lookup(name)
        except AttributeError:
            pass
    raise AttributeError(f"module {path!r} has no attribute {name!r}" + ("" if name[:1] == "_" else f": {WAY_OUT}"))


class _LastFinder:
    """Is asked for a module once all other finders have failed, and for a name that `from ... import` did not find."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        # `importlib.util.find_spec` comes here too, and must get None. Only an import may fail.
        asker = sys._getframe(1).f_back
        if _is_public(name) and asker is not None and asker.f_code.co_name == "_find_and_load_unlocked":
            # With `name=` set, `from ... import` would put its own message in the place of this one.
            raise ModuleNotFoundError(f"cannot import {name!r}: {WAY_OUT}")
