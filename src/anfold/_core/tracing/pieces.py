"""A *piece* is what a jitted call records between two reads. It runs as one program."""

from __future__ import annotations

import collections
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from anfold._core.differentiation.mode import Pending, untraced
from anfold._core.differentiation.tape import SPARE_BYTES, JittedCall, Tracked, compacted, eager
from anfold._core.ir.graph import Graph, Node, inline
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.graph.expand import expand
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, Holder
from anfold._core.runtime.backend import HeadStart, Program
from anfold._core.support.errors import error
from anfold._core.support.references import held_elsewhere, holds_alone_at
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.numbering import Numbering
from anfold._core.tracing.paths import PathNode, graph_of

if TYPE_CHECKING:
    from anfold._core.tracing.recording import Recording

_REMOVED: Any = None  # stands in the list of inputs for a moment, while their other holders are counted


class Ending(NamedTuple):
    """What chooses a program besides its path."""

    donated: tuple[tuple[int, int], ...]  # the place of each input that is overwritten, and its new value's number
    alive: tuple[int, ...]  # the numbers of the other results that something still holds

    @property
    def outputs(self) -> list[int]:
        return [number for _, number in self.donated] + list(self.alive)


class Piece(Numbering):
    """Stands in the place of a buffer in the pending values that it makes."""

    pins = nbytes = 0

    def __init__(self, recording: Recording, root: PathNode, call: JittedCall, lock: threading.RLock) -> None:
        super().__init__(root, call, lock)
        self.recording: Recording | None = recording  # None once it has been dropped
        self.open = True  # until its outputs are chosen; from then on no result may gain a holder
        self.written: dict[Storage, int] = {}  # each with the place among the inputs of the array that it had
        self.undo: list[Callable[[], object]] = []
        self._donated: list[Storage] = []
        self._passed: list[PathNode] = []  # where `run_ahead` was called
        self._expected: Program | None = None
        self._head: HeadStart | None = None  # on that program

    def run_ahead(self) -> None:
        """Let the workers begin the program that this path has last led to, as far as its inputs are known."""
        self._passed.append(node := self.node)
        if node.expected is not self._expected:
            self._expect(None)
            if (program := node.expected) is not None:
                self._expected, self._head = program, program.head_start()
        if self._head is not None:
            self._head.advance(self.inputs)

    def _expect(self, program: Program | None) -> None:
        """Give up a head start on any other program."""
        if program is not self._expected:
            if self._head is not None:
                background.wait()
            self._head = self._expected = None

    def ending(self) -> Ending:
        """Decide what the program must give, and make sure that nothing else can read the arrays that it overwrites."""
        inputs, donated, self.open = self.inputs, {}, False
        self.close()
        if background.unfinished:  # which holds its arrays
            background.wait()
        for storage, place in self.written.items():
            if (inputs[place].meta.dense or inputs[place].buffer.lent) and place not in donated:
                if not holds_alone_at(inputs, place) or inputs[place].buffer.pins:
                    self._take_from_others(place)
                donated[place] = storage.value.offset
                self._donated.append(storage)
        alive = itertools.filterfalse(set(donated.values()).__contains__, held_elsewhere(self.values))
        return Ending(tuple(donated.items()), tuple(sorted(alive)))

    def _take_from_others(self, place: int) -> None:
        """Slices of the array that are inputs too are copied first, since that is often enough and costs less."""
        holder, inputs = Holder(), self.inputs
        holder.value, inputs[place] = inputs[place], _REMOVED
        try:
            for at, other in enumerate(inputs):
                if (
                    other is not _REMOVED
                    and other.buffer is holder.value.buffer
                    and other.meta is not holder.value.meta
                ):
                    low, high = other.meta.byte_span()
                    backend = other.meta.device.backend
                    inputs[at] = Array(backend.allocate(high - low), -low, other.meta)
                    backend.copy(inputs[at].address + low, other.address + low, high - low)
            other = _REMOVED
            if not holder.is_sole_owner():
                holder.claim()
        finally:
            inputs[place] = holder.value

    def run(self, program: Program, ending: Ending, is_last: bool) -> None:
        """Turn the pending values that are alive into real ones. If the program fails, nothing has changed."""
        for node in self._passed:
            node.expected = program
        self._expect(program)
        head, self._head = self._head, None
        if head is not None:
            arrays = head.finish(self.inputs, is_last)
        else:
            arrays = program.start(self.inputs) if is_last else program(self.inputs)
        if len(self.written) > len(self._donated):  # a GPU holds back only the writes into donated memory
            program.confirm()
        results: dict[int, Any] = self.values
        for number, array in zip(ending.outputs, arrays):
            value = results[number]
            value.buffer, value.offset, value.meta = array.buffer, array.offset, array.meta
            value.__class__ = Array
        for storage, array in zip(self._donated, arrays):
            storage.value = array
        self.written, self.undo, self._donated, self.values, self.inputs = {}, [], [], {}, []
        if parts := [v for v in map(results.__getitem__, ending.alive) if v.buffer.nbytes > v.meta.nbytes]:
            _free_wholes(parts)

    def drop_writes(self) -> None:
        written, self.written, self._donated = self.written, {}, []
        for storage, place in written.items():
            storage.value = self.inputs[place]
            storage.version += 1
        while self.undo:
            self.undo.pop()()

    def drop(self) -> None:
        """Give up the program. A value that something still holds is computed if it is ever used."""
        self._expect(None)
        self.drop_writes()
        self.close()
        self.recording, self.values, self.open = None, {}, False

    def communicates(self) -> bool:
        return self.open and bool(self.node.count) and _communicates(graph_of(self.node, ()))

    def settle(self, value: Pending, reason: str) -> None:
        """Make a value of this piece real. Any thread may ask."""
        if (recording := self.recording) is not None:
            recording.run(reason, self)
        if type(value) is Pending:
            self._compute(value)

    def _compute(self, value: Any) -> None:
        """Op by op, and only what it needs, so that a check that failed raises again only for what depends on it."""
        graph = graph_of(self.node, [value.offset])
        graph = Graph(graph.inputs, _ancestors(graph), graph.outputs)
        if _communicates(graph):
            message = "this tensor was to come from a collective in a call that failed, so it has no value"
            raise error(RuntimeError, "jit", message)
        with untraced():
            (result,) = inline(graph, eager, [Tracked(array) for array in self.inputs])
        array = result.placed(value.meta.device).value  # type: ignore[attr-defined]
        value.buffer, value.offset, value.meta, value.__class__ = array.buffer, array.offset, array.meta, Array


def _free_wholes(parts: Sequence[Array]) -> None:
    """Copy results that would keep a much larger buffer alive. Those that fill most of one together stay in it."""
    used: collections.Counter[object] = collections.Counter()
    for part in parts:
        used[part.buffer] += part.meta.nbytes
    for part in parts:
        if part.buffer.nbytes > 2 * used[part.buffer] + SPARE_BYTES:
            copy = compacted(part)
            part.buffer, part.offset, part.meta = copy.buffer, copy.offset, copy.meta


def _ancestors(graph: Graph) -> tuple[Node, ...]:
    needed = {value.node for value in graph.outputs}
    for node in reversed(graph.nodes):
        needed.update([value.node for value in node.inputs] if node in needed else ())
    return tuple([node for node in graph.nodes if node in needed])


def _communicates(graph: Graph) -> bool:
    return any(isinstance(node.op, Host) and node.op.communicates for node in expand(graph).nodes)
