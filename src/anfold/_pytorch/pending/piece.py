"""The calls of a jitted function since its last read: their place in the tree, and the tensors that they are on."""

from __future__ import annotations

import array
import itertools
import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from anfold._pytorch import private
from anfold._pytorch.arguments import PLAIN
from anfold._pytorch.memory import is_foreign, is_unchanged, snapshot, span
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.grads import Grads
from anfold._pytorch.pending.lists import as_new_inputs, kind_of
from anfold._pytorch.pending.paths import FLOAT_NUMBER, INPUTS, INT_NUMBER, Fixed, Input, Paths, Step
from anfold._pytorch.refusals import CUT_OFF, RefusedError, StaleError

# The classes of the arguments that stand for themselves in a key. No value of one equals a value of another.
_OPTIONS = {str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.layout, Slot}
LITERAL: frozenset[Any] = frozenset({*_OPTIONS, int})
WITH_VARYING_FLOATS = frozenset({*_OPTIONS, int, object})  # `object` marks the sets under which floats vary
WITH_VARYING_NUMBERS = frozenset({*_OPTIONS, object})

_TRUE, _FALSE = (bool, True), (bool, False)
MANY = 4  # tensors in a list, from which it pays to treat them together
GREATEST_EXACT = 2**53  # a float64 holds every int up to here
_tensor_of = operator.attrgetter("tensor")

# These are used for each parameter in each step. Looking a method up on a tensor would first search its dictionary.
_storage_of, _is_view, _use_count = torch.Tensor.untyped_storage, private.is_view, private.use_count
_references, _UNHELD_STORAGE = private.references, private.STORAGE_REFERENCES


class Piece:
    """What one piece needs while its calls are put off: its place in the tree, and the real tensors that it has met."""

    __slots__ = (
        "after_draws", "bases", "counter_ids", "counters", "exposed", "fitting", "grads", "inputs", "is_open", "known",
        "numbers", "paths", "released", "second_runs", "series", "session", "siblings", "snapshots", "step", "stops",
        "translation", "views", "written",
    )  # fmt: skip

    def __init__(self, session: Any, paths: Paths) -> None:
        self.session, self.paths, self.step = session, paths, paths.start()
        paths.piece = self
        self.is_open = True  # it accepts calls until it starts to run
        self.translation: Any = None  # that of the path so far, if a new call has needed it
        self.fitting: Any = None  # the stencils that have been tried for the path

        # The program's inputs. A tensor is *exposed* if NumPy or another process can write to it at any time.
        self.inputs: list[torch.Tensor] = []
        self.numbers = array.array("d")  # Python's numbers that only feed arithmetic
        self.known: dict[int, Input] = {}  # the inputs that are not exposed, by their ids
        self.exposed: dict[int, Input] = {}
        self.snapshots: dict[int, torch.Tensor] = {}  # a copy of each exposed input as it was at its first use

        # A program takes its inputs to be apart, so shared storages are tracked. They are known by their addresses.
        self.bases: dict[int, int] = {}  # the first input in each storage
        self.siblings: dict[int, list[int]] = {}  # all inputs in each storage that has several
        self.views: set[int] = set()  # the storages in which an input is a view that requires grad
        self.written: set[int] = set()  # the inputs that a call has written to

        self.released: dict[Slot, weakref.ref[Deferred]] = {}  # the deferred tensors that their slots have let go of
        self.grads: Grads = session.grads

        # What the handlers keep until the piece runs.
        self.stops: list[Any] = []  # the hooks and the contexts of custom functions, in the order of their calls
        self.second_runs: dict[int, Any] = {}  # one for each checkpoint that a backward may yet enter, by its number
        self.counters: list[tuple[int, Any, Any]] = []  # the depth of each update, and the counts that it advances
        self.counter_ids: set[int] = set()
        self.series: dict[int, Any] = {}  # the state of a GPU's generator at the start of each series of draws
        self.after_draws: Any = None  # that generator's state after the last draw

    # Describing arguments

    def describe(self, value: Any, literal: frozenset[Any]) -> Any:
        """What stands for an argument in a key."""
        kind = type(value)
        if kind in PLAIN:
            return self.known.get(id(value)) or self.admit(value)
        if kind is Deferred:
            if value._paths is not self.paths:
                raise RefusedError("a tensor of another call")
            return value._slot
        if kind in literal:
            return value
        if kind is tuple or kind is list or kind is torch.Size:
            if literal.issuperset(map(type, value)):
                return (kind, *value)
            if len(value) >= MANY and (described := self._describe_many(value)):
                return described
            return (kind, *[self.describe(member, literal) for member in value])
        if kind is bool:
            return _TRUE if value else _FALSE
        if kind is float or kind is int:
            if object not in literal or (kind is int and abs(value) > GREATEST_EXACT):
                return value if kind is int else (float, value if value and value == value else repr(value))
            self.numbers.append(value)
            return FLOAT_NUMBER if kind is float else INT_NUMBER
        if kind is slice:
            start, stop, step = value.start, value.stop, value.step
            return slice, self.describe(start, LITERAL), self.describe(stop, LITERAL), self.describe(step, LITERAL)
        return self.describe(_plainer(value), literal) if kind is not complex else (complex, repr(value))

    def admit(self, tensor: torch.Tensor) -> Any:
        """Make a real tensor the next input, and describe it."""
        if not private.is_in_memory(tensor):
            raise RefusedError("a tensor's layout")
        if id(tensor) in self.exposed:
            return self._use_again(tensor)
        return INPUTS[len(self.inputs)], *kind_of(tensor), not self.admit_like(tensor, None)

    def admit_like(self, tensor: Any, guard: Any) -> bool:
        """Make a tensor the next input if it is new and passes the guard. True if it then proves not to be exposed."""
        number, index = id(tensor), len(self.inputs)
        if guard is not None and (not guard.check(tensor) or number in self.known or number in self.exposed):
            return False
        if number in self.counter_ids:
            raise StaleError("an optimiser's count of steps is used")
        storage = _storage_of(tensor)
        first = self.bases.setdefault(base := storage.data_ptr(), index)
        self.inputs.append(tensor)
        if first != index:
            self._add_sibling(base, first, index)
        if _is_view(tensor) and tensor.requires_grad:
            self.views.add(base)
            if private.is_cut_off(tensor):
                raise RefusedError(CUT_OFF)
        if (
            (not storage.resizable() and is_foreign(tensor, storage))
            or (storage.is_shared() and tensor.is_cpu)
            or _references(storage) > _UNHELD_STORAGE
            or (_use_count(tensor) > 1 and not tensor.requires_grad and self._is_exported(tensor, storage))
        ):
            self._expose(INPUTS[index], tensor)
            return False
        self.known[number] = INPUTS[index]
        return True

    def _describe_many(self, tensors: Sequence[Any]) -> tuple[Any, ...] | None:
        """A quicker `describe` for a list of real tensors that are all known, or all new and held by nothing else."""
        if id(tensors[0]) in self.known:
            found = [*map(self.known.get, map(id, tensors))]
            return (type(tensors), *found) if all(found) else None
        if type(tensors[0]) not in PLAIN or (admissions := as_new_inputs(tensors)) is None:
            return None
        items, known, bases = admissions[len(self.inputs)]
        if not self.bases.keys().isdisjoint(bases) or (self.counter_ids and not self.counter_ids.isdisjoint(known)):
            return None
        self.inputs += tensors
        self.bases.update(bases)
        self.known.update(known)
        return type(tensors), *items

    def _is_exported(self, tensor: torch.Tensor, storage: Any) -> bool:
        """Whether more than its views hold a tensor, as the other side of DLPack does. An owner holds its `.grad`."""
        holders: int = _use_count(tensor) - 1
        return holders - (id(tensor) in self.grads.shown) > private.other_holders(storage)

    def _expose(self, name: Input, tensor: torch.Tensor) -> None:
        """Give the program a copy of this input, since others may write to it before the piece runs."""
        self.exposed[id(tensor)] = name
        self.session.check_worth_copying(tensor)
        self.snapshots[name.index] = snapshot(tensor)

    def _use_again(self, tensor: torch.Tensor) -> Input:
        """Name an exposed input that is used once more, provided that its copy is still up to date."""
        name = self.exposed[id(tensor)]
        if name.index < self.step.inputs and not is_unchanged(tensor, self.snapshots[name.index]):
            raise StaleError("NumPy or another process has written to a tensor")
        return name

    def _add_sibling(self, base: int, first: int, index: int) -> None:
        """Note that two inputs share a storage. The later one must not overlap one that has been written."""
        siblings = self.siblings.setdefault(base, [first])
        written = [*self.written.intersection(siblings)]
        siblings.append(index)
        if written and _overlap([self.inputs[each] for each in written], [self.inputs[index]]):
            raise StaleError("a tensor overlaps one that was written")

    def roll_back(self) -> None:
        """Forget the inputs, the numbers and the translation of a call that has not been put off."""
        count = self.step.inputs
        if self.translation is not None and self.translation.step.depth > self.step.depth:
            self.translation = None
        del self.numbers[self.step.numbers :]
        while len(self.inputs) > count:
            tensor = self.inputs.pop()
            index, base = len(self.inputs), tensor.untyped_storage().data_ptr()
            self.known.pop(id(tensor), None)
            self.exposed.pop(id(tensor), None)
            self.snapshots.pop(index, None)
            if self.bases.get(base) == index:
                del self.bases[base]
                self.siblings.pop(base, None)
            elif index in self.siblings.get(base, ()):
                self.siblings[base].remove(index)

    def check_writes(self, chosen: frozenset[int]) -> None:
        """Refuse to write to inputs that overlap others, since a program assumes that its inputs are apart."""
        if self.views and not self.views.isdisjoint([self.inputs[n].untyped_storage().data_ptr() for n in chosen]):
            raise StaleError("a write gives a view a new history")  # and its earlier uses must keep the old one
        for siblings in self.siblings.values():
            if not chosen.isdisjoint(siblings):
                others = [self.inputs[each] for each in siblings if each not in chosen]
                if _overlap([self.inputs[each] for each in siblings if each in chosen], others):
                    raise StaleError("a write to a tensor that overlaps another")

    def concerns(self, tensors: Iterable[torch.Tensor], only_read: bool) -> bool:
        """Whether PyTorch has to wait for this piece before it uses these tensors."""
        for tensor in tensors:
            if type(tensor) is Deferred or id(tensor) in self.grads.slots or id(tensor) in self.counter_ids:
                return True
            if type(tensor) not in PLAIN or tensor.layout is not torch.strided or not private.has_storage(tensor):
                return True  # it may hold other tensors
            base = tensor.untyped_storage().data_ptr()
            if base in self.bases and not (
                only_read and self.written.isdisjoint(self.siblings.get(base) or [self.bases[base]])
            ):
                return True
        return False

    def is_only_input_in_storage(self, tensor: torch.Tensor) -> bool:
        is_input = id(tensor) in self.known or id(tensor) in self.exposed
        return is_input and tensor.untyped_storage().data_ptr() not in self.siblings

    # Results

    def handle(self, slot: Slot) -> Deferred:
        """The deferred tensor for a slot."""
        tensor = slot.tensor
        if tensor is None and (slot not in self.released or (tensor := self.released[slot]()) is None):
            tensor = private.memoryless(Deferred, slot.shape, slot.strides, dtype=slot.dtype, device=slot.device)
            vars(tensor).update(_slot=slot, _paths=self.paths)
            slot.tensor = tensor
        return tensor

    def let_go(self, tensor: Deferred) -> None:
        """Take a deferred tensor from its slot, so that it lives only as long as the function holds it."""
        tensor._slot.tensor, self.released[tensor._slot] = None, weakref.ref(tensor)

    def take_kept(self) -> dict[int, Deferred]:
        """Accept no more calls, and give the deferred tensors that the function holds, by their slots' numbers."""
        self.is_open = False
        slots = self.step.slots_so_far()
        if self.translation is None:  # or else the path may never be taken again, and should stay small
            tensors = [*map(_tensor_of, slots)]
            slots = [slots[place] for place in private.held_by_others(tensors)]
            del tensors
        for slot in slots:
            if slot.tensor is not None:
                self.let_go(slot.tensor)
        kept = {slot.number: tensor for slot, reference in self.released.items() if (tensor := reference()) is not None}
        return {number: kept[number] for number in sorted(kept)}

    def built(self, outcome: Any) -> Any:
        """What a call gives, from what its step remembers."""
        kind = type(outcome)
        if kind is Slot:
            return self.handle(outcome)
        if kind is Input:
            return self.inputs[outcome.index]
        if kind is Fixed:
            return outcome.value
        return None if outcome is None else kind([*map(self.built, outcome)])

    def close(self) -> None:
        """Drop all that a finished or failed piece holds, since a traceback may keep the piece itself alive."""
        for reference in self.released.values():
            if type(tensor := reference()) is Deferred:
                vars(tensor)["_paths"] = None
        self.step, self.translation, self.fitting = Step(), None, None
        for each in (self.inputs, self.known, self.snapshots, self.released, self.stops, self.second_runs):
            each.clear()
        self.grads.end_piece()


def _plainer(value: Any) -> Any:
    """A named tuple, or a number of NumPy's, as PyTorch's functions read it."""
    if isinstance(value, tuple | list):
        return tuple(value) if isinstance(value, tuple) else list(value)
    if isinstance(value, np.bool_ | np.integer | np.floating) and type(number := value.item()) in (bool, int, float):
        return number
    raise RefusedError(type(value).__name__)


def _overlap(written: Sequence[torch.Tensor], others: Sequence[torch.Tensor]) -> bool:
    """Whether the memory of a written tensor meets that of any other of these."""
    spans = [(*span(each), True) for each in written] + [(*span(each), False) for each in others]
    spans = sorted(each for each in spans if each[0] < each[1])
    any_end = itertools.accumulate([end for _, end, _ in spans], max)
    written_end = itertools.accumulate([end * is_written for _, end, is_written in spans], max)
    return any(
        start < (reach if is_written else written_reach)
        for (start, _, is_written), reach, written_reach in zip(spans[1:], any_end, written_end)
    )
