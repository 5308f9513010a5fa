"""Translates the calls of a path into one graph. Each tensor of the path gets a *twin*, which is one of our tensors.

This happens only where a path is new: to learn what a call gives, and to build the program for a piece.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from anfold._core.differentiation.mode import Pending, mode
from anfold._core.differentiation.tape import Edge, Entry, Leaf, TapeNode, tick
from anfold._core.ir import dtypes
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Node, Value
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.indexing import ChecksIndices
from anfold._core.ops.primitives.movement import Movement, Slice
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.autocast import Autocast
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import defaults
from anfold._core.tensor.storage import Storage
from anfold._pytorch.arguments import mapped, members_of
from anfold._pytorch.devices import HOST, Target, target_for
from anfold._pytorch.memory import OUR_DTYPES, THEIR_DTYPES, geometry
from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.paths import FLOAT_NUMBER, Fixed, Input, InputKind, Modes, Step, arguments_of
from anfold._pytorch.refusals import CUT_OFF, RefusedError
from anfold._pytorch.translating.tracer import Call, CallSource, Tracer
from anfold._pytorch.translating.trials import Spec

Name: TypeAlias = Slot | Input
Translator: TypeAlias = (
    "Callable[[Translation, Any, Sequence[Any], dict[str, Any]], Any]"  # also gets the call's function
)

OVERWRITTEN = "one of the variables needed for gradient computation has been modified by an inplace operation"
IGNORING_HISTORY = frozenset(
    [torch.detach, torch.Tensor.detach, *[getattr(torch.Tensor, name).__get__ for name in ("data", "requires_grad")]]
)
_NUMBER = TensorType(dtypes.float64, ())


class NumberInput:
    """A Python number whose value only the program knows."""

    def __init__(self, tensor: Tensor, example: float) -> None:
        self.tensor = tensor  # a float64 without axes
        self.example = example  # a plain number of the same type, for trial calls


class SyntheticCall:
    """Takes the place of a function in a key, for work that is no single tensor function, such as a whole update.

    Its function gets the translation and the twins. With `varying`, Python's numbers reach it as a `NumberInput` each.
    """

    def __init__(self, name: str, function: Callable[..., Any], varying: bool = False) -> None:
        self.__name__, self._function, self.varying = name, function, varying

    def translator(self, translation: Translation, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return self._function(translation, *args, **kwargs)


class IndexCheck(NamedTuple):
    """Every element of an input must be from `low` up to `high`, or else be `ignored`."""

    input: int
    low: int
    high: int
    ignored: int | None


class OpenCheckpoint:
    """A checkpoint whose calls are being translated."""

    def __init__(self, number: int, older: Collection[Storage]) -> None:
        self.number = number  # which is the depth of its start on the path
        self.older = older  # the storages that were made before it
        self.calls: list[Call] = []
        self.closed_over: dict[Value, Storage] = {}  # the older storages that its calls use, by their values then


class _InputStorage(Storage):
    __slots__ = ()

    def will_follow(self) -> None:
        raise RefusedError("a gradient must follow a write to a tensor that exists already")


class Translation(Tracer):
    """Makes the calls of a path on twins, and notes all that PyTorch's autograd and its aliasing would know of them."""

    def __init__(self, root: Step, target: Target) -> None:
        super().__init__(target.ours)
        self.step, self.target = root, target
        self.foreign: list[tuple[str, int]] = []  # PyTorch's calls inside the program, and the elements that each gives

        # The tensors of the path. A *name* is a slot or an input, and a set of ints holds the ids of twins.
        self.twins: dict[Name, Tensor] = {}
        self.names: dict[int, Name] = {}  # by the id of a twin
        self.slots: list[Slot] = []
        self.kinds: dict[Input, InputKind] = {}
        self.given: dict[Input, Value] = {}  # the graph's input for each real tensor
        self.numbers: list[Value] = []  # the graph's value for each of the piece's numbers
        self.complex: set[int] = set()  # twins whose last axis holds a real and an imaginary part
        self.only_history: set[int] = set()  # twins that have a history and no value
        self.stand_ins: set[Slot] = set()  # the slots of those twins

        # Which tensors share their memory.
        self.owners: dict[Storage, Name] = {}  # the tensor that each storage was made for
        self.views: dict[Slot, Step] = {}  # the slots on another tensor's memory, and the calls that have made them
        self.attached: set[Slot] = set()  # views that have their history from a custom function
        self.copied_views: set[int] = set()  # twins that are views in PyTorch, and copies here
        self.originals: dict[Storage, Storage] = {}  # for the storage of each such copy, the one that PyTorch uses
        self.split: set[Storage] = set()  # storages of which one call has made several views, as `chunk` does
        self.view_nodes: set[Node] = set()  # nodes that pick the elements of a saved view from an input

        # Writes. PyTorch counts them in a tensor's version, and refuses a backward that would read a newer one.
        self.writes: list[Storage] = []  # all so far
        self.counted: set[Storage] = set()  # storages with a write that PyTorch counts
        self.unversioned: set[int] = set()  # twins whose writes PyTorch does not count, as those from `.data`
        self.frozen: set[Storage] = set()  # storages that must not be written, since an alias would miss the write
        self.savers: dict[Storage, list[Call]] = {}  # the calls whose backward a write to a storage would break
        self.readers: dict[Storage, list[Call]] = {}  # the calls of checkpoints whose second run reads a storage

        # The history.
        self.leaves: dict[TapeNode, Name] = {}  # the tensors at which the tape ends
        self.stops: list[TapeNode | Edge] = []  # custom functions and hooked edges, at which backward has to stop
        self.checkpoint: OpenCheckpoint | None = None
        self.checkpoint_of: dict[Node, int] = {}  # for each node inside a checkpoint, that checkpoint's number
        self.saving_calls: dict[int | None, list[Call]] = {}  # the calls of each checkpoint that save something
        self.second_run: int | None = None  # during a checkpoint's second run, the number of its first node
        self.calls_to_end = 0  # how many more calls that save something it makes before it ends early

        # The present call.
        self.modes = Modes(False, torch.float32, ())
        self.checks: list[IndexCheck] = []
        self.given_back: Any = None  # its outcome, once it is made

    # Calls

    def catch_up(self, end: Step) -> None:
        for step in end.since(self.step):
            self.translate(step, step.translator)

    def translate(self, step: Step, translator: Translator, key: tuple[Any, ...] | None = None) -> None:
        """Make the call of `step` on twins. The first time, fill in what it gives.

        A stencil passes a `key` whose ints vary. After a `RefusedError`, the translation can only go on if the call has
        written nothing.
        """
        self.modes = modes = step.modes
        source, nodes, numbers = CallSource(step.source, step.depth), len(self.emit.nodes), len(self.numbers)
        self.call, self.written, self.checks = Call(source), [], []
        self.mark(source)
        slots, foreign = len(self.slots), len(self.foreign)
        try:
            with self.active(modes.grad):
                args, kwargs = arguments_of(key or step.key, self._resolve)
                operands = members_of((args, kwargs), Tensor)
                for operand in operands:  # the history of a view is brought up to date, which is no part of the call
                    operand._grad_edge()
                if modes.grad and step.func not in IGNORING_HISTORY:
                    _check_not_cut_off(operands)
                self.call, start = Call(source, self.checkpoint.number if self.checkpoint else None), tick()
                lower = dict(modes.autocast).get(self.target.theirs.type)
                mode.autocast = None if lower is None else Autocast({(self.device, OUR_DTYPES[lower])})
                defaults.dtype = OUR_DTYPES[modes.dtype]
                result = translator(self, step.func, args, kwargs)
                mode.autocast, mode.grad = None, True
                self._conclude(step, operands, result, start)
        except Exception as failure:
            self.emit.nodes[nodes:] = [node for node in self.emit.nodes[nodes:] if not node.op.has_effect]
            del self.numbers[numbers:], self.slots[slots:], self.foreign[foreign:]
            for marked in (self.complex, self.unversioned, self.copied_views, self.only_history):
                marked.intersection_update(self.names)  # the ids of this call's twins will be used again
            if isinstance(failure, RefusedError):
                raise
            raise RefusedError(str(failure).partition("\n")[0]) from failure
        finally:
            defaults.__dict__.clear()
        if self.checkpoint is not None:
            self.checkpoint_of.update(dict.fromkeys(self.emit.nodes[nodes:], self.checkpoint.number))
        self.step, step.translator = step, translator

    def skip_failed(self, end: Step, failed: Collection[int]) -> None:
        """Translate a path whose calls at these depths have failed.

        After the first of them nothing is written, and a call is only made if its operands have values.
        """
        for step in end.since(self.step):
            if step.depth < min(failed):
                self.translate(step, step.translator)
                continue
            if step.depth not in failed and not step.has_effects:
                with contextlib.suppress(RefusedError):  # as it is when an operand has no twin
                    self.translate(step, step.translator)
                    continue
            with self.active():
                arguments_of(step.key, lambda item: None if type(item) in (Slot, Input) else self._resolve(item))

    def _resolve(self, item: Any) -> Any:
        if type(item) is object:
            value = self.placeholder(_NUMBER)
            self.numbers.append(self.term(value))
            return NumberInput(Tensor._wrap(value), 0.5 if item is FLOAT_NUMBER else 1)
        return self._admit(item[0], InputKind(*item[1:])) if type(item) is tuple else self.twins[item]

    def _admit(self, name: Input, kind: InputKind) -> Tensor:
        """Make the twin of a real tensor that the path meets for the first time."""
        if target_for(kind.device) is not self.target and (kind.shape or kind.requires_grad or kind.device != HOST):
            raise RefusedError(f"a tensor on {kind.device}")
        type, layout = geometry(kind.dtype, kind.shape, kind.strides)
        if name in self.twins:  # from a call that was refused, and the id of that twin will be used again
            number = id(self.twins[name])
            del self.names[number]
            self.complex.discard(number)
        twin = object.__new__(Tensor)
        twin._storage, twin._type, twin._edge = _InputStorage(self.placeholder(type)), type, None
        twin._layout = None if layout.is_row_major() else layout
        self.kinds[name], self.given[name], self.owners[twin._storage] = kind, self.terms[-1], name
        self.twins[name], self.names[id(twin)] = twin, name
        if kind.dtype.is_complex:
            self.complex.add(id(twin))
        if kind.requires_grad:
            self.follow(twin)
        return twin

    def follow(self, twin: Tensor) -> None:
        """Let a twin that has no history require grad."""
        twin._become_leaf()
        assert twin._edge is not None
        self.leaves[twin._edge[0]] = self.names[id(twin)]

    def _conclude(self, step: Step, operands: Sequence[Tensor], result: Any, start: int) -> None:
        """Check what a call has written, give its new tensors their slots, and note what it has saved."""
        written, first_slot = dict.fromkeys(self.written), len(self.slots)
        is_last = self.second_run is not None and self._ends_second_run()
        if self.unversioned and any(id(x) in self.unversioned and x._storage in self.call.saved for x in operands):
            raise RefusedError("it saves a tensor's .data, whose writes PyTorch counts apart")
        if written:
            self._account_for_writes(written, operands)
        self.given_back = outcome = self._name_results(step, operands, result, start)
        slots = tuple(self.slots[first_slot:])
        if len(slots) > 1:
            self.split.update(self.twins[slot]._storage for slot in slots if slot in self.views)
        self._note_saved(operands)
        self.writes += written
        if step.translator is None:
            step.outcome, step.slots, step.checks = outcome, slots, tuple(self.checks)
            if written:
                step.writes = frozenset([n.index for each in written if type(n := self.owners.get(each)) is Input])
            step.has_effects = bool(written) or type(step.func) is SyntheticCall
            step.ends_run = is_last
            if type(outcome) is Slot and slots and not (step.writes or step.checks or is_last):
                step.sole_result = outcome

    def _name_results(self, step: Step, operands: Sequence[Tensor], result: Any, start: int) -> Any:
        """Give `result` with a name in the place of each twin. The tape's nodes from `start` on are this call's."""
        known_slots, edges = iter(step.slots), set[Any]()

        def own_edge(twin: Tensor) -> None:
            """In PyTorch no two tensors share a place in the history, so a hook on one never sees the other's."""
            if (edge := twin._edge) is not None and (edge[0].order < start or edge in edges):
                edge = twin._edge = twin._tracked().after().edge  # type: ignore[attr-defined]
            edges.add(edge)

        def named(twin: Tensor) -> Name:
            if id(twin) in self.names:
                return self.names[id(twin)]
            slot = next(known_slots, None) or self._slot_for(twin)
            self.twins[slot], self.names[id(twin)] = twin, slot
            if self.owners.setdefault(twin._storage, slot) is not slot or id(twin) in self.copied_views:
                self._add_view(slot, step, operands)
            if id(twin) in self.only_history:
                self.stand_ins.add(slot)
            if twin._edge is not None and type(twin._edge[0]) is Leaf:  # as from `zeros(..., requires_grad=True)`
                self.leaves.setdefault(twin._edge[0], slot)
            own_edge(twin)
            self.slots.append(slot)
            return slot

        for storage in dict.fromkeys(self.written) if self.modes.grad else ():
            root = self.twins[self.owners[storage]] if storage in self.owners else None
            if root is None or root._is_leaf() or storage in self.call.uncounted:
                continue
            if any(x is root or x._base is root for x in operands):
                own_edge(root)
        return mapped(result, (Tensor, Fixed), lambda each: each if type(each) is Fixed else named(each))

    def _note_saved(self, operands: Sequence[Tensor]) -> None:
        """Note which storages PyTorch's backward would read for the present call, so that a later write is noticed."""
        call, checkpoint = self.call, self.checkpoint
        if checkpoint is not None:
            older = [each for each in operands if self._is_older(each._storage, checkpoint)]
            checkpoint.closed_over.update({self.term(each._storage.value): each._storage for each in older})
            call.saved_itself = [each._storage for each in older if self.is_owner(each)]
            checkpoint.calls.append(call)
        for operand in operands:
            if operand._view is not None and (operand._storage in call.saved or checkpoint is not None):
                self._note_view_nodes(operand)
        call.saved = [self.originals.get(storage, storage) for storage in call.saved]
        for storage in call.saved:
            call.reads[self.term(storage.value)] = storage
            self.savers.setdefault(storage, []).append(call)

    def _ends_second_run(self) -> bool:
        """Count a call of a checkpoint's second run, and say whether the run ends with it.

        PyTorch does not watch the tensors that such a call saves, so any of them may be written later.
        """
        self.call.saved = self.call.saved_itself = ()
        self.calls_to_end -= self.call.saves
        return self.call.saves and not self.calls_to_end

    def _note_view_nodes(self, view: Tensor) -> None:
        """Note the nodes that pick a saved view's elements from an input, so that backward can repeat them."""
        if type(self.owners.get(view._storage)) is Input:
            whole, value = self.term(view._storage.value), self.term(view._read())
            while value is not whole and value.node is not None and value.node.inputs:
                self.view_nodes.add(value.node)
                value = value.node.inputs[0]

    def _slot_for(self, twin: Tensor) -> Slot:
        dtype, (shape, strides, _), _ = self.described(twin)
        return Slot(len(self.slots), torch.Size(shape), strides, dtype, self.target.theirs)

    def _add_view(self, slot: Slot, step: Step, operands: Sequence[Tensor]) -> None:
        """Note that a slot is a view, which PyTorch will make later by repeating its call.

        A tensor that indexes it must therefore keep its value until then.
        """
        twin = self.twins[slot]
        owner = self.owners[twin._storage]
        if type(owner) is Input and (kind := self.kinds[owner]).exposed and not kind.requires_grad:
            raise RefusedError("a view of memory that others use", harmless=True)
        if type(owner) is Input and self.kinds[owner].device != self.target.theirs:
            raise RefusedError("a tensor on the CPU", harmless=True)
        self.views[slot] = step
        for operand in operands:
            if operand._storage is twin._storage and id(operand) in self.unversioned:
                self.unversioned.add(id(twin))
            elif operand._storage is not twin._storage and not operand._shape:
                self.frozen.add(operand._storage)

    def _account_for_writes(self, written: dict[Storage, None], operands: Sequence[Tensor]) -> None:
        """Refuse the writes that a program cannot make as PyTorch would, and note what the others invalidate."""
        silent = {operand._storage for operand in operands if id(operand) in self.unversioned}
        silent.update(written if self.call.is_silent else ())
        if not self.frozen.isdisjoint(written):
            raise RefusedError("it writes to a tensor whose aliases could not follow")
        for operand in operands if self.modes.grad else ():
            base = operand if operand._base is None else operand._base
            if operand._storage in written and base._edge is not None and self.names.get(id(base)) in self.views:
                raise RefusedError("a gradient must follow a write to a detached tensor")
        for storage in written:
            owner = self.owners.get(storage)
            if type(owner) is Input and self.kinds[owner].device != self.target.theirs:
                raise RefusedError("it writes to a tensor on the CPU")
            self.check_outside_checkpoint(storage)
            if storage in self.split and type(owner) is Slot and self.twins[owner]._edge is not None:
                raise RefusedError("it writes to one of several views")  # after which PyTorch refuses their gradients
            if type(owner) is Input and not _is_without_overlap(self.kinds[owner]):
                raise RefusedError("several elements of the written tensor share one place")
            readers = [call for call in self.readers.get(storage, ()) if call.broken is None]
            if readers and type(owner) is not Input:
                raise RefusedError("it writes to a tensor that a checkpoint will read again")
            for call in readers:
                call.is_stale = True
            if storage in self.call.uncounted:
                continue
            waiting = [call for call in self.savers.pop(storage, ()) if call.broken is None]
            if storage in silent and waiting:
                raise RefusedError("it writes through .data to a tensor that backward will read")
            if storage not in silent:
                self.counted.add(storage)
            for call in waiting:
                call.broken = OVERWRITTEN

    def is_owner(self, twin: Tensor) -> bool:
        """Whether its storage was made for it, so that it is neither a view nor a detached alias."""
        return id(twin) in self.names and self.owners.get(twin._storage) is self.names[id(twin)]

    def _is_older(self, storage: Storage, checkpoint: OpenCheckpoint) -> bool:
        return storage in checkpoint.older or type(self.owners.get(storage)) is Input

    def check_outside_checkpoint(self, changed: Storage | None = None) -> None:
        """Refuse a call with a side effect inside a checkpoint, unless all it has `changed` was made in there."""
        if self.checkpoint is not None and (changed is None or self._is_older(changed, self.checkpoint)):
            raise RefusedError("a checkpoint has to do it again in backward")

    # What PyTorch would see

    def described(self, twin: Tensor) -> tuple[torch.dtype, Layout, bool]:
        dtype, layout = THEIR_DTYPES[twin._dtype], twin._logical_layout()
        if id(twin) in self.complex:
            dtype, layout = dtype.to_complex(), Layout(layout.shape[:-1], tuple([s // 2 for s in layout.strides[:-1]]))
        return dtype, layout, twin._grad_edge() is not None

    def specs(self, arguments: Any) -> Any:
        return mapped(
            arguments,
            (Tensor, NumberInput),
            lambda x: x.example if type(x) is NumberInput else Spec(*self.described(x)),
        )

    def fresh(self, twin: Tensor, order: Ints | None = None) -> Tensor:
        """The same value and history in a storage of its own, whose axes lie in `order`."""
        result = Tensor._wrap(twin._read(), twin._grad_edge())
        result._layout = dense_layout(result._shape, order)
        return result

    # Indices that are already real are checked when their call is matched, so the error is raised at its own line.

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        if isinstance(op, ChecksIndices) and not self.target.queues:
            rule = op.index_rule(tuple([value.type for value in values]), sizes)
            self._check_early(values[rule.operand], -rule.extent * rule.wrap, rule.extent, rule.ignored)
        return super().apply(op, values, sizes, edges)

    def _check_early(self, index: Array, low: int, high: int, ignored: int | None) -> None:
        if type(index) is not Pending or not index.type.size:
            return
        term = self.term(index)
        while term.node is not None and isinstance(term.node.op, Movement) and type(term.node.op) is not Slice:
            term = term.node.inputs[0]
        for name, given in self.given.items() if term.node is None else ():
            if given is term:
                self.checks.append(IndexCheck(name.index, low, high, ignored))


def is_cut_off(twin: Tensor) -> bool:
    """Whether a twin is a view, taken under `no_grad`, of one with a gradient. PyTorch says that it requires grad."""
    base = twin if twin._base is None else twin._base
    return base._cut_off and base._edge is None


def _check_not_cut_off(operands: Sequence[Tensor]) -> None:
    """Refuse a call on a view from `no_grad` if that alone would make its result require grad."""
    if any(map(is_cut_off, operands)) and all(each._edge is None for each in operands):
        raise RefusedError(CUT_OFF)


@functools.lru_cache(maxsize=4096)
def dense_layout(shape: Ints, order: Ints | None) -> Layout | None:
    """The value of `Tensor._layout` for a dense tensor whose axes lie in `order`. It is None for a row-major one."""
    layout = Layout.dense(shape, order if order and len(order) == len(shape) else None)
    return None if layout.is_row_major() else layout


@functools.lru_cache(maxsize=4096)
def _is_without_overlap(kind: InputKind) -> bool:
    reach = 1
    for stride, extent in sorted(zip(kind.strides, kind.shape)):
        if extent > 1 and stride < reach:
            return 0 in kind.shape
        reach += (extent - 1) * stride
    return True
