"""The tape: running an op and recording how to differentiate it, and the eager emitter built on that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

from numpy.typing import NDArray

from anfold._core.compiler.eager import copy_as, run
from anfold._core.differentiation.backward_cache import BackwardGraph, Key, backward_graph_for
from anfold._core.differentiation.mode import Payload, device_of, mode, value_of
from anfold._core.ir.emitter import Emitter, Side, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import emit_cond_node, inline
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import Types
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.arithmetic import present
from anfold._core.runtime.arrays import Array, meta_of, on_host
from anfold._core.runtime.device import Device, common_device
from anfold._core.support.errors import MixedDevicesError, Source, error, user_line
from anfold._core.support.settings import settings

Edge: TypeAlias = "tuple[TapeNode, int]"  # where a value's gradient goes: the node that made it, and which result it is
Hook: TypeAlias = "Callable[[Tracked], Tracked]"
Owner: TypeAlias = Callable[[], Any]  # a weak reference to a tensor

now = itertools.count().__next__  # the tape's clock


class TapeNode:
    """Turns the gradients of its results, of `types`, into those of its operands, which go on along `edges`."""

    __slots__ = ("__weakref__", "edges", "hooks", "order", "retained", "source", "types")

    def __init__(self, edges: Sequence[Edge | None], types: Types) -> None:
        self.edges = edges
        self.types = types
        self.order = now()  # later than that of every node that it leads to
        self.hooks: tuple[tuple[int, Hook], ...] = ()  # each may replace the gradient of the result beside it
        self.retained: tuple[tuple[int, Owner], ...] = ()  # results whose gradient goes into a tensor's `.grad`
        self.source: Source | None = None  # only known in a trace, or while anomalies are detected

    def name(self) -> str:
        return type(self).__name__.lower()

    def __repr__(self) -> str:
        return f"<backward of {self.name()}>"

    def is_freed(self) -> bool:
        return False

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was kept for `backward`."""


class Leaf(TapeNode):
    """Where the gradient of a tensor that the user made ends."""

    __slots__ = ()

    def __init__(self, owner: Owner, types: Types) -> None:
        super().__init__((), types)
        self.retained = ((0, owner),)

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        return ()


class Entry(TapeNode):
    """One application of an op. `saved` has the operands and results that its backward reads, by their place."""

    __slots__ = ("cached", "key", "saved")
    key: Key
    cached: BackwardGraph | None  # None if the rule is to run on the eager emitter
    saved: dict[int, Payload] | None

    def __init__(
        self, op: Op, sizes: Shape, values: Sequence[Payload], results: Sequence[Payload], edges: Sequence[Edge | None]
    ) -> None:
        outputs = tuple([result.type for result in results])
        TapeNode.__init__(self, edges, outputs)
        wants = tuple([edge is not None for edge in edges])
        flows = tuple([type.dtype.is_floating_point for type in outputs])
        self.key = key = (op, sizes, tuple([value.type for value in values]), outputs, wants, flows)
        try:
            self.cached = cached = backward_graph_for(key) if settings.backward_cache else None
        except NotImplementedError:  # an op without a derivative is only an error once a gradient reaches it
            self.cached = cached = None
        forward = (*values, *results)
        self.saved = {place: frozen(forward[place]) for place in (cached.saved if cached else range(len(forward)))}

    def name(self) -> str:
        return self.key[0].name

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def is_freed(self) -> bool:
        return self.saved is None

    def _backward_graph(self, wants: tuple[bool, ...], flows: tuple[bool, ...]) -> BackwardGraph | None:
        if self.cached is None or (wants, flows) == self.key[4:]:
            return self.cached
        return backward_graph_for((*self.key[:4], wants, flows))

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        saved = self.saved
        if saved is None:
            raise freed_error(self.name())
        cached = self._backward_graph(wants, tuple([dout is not None for dout in douts]))
        if cached is None:
            return self._run_rule(saved, douts, wants)
        incoming: list[Any] = [douts[place] for place in cached.douts]
        results: Sequence[Term]
        if mode.grad or mode.trace is not None:
            results = inline(cached.graph, eager, [self._recall(saved, place) for place in cached.saved] + incoming)
        else:
            arrays: list[Any] = [saved[place] for place in cached.saved] + [dout.value for dout in incoming]
            results = [Tracked(array) for array in cached.run(arrays)]
        gradients: list[Any] = [None] * len(wants)
        for place, result in zip(cached.results, results):
            gradients[place] = result
        return gradients

    def _recall(self, saved: dict[int, Payload], place: int) -> Tracked:
        count = len(self.edges)
        return Tracked(saved[place], self.edges[place] if place < count else edge_of(self, place - count))

    def _run_rule(
        self, saved: dict[int, Payload], douts: Sequence[Tracked | None], wants: tuple[bool, ...]
    ) -> Sequence[Tracked | None]:
        count = len(self.edges)
        terms = [self._recall(saved, place) for place in range(count + len(self.types))]
        incoming = [dout or Zero(eager, type) for dout, type in zip(douts, self.types)]
        use = Use(eager, terms[:count], self.key[1], terms[count:], incoming, wants)
        return cast("list[Tracked | None]", [present(gradient) for gradient in self.key[0].backward(use)])


def freed_error(op: str) -> RuntimeError:
    return error(
        RuntimeError,
        "backward",
        f"trying to go backward through the graph a second time, but what `{op}` saved was freed by the first. "
        "Pass retain_graph=True to the first call",
    )


def frozen(value: Payload) -> Payload:
    """`value`, or a copy if another library can write to it."""
    if type(value) is Array and value.buffer.pins:
        layout = value.meta.layout
        return copy_as(value, meta_of(value.type.dtype, Layout.dense(layout.shape, layout.order()), value.meta.device))
    return value


def edge_of(node: TapeNode | None, index: int) -> Edge | None:
    """The history of a node's result. Only floats have one."""
    return (node, index) if node is not None and node.types[index].dtype.is_floating_point else None


def apply(
    op: Op, values: Sequence[Payload], sizes: Shape = (), edges: Sequence[Edge | None] | None = None
) -> tuple[Sequence[Payload], Entry | None]:
    """Run or trace an op, and record it on the tape if gradients are on and an operand has a history in `edges`."""
    if edges is not None and not (any(edges) and mode.grad and op.differentiable):
        edges = None
    trace = mode.trace
    if trace is not None:
        return trace.apply(op, values, sizes, edges)
    results = run(op, values, sizes)  # type: ignore[arg-type]
    return results, None if edges is None else entry_for(op, sizes, values, results, edges)


def entry_for(
    op: Op, sizes: Shape, values: Sequence[Payload], results: Sequence[Payload], edges: Sequence[Edge | None]
) -> Entry | None:
    """The tape's record of an op, if any of its results can have a gradient."""
    for result in results:
        if result.type.dtype.is_floating_point:
            entry = Entry(op, sizes, values, results, edges)
            if mode.detect_anomaly:
                entry.source = user_line()
            return entry
    return None


class Tracked(Term):
    """A term of the eager emitter: a value with its gradient history."""

    __slots__ = ("edge", "value")

    def __init__(self, value: Payload, edge: Edge | None = None) -> None:
        self.emit = eager
        self.type = value.type
        self.value = value
        self.edge = edge

    def placed(self, device: Device) -> Tracked:
        source = device_of(self.value)
        return self if source is device else eager.emit(Transfer(device, source), [self])[0]


class EagerEmitter(Emitter):
    """Applies each op at once, as the user's own code would: on the tape, and in the trace if there is one."""

    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Tracked]:
        tracked = cast("Sequence[Tracked]", inputs)
        try:
            results, entry = apply(op, [term.value for term in tracked], sizes, [term.edge for term in tracked])
        except MixedDevicesError:  # what a rule makes from nothing, such as zeros, starts on the CPU
            device = common_device([device_of(term.value) for term in tracked])
            return self.emit(op, [term.placed(device) for term in tracked], sizes)
        return [Tracked(result, edge_of(entry, index)) for index, result in enumerate(results)]

    def read(self, term: Term) -> NDArray[Any]:
        return on_host(value_of(cast("Tracked", term.real()).value))

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        if mode.trace is not None:  # a read would cut the step in two
            return emit_cond_node(self, predicate, if_true, if_false, operands)
        return (if_true if self.read(predicate) else if_false)(self, *operands)


eager = EagerEmitter()
