"""Cuts the tape of a piece into the nodes that PyTorch's engine will see, and compiles the backward of each.

A *segment* ends in one entry of the tape, and holds all the entries whose results reach a tensor of the user's only
through that one. So each tensor has the ancestors that it would have had in PyTorch and no others, and what was saved
is freed by the same backward.
"""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, cast

from anfold._core.compiler.pipeline import compile_graph
from anfold._core.differentiation.tape import Edge, Leaf, TapeNode, Template, Tracked
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.runtime.backend import Program
from anfold._core.support.settings import settings
from anfold._pytorch.devices import Target
from anfold._pytorch.memory import Form, meta_for
from anfold._pytorch.pending.deferred import Slot
from anfold._pytorch.pending.paths import Input
from anfold._pytorch.refusals import RefusedError
from anfold._pytorch.translating.tracer import Call, CallEntry, Resizing, TracedGraph, Tracer
from anfold._pytorch.translating.translation import Name, Translation
from anfold._pytorch.translating.walking import Walk, repeat, to_repeat


def partition(
    visible: Collection[Edge], given: Collection[Edge], cuts: Collection[Edge]
) -> list[tuple[list[TapeNode], list[Edge]]]:
    """The segments behind the `visible` edges, oldest first: the nodes of each, oldest first, and its results.

    No segment goes past an edge that is `given` or is a leaf's, and none holds one of `cuts` inside. A node that is no
    entry is a segment by itself.
    """
    stack, seen = [node for node, _ in visible], dict[TapeNode, None]()
    while stack:
        if (node := stack.pop()) not in seen:
            seen[node] = None
            stack += [edge[0] for edge in node.edges if edge and edge not in given and type(edge[0]) is not Leaf]
    shown = {node for node, _ in (*visible, *cuts)}
    users: dict[TapeNode, set[TapeNode]] = {node: set() for node in seen}
    used: dict[TapeNode, set[Edge]] = {node: set() for node in seen}
    segments: dict[TapeNode, list[TapeNode]] = {}
    for edge in visible:
        used[edge[0]].add(edge)
    for node in sorted(seen, key=lambda node: -node.order):
        head, *others = users[node] or [node]
        is_inner = not others and node not in shown and type(node) is CallEntry and type(head) is CallEntry
        # A backward with chosen inputs may stop before a call that would raise.
        if not is_inner or (node.origin.broken and not head.origin.broken):  # type: ignore[attr-defined]
            head = node
        segments.setdefault(head, []).append(node)
        for edge in filter(None, node.edges):
            if edge[0] in seen and edge not in given:
                users[edge[0]].add(head)
                used[edge[0]].add(edge)
    return [(nodes[::-1], sorted(used[head], key=lambda edge: edge[1])) for head, nodes in reversed(segments.items())]


def _inputs_behind(entries: Sequence[CallEntry], inputs: Sequence[Edge]) -> dict[Call, int]:
    """For each call, the inputs of the segment that its gradients flow to, with a bit for each."""
    bits, calls = {edge: 1 << number for number, edge in enumerate(inputs)}, collections.defaultdict[Call, int](int)
    behind: dict[TapeNode, int] = collections.defaultdict(int)
    for entry in entries:
        for edge in filter(None, entry.edges):
            behind[entry] |= bits.get(edge) or behind[edge[0]]
        calls[entry.origin] |= behind[entry]
    return calls


class _Saved(NamedTuple):
    """An entry of the tape, with the graph's values in the place of the arrays that it has saved."""

    template: Template
    values: Sequence[Value]
    edges: Sequence[tuple[int, int] | None]  # each counts the segment's inputs and then its entries
    origin: Call
    repeated: Sequence[Node]  # what gives its values again from those that are kept


class _Last(CallEntry):
    """A segment's last entry. What a higher derivative sends to the results that it has saved ends at these `leaves`.

    PyTorch's engine takes it from there to the segment's node, and so the hooks on those results see it.
    """

    leaves: dict[int, Leaf]

    def edge_at(self, place: int) -> Edge | None:
        leaf = self.leaves.get(place - len(self.edges))
        return super().edge_at(place) if leaf is None else (leaf, 0)


class Segment:
    """The backward of a part of the tape. What differs from call to call is in a `SegmentState`."""

    def __init__(
        self,
        translation: Translation,
        entries: Sequence[Any],
        results: Sequence[Edge],
        given: Collection[Edge],
        roots: Collection[Slot],
    ) -> None:
        inside = set(entries)
        edges = [edge for entry in entries for edge in entry.edges if edge and (edge in given or edge[0] not in inside)]
        self.inputs: list[Any] = [*dict.fromkeys(edges)]
        self.target: Target = translation.target
        self.broken = next((entry.origin.broken for entry in entries if entry.origin.broken), None)
        # A backward with chosen inputs only runs the calls that lead to one of them. So each call that saves something
        # is known by the inputs behind it, with a bit for each, and so is each tensor that these calls save.
        behind = _inputs_behind(entries, self.inputs)
        self.saving = frozenset(inputs for call, inputs in behind.items() if call.is_freed_by_backward)
        self.checkpoints: dict[int, set[int]] = {}  # the same for each checkpoint, by its number
        for call, inputs in behind.items():
            if call.saves and call.checkpoint is not None:
                self.checkpoints.setdefault(call.checkpoint, set()).add(inputs)
        # PyTorch runs a node whenever a gradient reaches it, and so the checkpoint of its last call always runs again.
        self.last_checkpoint = entries[-1].origin.checkpoint if entries[-1].origin.saves else None
        # Whether our backward needs values even for a call that saves nothing in PyTorch.
        self.needs_more = any(entry.saved and not entry.origin.is_freed_by_backward for entry in entries)
        self.saved_by_pytorch: dict[Any, int] = collections.defaultdict(int)
        for call, inputs in behind.items():
            for storage in call.saved:
                self.saved_by_pytorch[translation.owners.get(storage)] |= inputs
        # The tensors that are saved as they are, and not as an alias. A result is left out, as it holds the node.
        self.saved_itself = {
            name
            for storage in {each for call in behind for each in call.saved_itself}
            if (name := translation.owners.get(storage)) and translation.twins[name]._edge not in results
        }
        self.kept: list[Value] = []  # the forward values that its backward starts from
        self.live: dict[Value, Name] = {}  # the kept values that lie in the user's tensors, as in PyTorch
        self.forms: Sequence[Form] = ()  # the forms of the gradients of its inputs
        self.saved_results: Sequence[int] = ()  # the places of its results that PyTorch's last node would save
        self._types = [node.types[index] for node, index in self.inputs]
        self._results = [index for _, index in results]
        self._result_types = [node.types[index] for node, index in results]
        self._entries: list[_Saved] = []
        self._traced: dict[tuple[bool, ...], tuple[TracedGraph, list[int]]] = {}  # by the results that gradients reach
        self._sizes, self._translated = Resizing(), cast("Callable[[], Segment] | None", None)
        self._programs: dict[Hashable, tuple[Program, list[int], list[Array]] | None] = {}
        if not self.broken:
            holders = {  # the user's tensors that PyTorch's backward would read, by the values that they hold
                value: name
                for reads in {id(call.reads): call.reads for call in behind}.values()
                for value, storage in reads.items()
                if type(name := translation.owners.get(storage)) is Input or name in roots
            }
            self._note(translation, entries, holders)
            self._choose_live(entries, behind, holders)
        if not self.broken and (saved := entries[-1].origin.saved):
            saved_edges = {twin._edge for twin in translation.twins.values() if twin._storage in saved}
            self.saved_results = [place for place, edge in enumerate(results) if edge in saved_edges]

    def _note(self, translation: Translation, entries: Sequence[Any], holders: Collection[Value]) -> None:
        """Work out which values backward keeps. Views, constants and a checkpoint's values are made again instead."""
        inputs = {edge: (number, 0) for number, edge in enumerate(self.inputs)}
        numbers = {entry: number for number, entry in enumerate(entries, len(inputs))}
        checkpoints, kept = translation.checkpoint_of, dict[Value, None]()
        made: dict[int | None, set[Value]] = {}
        for entry in reversed(entries):
            values, checkpoint = [*map(translation.term, entry.saved)], entry.origin.checkpoint

            def repeats(node: Node, checkpoint: int | None = checkpoint) -> bool:
                is_view = isinstance(node.op, Movement) or node in translation.view_nodes
                is_free = (is_view or not node.inputs) and node.outputs[0] not in holders
                return not node.op.has_effect and (is_free or checkpoints.get(node, -1) == checkpoint)

            done = made.setdefault(checkpoint, set())
            nodes = to_repeat(values, repeats, done)
            done.update(value for node in nodes for value in node.outputs)
            needed = [*values, *[value for node in nodes for value in node.inputs]]
            kept.update(dict.fromkeys(value for value in needed if value not in done))
            edges = [edge and (inputs.get(edge) or (numbers[edge[0]], edge[1])) for edge in entry.edges]
            origin = Call(entry.origin.source, checkpoint)
            self._entries.append(_Saved(entry.template, values, edges, origin, nodes))
        self._entries.reverse()
        self.kept = [*kept]

    def _choose_live(self, entries: Sequence[Any], behind: dict[Call, int], holders: dict[Value, Any]) -> None:
        """Work out which kept values backward reads from the user's own tensors.

        Only those that PyTorch would have saved qualify, since the user may write to any other.
        """
        needed_for = collections.defaultdict[tuple[int | None, Value], int](int)  # in each checkpoint, and outside
        for entry, each in zip(entries, self._entries):
            for value in each.values:
                needed_for[entry.origin.checkpoint, value] |= behind[entry.origin]
        for each in self._entries:
            for node in reversed(each.repeated):
                for value, output in itertools.product(node.inputs, node.outputs):
                    needed_for[each.origin.checkpoint, value] |= needed_for[each.origin.checkpoint, output]
        self.live = {value: holders[value] for value in self.kept if value in holders}
        closed_over = {call.checkpoint: call.reads for call in behind}
        for (checkpoint, value), inputs in needed_for.items():
            is_unchecked = value in self.live and inputs & ~self.saved_by_pytorch.get(self.live[value], 0)
            if is_unchecked and (checkpoint is None or value not in closed_over[checkpoint]):
                del self.live[value]

    def _tape(self, kept: Sequence[Array]) -> tuple[list[Leaf], list[Edge], Callable[..., Sequence[Array]]]:
        """The segment as a tape: its inputs, its results, and the function that gives what an entry has saved."""
        leaves = [Leaf(lambda: None, (type,)) for type in self._types]
        nodes: list[TapeNode] = [*leaves]
        for each in self._entries:
            edges = [edge and (nodes[edge[0]], edge[1]) for edge in each.edges]
            nodes.append(entry := (_Last if each is self._entries[-1] else CallEntry)(each.template, (), edges, None))
            entry.origin = each.origin
        given, waiting = dict(zip(self.kept, kept)), [*zip(nodes[len(leaves) :], self._entries)]
        made: dict[int | None, dict[Value, Array]] = {}

        def saved(entry: TapeNode, _: object = None) -> Sequence[Array]:
            """Give what an entry has saved. Ask for the newest first, since an older one may use what it has made."""
            while True:
                node, each = waiting.pop()
                arrays = made.setdefault(each.origin.checkpoint, {})
                repeat(each.repeated, arrays, given.__getitem__)
                if node is entry:
                    return [arrays.get(value) or given[value] for value in each.values]

        return leaves, [(nodes[-1], index) for index in self._results], saved

    def compiled(
        self, kept: Sequence[ArrayMeta], douts: Sequence[ArrayMeta | None]
    ) -> tuple[Program, list[int], list[Array]] | None:
        """The backward's program, the inputs whose gradients it gives, and its constants. None if a rule needs values.

        It takes the kept values, the gradients that arrive, the constants, and empty tensors for its results.
        """
        key = (settings.snapshot(), self.target.switches(), *douts)
        if key not in self._programs:
            try:
                self._programs[key] = self._compile(kept, douts)
            except RefusedError:
                self._programs[key] = None
        return self._programs[key]

    def _compile(
        self, kept: Sequence[ArrayMeta], douts: Sequence[ArrayMeta | None]
    ) -> tuple[Program, list[int], list[Array]]:
        flows = tuple([meta is not None for meta in douts])
        if flows not in self._traced and self._translated is not None:
            return self._translated()._compile(kept, douts)
        traced, reached = self._traced.get(flows) or self._trace(flows)
        graph, extras = cast("tuple[Graph, list[Array]]", traced.resized(self._sizes))
        metas = [*kept, *filter(None, douts), *[extra.meta for extra in extras]]
        donated = {len(metas) + number: number for number in range(len(reached))}
        metas += [meta_for(self.forms[n], self.target.ours) for n in reached]
        return compile_graph(graph, metas, donated, True, frozenset(donated), self.target.lender), reached, extras

    def _trace(self, flows: Sequence[bool]) -> tuple[TracedGraph, list[int]]:
        """Trace the backward for gradients that reach these results. Also gives the inputs that it reaches."""
        tracer = Tracer(self.target.ours)
        kept = [tracer.placeholder(value.type) for value in self.kept]
        douts = [tracer.placeholder(type) for type in itertools.compress(self._result_types, flows)]
        with tracer.active():
            leaves, results, saved = self._tape(kept)
            walk, found = Walk(tracer, saved), dict[TapeNode, Any]()
            for edge, gradient in zip(itertools.compress(results, flows), douts):
                walk.send(edge, Tracked(gradient))
            for node, gradients in walk:
                if type(node) is Leaf:
                    found[node] = gradients[0]
                else:
                    walk.pass_through(cast("CallEntry", node), gradients)
        reached = [number for number, leaf in enumerate(leaves) if leaf in found]
        values = [tracer.term(found[leaves[number]].value) for number in reached]
        extras = tracer.seal(())
        inputs = [*map(tracer.term, kept + douts), *[value for value, _ in extras]]
        blanks = [Value(tracer.emit, value.type, None) for value in values]
        return TracedGraph(Graph((*inputs, *blanks), *tracer.nodes_for(values)), extras), reached

    def usual_graph(self) -> TracedGraph | None:
        """The graph of a backward whose gradients reach all the results."""
        flows = (True,) * len(self._results)
        if flows not in self._traced and not self.broken:
            self._traced[flows] = self._trace(flows)
        return None if self.broken else self._traced[flows][0]

    def resized(self, sizes: Resizing, translated: Callable[[], Segment]) -> Segment:
        """A stencil's segment for other sizes. The stencil has only the usual backward, `translated` the rest."""
        segment = copy.copy(self)
        segment.forms, segment._programs = [sizes[form] for form in self.forms], {}
        segment._sizes, segment._translated = sizes, translated
        return segment

    def as_tape(self, kept: Sequence[Array]) -> tuple[list[Leaf], list[Edge]]:
        """A tape of our own on real values, for the derivatives that no program is built for.

        Its leaves are those of the segment's inputs, and then those of its `saved_results`.
        """
        if self._translated is not None:
            return self._translated().as_tape(kept)
        ends = {self._results[n]: Leaf(lambda: None, (self._result_types[n],)) for n in self.saved_results}
        leaves, results, saved = self._tape(kept)
        cast("_Last", results[0][0]).leaves = ends
        entries = {edge[0] for edge in results}
        while entries:
            entry: Any = max(entries, key=lambda node: node.order)
            entry.saved = saved(entry)
            entries = entries.union(edge[0] for edge in entry.edges if edge and type(edge[0]) is not Leaf) - {entry}
        return [*leaves, *ends.values()], results
