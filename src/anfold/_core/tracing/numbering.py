"""The objects behind a path's numbers, in one call.

Most results are only ever passed to the next op, and for that their *slot* is enough: the number of their value and
that of their edge. So a tensor starts out as just a slot. Its storage, its pending value and the tape's entries are
made from the path when something first asks for them, which in a plain training step is hardly ever.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from anfold._core.differentiation.mode import Pending
from anfold._core.differentiation.tape import Edge, Entry, JittedCall, Leaf
from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Step, Storage
from anfold._core.tracing.paths import PathNode, Slot


class Numbering:
    """A result's edge has the number of its value. Inputs, and edges from outside, are each numbered from -1 down."""

    def __init__(self, root: PathNode, call: JittedCall, lock: threading.RLock) -> None:
        self.node = root  # where the path has got to
        self.identity = object()  # to be recognised by, without being kept alive
        self.inputs: list[Array] = []
        self.outer_edges: list[Edge] = []
        self.numbers: dict[Array | Edge, int] = {}  # of the inputs, and of the edges that exist
        self.values: dict[int, Pending] = {}
        self.edges: dict[int, Edge] = {}
        self.entries: dict[PathNode, Entry] = {}
        self.spent: Mapping[int, PathNode] = {}  # by edge, the ops that no backward can go through again
        self.backwards: Hashable = None  # the arguments of the backwards so far, which the path does not tell
        self.tensors: list[weakref.ref[Tensor]] = []  # that began as slots
        self.views: list[weakref.ref[Tensor]] = []  # those of them that are views, and still only slots
        self._taped, self._call, self._lock = root, call, lock

    def tensor(self, slot: Slot, meta: ArrayMeta, layout: Layout | None = None) -> Tensor:
        tensor = object.__new__(Tensor)
        tensor._type = meta.type
        tensor._meta = meta
        tensor._slot = slot
        tensor._layout = layout
        tensor._piece = self
        self.tensors.append(weakref.ref(tensor))
        return tensor

    def add_constants(self, constants: Sequence[Array]) -> None:
        """As the next inputs, whose nodes the caller has passed already."""
        for shared in constants:
            self.inputs.append(value := Array(shared.buffer, 0, shared.meta))
            self.numbers[value] = -len(self.inputs)

    def value(self, number: int, meta: ArrayMeta) -> Array:
        if number < 0:
            return self.inputs[~number]
        value = self.values.get(number)
        if value is None:
            value = self.values[number] = object.__new__(Pending)
            value.buffer, value.offset, value.meta, value.type = self, number, meta, meta.type
        return value

    def edge(self, number: int) -> Edge:
        if number not in self.edges:
            if number in self.spent:  # all that matters of its entry is that it is freed, and may have led anywhere
                self._enter(self.spent[number], None, list(self.outer_edges))
            else:
                self.extend_tape()
        return self.edges[number]

    def number_of(self, edge: Edge) -> int:
        number = self.numbers.get(edge)
        if number is None:
            self.outer_edges.append(edge)
            number = self.numbers[edge] = -len(self.outer_edges)
            self.edges[number] = edge
        return number

    def extend_tape(self) -> None:
        """Make the entries of all ops so far."""
        nodes, node = [], self.node
        while node is not self._taped:
            if node.template is not None and node not in self.entries and node.last_edge not in self.spent:
                nodes.append(node)
            node = node.parent  # type: ignore[assignment]
        for node in reversed(nodes):
            edges = [None if edge is None else self.edge(edge) for _, edge in node.key[2:]]
            self._enter(node, [self.value(number, meta) for number, meta in node.saved], edges)
        self._taped = self.node

    def _enter(self, node: PathNode, saved: Sequence[Array] | None, edges: Sequence[Edge | None]) -> None:
        assert node.template is not None
        entry = Entry(node.template, saved, edges, self._call)
        for index, ((_, number), _) in enumerate(node.results):
            if number is not None:
                edge = self.edges[number] = (entry, index)
                self.numbers[edge] = number
        self.entries[node] = entry

    def add_views(
        self, views: Sequence[Tensor], base: Tensor, steps: Sequence[Step], layouts: Sequence[Layout]
    ) -> bool:
        """Make new slots views of `base`, unless another thread has filled that in meanwhile."""
        with self._lock:
            if base._piece is None:
                return False
            for view, step, layout in zip(views, steps, layouts):
                view._view, view._layout, view._base = step, layout, base
            self.views += self.tensors[-len(views) :]
            return True

    def fill_in(self, tensor: Tensor) -> None:
        """Give a tensor that is only a slot its storage and its edge. Any thread may ask.

        Its base, or a view of it, could then be changed behind the other's slot, so all views are filled in with it.
        """
        with self._lock:
            views: list[Any] = [view for reference in self.views if (view := reference()) is not None]
            for each in [tensor, *[view._base for view in views]] if views else [tensor]:
                if each._piece is not None and each._view is None:
                    self._fill_in_whole(each)
            for view in views:
                if view._piece is not None:
                    (number, edge), base = view._slot, view._base
                    self.value(number, view._meta)
                    view._edge, view._base_edge = None if edge is None else self.edge(edge), base._edge
                    view._storage, view._cached, view._piece = base._storage, (0, self.identity, number), None
            self.views = []

    def _fill_in_whole(self, tensor: Tensor) -> None:
        number, edge = tensor._slot
        tensor._edge = None if edge is None else self.edge(edge)
        tensor._storage, tensor._piece = Storage(self.value(number, tensor._meta)), None

    def close(self) -> None:
        """Fill in the tensors that are alive. Afterwards only they, and the tape behind them, hold any value."""
        for reference in self.tensors:
            tensor = reference()
            if tensor is not None and tensor._piece is not None:
                (self.fill_in if self.views else self._fill_in_whole)(tensor)
        self.tensors, self.outer_edges, self.numbers, self.edges, self.entries = [], [], {}, {}, {}

    # A backward that is remembered whole

    def has_plain_tape(self) -> bool:
        """Whether the path says all that there is to know about the tape, and so about any backward through it."""
        for node, _ in self.outer_edges:
            if type(node) is not Leaf or node.hooks:
                return False
        for made_by, entry in self.entries.items():
            if entry.hooks or entry.retained or (entry.saved is None and made_by.last_edge not in self.spent):
                return False
        return True

    def find_spent(self) -> Mapping[int, PathNode]:
        """After a backward has really walked the tape: the entries that it freed, and those that lead only to such."""
        spent = dict(self.spent)
        for node, entry in self.entries.items():
            onward = [edge for _, edge in node.key[2:] if edge is not None]
            if entry.saved is None or (not entry.saved and all(edge in spent for edge in onward)):
                spent.update({edge: node for (_, edge), _ in node.results if edge is not None})
        return spent

    def spend(self, backward: Hashable, spent: Mapping[int, PathNode]) -> None:
        self.backwards, self.spent = backward, spent
        for node, entry in self.entries.items():
            if node.last_edge in spent:
                entry.release()
