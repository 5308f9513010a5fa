"""Tells from reference counts who else holds a tensor or its storage. The counts are calibrated on import."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from anfold._pytorch.private.modes import in_no_mode
from anfold._pytorch.private.tensors import address_of

_C: Any = torch._C
_T: Any = torch.Tensor

_STORAGE = _C.StorageBase
references, use_count = sys.getrefcount, _T._use_count


def private_bases(tensors: Sequence[Any]) -> list[int]:
    """The address of each tensor's storage. The list is empty if another party might use any of them."""
    storages = [*map(_T.untyped_storage, tensors)]
    if sum(map(references, storages)) + sum(map(use_count, tensors)) > (_STORAGE_IN_LIST + 1) * len(tensors):
        return []
    return [*map(_STORAGE.data_ptr, storages)] if all(map(_is_ordinary, storages)) else []


def _is_ordinary(storage: Any) -> bool:
    return storage.resizable() and not (storage.is_shared() and storage.device.type == "cpu")


def other_holders(storage: Any) -> int:
    """How many tensors use a storage beside one."""
    return int(_C._storage_Use_Count(storage._cdata)) - 2


def _holders(tensors: Sequence[Any]) -> tuple[list[Any], list[tuple[int, ...]]]:
    """The storages, and for each tensor a count of each way in which it or its storage can be held."""
    storages = [*map(_T.untyped_storage, tensors)]
    counts = (
        [*map(references, tensors)],
        [*map(references, storages)],
        [*map(use_count, tensors)],
        [*map(_C._storage_Use_Count, map(address_of, storages))],
    )
    return storages, [*zip(*counts)]


def are_unheld(tensors: Sequence[Any]) -> list[bool]:
    """For each tensor, whether nothing but this list has it or its storage, and that storage has nothing more."""
    return [
        counts == _UNHELD and storage.nbytes() == tensor.nbytes and _is_ordinary(storage)
        for storage, counts, tensor in zip(*_holders(tensors), tensors)
    ]


def held_by_others(tensors: list[Any]) -> list[int]:
    """The places of the tensors that more than their slot and this list refer to, be it weakly. None counts as one."""
    counts: Iterable[int] = map(references, tensors)
    if any(map(weakref.getweakrefcount, tensors)):
        counts = map(operator.add, counts, map(weakref.getweakrefcount, tensors))
    return [*itertools.compress(itertools.count(), map(operator.sub, counts, itertools.repeat(_IN_SLOT)))]


def _count_in_slot() -> int:
    slot = [torch.empty(0, device="cpu")]
    return next(map(references, [*slot]))


def _count_references() -> tuple[tuple[int, ...], int]:
    """What the counts are for a tensor that nothing else holds. They differ between releases of Python and PyTorch."""

    def of_storage(tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        return references(storage)

    held = [torch.empty(1, device="cpu")]
    alone, of_unheld = _holders(held)[1], of_storage(held[0])
    for hold in (lambda x: x, _T.detach, _T.untyped_storage):
        other = hold(held[0])
        if _holders(held)[1] == alone or (hold is _T.untyped_storage and of_storage(held[0]) <= of_unheld):
            raise ImportError("reference counts do not show who holds a tensor")
        del other
    return alone[0], of_unheld


with in_no_mode():
    _UNHELD, STORAGE_REFERENCES = _count_references()
    _STORAGE_IN_LIST = _UNHELD[1]
    _IN_SLOT, _slots = _count_in_slot(), [torch.empty(0, device="cpu") for _ in range(2)]
    _kept = _slots[1]
    if held_by_others([*_slots]) != [1]:
        raise ImportError("reference counts do not show who holds a tensor")
