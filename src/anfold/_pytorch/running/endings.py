"""How a piece ends: the program that computes what is still needed, and where its inputs and results lie."""

from __future__ import annotations

import array
import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.dtypes import float64
from anfold._core.ir.graph import Graph, Value
from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.runtime.backend import Program
from anfold._core.runtime.device import CPU
from anfold._core.runtime.memory import trim_heap
from anfold._pytorch import private
from anfold._pytorch.devices import target_for
from anfold._pytorch.memory import Form, meta_for, snapshot
from anfold._pytorch.pending.deferred import Deferred, Slot
from anfold._pytorch.pending.grads import Grads, set_grads
from anfold._pytorch.pending.lists import placed_form
from anfold._pytorch.pending.paths import Input, Step
from anfold._pytorch.pending.piece import Piece
from anfold._pytorch.running.handover import Handover, Results
from anfold._pytorch.running.history import SavedTensor
from anfold._pytorch.running.segments import Segment
from anfold._pytorch.translating.tracer import Call, CallSource, Resizing, TracedGraph
from anfold._pytorch.translating.translation import Name, Translation

_data_ptr = torch.Tensor.data_ptr


class Blueprint:
    """The graph and the actions that end a translation, given the slots that are still needed.

    The translation cannot go on afterwards. The graph takes PyTorch's tensors, then the extra inputs, then an empty
    tensor for each *root*, which is a result with memory of its own. It gives the new values of the inputs that are
    written, then the roots, and then the values that a later backward starts from.
    """

    def __init__(self, translation: Translation, wanted: Sequence[Slot]) -> None:
        self.target, self.foreign, self.slots = (
            translation.target,
            translation.foreign,
            {slot.number: slot for slot in translation.slots},
        )
        with translation.active(True):
            translation.call = Call()
            handover = Handover(translation, wanted)
            written = {
                name: translation.term(storage.value)
                for storage in dict.fromkeys(translation.writes)
                if type(name := translation.owners.get(storage)) is Input
            }
            roots = [translation.term(translation.twins[slot]._read()) for slot in handover.roots]
            handover.cut_tape()
        self.roots, self.actions, self.segments = handover.roots, handover.actions, handover.segments
        self.counted = [name.index for name in written if translation.twins[name]._storage in translation.counted]
        kept = [*dict.fromkeys(value for segment in self.segments for value in segment.kept)]
        lost = {translation.given[name] for name in written}  # backward can only have these if the program gives a copy
        copied = [x for each in self.segments for x in each.kept if x not in each.live and (x.node or x in lost)]
        self.computed = {value: number for number, value in enumerate(dict.fromkeys(copied))}
        nodes, outputs = translation.nodes_for([*written.values(), *roots, *self.computed])
        read = {value for node in nodes for value in node.inputs}.union(outputs, kept)
        self.inputs = [name for name, value in translation.given.items() if value in read or name in written]
        kinds, extras = [translation.kinds[x] for x in self.inputs], [x for x in handover.extras if x[0] in read]
        self.forms = [Form(tuple(kind.shape), kind.strides, kind.dtype) for kind in kinds]
        self.devices = [target_for(kind.device).ours for kind in kinds]
        given = [*[translation.given[name] for name in self.inputs], *[value for value, _ in extras]]
        blanks = [Value(translation.emit, value.type, None) for value in roots]
        self.traced = TracedGraph(Graph((*given, *blanks), nodes, outputs), extras)
        self.blank = frozenset(range(len(given), len(given) + len(roots)))
        numbers = {name: number for number, name in enumerate(self.inputs)}
        self.donated = {place: n for n, place in enumerate([*map(numbers.__getitem__, written), *sorted(self.blank)])}
        self._types = handover.types
        early = {step.depth for step in translation.step.since(None) if step.checks}
        sources: list[Any] = [node.source for node in nodes]
        late = {source.depth for source in sources if type(source) is CallSource} - early
        # This is the depth of the first call whose check can fail while the program runs. A GPU only reports later.
        self.first_check = math.inf if self.target.queues else min(late, default=math.inf)

    def traced_graphs(self) -> list[TracedGraph]:
        return [self.traced, *filter(None, [segment.usual_graph() for segment in self.segments])]

    def forms_and_types(self) -> list[Any]:
        return [*self.forms, *self._types, *[form for segment in self.segments for form in segment.forms]]

    def printed(self, sizes: Resizing) -> list[Any]:
        """A form in which blueprints can be compared. If it is equal for two, they do the same."""
        return [*[each.printed(sizes) for each in self.traced_graphs()], *[sizes[x] for x in self.forms_and_types()]]


class Ending:
    """The compiled program of a blueprint, which runs whenever a piece ends at one step with the same slots needed.

    The blueprint is that step's own, or else a stencil's. Then `sizes` fits it to the step, and `translated` gives the
    step's own for the rare backward that the stencil does not cover.
    """

    def __init__(
        self, blueprint: Blueprint, end: Step, sizes: Resizing, translated: Callable[[], Blueprint] | None = None
    ) -> None:
        self.target, self.foreign, self.sizes = blueprint.target, blueprint.foreign, sizes
        self._slots, self._actions, self._counted = blueprint.slots, blueprint.actions, blueprint.counted
        self._inputs, slots = [name.index for name in blueprint.inputs], end.slots_so_far()
        self._takes_all = self._inputs == [*range(end.inputs)]
        self._roots = {root: slots[root.number] for root in blueprint.roots}
        graph, self._extras = blueprint.traced.resized(sizes)
        forms = [sizes[form] for form in blueprint.forms]
        metas = [*map(meta_for, forms, blueprint.devices)]
        metas += [_vector(end.numbers) if extra is None else extra.meta for extra in self._extras]
        metas += [meta_for(slot.form, self.target.ours) for slot in self._roots.values()]
        self.elements = sum([math.prod(slot.shape) for slot in slots])
        self._first_check = blueprint.first_check
        self._gradients: list[Slot] = []  # the blueprint's slots for the new `.grad`s
        self._gradient_forms: tuple[Any, ...] = ()
        self._has_trimmed = False
        self.program: Program | None = None
        self.printed: list[Any] | None = None  # its blueprint, for `check=True`
        if blueprint.traced.graph.nodes or blueprint.traced.graph.outputs:
            self.program = compile_graph(graph, metas, blueprint.donated, True, blueprint.blank, self.target.lender)
        self.segments: list[tuple[Segment, list[Callable[[Results], Any]], dict[int, list[Any]]]] = []
        for number, segment in enumerate(blueprint.segments):
            if translated is not None:
                segment = segment.resized(sizes, lambda number=number: translated().segments[number])  # type: ignore[misc]
            self.segments.append((segment, *self._sources(blueprint, segment, forms, metas)))

    def _sources(
        self, blueprint: Blueprint, segment: Segment, forms: Sequence[Form], metas: Sequence[ArrayMeta]
    ) -> tuple[list[Callable[[Results], Any]], dict[int, list[Any]]]:
        """What gives each value that a segment keeps, and the tensors that only PyTorch would have saved."""
        sources: list[Callable[[Results], Any]] = []
        inputs = {value: number for number, value in enumerate(blueprint.traced.graph.inputs)}
        places: dict[Name, int] = {name: number for number, name in enumerate(blueprint.inputs)}
        for value in segment.kept:
            if (name := segment.live.get(value)) is not None:
                slot: Any = self._roots.get(name)  # type: ignore[arg-type]
                form = slot.form if slot else forms[places[name]]
                meta = meta_for(form, self.target.ours) if slot else metas[places[name]]
                needed_for, itself = segment.saved_by_pytorch.get(name, 0), name in segment.saved_itself
                sources.append(functools.partial(_live, name, needed_for, itself, form, meta))
                continue
            if self.program is not None and value in blueprint.computed:
                at, offset, meta = self.program.result_places[blueprint.computed[value]]
            else:
                at, offset, meta = inputs[value], 0, metas[inputs[value]]
            if at is None:
                sources.append(functools.partial(_result, blueprint.computed[value]))
            elif at >= len(forms):
                sources.append(functools.partial(_constant, at - len(forms), offset, meta))
            else:
                sources.append(functools.partial(_copied, blueprint.inputs[at].index, forms[at], offset, meta))
        held = {*segment.live.values()}
        watched: dict[int, list[Any]] = {}
        for name, needed_for in segment.saved_by_pytorch.items():
            if name not in held and (type(name) is Input or name in self._roots):
                watched.setdefault(needed_for, []).append(name)
        return sources, watched

    def run(self, piece: Piece, alive: dict[int, Deferred]) -> Results:
        """Compute the results. Nothing has changed if this raises."""
        results, device = Results(piece, self, alive), self.target.theirs
        spares = self._spares(piece.grads)
        for slot in itertools.filterfalse(spares.__contains__, self._roots.values()):
            spares[slot] = slot.form.empty(device)
        blanks = [*map(spares.__getitem__, self._roots.values())]
        results.extras = [extra or _array_of(piece.numbers[: piece.step.numbers]) for extra in self._extras]
        if self.program is not None:
            tensors = piece.inputs
            if piece.snapshots:
                tensors = [piece.snapshots.get(index, tensor) for index, tensor in enumerate(tensors)]
            addresses = [*map(_data_ptr, tensors if self._takes_all else map(tensors.__getitem__, self._inputs))]
            addresses += [each.address for each in results.extras]
            addresses += map(_data_ptr, blanks)
            packed = struct.pack(f"{len(addresses)}q", *addresses)  # `array` converts a list far more slowly
            results.arrays = self.program.run_at(array.array("q", packed), self.target.lender)
        if self._counted:
            private.increment_versions([*map(piece.inputs.__getitem__, self._counted)])
        results.tensors.update(zip(self._roots, blanks))
        for slot in [self._slots[number] for number in alive]:
            if slot in self._roots:
                results.settle(slot, results.tensors[slot])
        return results

    def _spares(self, grads: Grads) -> dict[Slot, torch.Tensor]:
        """Find the dropped gradients whose tensors can take the new ones.

        Fresh memory would cost a fault for each of its pages, and on a GPU a new address for the recorded graph.
        """
        if not grads.can_spare_all(self._first_check):
            return {}
        if not self._gradient_forms:
            self._gradient_forms = tuple([placed_form(slot.form, slot.device) for slot in grads.slots.values()])
        spares = grads.take_spares(self._gradient_forms)
        if not (spares or self._has_trimmed or self.target.queues):
            self._has_trimmed = True
            trim_heap()  # the new tensors may not fit the gaps that the old ones have left
        return spares

    def hand_back(self, results: Results) -> None:
        """Give the results their views and their history, and their owners the gradients."""
        for action in self._actions:
            action(results)
        if (grads := results.piece.grads).slots:
            self._gradients = self._gradients or [self._slots[slot.number] for slot in grads.slots.values()]
            set_grads(map(grads.owners.__getitem__, grads.slots), map(results.tensors.__getitem__, self._gradients))


def _array_of(numbers: array.array[float]) -> Array:
    return Array(CPU.backend.borrow(numbers, numbers.buffer_info()[0], 8 * len(numbers)), 0, _vector(len(numbers)))


@functools.lru_cache(maxsize=256)
def _vector(count: int) -> ArrayMeta:
    return meta_of(float64, Layout.dense((count,)))


def _result(number: int, results: Results) -> Array:
    return results.arrays[number]


def _constant(number: int, offset: int, meta: ArrayMeta, results: Results) -> Array:
    extra = results.extras[number]
    return Array(extra.buffer, extra.offset + offset, meta)


def _live(name: Name, needed_for: int, itself: bool, form: Form, meta: ArrayMeta, results: Results) -> SavedTensor:
    """Hold a tensor of the user's for backward. If PyTorch would save it `itself`, backward sees a later `.data`."""
    tensor = results[name] if itself else results[name].detach()
    return SavedTensor(tensor, private.version(tensor), needed_for, form, 0, meta)


def _copied(index: int, form: Form, offset: int, meta: ArrayMeta, results: Results) -> SavedTensor:
    """Hold a copy of an input for backward. PyTorch would not have saved it, so the user may write to it."""
    piece = results.piece
    copy = piece.snapshots[index] if index in piece.snapshots else snapshot(piece.inputs[index])
    return SavedTensor(copy, private.version(copy), 0, form, offset, meta)
