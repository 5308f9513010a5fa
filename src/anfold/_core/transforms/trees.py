"""Nested containers, taken apart into their leaves and put together again."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, cast

from anfold._core.tensor.handle import Tensor

_MISSING = object()

# None for a leaf. Otherwise the container's class, its keys, its members' structures, and a dict's particulars.
Structure: TypeAlias = "tuple[type, tuple[Any, ...] | None, tuple[Structure, ...], _Particulars | None] | None"


class _Particulars(NamedTuple):
    """What tells a dict from others of its class and keys."""

    factory: Any
    attributes: tuple[str, ...]  # their structures follow those of the entries
    mirrored: tuple[str, ...] | None  # the attributes that repeat an entry; None if the dict is its own `__dict__`


def flatten(tree: Any, leaves: list[Any]) -> Structure:
    """The structure of `tree`. Its leaves are appended to `leaves`."""
    if isinstance(tree, Tensor):
        leaves.append(tree)
        return None
    if isinstance(tree, tuple) or type(tree) is list:
        return type(tree), None, tuple([flatten(member, leaves) for member in tree]), None
    members = tree if isinstance(tree, dict) else _record_fields(tree)
    if members is None:
        leaves.append(tree)
        return None
    inner = tuple([flatten(member, leaves) for member in members.values()])
    if tree is not members or type(tree) is dict:
        return type(tree), tuple(members), inner, None
    particulars = _particulars(tree)
    for name in particulars.attributes:
        if isinstance(value := vars(tree)[name], dict):  # it may be the dict that holds this one
            leaves.append(value)
        inner += (None if isinstance(value, dict) else flatten(value, leaves),)
    return type(tree), tuple(members), inner, particulars


def _particulars(tree: dict[Any, Any]) -> _Particulars:
    factory = tree.default_factory if isinstance(tree, defaultdict) else None
    own = {} if type(tree) is OrderedDict else getattr(tree, "__dict__", None)
    if own is tree:
        return _Particulars(factory, (), None)
    mirrored = tuple([name for name, value in (own or {}).items() if dict.get(tree, name, _MISSING) is value])
    return _Particulars(factory, tuple([name for name in own or () if name not in mirrored]), mirrored)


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
        names = [field.name for field in dataclasses.fields(tree)]
        for name in getattr(tree, "__dict__", None) or ():
            if name not in names and not isinstance(getattr(type(tree), name, None), functools.cached_property):
                names.append(name)
        return {name: getattr(tree, name) for name in names if hasattr(tree, name)}
    return None


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner, particulars = structure
    members = [unflatten(member, leaves) for member in inner]
    if keys is None:
        return kind(*members) if hasattr(kind, "_fields") else kind(members)
    if kind is dict:
        return dict(zip(keys, members))
    if particulars is not None:
        return _rebuild_dict(kind, keys, members, particulars)
    record = cast("Any", kind).__new__(kind)
    for key, member in zip(keys, members):
        object.__setattr__(record, key, member)
    return record


def _rebuild_dict(kind: Any, keys: tuple[Any, ...], members: list[Any], particulars: _Particulars) -> Any:
    """Runs none of a subclass's code, whose constructor may take anything."""
    entries = kind.__new__(kind)
    base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
    for key, member in zip(keys, members):
        base.__setitem__(entries, key, member)
    if particulars.factory is not None:
        object.__setattr__(entries, "default_factory", particulars.factory)
    if particulars.mirrored is None:
        object.__setattr__(entries, "__dict__", entries)
    elif particulars.mirrored or particulars.attributes:
        vars(entries).update({name: base.__getitem__(entries, name) for name in particulars.mirrored})
        vars(entries).update(zip(particulars.attributes, members[len(keys) :]))
    return entries
