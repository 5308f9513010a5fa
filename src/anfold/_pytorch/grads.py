"""The `.grad` of real tensors, while some of them are pending.

A step does the same to the gradients of hundreds of parameters, so this works on whole lists where it can.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any, cast

import torch

from anfold._pytorch import private
from anfold._pytorch.deferred import Slot

_SPARE = object()  # stands in the list of changes for a gradient that `spares` has
_grad_of, _set_grad = operator.attrgetter("grad"), cast("Any", torch.Tensor).grad.__set__


def set_grads(owners: Sequence[torch.Tensor], gradients: Any) -> None:
    collections.deque(map(_set_grad, owners, gradients), 0)


class Grads:
    """The gradients of one jitted call. A real `.grad` is None for as long as a pending one takes its place."""

    def __init__(self) -> None:
        self.slots: dict[int, Slot] = {}  # the pending ones, by their owner's id
        self.owners: dict[int, torch.Tensor] = {}
        self.shown: set[int] = set()  # the ids of the real ones that the function has asked for
        self.spares: dict[int, torch.Tensor] = {}  # those that it has dropped, by their owner's id
        # For each change: the depth of the call before it, the owners, and the gradients that they had.
        self._changes: list[tuple[int, Sequence[torch.Tensor], Sequence[Any]]] = []

    def of(self, owners: Sequence[torch.Tensor]) -> list[Any]:
        """For each a slot if its `.grad` is pending, and else the `.grad` itself."""
        found: list[Any] = [*map(self.slots.get, map(id, owners))]
        if all(found):
            return found
        real = [*map(_grad_of, owners)]
        self.shown.update(map(id, real))
        return [slot or gradient for slot, gradient in zip(found, real)]

    def set(self, depth: int, owners: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
        """`depth` is that of the last call. The gradients are all slots, or else none is."""
        numbers, old = [*map(id, owners)], [*map(_grad_of, owners)]
        if {*map(type, old)} == {torch.Tensor} and self.spares.keys().isdisjoint(numbers):
            self.spares.update(zip(numbers, old))
            old = [_SPARE] * len(old)
        if self.slots:
            old = [self.slots.pop(number, each) for number, each in zip(numbers, old)]
        if type(gradients[0]) is Slot:
            self._add_pending(numbers, owners, gradients)
            gradients = [None] * len(owners)
        self._changes.append((depth, owners, old))
        set_grads(owners, gradients)

    def start(self, depth: int, owners: Sequence[torch.Tensor], slots: Sequence[Slot]) -> bool:
        """A quicker `set` for owners that have no gradient. If one has, this does nothing and gives False."""
        numbers, old = [*map(id, owners)], [*map(_grad_of, owners)]
        if {*map(type, old)} != {type(None)} or not self.slots.keys().isdisjoint(numbers):
            return False
        self._changes.append((depth, owners, old))
        self._add_pending(numbers, owners, slots)
        return True

    def _add_pending(self, numbers: Sequence[int], owners: Sequence[torch.Tensor], slots: Sequence[Slot]) -> None:
        self.slots.update(zip(numbers, slots))
        self.owners.update(zip(numbers, owners))

    def undo_changes(self, depth: int) -> None:
        """Give each `.grad` what it had before the call at `depth`, which has failed."""
        earlier = [change for change in self._changes if change[0] < depth]
        for _, owners, old in reversed(self._changes[len(earlier) :]):
            for owner, each in zip(owners, old):
                self.slots.pop(id(owner), None)
                each = self.spares.pop(id(owner)) if each is _SPARE else each
                if type(each) is Slot:
                    self.slots[id(owner)] = each
                owner.grad = None if type(each) is Slot else each
        self._changes = earlier

    def can_spare_all(self, first_check: float) -> bool:
        """Whether each pending gradient replaces one that has been dropped for good.

        If the call at `first_check` fails, what was dropped after it has to come back.
        """
        if not (self.slots and self.spares.keys() >= self.slots.keys()):
            return False
        return not any(depth >= first_check and old[0] is _SPARE for depth, _, old in self._changes)

    def take_spares(self, guard: Any) -> dict[Slot, torch.Tensor]:
        """Those of the old gradients that nothing else holds, provided that they all pass the guard."""
        tensors = [*map(self.spares.pop, self.slots)]
        if not guard.check(*tensors):
            return {}
        return dict(itertools.compress(zip(self.slots.values(), tensors), private.are_unheld(tensors)))

    def end_piece(self) -> None:
        for each in (self.slots, self.owners, self._changes):
            each.clear()
