"""A trace: records ops in a graph, and keeps what they do to older tensors apart from those tensors."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from anfold._core.differentiation.engine import frontier, leading_to
from anfold._core.differentiation.mode import Payload, Recorder, autocast_mode, device_of, grad_mode, mode
from anfold._core.differentiation.tape import Edge, Entry, Hook, Leaf, TapeNode, Tracked, entry_for, now
from anfold._core.ir.dtypes import float64
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import GraphEmitter, Node, Value, inferred
from anfold._core.ir.layout import Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType
from anfold._core.ops.lowered.transfer import Transfer, result_device
from anfold._core.ops.primitives.sources import Constant
from anfold._core.runtime.arrays import Array, as_numpy
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import Source, error, user_line
from anfold._core.support.interrupts import deliver
from anfold._core.support.settings import MAX_TRACED_OPS
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.host_scalars import HostScalar, Script
from anfold._core.tensor.storage import Step, Storage, escaped_error
from anfold._core.tracing.turns import restoring
from anfold._core.tracing.watcher import Watcher

# What a graph input stands for: a real storage, a constant, the place of a host scalar, or an enclosing trace's value.
Origin: TypeAlias = Storage | Array | int | Value


class Fields(NamedTuple):
    """What a handle consists of, but for its gradient."""

    storage: Storage
    type: TensorType
    edge: Edge | None
    view: Step | None
    layout: Layout | None
    base: Tensor | None
    base_edge: Edge | None


class Noted(NamedTuple):
    """A handle that is older than the trace, as it was then."""

    tensor: Tensor
    before: Fields
    hooks: tuple[tuple[int, Hook], ...]


class Outer(TapeNode):
    """Stands for a history that is older than the trace, and differs from call to call."""

    __slots__ = ()


class Trace:
    """With a `parent`, it records a part of that trace as a graph of its own, such as a branch."""

    def __init__(self, parent: Trace | None = None) -> None:
        self.parent = parent
        self.emit = GraphEmitter()
        self.floor = now()  # tape nodes from before this are outside the trace
        self.entries: dict[Node, Entry] = {}
        self.inputs: dict[Origin, Value] = {}
        self.written: dict[Storage, Value] = {}
        self.noted: dict[int, Noted] = {}
        self.changed: dict[int, Noted] = {}
        self.grads_read: dict[int, Tensor | None] = {}
        self.grads_written: dict[int, Tensor | None] = {}
        self.differentiated = False
        self.unrelated: list[tuple[list[Edge], list[Edge]]] = []  # older histories that must not lead to older targets
        self.undo: list[Callable[[], object]] = []
        self.new_optimizers: set[object] = set()  # made by the function, and so made anew by each call
        self.single_use: str | None = None  # why the trace can serve no later call, if so
        self.script: Script = Script() if parent is None else parent.script
        self.watcher: Watcher = Watcher() if parent is None else parent.watcher
        self.siblings: Container[object] = ()  # the emitters of other parts, whose values it may take as inputs
        self.devices: dict[Value, Device] = {} if parent is None else parent.devices  # of values not on the CPU
        self._adopted: dict[int, Tensor] = {}
        self._shared: set[Value] = set()  # constants on memory that another library holds
        self._source: Source | None = None

    @property
    def root(self) -> Trace:
        return self if self.parent is None else self.parent.root

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside, this thread's ops are recorded. Afterwards older handles are as they were."""
        with restoring(self._restore_handles), recording(self), grad_mode(mode.grad), autocast_mode(mode.autocast):
            yield

    def _restore_handles(self) -> None:
        for tensor, before, hooks in self.noted.values():
            if id(tensor) in self.changed:
                vars(tensor).update(zip(_ATTRIBUTES, before))
            if id(tensor) in self.changed or before.view is not None:
                tensor._cached = (None, None)
            if before.edge is not None and self.parent is None:
                before.edge[0].hooks = hooks

    # Values

    def apply(
        self, op: Op, values: Sequence[Payload], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Value], Entry | None]:
        emit = self.emit
        if len(emit.nodes) >= MAX_TRACED_OPS:
            raise error(
                RuntimeError, "jit", f"a trace holds at most {MAX_TRACED_OPS:,} ops. Jit the loop's body instead"
            )
        paused = self.watcher.pause()
        try:
            deliver()
            emit.source = self._source or user_line()
            operands = [self.own(value) for value in values]
            device = result_device(op, [(value.type, self.device_of(value)) for value in operands])
            results = emit.add(op, operands, sizes, inferred(op, operands, sizes))
            if device is not CPU:
                self.devices.update(dict.fromkeys(results, device))
            entry = None if edges is None else entry_for(op, sizes, operands, results, edges)
            if entry is not None:
                self.entries[emit.nodes[-1]], entry.source = entry, emit.source
            return results, entry
        finally:
            self.watcher.resume(paused)

    def device_of(self, value: Value) -> Device:
        return self.devices.get(value, CPU)

    def new_input(self, type: TensorType, device: Device) -> Value:
        value = self.emit.input(type)
        if device is not CPU:
            self.devices[value] = device
        return value

    def own(self, value: Payload | HostScalar) -> Value:
        if type(value) is Value and value.emit is self.emit:
            return value
        if self.parent is not None:
            outer = value if type(value) is Value and value.emit in self.siblings else self.parent.own(value)
            return self._input(outer, outer.type)
        if isinstance(value, HostScalar):
            return self._input(value.place, TensorType(float64, ()))
        if not isinstance(value, Array):
            raise escaped_error()
        if value.buffer.pins:
            self._shared.add(self._input(value, value.type))
        elif not value.type.shape and value.meta.device is CPU:
            return self.apply(Constant(value.type.dtype, as_numpy(value).tobytes()), (), (), None)[0][0]
        return self._input(value, value.type)

    def _input(self, origin: Origin, type: TensorType) -> Value:
        if origin not in self.inputs:
            held = origin.value if isinstance(origin, Storage) else origin
            self.inputs[origin] = self.new_input(
                type,
                held.meta.device if isinstance(held, Array) else self.devices.get(held, CPU),  # type: ignore[arg-type]
            )
        return self.inputs[origin]

    def is_own(self, storage: Storage) -> bool:
        return type(storage.value) is Value and storage.value.emit is self.emit

    def _is_siblings(self, storage: Storage) -> bool:
        return type(storage.value) is Value and storage.value.emit in self.siblings

    def read(self, storage: Storage) -> Value:
        if type(value := storage.value) is Value and value.emit is self.emit:
            return value
        return self.written.get(storage) or self.first_value(storage)

    def first_value(self, storage: Storage) -> Value:
        if self.parent is not None:
            return self.own(storage.value if self._is_siblings(storage) else self.parent.read(storage))
        if type(storage.value) is not Array:
            raise escaped_error()
        return self._input(storage, storage.value.type)

    def write(self, storage: Storage, value: Payload) -> None:
        value, device = self.own(value), device_of(storage.value)
        if self.device_of(value) is not device:
            (value,), _ = self.apply(Transfer(device, self.device_of(value)), [value], (), None)
        if self.is_own(storage):
            if storage.value in self._shared:
                raise refusal("writing to a tensor made by from_numpy inside the function", "Make it outside")
            storage.value = value
        elif value is self.first_value(storage):
            self.written.pop(storage, None)
        else:
            self.written[storage] = value

    # Handles

    def adopt(self, tensor: Tensor) -> None:
        self._adopted[id(tensor)] = tensor

    def is_new(self, tensor: Tensor) -> bool:
        """Whether this trace made the handle."""
        return id(tensor) not in self.noted and (id(tensor) in self._adopted or self.is_own(tensor._storage))

    def is_argument(self, storage: Storage) -> bool:
        root = self.root
        return root.is_own(storage) and any(noted.before.storage is storage for noted in root.noted.values())

    def note(self, tensor: Tensor) -> None:
        if id(tensor) not in self.noted and id(tensor) not in self._adopted and not self.is_own(tensor._storage):
            self.remember(tensor)

    def remember(self, tensor: Tensor) -> None:
        before = Fields(*_read_attributes(tensor))
        hooks = () if before.edge is None else before.edge[0].hooks
        self.noted[id(tensor)] = Noted(tensor, before, hooks)
        if self.parent is not None and not self._is_siblings(before.storage):
            self.parent.note(tensor)
        if before.base is not None:
            self.note(before.base)

    def will_change(self, tensor: Tensor) -> None:
        self.note(tensor)
        if noted := self.noted.get(id(tensor)):
            self.changed[id(tensor)] = noted

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        self.note(tensor)
        if id(tensor) not in self.noted:
            return tensor._grad
        if self.parent is not None:
            return self.parent.read_grad(tensor)
        if id(tensor) in self.grads_written:
            return self.grads_written[id(tensor)]
        grad = self.grads_read.setdefault(id(tensor), tensor._grad)
        if grad is not None:
            self.note(grad)
        return grad

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        self.note(tensor)
        if id(tensor) not in self.noted:
            tensor._grad = grad
        elif self.parent is None:
            self.grads_written[id(tensor)] = grad
        else:
            raise refusal("setting .grad inside a branch, a hook or a custom backward", "Use autograd.grad there")

    # The tape

    def will_backpropagate(self, roots: Sequence[Edge], targets: Collection[Edge] | None) -> None:
        root = self.root
        root.differentiated = True
        if all(each.before.edge is None or isinstance(each.before.edge[0], Leaf) for each in root.noted.values()):
            return
        computed = [edge for edge in frontier(root.floor, roots) if not isinstance(edge[0], Leaf)]
        if computed and targets is None:
            raise outer_history_error()
        if computed and (older := [edge for edge in targets or () if edge[0].order < root.floor]):
            if leading_to(older, computed):
                raise outer_history_error()
            root.unrelated.append((computed, older))

    def differentiate(
        self, node: TapeNode, douts: Sequence[Tracked | None], wants: tuple[bool, ...]
    ) -> Sequence[Tracked | None]:
        if not isinstance(node, Entry):
            return node.backward(douts, wants)
        paused, self._source = self.watcher.pause(), node.source
        try:
            return node.backward(douts, wants)
        finally:
            self._source = None
            self.watcher.resume(paused)


_ATTRIBUTES = tuple(f"_{name}" for name in Fields._fields)
_read_attributes = operator.attrgetter(*_ATTRIBUTES)


@contextlib.contextmanager
def recording(trace: Recorder | None) -> Iterator[None]:
    before, mode.trace = mode.trace, trace
    try:
        yield
    finally:
        mode.trace = before


def running_trace() -> Trace | None:
    return mode.trace  # type: ignore[return-value]


def refusal(what: str, advice: str) -> RuntimeError:
    return error(RuntimeError, "jit", f"{what} cannot be compiled. {advice}")


def outer_history_error() -> RuntimeError:
    return refusal(
        "backward() or autograd.grad() into a history that was recorded outside the jitted function",
        "Detach the tensor that has it, compute it inside, or call backward outside",
    )
