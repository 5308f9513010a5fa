"""What a jitted function remembers: a tree of the op sequences that its calls have taken, and their programs.

A *path* leads from the root through one node for each op, and one for each real array when an op first reads it. An
op's node holds all that a graph's node would, so a path is a graph: two calls that end at the same node have recorded
the same one, whatever Python did to get there. The tree refers to no tensor, module or closure.
"""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeAlias

from anfold._core.differentiation.stretches import Stretch
from anfold._core.differentiation.tape import Template
from anfold._core.ir.graph import Graph, GraphEmitter, Value
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.indexing import IndexRule
from anfold._core.runtime.arrays import ArrayMeta
from anfold._core.runtime.backend import Program
from anfold._core.runtime.device import CPU
from anfold._core.support.errors import Source

MOST_NODES = 500_000  # about 300 MB with their programs; a function that has more forgets them all and starts again
MOST_PROGRAMS = 2048  # room for a program or two for every length of a sequence
REASONS_KEPT = 32


Slot: TypeAlias = tuple[int, int | None]  # the number of a value, and that of the edge along which its gradient goes
IndexCheck: TypeAlias = tuple[int, IndexRule]  # the place of an input, and the rule that its elements must follow


class PathNode:
    """`key` is an input's meta, or else an op, its sizes and its operands' slots.

    Results are numbered from 0 along the path, and inputs from -1 down. `template` is None unless the op goes on the
    tape, and then `saved` has the number and meta of each value that its entry keeps.
    """

    __slots__ = (
        "backwards", "calls", "checks", "children", "count", "fits_operands", "key", "last_edge", "likely",
        "parent", "programs", "results", "saved", "source", "template",
    )  # fmt: skip

    def __init__(
        self,
        parent: PathNode | None,
        key: Any,
        operands: Sequence[ArrayMeta] = (),
        metas: Sequence[ArrayMeta] = (),
        template: Template | None = None,
        source: Source | None = None,
    ) -> None:
        self.parent, self.key, self.template, self.source = parent, key, template, source
        first: int = parent.count if parent else 0
        self.count: int = first + len(metas)  # of the results so far
        self.results: tuple[tuple[Slot, ArrayMeta], ...] = tuple(
            ((number, number if template and meta.type.dtype.is_floating_point else None), meta)
            for number, meta in enumerate(metas, first)
        )
        self.fits_operands = all(new.device is old.device for new, old in zip(metas, operands))  # can it work in place?
        self.last_edge, self.saved = None, []
        if template:
            self.last_edge = max(edge for (_, edge), _ in self.results if edge is not None)
            forward = [*zip(key[2:], operands), *self.results]
            self.saved = [(forward[place][0][0], forward[place][1]) for place in template.places]
        self.children: dict[Hashable, PathNode] = {}
        self.likely: PathNode | None = None  # the child that was taken last, which is quicker to compare than to find
        self.calls: tuple[Any, ...] = ()  # the calls of `replayable` functions that have started here
        self.backwards: dict[Hashable, Any] | None = None  # the backwards that have started here, by their arguments
        self.programs: dict[Hashable, Program] | None = None  # by what was still alive, where paths have ended here
        self.checks: tuple[IndexCheck, ...] = ()  # that the op makes of the path's inputs

    def copied_to(self, parent: PathNode) -> PathNode:
        node = copy.copy(self)
        node.parent, node.children, node.calls, node.backwards, node.programs = parent, {}, (), None, None
        node.likely = None
        return node

    def path(self, start: PathNode | None = None) -> list[PathNode]:
        """The nodes after `start`, or else after the root, up to this one."""
        nodes, node = [], self
        while node is not start and node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def __str__(self) -> str:
        if type(self.key) is ArrayMeta:
            strides = "" if self.key.layout.is_row_major() else f" with strides {list(self.key.layout.strides)}"
            return f"a tensor of {self.key.type}{strides}" + f" on {self.key.device}" * (self.key.device is not CPU)
        op, sizes, *_ = self.key
        return "backward" if type(op) is Stretch else op.name + f" with sizes {list(sizes)}" * bool(sizes)


class Paths:
    """Threads may share it: whichever of two equal nodes is added first is the one that both go on from."""

    def __init__(self) -> None:
        self.calls = 0  # that have been recorded
        self.reasons: collections.deque[str] = collections.deque(maxlen=REASONS_KEPT)  # why graphs were built again
        self._forget()

    def _forget(self) -> None:
        self._root = PathNode(None, None)
        self.stretches: dict[Hashable, Stretch] = {}
        self.printed: dict[Program, str] = {}  # the graph of each program, for `check=True`
        self.last_ends: Sequence[PathNode] = ()  # of the pieces of the last call
        self._skeletons: set[int] = set()
        self._nodes = self.programs = 0

    def root(self) -> PathNode:
        if self._nodes > MOST_NODES or self.programs > MOST_PROGRAMS:
            self._forget()
        return self._root

    def add(self, node: PathNode) -> PathNode:
        assert node.parent is not None
        op = None if type(node.key) is ArrayMeta else node.key[0]
        self._nodes += len(op.graph.nodes) if type(op) is Stretch else 1
        return node.parent.children.setdefault(node.key, node)

    def is_novel(self, end: PathNode) -> bool:
        """Whether this is the first time that we are asked about this order of ops, whatever its sizes."""
        keys = [node.key for node in end.path() if type(node.key) is not ArrayMeta]
        skeleton, known = hash(tuple([(type(key[0]), *key[2:]) for key in keys])), len(self._skeletons)
        self._skeletons.add(skeleton)
        return len(self._skeletons) > known

    def note_why(self, end: PathNode, place: int) -> None:
        """Say why the piece at this place in its call needs a new program. The first call of all needs no reason."""
        if ends := self.last_ends:
            reason = _difference(end.path(), ends[place].path() if place < len(ends) else [])
            self.reasons.append(f"in call {self.calls}, {reason}")


def _difference(path: Sequence[PathNode], earlier: Sequence[PathNode]) -> str:
    """Where a path first leaves an earlier one, in words."""
    pairs = enumerate(itertools.zip_longest(path, earlier))
    place, (node, other) = next(((place, pair) for place, pair in pairs if pair[0] is not pair[1]), (0, (None, None)))
    if node is None and other is None:
        return "other tensors were kept or written, or a setting of the compiler changed"
    if node is None:
        return f"the ops ended before {other}, which the last call went on to"
    if other is None:
        change = f"{node} came where the last call had nothing more to run"
    elif str(node) != str(other):
        change = f"{node} came in the place of {other}"
    elif (node.template is None) is not (other.template is None):
        change = f"{node} {'needs no' if node.template is None else 'needs a'} gradient now"
    else:
        change = f"{node} has other operands"
    line = next((each.source for each in path[place:] if each.source), None)  # an input has none of its own
    return change + (f", at {line}" if line else "")


def graph_of(end: PathNode, outputs: Iterable[int]) -> Graph:
    """The graph of the path to `end`, which gives the results of these numbers."""
    emit, results = GraphEmitter(), list[Value]()
    for node in end.path():
        if type(node.key) is ArrayMeta:
            emit.input(node.key.type)
            continue
        op, sizes, *slots = node.key
        metas = [meta for _, meta in node.results]
        operands = [results[number] if number >= 0 else emit.inputs[~number] for number, _ in slots]
        if type(op) is Stretch:
            results += _inlined(emit, op.graph, operands, metas)
        else:
            emit.source = node.source
            results += emit.add(op, operands, sizes, [meta.type for meta in metas])
    return emit.finish([results[number] for number in outputs])


def _inlined(emit: GraphEmitter, graph: Graph, operands: Sequence[Value], metas: Sequence[ArrayMeta]) -> list[Value]:
    """The passes get a stretch's nodes one by one. A result that no operand on the device reaches is moved there."""
    values = dict(zip(graph.inputs, operands))
    for node in graph.nodes:
        emit.source = node.source
        values.update(zip(node.outputs, emit.copy(node, [values[value] for value in node.inputs])))
    return [
        values[value]
        if meta.device is CPU
        else emit.add(Transfer(meta.device, CPU), [values[value]], (), [meta.type])[0]
        for value, meta in zip(graph.outputs, metas)
    ]
