"""What a step has to know about whole lists of real tensors: its parameters, their gradients and their state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.memory import Form
from anfold._pytorch.pending.paths import INPUTS, Input
from anfold._pytorch.private.imprints import memory_as, places, remembered

_FLOATS = memory_as(np.float32, 4)


def kind_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """The fields of its `InputKind`, but for whether it is exposed."""
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.requires_grad


class Admission(NamedTuple):
    """What a piece notes when a list of tensors become its next inputs."""

    items: tuple[Any, ...]  # that stand for them in a key
    known: dict[int, Input]
    bases: dict[int, int]


class NewInputs(dict[int, Admission]):
    """The admissions of a list of tensors, by the number that the first of them gets among a piece's inputs."""

    def __init__(self, tensors: Sequence[torch.Tensor], bases: Sequence[int]) -> None:
        self._ids, self._bases = [*map(id, tensors)], bases
        self._kinds = tuple(map(kind_of, tensors))

    def __missing__(self, start: int) -> Admission:
        items = _items(start, self._kinds)
        known = {number: item[0] for number, item in zip(self._ids, items)}
        if len(self) > 16:  # the count of the inputs before them may be new in every call
            self.clear()
        return self.setdefault(start, Admission(items, known, dict(zip(self._bases, itertools.count(start)))))


@functools.lru_cache(maxsize=256)
def _items(start: int, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """Equal lists get the very same items, which are then quick to compare."""
    return tuple([(INPUTS[index], *kind, False) for index, kind in enumerate(kinds, start)])


@remembered
def as_new_inputs(tensors: Sequence[Any]) -> NewInputs | None:
    """None unless each tensor has a storage to itself among them, which no other party can use."""
    if not PLAIN.issuperset(map(type, tensors)) or not all(map(private.is_in_memory, tensors)):
        return None
    if any(private.is_view(each) and each.requires_grad for each in tensors):
        return None
    bases = private.private_bases(tensors)
    return NewInputs(tensors, bases) if len({*bases}) == len(tensors) else None


@remembered
def are_ready_for_gradients(tensors: Sequence[Any]) -> bool | None:
    """True if each is a leaf with no `.grad`, whose gradient has only to become that."""
    return all(private.is_bare_leaf(each) and each.grad is None for each in tensors) or None


@remembered
def forms_of_unheld(tensors: Sequence[Any]) -> tuple[Any, ...] | None:
    """The `placed_form` of each tensor that is like a new one and that only this list holds. None for any other."""
    if not all(map(private.is_in_memory, tensors)):
        return None
    return tuple(
        [
            placed_form(Form.of(x), x.device) if is_unheld and private.is_like_new(x) else None
            for is_unheld, x in zip(private.are_unheld(tensors), tensors)
        ]
    )


@functools.lru_cache(maxsize=4096)
def placed_form(form: Form, device: torch.device) -> tuple[Form, torch.device]:
    """Equal pairs get the same object, so that comparing two lists of them takes next to no time."""
    return form, device


class Counters:
    """An optimiser's counts of steps in the host's memory. NumPy reads or advances them all at once."""

    def __init__(self, ids: frozenset[int], addresses: Sequence[int]) -> None:
        self.ids, self._places = ids, places(addresses, 4)

    def values(self) -> list[float]:
        return _FLOATS[self._places].tolist()  # type: ignore[no-any-return]

    def advance(self) -> None:
        _FLOATS[self._places] += 1


@remembered
def as_counters(tensors: Sequence[Any]) -> Counters | None:
    """None unless they are distinct 0-d float32 tensors on the CPU."""
    if not all(type(x) is torch.Tensor and private.is_in_memory(x) and private.is_like_new(x) for x in tensors):
        return None
    addresses = [x.data_ptr() for x in tensors if x.is_cpu and x.dtype is torch.float32 and not x.ndim]
    is_usable = len({*addresses}) == len(tensors) and all(each and not each % 4 for each in addresses)
    return Counters(frozenset(map(id, tensors)), addresses) if is_usable else None
