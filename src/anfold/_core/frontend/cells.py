"""Cells hold tensors' values; a view is a cell and a chain of movement ops."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from anfold._core.backends.arrays import Array, Holder, moved
from anfold._core.compiler.eager import copy_into
from anfold._core.differentiation.mode import Payload, Recorder, mode
from anfold._core.differentiation.tape import Tracked, eager, frozen
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Layout
from anfold._core.ops.movement import Movement
from anfold._core.support.errors import error

if TYPE_CHECKING:
    from anfold._core.frontend.host_scalars import HostScalar
    from anfold._core.frontend.tensor import Tensor


class Trace(Recorder, Protocol):
    """A trace, as tensors see it. What it does to real tensors takes effect only when its program has run."""

    def own(self, value: Payload | HostScalar) -> Value:
        """`value` as a value of this trace's graph."""

    def read(self, cell: Cell) -> Value: ...

    def write(self, cell: Cell, value: Payload) -> None: ...

    def adopt(self, tensor: Tensor) -> None:
        """`tensor` is a new handle, though its cell may be old."""

    def note(self, tensor: Tensor) -> None:
        """The trace depends on the handle `tensor`."""

    def will_change(self, tensor: Tensor) -> None:
        """Called before the handle `tensor` gets another history or other elements."""

    def read_grad(self, tensor: Tensor) -> Tensor | None: ...

    def write_grad(self, tensor: Tensor, grad: Tensor | None) -> None: ...


def current_trace() -> Trace | None:
    return cast("Trace | None", mode.trace)


def escaped_error() -> RuntimeError:
    return error(
        RuntimeError,
        "jit",
        "this tensor was made inside a jitted function and escaped from it, so it has no value. "
        "Return it from the function, alone or in tuples, lists and dicts, or copy it into an existing tensor",
    )


class Cell(Holder):
    """The storage that a tensor shares with its views. It stays on one device. `version` counts the writes."""

    __slots__ = ("version",)
    value: Payload

    def __init__(self, value: Payload) -> None:
        trace: Any = mode.trace
        self.value = value if trace is None else trace.own(value)  # what a trace makes is made anew on every call
        self.version = 0

    def read(self) -> Payload:
        trace = mode.trace
        if trace is not None:
            return cast("Trace", trace).read(self)
        if type(self.value) is not Array:
            raise escaped_error()
        return self.value

    def write(self, value: Payload) -> None:
        if trace := current_trace():
            trace.write(self, value)
            return
        old = self.read()
        assert isinstance(old, Array)
        if old.buffer.pins:
            copy_into(old, cast("Array", frozen(value)))
        else:
            self.value = moved(cast("Array", frozen(value)), old.form.on_gpu)
        self.version += 1


class Step(NamedTuple):
    """One movement op of a view, after those of `parent`."""

    parent: Step | None
    op: Movement
    sizes: Shape
    source: Layout | None = None  # the strides of the tensor that it was applied to


def steps_between(start: Step | None, end: Step | None) -> list[Step]:
    """The steps that lead from the view `start` to the view `end`, in order."""
    steps = []
    while end is not start and end is not None:
        steps.append(end)
        end = end.parent
    return steps[::-1]


def look_through(base: Tracked, steps: list[Step]) -> Tracked:
    for step in steps:
        (base,) = eager.emit(step.op, [base], step.sizes)
    return base


def write_through(base: Tracked, steps: list[Step], new: Tracked) -> Tracked:
    """`base` with `new` in the place of what `steps` pick from it."""
    parents = [base]
    for step in steps[:-1]:
        parents.append(look_through(parents[-1], [step]))
    result: Term = new
    for parent, step in zip(reversed(parents), reversed(steps)):
        result = step.op.write_back(parent, result, step.sizes)
    return cast("Tracked", result)
