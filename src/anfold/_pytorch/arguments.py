"""Looks through the arguments and results of calls, which may be nested in lists, tuples, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})  # any other subclass may compute in its own way


def mapped(value: Any, kinds: type | tuple[type, ...], change: Callable[[Any], Any]) -> Any:
    """Arguments or results, with each member of one of these classes changed."""
    if isinstance(value, kinds):
        return change(value)
    if type(value) is dict:
        return {name: mapped(member, kinds, change) for name, member in value.items()}
    if isinstance(value, tuple | list) and type(value) is not torch.Size:
        members = [mapped(member, kinds, change) for member in value]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), kinds, change))
    return value


def members_of(value: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """The members of one of these classes, at any depth, in the order in which `mapped` meets them."""
    found = []
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, kinds):
            found.append(member)
        elif isinstance(member, tuple | list | dict):
            found += members_of(member, kinds)
        elif type(member) is slice:
            found += members_of((member.start, member.stop, member.step), kinds)
    return found


def tensors_in(value: Any) -> list[torch.Tensor]:
    return members_of([value], torch.Tensor)


def is_among(tensor: torch.Tensor, others: Iterable[Any]) -> bool:
    """`tensor in others` would compare elements."""
    return any(tensor is each for each in others)
