"""Lists a module's parameters quickly. PyTorch's way spends most of its time on nested generators and unused names."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from typing import Any

import torch


def _stock_code(name: str) -> Any:
    """The code of one of `Module`'s methods, or None if the user has replaced it."""
    code = getattr(getattr(torch.nn.Module, name), "__code__", None)
    return code if code is not None and code.co_filename == torch.nn.modules.module.__file__ else None


_STOCK = {name: _stock_code(name) for name in ("parameters", "named_parameters", "_named_members", "named_modules")}


def _is_stock(module: Any, name: str) -> bool:
    return getattr(getattr(module, name), "__code__", False) is _STOCK[name]


def parameters_of(module: Any) -> list[Any]:
    """The same list as `[*module.parameters()]`, which is what runs if any method behind it is not PyTorch's own."""
    if not all(_is_stock(module, name) for name in _STOCK):
        return [*module.parameters()]
    found, seen, waiting, stock = [], {None}, [module], _STOCK["named_modules"]
    while waiting:
        each = waiting.pop()
        if each not in seen:
            if getattr(each.named_modules, "__code__", None) is not stock:
                return [*module.parameters()]
            seen.add(each)
            found += each._parameters.values()
            waiting += reversed(each._modules.values())
    distinct = dict(zip(map(id, found), found))
    distinct.pop(id(None), None)
    return [*distinct.values()]


def listed(parameters: Iterable[Any]) -> list[Any]:
    """Use up an iterable of parameters. It is most often a fresh `model.parameters()`, whose module is then asked."""
    generator: Any = parameters
    if getattr(generator, "gi_code", False) is _STOCK["parameters"] and not generator.gi_suspended:
        arguments = inspect.getgeneratorlocals(generator)
        if arguments.get("recurse") is True and _is_stock(arguments["self"], "parameters"):
            generator.close()
            return parameters_of(arguments["self"])
    return [*parameters]


def is_replica(module: Any) -> bool:
    return bool(vars(module).get("_is_replica"))
