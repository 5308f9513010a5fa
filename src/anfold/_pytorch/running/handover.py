"""How the results of a piece go back to PyTorch, with their aliasing and their history."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from anfold._core.differentiation.tape import Edge, Leaf, TapeNode
from anfold._core.ir.extents import known
from anfold._core.ir.types import TensorType
from anfold._core.runtime.arrays import Array
from anfold._pytorch import private
from anfold._pytorch.arguments import is_among, members_of, tensors_in
from anfold._pytorch.memory import THEIR_DTYPES, Form
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.paths import Input, Step, arguments_of, name_in
from anfold._pytorch.pending.piece import Piece
from anfold._pytorch.running.history import SegmentState, Versions, attach, stand_in, stand_in_of_type
from anfold._pytorch.running.segments import Segment, partition
from anfold._pytorch.translating.tracer import CallEntry
from anfold._pytorch.translating.translation import Name, Translation, is_cut_off


class Results:
    """The tensors of one run of an ending: by slot, by edge of the tape, or by whatever else an action needs.

    An action names the slots and steps of the path that it was planned for. The piece may be on one of other sizes.
    """

    def __init__(self, piece: Piece, ending: Any, alive: dict[int, Deferred]) -> None:
        self.piece, self.ending = piece, ending
        self.alive = alive  # by the numbers of their slots
        self.tensors: dict[Any, Any] = {}
        self.extras: list[Array] = []  # the program's inputs that are no tensors of PyTorch's
        self.arrays: Sequence[Array] = ()  # the program's results that are no tensors of PyTorch's

    def __getitem__(self, key: Any) -> Any:
        return self.piece.inputs[key.index] if type(key) is Input else self.tensors[key]

    def settle(self, slot: Slot, tensor: torch.Tensor) -> None:
        """If the function holds a deferred tensor for this slot, that very object becomes the real one."""
        handle = self.alive.get(slot.number)
        self.tensors[slot] = tensor if handle is None else private.become(handle, tensor)

    @functools.cached_property
    def steps(self) -> list[Step]:
        return self.piece.step.since(None)


Action = Callable[[Results], None]


class Handover:
    """Works out which slots need memory of their own, and the actions that give PyTorch all the rest."""

    def __init__(self, translation: Translation, wanted: Sequence[Slot]) -> None:
        self.roots: dict[Slot, None] = {}
        self.actions: list[Action] = []
        self.segments: list[Segment] = []
        self.types: list[TensorType] = []  # of the segments' results
        self._translation, self._wanted = translation, wanted
        self._is_wanted = frozenset(wanted).__contains__
        self._visible: dict[Edge, Slot] = {}  # the edges of roots, which the segments' nodes have to give
        self._given: dict[Edge, Name] = {}  # the edges of views and leaves, whose history PyTorch makes itself
        self._done: set[Any] = set()
        self._hooks: dict[Edge, list[int]] = {}
        for number, stop in enumerate(translation.stops):
            if type(stop) is tuple:
                self._hooks.setdefault(stop, []).append(number)
        for slot in wanted:
            self._need(slot, True)
        self._parts = partition(self._visible, self._given, self._hooks) if self._visible else []
        for nodes, _ in self._parts:
            for edge in [edge for node in nodes for edge in node.edges if edge and type(edge[0]) is Leaf]:
                self._given[edge] = name = translation.leaves[edge[0]]
                self._need(name, False)

    def _edge_of(self, name: Name) -> Edge | None:
        return self._translation.twins[name]._grad_edge()

    def _has_ancestors(self, name: Name) -> bool:
        edge = self._edge_of(name)
        return edge is not None and type(edge[0]) is not Leaf

    def _need(self, name: Name, with_history: bool) -> None:
        """Note that a result is needed, and with it the tensors that it is a view of."""
        if type(name) is not Slot:
            return
        step, has_ancestors = self._translation.views.get(name), self._has_ancestors(name)
        if with_history and has_ancestors:
            is_visible = step is None or name in self._translation.attached
            (self._visible if is_visible else self._given)[cast("Edge", self._edge_of(name))] = name
        if step is not None:
            tells_of_base = has_ancestors or is_cut_off(self._translation.twins[name])
            for operand in _operands(step):
                self._need(operand, with_history and tells_of_base)
        elif name not in self._translation.stand_ins:
            self.roots[name] = None

    def cut_tape(self) -> None:
        """Cut the tape into segments and plan the actions. This seals the graph, so no twin may be read afterwards."""
        translation = self._translation
        for entry in [node for nodes, _ in self._parts for node in nodes if type(node) is CallEntry]:
            entry.saved = [translation.pending(translation.term(value)) for value in entry.saved or ()]
        self.extras = translation.seal(translation.numbers)
        for slot in self._wanted:
            if not self._has_ancestors(slot):
                self._key(slot, True)
        for nodes, results in self._parts:
            self._add_node(nodes, results)
        for slot in self._wanted:
            self._key(slot, True)

    def _key(self, name: Name, with_history: bool) -> Any:
        """Add the actions that make a result, and give the key under which `Results` will then have it."""
        if type(name) is not Slot:
            return name
        translation, has_ancestors = self._translation, self._has_ancestors(name)
        step = translation.views.get(name)
        key = (name, False) if step is not None and has_ancestors and not with_history else name
        if key not in self._done:
            self._done.add(key)
            if step is not None:
                followed = has_ancestors and with_history and name not in translation.attached
                keys = {operand: self._key(operand, followed) for operand in _operands(step)}
                number = members_of([step.outcome], (Slot, Input)).index(name)
                if step.func is torch.Tensor.detach and key is name:
                    self.actions.append(functools.partial(_detach, next(iter(keys.values())), name))
                else:
                    grad = followed if has_ancestors else step.modes.grad
                    self.actions.append(functools.partial(_view, step, keys, grad, followed, number, key))
            elif name in translation.stand_ins and not has_ancestors:
                self.actions.append(functools.partial(_stand_in, name))
            has_no_node = not has_ancestors or (step is not None and name not in translation.attached)
            if (edge := self._edge_of(name)) is not None and key is name and has_no_node:
                if not has_ancestors:
                    self.actions.append(lambda results: results[name].requires_grad_())
                self._add_hooks(edge, name)
        return key

    def _add_hooks(self, edge: Edge, key: Any) -> None:
        for number in self._hooks.get(edge, ()):
            self.actions.append(functools.partial(_hook, number, key))

    def _add_node(self, nodes: Sequence[TapeNode], results: Sequence[Edge]) -> None:
        """Add the action that gives a segment, or a custom function, its node in PyTorch's autograd graph."""
        head = nodes[-1]
        make: Callable[[Results, list[Any], list[torch.Tensor]], object]
        if type(head) is CallEntry:
            segment = Segment(self._translation, nodes, results, self._given, self.roots)
            edges: Sequence[Edge | None] = segment.inputs
            segment.forms, segment.inputs = [*map(self._form_of, segment.inputs)], []
            make = functools.partial(_compiled_node, len(self.segments))
            self.segments.append(segment)
        else:
            stop: Any = head
            edges, results = stop.edges, [(stop, index) for index in range(len(stop.types))]
            for name in filter(self._is_wanted, stop.saved):  # a backward may have let go of them
                self._key(name, (edge := self._edge_of(name)) is None or edge[0].order < stop.order or edge[0] is stop)
            make = functools.partial(_custom_node, stop.number, stop.origin.broken)
        inputs = [
            edge and (self._key(self._given[edge], True) if edge in self._given else self._at(edge)) for edge in edges
        ]
        keys, types = [*map(self._at, results)], [head.types[index] for _, index in results]
        for slot in self._translation.attached.intersection(keys):
            self._key(slot, True)
        hidden = [key for key in keys if type(key) is not Slot or key in self._translation.stand_ins]
        device = self._translation.target.theirs
        self.types += types

        def act(found: Results) -> None:
            for key, each in zip(keys, types):
                if type(key) is not Slot:
                    found.tensors[key] = stand_in_of_type(found.ending.sizes[each], device)
                elif key in hidden:
                    _stand_in(key, found)
            sources = [key and found[key] for key in inputs]
            frozen = [each for each in sources if each is not None and not each.requires_grad]
            for each in frozen:  # these required grad at the op, and have been frozen since
                each.requires_grad_(True)
            make(found, sources, [found[key] for key in keys])
            for each in frozen:
                each.requires_grad_(False)

        self.actions.append(act)
        for edge, key in zip(results, keys):
            self._add_hooks(edge, key)

    def _at(self, edge: Edge) -> Any:
        """The key of a segment's result. It must not be the edge itself, which would keep the whole tape alive."""
        return self._visible.get(edge) or (edge[0].order, edge[1])

    def _form_of(self, edge: Edge) -> Form:
        """The form of the gradient along an edge. One that has its owner's strides becomes `.grad` without a copy."""
        name = self._given.get(edge) or self._visible.get(edge)
        if name is None:
            type = edge[0].types[edge[1]]
            return Form.dense(known(type.shape), THEIR_DTYPES[type.dtype])
        dtype, layout, _ = self._translation.described(self._translation.twins[name])
        return Form.dense(layout.shape, dtype, layout.order())


def _operands(step: Step) -> list[Name]:
    return members_of(arguments_of(step.key, name_in), (Slot, Input))


def _number_of(item: Any) -> Any:
    """What a tensor in a key has in common with the one at its place on a path of other sizes."""
    return item.number if type(item) is Slot else name_in(item)


def _detach(operand: Any, slot: Slot, results: Results) -> None:
    """A quicker `_view` for what nearly every step returns."""
    results.settle(slot, results[operand].detach())


def _view(step: Step, keys: Any, grad: bool, followed: bool, number: int, key: Any, results: Results) -> None:
    """Have PyTorch make a view, by repeating the function's call. That also makes the call's other views.

    Views that are not `followed` are made before their operands have a history. So they are kept apart from those that
    are, and so is one that becomes a slot's tensor.
    """
    made = results.tensors.get(call := (step, grad, followed, type(key), *keys.values()))
    if made is None:
        tensors = {_number_of(name): results[each] for name, each in keys.items()}
        args, kwargs = arguments_of(results.steps[step.depth - 1].key, lambda item: tensors[_number_of(item)])
        with torch.set_grad_enabled(grad):
            made = results.tensors[call] = tensors_in(step.func(*args, **kwargs))
        operands = tensors_in((args, kwargs))
        made[:] = [each.view_as(each) if is_among(each, operands) else each for each in made]
    if type(key) is Slot:
        results.settle(key, made[number])
    else:
        results.tensors[key] = made[number]


def _stand_in(slot: Slot, results: Results) -> None:
    actual = results.piece.step.slots_so_far()[slot.number]
    results.settle(slot, stand_in(actual.shape, slot.dtype, slot.device))


def _hook(number: int, key: Any, results: Results) -> None:
    results[key].register_hook(results.piece.stops[number])


def _compiled_node(number: int, results: Results, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
    segment, sources, watched = results.ending.segments[number]
    state = SegmentState(segment, [source(results) for source in sources], inputs)
    state.results, runs = tuple(outputs), results.piece.second_runs
    state.second_runs = {number: runs[number] for number in segment.checkpoints if number in runs}
    state.watched = {needed_for: Versions(map(results.__getitem__, names)) for needed_for, names in watched.items()}
    attach(state, inputs)


def _custom_node(number: int, broken: str | None, results: Results, inputs: list[Any], outputs: list[Any]) -> None:
    results.piece.stops[number].attach(inputs, outputs, broken)
