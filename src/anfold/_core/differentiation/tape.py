"""The tape: running an op and recording how to differentiate it, and the eager emitter built on that."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

from numpy.typing import NDArray

from anfold._core.compiler.eager import copy_as, meta_of_array, run, strided_view
from anfold._core.differentiation.backward_cache import BackwardGraph, Key, backward_graph_for, recent_templates
from anfold._core.differentiation.mode import Pending, mode, value_of
from anfold._core.ir.emitter import Emitter, Side, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import inline
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import Types
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.arithmetic import present
from anfold._core.ops.primitives.movement import Movement
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of, on_host
from anfold._core.runtime.device import Device, common_device
from anfold._core.support.counters import counters
from anfold._core.support.errors import MixedDevicesError, Source, error, user_line
from anfold._core.support.settings import settings

Edge: TypeAlias = "tuple[TapeNode, int]"  # where a value's gradient goes: the node that made it, and which result it is
Hook: TypeAlias = "Callable[[Tracked], Tracked]"
Owner: TypeAlias = Callable[[], Any]  # a weak reference to a tensor

SPARE_BYTES = 256  # that a value may keep alive beyond twice its own, since a copy would cost more than they do
MOST_RECENT = 2048  # templates in the short cut, which is emptied when it is full

tick = itertools.count().__next__  # the tape's clock


def now() -> int:
    """A time that is later than every op so far, and earlier than all that follow."""
    if mode.trace is not None:
        mode.trace.extend_tape()
    return tick()


class TapeNode:
    """Turns the gradients of its results, of `types`, into those of its operands, which go on along `edges`."""

    hooks: tuple[tuple[int, Hook], ...] = ()  # each may replace the gradient of the result beside it
    retained: tuple[tuple[int, Owner], ...] = ()  # results whose gradient goes into a tensor's `.grad`

    def __init__(self, edges: Sequence[Edge | None], types: Types) -> None:
        self.edges = edges
        self.types = types
        self.order = tick()  # later than that of every node that it leads to

    def name(self) -> str:
        return type(self).__name__.lower()

    def source(self) -> Source | None:
        """The user's line, which is only known under `jit` or while anomalies are detected."""
        return None

    def __repr__(self) -> str:
        return f"<backward of {self.name()}>"

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was kept for `backward`."""


class Leaf(TapeNode):
    """Where the gradient of a tensor that the user made ends."""

    def __init__(self, owner: Owner, types: Types) -> None:
        super().__init__((), types)
        self.retained = ((0, owner),)

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        return ()


class Template(NamedTuple):
    """All of a tape entry but its values and edges. `jit` works it out once for each op on a path."""

    key: Key
    cached: BackwardGraph | None  # None if the rule is to run on the eager emitter
    places: Sequence[int]  # of the values to save, counting the operands and then the results
    source: Source | None


class JittedCall(NamedTuple):
    """The call of a jitted function that made an entry."""

    start: int  # on the tape's clock
    record: Callable[[Callable[[], None]], None]  # calls its argument with the ops put off, as that function's were


def template_for(
    op: Op, sizes: Shape, inputs: Types, outputs: Types, edges: Sequence[object], jitted: bool = False
) -> Template | None:
    """None if no result can have a gradient."""
    flows = tuple([type.dtype.is_floating_point for type in outputs])
    if True not in flows:
        return None
    key = (op, sizes, inputs, outputs, tuple(map(bool, edges)), flows)
    try:
        cached = backward_graph_for(key, jitted) if jitted or settings.backward_cache else None
    except NotImplementedError:  # an op without a derivative is only an error once a gradient reaches it
        cached = None
    places = cached.saved if cached else range(len(inputs) + len(outputs))
    return Template(key, cached, places, user_line() if jitted or mode.detect_anomaly else None)


class Entry(TapeNode):
    """One application of an op. `saved` has the values at its template's places, or is None once they are freed."""

    def __init__(
        self, template: Template, saved: Sequence[Array] | None, edges: Sequence[Edge | None], call: JittedCall | None
    ) -> None:
        self.edges = edges
        self.types = template.key[3]
        self.order = tick()
        self.template = template
        self.saved = saved
        self.call = call

    def name(self) -> str:
        return self.template.key[0].name

    def source(self) -> Source | None:
        return self.template.source

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def backward_graph(self, wants: tuple[bool, ...], flows: tuple[bool, ...]) -> BackwardGraph | None:
        key, cached, _, _ = self.template
        if cached is None or (wants, flows) == key[4:]:
            return cached
        return backward_graph_for((*key[:4], wants, flows), self.call is not None)

    def edge_at(self, place: int) -> Edge | None:
        """The edge of the operand or result at `place`."""
        count = len(self.edges)
        return self.edges[place] if place < count else edge_of(self, place - count)

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        if self.saved is None:
            raise freed_error(self.name())
        key, cached, places, _ = self.template
        if cached and all(douts) and wants == key[4] and not mode.grad and mode.trace is None:  # the usual case
            arrays = [*self.saved]
            for place in cached.douts:
                arrays.append(douts[place].value)  # type: ignore[union-attr]
            if Pending not in map(type, arrays):
                gradients: list[Any] = [None] * len(wants)
                for place, array in zip(cached.results, cached.run(arrays)):
                    gradients[place] = Tracked(array)
                return gradients
        saved = dict(zip(places, self.saved))
        cached = self.backward_graph(wants, tuple([dout is not None for dout in douts]))
        if cached is None:
            return self._run_rule([Tracked(value, self.edge_at(place)) for place, value in saved.items()], douts, wants)
        incoming: list[Any] = [douts[place] for place in cached.douts]
        arrays = [saved[place] for place in cached.saved] + [dout.value for dout in incoming]
        results: Sequence[Term]
        if mode.grad or mode.trace is not None or Pending in map(type, arrays):
            recalled = [Tracked(saved[place], self.edge_at(place)) for place in cached.saved]
            results = inline(cached.graph, eager, recalled + incoming)
        else:
            results = [Tracked(array) for array in cached.run(arrays)]
        gradients = [None] * len(wants)
        for place, result in zip(cached.results, results):
            gradients[place] = result
        return gradients

    def _run_rule(
        self, terms: Sequence[Tracked], douts: Sequence[Tracked | None], wants: tuple[bool, ...]
    ) -> Sequence[Tracked | None]:
        (op, sizes, *_), count = self.template.key, len(self.edges)
        incoming = [dout or Zero(eager, type) for dout, type in zip(douts, self.types)]
        use = Use(eager, terms[:count], sizes, terms[count:], incoming, wants)
        return cast("list[Tracked | None]", [present(gradient) for gradient in op.backward(use)])


def freed_error(op: str) -> RuntimeError:
    return error(
        RuntimeError,
        "backward",
        f"trying to go backward through the graph a second time, but what `{op}` saved was freed by the first. "
        "Pass retain_graph=True to the first call",
    )


def compacted(value: Array) -> Array:
    """A copy without gaps, in a buffer of its own."""
    return copy_as(value, _without_gaps(value.meta))


@functools.lru_cache(maxsize=4096)
def _without_gaps(meta: ArrayMeta) -> ArrayMeta:
    return meta_of(meta.type.dtype, Layout.dense(meta.layout.shape, meta.layout.order()), meta.device)


def frozen(value: Array) -> Array:
    """`value`, or a copy if another library can write to it."""
    return compacted(value) if value.buffer.pins else value


def owned(value: Array) -> Array:
    """`frozen(value)`, and a copy too if it is a small part of its buffer, which it would otherwise keep alive."""
    buffer = value.buffer
    return compacted(value) if buffer.pins or buffer.nbytes > 2 * value.meta.nbytes + SPARE_BYTES else value


def edge_of(node: TapeNode | None, index: int) -> Edge | None:
    """The edge of a node's result. Only floats have one."""
    return (node, index) if node is not None and node.types[index].dtype.is_floating_point else None


def apply(
    op: Op, values: Sequence[Array], sizes: Shape = (), edges: Sequence[Edge | None] | None = None
) -> tuple[Sequence[Array], Entry | None]:
    """Run an op or put it off, and record it on the tape if gradients are on and an operand has an edge in `edges`."""
    if edges is not None and not (any(edges) and mode.grad and op.differentiable):
        edges = None
    trace = mode.trace
    return apply_now(op, values, sizes, edges) if trace is None else trace.apply(op, values, sizes, edges)


def apply_now(
    op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
) -> tuple[Sequence[Array], Entry | None]:
    """Run an op on real values, and record it if `edges` are given."""
    seen = strided_view(op, values[0], sizes) if isinstance(op, Movement) else None
    results = run(op, values, sizes) if seen is None else [seen]
    if edges is None:
        return results, None
    key = (op, sizes, *map(meta_of_array, values), *map(bool, edges))
    usual = settings.backward_cache and not mode.detect_anomaly
    if usual and (template := recent_templates.get(key)):
        counters.bprop_level2_hits += 1
    else:
        template = template_for(op, sizes, tuple([v.type for v in values]), tuple([v.type for v in results]), edges)
        if usual and template and template.cached and op.interned:
            if len(recent_templates) >= MOST_RECENT:
                recent_templates.clear()
            recent_templates[key] = template
    if template is None:
        return results, None
    forward, saved = (*values, *results), []
    for place in template.places:
        saved.append(compacted(forward[place]) if forward[place].buffer.pins else forward[place])
    return results, Entry(template, saved, edges, None)


class Tracked(Term):
    """A term of the eager emitter: a value with the edge along which its gradient goes."""

    __slots__ = ("edge", "value")

    def __init__(self, value: Array, edge: Edge | None = None) -> None:
        self.emit = eager
        self.type = value.type
        self.value = value
        self.edge = edge

    def placed(self, device: Device) -> Tracked:
        source = self.value.meta.device
        return self if source is device else eager.emit(Transfer(device, source), [self])[0]


class EagerEmitter(Emitter):
    """Applies each op as the user's own code would: on the tape, and at once unless `jit` puts it off."""

    def emit(self, op: Op, inputs: Sequence[Term], sizes: Shape = ()) -> Sequence[Tracked]:
        tracked = cast("Sequence[Tracked]", inputs)
        values, edges = [], []
        for term in tracked:
            values.append(term.value)
            edges.append(term.edge)
        if mode.trace is None and Pending in map(type, values):
            values = [value_of(value, op.name) for value in values]
        try:
            results, entry = apply(op, values, sizes, edges)
        except MixedDevicesError:  # what a rule makes from nothing, such as zeros, starts on the CPU
            device = common_device([value.meta.device for value in values])
            return self.emit(op, [term.placed(device) for term in tracked], sizes)
        if entry is None:
            return [*map(Tracked, results)]
        return [Tracked(result, edge_of(entry, index)) for index, result in enumerate(results)]

    def read(self, term: Term) -> NDArray[Any]:
        return on_host(value_of(cast("Tracked", term.real()).value, "a gradient rule reads a value"))

    def branch(self, predicate: Term, if_true: Side, if_false: Side, operands: Sequence[Term]) -> Sequence[Term]:
        return (if_true if self.read(predicate) else if_false)(self, *operands)


eager = EagerEmitter()
