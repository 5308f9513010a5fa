"""Storages hold tensors' values; a view is a storage and a chain of movement ops."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

from anfold._core.compiler.eager import copy_into
from anfold._core.differentiation.mode import Payload, Recorder, mode
from anfold._core.differentiation.tape import Tracked, eager, frozen
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.graph import Value
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.indexing import Gather, Scatter
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Broadcast, Movement, Slice, Windows
from anfold._core.ops.primitives.sources import Iota
from anfold._core.runtime.arrays import Array, Holder, moved
from anfold._core.support.errors import error

if TYPE_CHECKING:
    from anfold._core.tensor.handle import Tensor
    from anfold._core.tensor.host_scalars import HostScalar

TWINS_AGREE = Require(RuntimeError, "view", "windows that overlap got different values for one place. Clone first")


class Trace(Recorder, Protocol):
    """A trace, as tensors see it. What it does to real tensors takes effect only when its program has run."""

    def own(self, value: Payload | HostScalar) -> Value:
        """`value` as a value of this trace's graph."""

    def read(self, storage: Storage) -> Value: ...

    def write(self, storage: Storage, value: Payload) -> None: ...

    def adopt(self, tensor: Tensor) -> None:
        """`tensor` is a new handle, though its storage may be old."""

    def is_argument(self, storage: Storage) -> bool:
        """Whether `storage` only stands in for that of an argument."""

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


class Storage(Holder):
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
            self.value = moved(cast("Array", frozen(value)), old.meta.device)
        self.version += 1


class RandomStorage(Storage):
    """Holds a generator's state. Whoever reads and advances one holds `drawing`, so no two draw the same numbers."""

    __slots__ = ()


drawing = threading.RLock()
os.register_at_fork(before=drawing.acquire, after_in_parent=drawing.release, after_in_child=drawing.release)


class Step(NamedTuple):
    """One movement op of a view, after those of `parent`."""

    parent: Step | None
    op: Movement
    sizes: Shape
    source: Layout | None = None  # the strides of the tensor that it was applied to
    place: Payload | None = None  # for `x[i]` in a trace: `op` picks place zero, and this is the place that counts

    @property
    def axis(self) -> int:
        """The axis that `place` indexes."""
        return cast("Slice", self.op).axes[0]

    def repeats_elements(self, result: Term) -> bool:
        """Whether `result`, which this step gave, may show one element in several places."""
        return isinstance(self.op, Broadcast) or bool(self.op.overlapping_axes(len(result.shape), known(self.sizes)))


def steps_between(start: Step | None, end: Step | None) -> list[Step]:
    """The steps that lead from the view `start` to the view `end`, in order."""
    steps = []
    while end is not start and end is not None:
        steps.append(end)
        end = end.parent
    return steps[::-1]


def has_windows(view: Step | None) -> bool:
    """Whether elements of a view may share a place although none of its strides is zero."""
    while view is not None and type(view.op) is not Windows:
        view = view.parent
    return view is not None


def with_places(view: Step | None, layout: Layout, places: Iterable[int]) -> tuple[Step | None, Layout]:
    """A view that leaves a trace, and its layout, once the `places` of its steps are known."""
    end, numbers = None, iter(places)
    for step in steps_between(None, view):
        if step.place is not None:
            assert step.source is not None
            start = next(numbers)
            layout = layout._replace(offset=layout.offset + start * step.source.strides[step.axis])
            step = step._replace(sizes=(start, 1, 1), place=None)
        end = step if step.parent is end else step._replace(parent=end)
    return end, layout


def look_through(base: Tracked, steps: list[Step]) -> Tracked:
    for step in steps:
        if step.place is None:
            (base,) = eager.emit(step.op, [base], step.sizes)
        else:
            (base,) = eager.emit(Gather(step.axis, False), [base, Tracked(step.place)])
    return base


def write_through(base: Tracked, steps: list[Step], new: Tracked) -> Tracked:
    """`base` with `new` in the place of what `steps` pick from it."""
    parents = [base]
    for step in steps[:-1]:
        parents.append(look_through(parents[-1], [step]))
    # Writing a whole parent back would let an element's stale twins overwrite it, so such a part is scattered.
    for count, (step, seen) in enumerate(zip(steps, [*parents[1:], new])):
        if step.repeats_elements(seen):
            new, steps = _scattered(parents[count], steps[count:], new), steps[:count]
            break
    result: Term = new
    for parent, step in reversed(list(zip(parents, steps))):
        if step.place is None:
            result = step.op.write_back(parent, result, step.sizes)
        else:
            result = eager(Scatter(step.axis, False, ""), parent, result, Tracked(step.place))
    return cast("Tracked", result)


def _scattered(base: Tracked, steps: list[Step], new: Tracked) -> Tracked:
    """`write_through`, element by element. Twins must get one value, and only one of them passes a gradient on."""
    if not new.type.size:
        return base
    flat = (base.type.size,)
    places = look_through(cast("Tracked", eager(Iota(), sizes=flat).reshape(base.shape)), steps)

    def put(into: Term, values: Term) -> Term:
        return eager(Scatter(0, False, ""), into, values, places)

    def landed(values: Term) -> Term:
        return eager(Gather(0, False), put(eager.full(TensorType(values.dtype, flat), 0), values), places)

    plain, writers = Tracked(new.value), eager(Iota(), sizes=(new.type.size,)).reshape(new.shape)
    last = landed(plain)
    agreed = last.eq(plain) | (last.ne(last) & plain.ne(plain))
    values = eager(TWINS_AGREE, landed(writers).eq(writers).select(new, plain), agreed)
    return cast("Tracked", put(base.reshape(flat), values).reshape(base.shape))
