"""The objects behind a path's numbers, in one call.

Most results are only ever passed to the next op, and for that their *slot* is enough: the number of their value and
that of their edge. So a tensor starts out as just a slot. Its storage, its pending value and the tape's entries are
made from the path when something first asks for them, which in a plain training step is hardly ever.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from anfold._core.differentiation.mode import Pending
from anfold._core.differentiation.tape import Edge, Entry, JittedCall
from anfold._core.ir.layout import Layout
from anfold._core.runtime.arrays import Array, ArrayMeta
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage, ViewStep
from anfold._core.tracing.paths import PathNode, Slot

_is_not_none = functools.partial(operator.is_not, None)


def _alive(references: Sequence[weakref.ref[Tensor]]) -> list[Any]:
    """Nearly all have died, so the loop over them is left to C."""
    return [*filter(_is_not_none, map(operator.call, references))]


class Numbering:
    """A result's edge has the number of its value. Inputs, and edges from outside, are each numbered from -1 down."""

    def __init__(self, root: PathNode, call: JittedCall, lock: threading.RLock) -> None:
        self.node = root  # where the path has got to
        self.identity = object()  # lets a view tell that its value is from this piece, without keeping that alive
        self.inputs: list[Array] = []
        self.outer_edges: list[Edge] = []
        self.numbers: dict[Array | Edge, int] = {}  # of the inputs, and of the edges that exist
        self.values: dict[int, Pending] = {}
        self.edges: dict[int, Edge] = {}
        self.entries: dict[PathNode, Entry] = {}
        self.freed: Mapping[int, PathNode] = {}  # by edge, the ops whose saved values a backward has freed
        self.backwards: Hashable = None  # stands for the backwards so far, whose arguments are not on the path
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
        """Make a replayed call's Python numbers the next inputs. The caller has passed their nodes already."""
        for shared in constants:
            self.inputs.append(value := Array(shared.buffer, 0, shared.meta))
            self.numbers[value] = -len(self.inputs)

    def value(self, number: int, meta: ArrayMeta) -> Array:
        """The one object that stands for an input or a result."""
        if number < 0:
            return self.inputs[~number]
        value = self.values.get(number)
        if value is None:
            value = self.values[number] = object.__new__(Pending)
            value.buffer, value.offset, value.meta, value.type = self, number, meta, meta.type
        return value

    def edge(self, number: int) -> Edge:
        if number not in self.edges:
            if number in self.freed:  # a backward through its entry is an error, so the true edges do not matter
                self._enter(self.freed[number], None, list(self.outer_edges))
            else:
                self.extend_tape()
        return self.edges[number]

    def number_of(self, edge: Edge) -> int:
        """An edge that has no number yet comes from outside the piece, and gets the next."""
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
            if node.template is not None and node not in self.entries and node.last_edge not in self.freed:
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
        self, views: Sequence[Tensor], base: Tensor, steps: Sequence[ViewStep], layouts: Sequence[Layout]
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

        It can then be written to, and a view or a base that was still only a slot would miss that write. So all the
        piece's views are filled in with it.
        """
        with self._lock:
            views = _alive(self.views)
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
        for tensor in _alive(self.tensors):
            if tensor._piece is not None:
                (self.fill_in if self.views else self._fill_in_whole)(tensor)
        self.tensors, self.outer_edges, self.numbers, self.edges, self.entries = [], [], {}, {}, {}
