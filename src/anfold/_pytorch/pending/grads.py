"""The `.grad` of real tensors, while some of them are pending.

A step does the same to the gradients of hundreds of parameters, so this works on whole lists where it can.
"""

from __future__ import annotations

import collections
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch

from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.lists import are_ready_for_gradients, forms_of_unheld

_SPARE = object()  # stands in the list of changes for a gradient that `spares` has
_grad_of, _set_grad = operator.attrgetter("grad"), cast("Any", torch.Tensor).grad.__set__


def set_grads(owners: Iterable[torch.Tensor], gradients: Iterable[Any]) -> None:
    collections.deque(map(_set_grad, owners, gradients), 0)


class Grads:
    """The gradients of one jitted call. A real `.grad` is None for as long as a pending one takes its place."""

    def __init__(self) -> None:
        # The *owner* of a gradient is the tensor whose `.grad` it is. The three dictionaries go by its id.
        self.slots: dict[int, Slot] = {}  # the pending gradients
        self.owners: dict[int, torch.Tensor] = {}
        self.spares: dict[int, torch.Tensor] = {}  # real gradients that were dropped, whose memory can be used again
        self.shown: set[int] = set()  # the ids of the real gradients that the function has asked for
        # For each change: the depth of the call before it, the owners, and the gradients that they had.
        self._changes: list[tuple[int, Sequence[torch.Tensor], Sequence[Any]]] = []

    def of(self, owners: Sequence[torch.Tensor]) -> list[Any]:
        """The gradient of each owner, which is a slot if it is pending."""
        real = [*map(_grad_of, owners)]
        self.shown.update(map(id, real))
        return [*map(self.slots.get, map(id, owners), real)]

    def all_pending(self, owners: Sequence[torch.Tensor]) -> list[Slot]:
        """The slots of their gradients, or an empty list if one is not pending."""
        try:
            return [*map(self.slots.__getitem__, map(id, owners))]
        except KeyError:
            return []

    def set(self, depth: int, owners: Sequence[torch.Tensor], gradients: Sequence[Any]) -> None:
        """Set the gradients after the call at `depth`. They are all slots, or else none is."""
        numbers, old = [*map(id, owners)], [*map(_grad_of, owners)]
        if {*map(type, old)} == {torch.Tensor} and (not self.spares or self.spares.keys().isdisjoint(numbers)):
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
        """A quicker `set` for plain leaves that have no gradient. For any others it does nothing and gives False."""
        numbers = [*map(id, owners)]
        if not are_ready_for_gradients(owners) or (self.slots and not self.slots.keys().isdisjoint(numbers)):
            return False
        self._changes.append((depth, owners, [None] * len(owners)))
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

    def take_spares(self, forms: tuple[Any, ...]) -> dict[Slot, torch.Tensor]:
        """The spare tensor for each pending gradient, where nothing else holds it and it has the form in `forms`."""
        tensors = [*map(self.spares.pop, self.slots)]
        found = forms_of_unheld(tensors)
        if found is None or any(map(weakref.getweakrefcount, tensors)) or any(map(vars, tensors)):
            return {}  # an attribute of the user's must not pass to another gradient
        pairs = zip(self.slots.values(), tensors)
        return dict(pairs if found == forms else itertools.compress(pairs, map(operator.eq, found, forms)))

    def end_piece(self) -> None:
        for each in (self.slots, self.owners, self._changes):
            each.clear()
