"""What each thread is doing: whether it records gradients, and whether it is being traced."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from anfold._core.ir.dtypes import DType
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Value
from anfold._core.ir.op import Op
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.device import CPU, Device
from anfold._core.support.errors import error

if TYPE_CHECKING:
    from anfold._core.differentiation.tape import Edge, Entry, TapeNode, Tracked

Payload: TypeAlias = Array | Value  # a tensor's value: real, or a node's result in the trace


class Recorder(Protocol):
    """A trace, as differentiation sees it."""

    def device_of(self, value: Value) -> Device: ...

    def apply(
        self, op: Op, values: Sequence[Payload], sizes: Shape, edges: Sequence[Edge | None] | None
    ) -> tuple[Sequence[Value], Entry | None]:
        """Add an op to the graph, and to the tape if the operands' gradient histories are given in `edges`."""

    def will_backpropagate(self, roots: Sequence[Edge], targets: Collection[Edge] | None) -> None: ...

    def differentiate(
        self, node: TapeNode, douts: Sequence[Tracked | None], wants: tuple[bool, ...]
    ) -> Sequence[Tracked | None]:
        """Run the backward of `node`."""


class Autocast(NamedTuple):
    """The dtype of products on each device where autocast is on."""

    cpu: DType | None = None
    cuda: DType | None = None


class Mode(threading.local):
    grad: bool = True
    autocast: Autocast | None = None
    outer_autocasts: tuple[Autocast | None, ...] = ()  # what each `with autocast` that is still open goes back to
    trace: Recorder | None = None
    detect_anomaly: bool = False


mode = Mode()


def device_of(value: Payload) -> Device:
    if isinstance(value, Array):
        return value.meta.device
    return CPU if mode.trace is None else mode.trace.device_of(value)


def value_of(payload: Payload) -> Array:
    """The real array behind a tensor's value, for a gradient rule that reads it."""
    if not isinstance(payload, Array):
        raise error(RuntimeError, "jit", f"a gradient rule reads a {payload.type}, which has no value while tracing")
    return payload


@contextlib.contextmanager
def autocast_mode(state: Autocast | None) -> Iterator[None]:
    before, mode.autocast = mode.autocast, state
    try:
        yield
    finally:
        mode.autocast = before


@contextlib.contextmanager
def grad_mode(enabled: bool) -> Iterator[None]:
    before, mode.grad = mode.grad, enabled
    try:
        yield
    finally:
        mode.grad = before
