"""Turns the ops that Anfold's own functions apply to their tensors into a graph."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from anfold._core.differentiation.mode import Pending, mode
from anfold._core.differentiation.tape import Edge, Entry, template_for
from anfold._core.ir.dtypes import DType
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import Graph, GraphEmitter, Node, Value, inferred, live_nodes
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ir.printer import format_graph
from anfold._core.ir.types import TensorType
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.movement import Slice
from anfold._core.ops.primitives.sources import Constant
from anfold._core.passes.rebinding import ResizedGraph
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of, on_host, share_numpy
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import Source
from anfold._core.support.sizes import exact_dict
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage
from anfold._core.tracing.positions import moving_starts
from anfold._pytorch.refusals import DRAWS, NEEDS_VALUES, RefusedError

_ELEMENT = Slice((0,), (0,))


# An input that no tensor gives, and its elements: an array, the bits of each, or None for the numbers of the call.
ExtraInput: TypeAlias = tuple[Value, Array | tuple[bytes, ...] | None]


class Resizing(dict[Any, Any]):
    """Maps each type, shape or other part of a stencil to what it is at new sizes. Any other key maps to itself."""

    def __missing__(self, part: Any) -> Any:
        return part


class TracedGraph(NamedTuple):
    """A graph, and those of its inputs that no tensor gives."""

    graph: Graph
    extras: Sequence[ExtraInput]

    def parts(self) -> list[Any]:
        """The parts that may depend on a size, and so are the keys of a `Resizing`."""
        parts: list[Any] = [elements for _, elements in self.extras if type(elements) is tuple]
        parts += [value.type for value in self.graph.inputs]
        for node in self.graph.nodes:
            parts += node.sizes, *[value.type for value in node.outputs], *[node.op] * (type(node.op) is Constant)
        return parts

    def resized(self, new: Resizing) -> tuple[Graph, list[Array | None]]:
        arrays = [
            share_numpy(np.frombuffer(b"".join(new[each]), value.dtype.numpy)) if type(each) is tuple else each
            for value, each in self.extras
        ]
        return ResizedGraph(self.graph, new) if new else self.graph, cast("list[Array | None]", arrays)

    def printed(self, new: Resizing) -> str:
        graph, arrays = self.resized(new)
        return f"{format_graph(graph)}\n{[each and on_host(each).tobytes() for each in arrays]}"


class CallSource(NamedTuple):
    """The source of a node that may fail: the user's line for the message, and the depth of the call that failed."""

    source: Source | None
    depth: int

    def __str__(self) -> str:
        return str(self.source)


class Call:
    """What PyTorch's own autograd would know of the call that made some entries of the tape."""

    __slots__ = (
        "broken", "checkpoint", "is_silent", "is_stale", "reads", "saved", "saved_itself", "saves", "saves_number",
        "source", "uncounted",
    )  # fmt: skip

    def __init__(self, source: CallSource | None = None, checkpoint: int | None = None) -> None:
        self.source = source
        self.checkpoint = checkpoint  # the number of the checkpoint that it is inside

        # What PyTorch would save for its backward.
        self.saves = False  # whether that is any tensor at all
        self.saves_number = False  # whether it is a Python number, which a checkpoint does not compute again
        self.saved: Sequence[Storage] = ()  # the operands and results among it
        self.saved_itself: Sequence[Storage] = ()  # those that are not saved as a view, so that a new `.data` shows
        self.reads: dict[Value, Storage] = {}  # the storages that backward would read, by their values at the call

        # How its own writes show in the versions of tensors.
        self.uncounted: Sequence[Storage] = ()  # storages whose version stays, as that of running statistics does
        self.is_silent = False  # whether all its writes are like those through `.data`

        # What has happened to it since.
        self.is_stale = False  # whether one of its `reads` has been written in a way that PyTorch does not object to
        self.broken: str | None = None  # the error that a backward through it would raise

    @property
    def is_freed_by_backward(self) -> bool:
        return self.saves or self.saves_number


class CallEntry(Entry):
    origin: Call


@functools.lru_cache(maxsize=4096)
def _meta(type: TensorType, device: Device) -> ArrayMeta:
    return meta_of(type.dtype, Layout.dense(known(type.shape)), device)


class Tracer:
    """A `Trace` that never runs anything. Every value that it gives is pending, and counts as being on its device."""

    # Its pending values have it as their buffer and as their piece, so it needs these attributes of the two.
    pins, open = 0, True

    def __init__(self, device: Device) -> None:
        self.device, self.emit = device, GraphEmitter()
        self.piece: Any = self
        self.identity = object()
        self.stretches: dict[Hashable, Any] = {}
        self.values: list[Pending] = []
        self.terms: list[Value] = []  # the graph's value for each of `values`
        self.call = Call()
        self.written: list[Storage] = []  # the storages that the present call has written
        # Each of these nodes has the number of a group. A group that nothing uses is dropped, even if it has effects.
        self.optional: dict[Node | None, int] = {}
        self._constants: dict[DType, list[tuple[bytes, Pending]]] = {}
        self._known_constants: dict[Hashable, Pending] = exact_dict()
        self._extras: list[tuple[Value, Array]] = []
        self._source: CallSource | None = None
        self._reached: dict[Hashable, bool] = exact_dict()

    @contextlib.contextmanager
    def active(self, grad: bool = False) -> Iterator[None]:
        before = mode.trace, mode.grad, mode.autocast, mode.random_state, mode.constant
        try:
            mode.trace, mode.grad, mode.autocast, mode.random_state = self, grad, None, _refuse_draw  # type: ignore[assignment]
            mode.constant = self._constant
            yield
        finally:
            mode.trace, mode.grad, mode.autocast, mode.random_state, mode.constant = before

    def pending(self, term: Value) -> Pending:
        value = object.__new__(Pending)
        value.buffer, value.offset = self, len(self.values)
        value.type, value.meta = term.type, _meta(term.type, self.device)
        self.values.append(value)
        self.terms.append(term)
        return value

    def placeholder(self, type: TensorType) -> Pending:
        """A value that no node gives: an input of the graph, or a number."""
        return self.pending(Value(self.emit, type, None))

    def term(self, value: Array) -> Value:
        """The graph's value for an array. One that our functions have made from Python's numbers becomes an input."""
        if value.buffer is self.piece:
            return self.terms[value.offset]
        if not value.type.shape:
            return self.terms[self._constant(on_host(value).tobytes(), value.type.dtype).offset]
        self._extras.append((Value(self.emit, value.type, None), value))
        return self._extras[-1][0]

    def _constant(self, bits: bytes, dtype: DType) -> Pending:
        value = self._known_constants.get((dtype, bits))
        if value is None:
            value = self._known_constants[dtype, bits] = self.placeholder(TensorType(dtype, ()))
            self._constants.setdefault(dtype, []).append((bits, value))
        return value

    def constants_among(self, terms: Collection[Value]) -> dict[Value, bytes]:
        """The terms that are the same on every call, each with its elements."""
        scalars = {self.terms[x.offset]: bits for found in self._constants.values() for bits, x in found}
        extras = {term: on_host(extra).tobytes() for term, extra in self._extras if term in terms}
        return {term: scalars[term] for term in terms if term in scalars} | extras

    def mark(self, source: CallSource | None) -> None:
        """Give the nodes to come the source of a call."""
        self._source, self.emit.source = source, source and source.source

    def add(self, op: Op, terms: Sequence[Value], sizes: Shape, types: Sequence[TensorType]) -> Sequence[Value]:
        results = self.emit.add(op, terms, sizes, types)
        if op.has_effect or op.may_fail:  # layers only share a kernel if their sources are equal, so no other has one
            self.emit.nodes[-1].source = self._source  # type: ignore[assignment]
        return results

    def inline(self, graph: Graph, inputs: Sequence[Array]) -> list[Pending]:
        terms = dict(zip(graph.inputs, map(self.term, inputs)))
        for node in graph.nodes:
            types = [value.type for value in node.outputs]
            terms.update(zip(node.outputs, self.add(node.op, [terms[x] for x in node.inputs], node.sizes, types)))
        return [self.pending(terms[value]) for value in graph.outputs]

    def seal(self, numbers: Sequence[Value]) -> list[ExtraInput]:
        """Take the constants from one vector for each dtype, and `numbers` from one more. No op may follow.

        Gives the inputs that the graph has beside the caller's.
        """
        first: list[Node] = []

        def vector_of(scalars: Sequence[Value]) -> Value:
            vector = Value(self.emit, TensorType(scalars[0].dtype, (len(scalars),)), None)
            for place, scalar in enumerate(scalars):
                scalar.node = node = Node(_ELEMENT, (vector,), (place, 1, 1), None)
                node.outputs = (scalar,)
                first.append(node)
            return vector

        extras: list[ExtraInput] = [*self._extras, *[(vector_of(numbers), None) for _ in numbers[:1]]]
        for found in self._constants.values():
            extras.append(
                (vector_of([self.terms[value.offset] for _, value in found]), tuple([bits for bits, _ in found]))
            )
        self.emit.nodes[:0] = first
        return extras

    def nodes_for(self, outputs: Sequence[Value]) -> tuple[tuple[Node, ...], tuple[Value, ...]]:
        """The nodes and the outputs of a graph that gives these values on the tracer's device."""
        if self.optional:
            self._drop_unused_groups(outputs)
        if self.device is not CPU:  # a value that is made from constants alone would count as the CPU's
            if not outputs:  # and so would the whole program, which may still draw
                outputs = [node.outputs[0] for node in self.emit.nodes if node.op.has_effect][:1]
            outputs = [self.emit.add(Transfer(self.device, CPU), [each], (), [each.type])[0] for each in outputs]
        return live_nodes(self.emit.nodes, outputs), tuple(outputs)

    def _drop_unused_groups(self, outputs: Sequence[Value]) -> None:
        group_of = self.optional.get
        used = {group_of(value.node) for value in outputs}
        for node in self.emit.nodes:
            used.update({group_of(value.node) for value in node.inputs} - {group_of(node)})
        self.emit.nodes[:] = [node for node in self.emit.nodes if node not in self.optional or group_of(node) in used]

    # What `Trace` asks for

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        terms = [*map(self.term, values)]
        types = inferred(op, terms, sizes)
        results = [*map(self.pending, terms if type(op) is Transfer else self.add(op, terms, sizes, types))]
        template = edges and template_for(op, sizes, tuple([term.type for term in terms]), types, edges, True)
        if not edges or not template:
            return results, None
        forward = (*values, *results)
        entry = CallEntry(template, [forward[place] for place in template.places], edges, None)
        entry.origin = self.call
        return results, entry

    def write(self, storage: Storage, value: Array) -> None:
        storage.value = value if value.buffer is self.piece else self.pending(self.term(value))
        self.written.append(storage)

    def moving(self, site: Hashable, starts: Shape) -> Sequence[bool]:
        return moving_starts(self._reached, site, starts)

    # These are short cuts by which `Recording` skips work that it has seen before. A tracer takes none of them.

    def defer(self, op: Op, operands: Sequence[Tensor], sizes: Shape) -> None:
        return None

    def overwrite(self, op: Op, operands: Sequence[Tensor], sizes: Shape) -> bool:
        return False

    def replay(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def extend_tape(self) -> None:
        pass

    # Nothing can run here, so a function that needs a value is refused.

    def run(self, reason: str) -> None:
        raise RefusedError(NEEDS_VALUES)

    def settle(self, value: Array, reason: str) -> None:
        self.run(reason)


def _refuse_draw() -> Array:
    raise RefusedError(DRAWS)
