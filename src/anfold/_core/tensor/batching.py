"""A *level* is one call of `vmap`. It stands between the user's ops and whatever would otherwise get them.

Inside, a batched tensor has the type of one sample, and its value wraps the array of all samples. Each op on one is
handed on as a `Mapped` op, and goes on the tape twice: as the user wrote it, for gradients that are taken inside the
level, and as it was handed on, for those that are taken outside. *Whole* means of all samples at once.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn, cast

from anfold._core.differentiation.engine import backpropagate
from anfold._core.differentiation.mode import Found, Trace, mode, traced_by, value_of
from anfold._core.differentiation.stretches import Stretch
from anfold._core.differentiation.tape import (
    Edge,
    Entry,
    JittedCall,
    Leaf,
    TapeNode,
    Template,
    Tracked,
    apply_now,
    eager,
    edge_of,
    freed_error,
    frozen,
    now,
    template_for,
)
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import inferred
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.batching.mapped import Mapped
from anfold._core.ops.lowered.transfer import Transfer
from anfold._core.ops.primitives.control import After
from anfold._core.ops.primitives.movement import Movement
from anfold._core.ops.primitives.random import Draw
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import Storage

_NOTHING_PENDING = SimpleNamespace(identity=object(), open=False)


def _refuse_escaped(*_: object) -> NoReturn:
    message = "a batched tensor has escaped from the function that was mapped. Return it, or use it only in there"
    raise error(RuntimeError, "vmap", message)


class Samples:
    """Stands in the place of a batched value's buffer. Whatever asks for its memory gets an error."""

    __slots__ = ("level", "whole")
    nbytes = 0

    def __init__(self, level: Level, whole: Array) -> None:
        self.level = level
        self.whole = whole

    @property
    def pins(self) -> int:
        return 0 if self.level.thread == threading.get_ident() else _refuse_escaped()

    @property
    def address(self) -> int:
        _ = self.pins
        message = "cannot read the values of a batched tensor, as item(), `if`, print, numpy() and ops like nonzero do"
        raise error(RuntimeError, "vmap", f"{message}. Use where or cond, or return the tensor and read it outside")


class Batched(Array):
    """A value that differs between the samples."""

    __slots__ = ()
    buffer: Any


@functools.lru_cache(maxsize=4096)
def _sample_meta(meta: ArrayMeta) -> ArrayMeta:
    return meta_of(meta.type.dtype, Layout.dense(meta.layout.shape[1:]), meta.device)


@functools.lru_cache(maxsize=4096)
def _template(op: Op, sizes: Shape, inputs: Types, outputs: Types, wants: tuple[bool, ...]) -> Template | None:
    """As under `jit`, a rule's conditional stays a node. The same graph each time lets `jit` know the path."""
    template = template_for(op, sizes, inputs, outputs, cast("Any", wants), jitted=True)
    return template and template._replace(source=None)


class Level:
    """`randomness` says what a random op does: "error", "different" numbers for each sample, or the "same"."""

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.size, self.randomness = size, randomness
        self.outer: Trace | None = None
        self.thread: int | None = None  # the one in which it is open
        self.whole_edges: weakref.WeakKeyDictionary[TapeNode, Sequence[Edge | None]] = weakref.WeakKeyDictionary()
        self.generators: dict[Storage, Array] = {}  # the states that were drawn from, as they were before
        self._floor = now()
        self._call = JittedCall(self._floor, _refuse_escaped)
        # A batched value may only be written into a storage that was made in here. That is one whose first value an op
        # in here gave. Ids are enough, since whatever is older keeps its own for as long as it lives.
        self._made: set[int] = set()
        self._older: set[Storage] = set()
        self._next_state: Array | None = None

    @contextlib.contextmanager
    def opened(self) -> Iterator[Level]:
        self.outer, self.thread = mode.trace, threading.get_ident()
        try:
            with traced_by(self):
                yield self
        finally:
            self.outer = self.thread = self._next_state = None
            for each in (self.whole_edges, self.generators, self._made, self._older):
                each.clear()

    @contextlib.contextmanager
    def over(self, trace: Trace | None) -> Iterator[None]:
        """For levels whose ops would run at once: inside, `trace` gets them from the outermost."""
        outermost = self
        while isinstance(outermost.outer, Level):
            outermost = outermost.outer
        try:
            outermost.outer = trace
            with traced_by(self):
                yield
        finally:
            outermost.outer = None

    # Entering and leaving

    def holds(self, value: Array) -> bool:
        return type(value) is Batched and value.buffer.level is self

    def wrap(self, whole: Tracked) -> Tracked:
        """The samples along the first axis of `whole`."""
        value = self._batched(frozen(whole.value))
        if whole.edge is None:
            return Tracked(value)
        node = _Entrance((), (value.type,))
        self.whole_edges[node] = [whole.edge]
        return Tracked(value, (node, 0))

    def unwrap(self, sample: Tracked) -> Tracked:
        """All samples of a value, along a first axis."""
        if self.holds(sample.value):
            return self._outside(sample.value, sample.edge)
        with traced_by(self.outer):
            return cast("Tracked", sample.broadcast((self.size, *sample.shape)))

    def refuse_hooks(self) -> None:
        """For results that require grad: their histories are the whole entries, which know nothing of a hook."""
        own = [
            node for node in self.whole_edges if type(node) is _Entrance or getattr(node, "call", None) is self._call
        ]
        if any(node.hooks or node.retained for node in own):
            message = "a hook or retain_grad() on a batched tensor cannot see a gradient that is taken outside"
            raise error(NotImplementedError, "vmap", message)

    def _batched(self, whole: Array) -> Batched:
        return Batched(cast("Any", Samples(self, whole)), 0, _sample_meta(whole.meta))

    def _outside(self, value: Array, edge: Edge | None) -> Tracked:
        if not self.holds(value):
            return Tracked(value, edge)
        return Tracked(cast("Batched", value).buffer.whole, edge and self.whole_edge(edge))

    def whole_edge(self, edge: Edge) -> Edge | None:
        """Where the gradients of all samples go, if that of one sample goes along `edge`."""
        waiting = [edge[0]]
        while waiting:
            node = waiting.pop()
            if node in self.whole_edges:
                continue
            if node.order < self._floor or type(node) is Entry or isinstance(node, Leaf):
                self.whole_edges[node] = [(_Shared((node, index), self.size), 0) for index in range(len(node.types))]
            elif missing := [each[0] for each in node.edges if each is not None and each[0] not in self.whole_edges]:
                waiting += [node, *missing]
            else:
                lifted = _Lifted(self, node)
                self.whole_edges[node] = [edge_of(lifted, index) for index in range(len(node.types))]
        return self.whole_edges[edge[0]][edge[1]]

    # What a `Trace` does

    def apply(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        batched = tuple(map(self.holds, values))
        if True not in batched:
            return self._draw(op, values, sizes) if isinstance(op, Draw) else self._pass_on(op, values, sizes, edges)
        if type(op) is After and not batched[0]:  # to wait for a batched value does not make one batched
            waiting = [self._outside(value, None).value for value in values]
            return self._pass_on(op, waiting, sizes, edges and [edges[0], *[None] * (len(values) - 1)])
        inputs = [*map(self._outside, values, edges or [None] * len(values))]
        mapped, innermost = Mapped(op, batched), mode.trace
        try:
            mode.trace = self.outer
            if isinstance(op, Movement | Transfer):  # these must be seen for what they are, to run without a kernel
                inferred(op, values, sizes)  # type: ignore[arg-type]  # so that an error shows one sample's shapes
                wholes = cast("Sequence[Tracked]", mapped.expand(eager, inputs, sizes))
            else:
                wholes = eager.emit(mapped, inputs, sizes)
        finally:
            mode.trace = innermost
        results = [self._batched(whole.value) for whole in wholes]
        if edges is None:
            return results, None
        types = [tuple([value.type for value in side]) for side in (values, results)]
        template = _template(op, sizes, *types, tuple(map(bool, edges)))
        if template is None:
            return results, None
        forward = (*values, *results)
        entry = Entry(template, [frozen(forward[place]) for place in template.places], edges, self._call)
        self.whole_edges[entry] = [whole.edge for whole in wholes]
        return results, entry

    def _pass_on(
        self, op: Op, values: Sequence[Array], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Array], Entry | None]:
        if self.outer is None:
            results, entry = apply_now(op, [value_of(value, op.name) for value in values], sizes, edges)
        else:
            results, entry = self.outer.apply(op, values, sizes, edges)
        self._made.update(map(id, results))
        return results, entry

    def _draw(self, op: Draw, values: Sequence[Array], sizes: Shape) -> tuple[Sequence[Array], None]:
        if self.randomness == "error":
            message = "the function draws random numbers. Pass randomness='different' or randomness='same'"
            raise error(RuntimeError, "vmap", message)
        different = self.randomness == "different"
        (numbers, state), _ = self._pass_on(op, values, (self.size, *sizes) if different else sizes, None)
        self._next_state = state
        return [self._batched(numbers) if different else numbers, state], None

    def defer(self, op: Op, operands: Sequence[object], sizes: Shape) -> None:
        """Every op takes the long way, through `apply`."""

    def replay(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def constant(self, shared: Array) -> Tensor:
        return Tensor._wrap(Array(shared.buffer, 0, shared.meta))

    def overwrite(self, op: Op, operands: Sequence[object], sizes: Shape) -> bool:
        return False

    def extend_tape(self) -> None:
        if self.outer is not None:
            self.outer.extend_tape()

    def backward(self, operands: Sequence[object], options: Hashable, walk: Callable[[], Found]) -> Found:
        return walk()

    def write(self, storage: Storage, value: Array) -> None:
        old = storage.value
        if value is self._next_state:
            self.generators.setdefault(storage, old)
            self._next_state = None
        if self.holds(old) or (id(old) in self._made and storage not in self._older):
            term = Tracked(frozen(value)).placed(old.meta.device)
            storage.value = self._batched(self.unwrap(term).value) if self.holds(old) else term.value
            self._made.add(id(storage.value))
        elif self.holds(value):
            message = "cannot write a batched value in place into a tensor that all samples share"
            raise error(
                RuntimeError, "vmap", f"{message}. Use the op that gives a new tensor, or map over that one too"
            )
        else:
            self._older.add(storage)
            with traced_by(self.outer):
                storage.write(value)

    @property
    def piece(self) -> Any:
        return _NOTHING_PENDING if self.outer is None else self.outer.piece

    @property
    def stretches(self) -> dict[Hashable, Stretch] | None:
        return None if self.outer is None else self.outer.stretches

    def moving(self, site: Hashable, starts: Shape) -> Sequence[bool]:
        return () if self.outer is None else self.outer.moving(site, starts)

    def run(self, reason: str) -> None:
        if self.outer is not None:
            self.outer.run(reason)


class _Entrance(TapeNode):
    """The history of a batched argument. Inside the level, it ends here."""


class _Shared(TapeNode):
    """The whole entry for a history that all samples share: it adds their gradients up."""

    def __init__(self, edge: Edge, size: int) -> None:
        type = edge[0].types[edge[1]]
        super().__init__([edge], (TensorType(type.dtype, (size, *type.shape)),))

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        return [cast("Tracked", cast("Term", douts[0]).sum([0]))]


class _Lifted(TapeNode):
    """The whole entry for a node whose backward is user code. It opens the level again, and runs that code in it."""

    def __init__(self, level: Level, node: TapeNode) -> None:
        self._level, self._name = level, node.name()
        self._node: TapeNode | None = node
        self._inner = [edge for edge in dict.fromkeys(node.edges) if edge is not None]
        self._whole_edges = {edge[0]: level.whole_edges[edge[0]] for edge in self._inner}
        types = tuple([TensorType(type.dtype, (level.size, *type.shape)) for type in node.types])
        super().__init__([level.whole_edge(edge) for edge in self._inner], types)

    def name(self) -> str:
        return self._name

    def release(self) -> None:
        self._node, self._inner, self._whole_edges = None, [], {}

    def backward(self, douts: Sequence[Tracked | None], wants: tuple[bool, ...]) -> Sequence[Tracked | None]:
        if (node := self._node) is None:
            raise freed_error(self._name)
        with self._level.opened() as level:
            level.whole_edges.update(
                {**self._whole_edges, node: [edge_of(self, index) for index in range(len(self.types))]}
            )
            roots = [((node, index), level.wrap(dout)) for index, dout in enumerate(douts) if dout]
            found = backpropagate(roots, None, True, mode.grad, node.order)
            return [level.unwrap(found[edge]) if edge in found else None for edge in self._inner]
