"""Nested containers, taken apart into their leaves and put together again."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

from anfold._core.frontend.tensor import Tensor

# None for a leaf. Otherwise the container's class, its keys, its members' structures and a defaultdict's factory.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...], Any] | None"


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """The structure of `tree`, which can be hashed. Its leaves are appended to `leaves`."""
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return None
    if isinstance(tree, tuple) or type(tree) is list:
        return type(tree), None, tuple([flatten(member, leaves) for member in tree]), None
    members = tree if isinstance(tree, dict) else _record_fields(tree)
    if members is None:
        leaves.append(tree)
        return None
    factory = tree.default_factory if isinstance(tree, defaultdict) else None
    return type(tree), tuple(members), tuple([flatten(member, leaves) for member in members.values()]), factory


def _record_fields(tree: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or namespace that carries tensors. One that holds only settings is a leaf."""
    fields = _fields(tree)
    pending, seen = list(fields.values()) if fields else [], {id(tree)}
    while pending:
        member = pending.pop()
        if isinstance(member, Tensor):
            return fields
        if not isinstance(member, (int, float, str)) and id(member) not in seen:
            seen.add(id(member))
            inner = member if isinstance(member, (tuple, list, dict)) else _fields(member)
            pending += inner.values() if isinstance(inner, dict) else inner or ()
    return None


def _fields(tree: Any) -> dict[str, Any] | None:
    if isinstance(tree, SimpleNamespace):
        return vars(tree)
    if dataclasses.is_dataclass(tree) and not callable(tree):
        return {
            field.name: getattr(tree, field.name) for field in dataclasses.fields(tree) if hasattr(tree, field.name)
        }
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner, factory = structure
    members = [unflatten(member, leaves) for member in inner]
    if keys is None:
        return kind(*members) if hasattr(kind, "_fields") else kind(members)
    if issubclass(kind, dict):
        return kind(factory, zip(keys, members)) if issubclass(kind, defaultdict) else kind(zip(keys, members))
    record = kind.__new__(kind)
    for key, member in zip(keys, members):
        object.__setattr__(record, key, member)
    return record
