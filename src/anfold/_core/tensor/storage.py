"""A storage holds a tensor's value; a view is a storage and a chain of movement ops."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from anfold._core.compiler.eager import copy_into
from anfold._core.differentiation.mode import Pending, mode, run_pending, value_of
from anfold._core.differentiation.tape import Tracked, apply_now, eager, frozen, owned
from anfold._core.ir.dtypes import encode, int64
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape, known
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.ops.primitives.indexing import Gather, Scatter
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Broadcast, Movement, Slice, Windows
from anfold._core.ops.primitives.sources import Iota
from anfold._core.runtime.arrays import Array, Holder, copy_from_numpy, moved, on_host

SHARED_WRITE = "a write to memory that NumPy or DLPack shares"
WINDOWS_AGREE = Require(RuntimeError, "view", "windows that overlap got different values for one place. Clone first")


# Held from the reading of a storage to the writing of what was computed from it, so that no thread's write is lost.
# In a jitted call it also keeps signal handlers waiting.
writing = threading.RLock()
os.register_at_fork(before=writing.acquire, after_in_parent=writing.release, after_in_child=writing.release)


class Storage(Holder):
    """The value that a tensor shares with its views. It stays on one device. `version` counts the writes."""

    __slots__ = ("__weakref__", "version")
    value: Array

    def __init__(self, value: Array) -> None:
        self.value = value
        self.version = 0

    def read(self) -> Array:
        """The value, which is pending only if this thread's own jitted call has put it off."""
        value = self.value
        while type(value) is Pending and ((trace := mode.trace) is None or value.buffer is not trace.piece):
            value.buffer.settle(value, "another thread uses a tensor")
            value = self.value
        return value

    def will_follow(self) -> None:
        """Called before a write that a gradient is to follow."""

    def write(self, value: Array) -> None:
        old = self.read()
        if old.buffer.pins:
            run_pending(SHARED_WRITE)
            copy_into(old, frozen(value_of(value, SHARED_WRITE)))
        elif mode.trace is not None:
            mode.trace.write(self, value)
        else:
            self.value = moved(owned(value), old.meta.device)
        self.version += 1


class ViewStep(NamedTuple):
    """One movement op of a view, after those of `parent`."""

    parent: ViewStep | None
    op: Movement
    sizes: Shape
    source: Layout | None = None  # the strides of the tensor that it was applied to
    place: Array | None = None  # for `x[i]` under `jit`: the index that counts, while `op` picks place zero

    @property
    def axis(self) -> int:
        """The axis that `place` indexes."""
        return cast("Slice", self.op).axes[0]

    def repeats_elements(self, result: Term) -> bool:
        """Whether `result`, which this step gave, may show one element in several places."""
        return isinstance(self.op, Broadcast) or bool(self.op.overlapping_axes(len(result.shape), known(self.sizes)))


def steps_between(start: ViewStep | None, end: ViewStep | None) -> list[ViewStep]:
    """The steps that lead from the view `start` to the view `end`, in order."""
    steps = []
    while end is not start and end is not None:
        steps.append(end)
        end = end.parent
    return steps[::-1]


def has_windows(view: ViewStep | None) -> bool:
    """Whether elements of a view may share a place although none of its strides is zero."""
    while view is not None and type(view.op) is not Windows:
        view = view.parent
    return view is not None


def with_known_places(view: ViewStep | None, layout: Layout) -> tuple[ViewStep | None, Layout]:
    """The same view, and its layout, with each `place` read and made part of its step's slice."""
    end = None
    for step in steps_between(None, view):
        if step.place is not None:
            assert step.source is not None
            start = int(on_host(value_of(step.place, "the address of a view at a tensor's index")))
            layout = layout._replace(offset=layout.offset + start * step.source.strides[step.axis])
            step = step._replace(sizes=(start, 1, 1), place=None)
        end = step if step.parent is end else step._replace(parent=end)
    return end, layout


def with_moving_starts(step: ViewStep, shape: Shape) -> Sequence[ViewStep]:
    """Under `jit`, a slice whose start may change between calls becomes an index, which is an input of the program."""
    op, sizes = step.op, known(step.sizes)
    if mode.trace is None or type(op) is not Slice or step.place is not None or 0 in sizes[1::3]:
        return [step]
    moving = mode.trace.moving((op, shape, sizes[1::3], sizes[2::3]), sizes[::3])
    if True not in moving:
        return [step]
    steps = []
    for at, axis in sorted(enumerate(op.axes), key=lambda pair: -pair[1]):  # so that no axis moves before its turn
        (start, length, stride), dropped = sizes[3 * at : 3 * at + 3], axis in op.dropped
        place = _places(start, None if dropped else length, stride) if moving[at] else None
        steps.append(ViewStep(None, Slice((axis,), (axis,) * dropped), (start, length, stride), None, place))
    return steps


def _places(start: int, length: int | None, stride: int) -> Array:
    """The indices of a slice, or without a length the one index."""
    if mode.constant is None:
        return copy_from_numpy(np.array(start if length is None else np.arange(length) * stride + start, np.int64))
    first = Tracked(mode.constant(encode(start, int64), int64))
    return (first if length is None else cast("Tracked", eager(Iota(), sizes=(length,)) * stride + first)).value


def look(base: Tracked, step: ViewStep) -> Tracked:
    if step.place is None:
        return eager.emit(step.op, [base], step.sizes)[0]
    return eager.emit(Gather(step.axis, False), [base, Tracked(step.place).placed(base.value.meta.device)])[0]


def look_through(base: Tracked, steps: Sequence[ViewStep]) -> Tracked:
    for step in steps:
        # A slice of a real value is taken at once, even under `jit`: it costs no kernel, and the program that reads it
        # is the same for every start. Only its gradient needs the op to be recorded.
        at_once = type(step.op) is Slice and step.place is None and type(base.value) is Array
        seen = apply_now(step.op, [base.value], step.sizes, None)[0][0] if at_once else None
        if seen is not None and not (base.edge and mode.grad):
            base = Tracked(seen)
            continue
        for part in with_moving_starts(step, base.shape):
            base = look(base, part)
        if seen is not None:
            base = Tracked(seen, base.edge)
    return base


def write_through(base: Tracked, steps: Sequence[ViewStep], new: Tracked) -> Tracked:
    """`base` with `new` in the place of what `steps` pick from it."""
    parents, parts, shape = [base], list[ViewStep](), base.shape
    for step in steps:
        parts += with_moving_starts(step, shape)
        shape = step.op.result_shape(shape, step.sizes)
    for step in parts[:-1]:
        parents.append(look(parents[-1], step))
    # If a parent shows an element twice, writing it back whole could put the old value over the new. So scatter.
    for count, (step, seen) in enumerate(zip(parts, [*parents[1:], new])):
        if step.repeats_elements(seen):
            new, parts = _scattered(parents[count], parts[count:], new), parts[:count]
            break
    result: Term = new
    for parent, step in reversed(list(zip(parents, parts))):
        if step.place is None:
            result = step.op.write_back(parent, result, step.sizes)
        else:
            result = eager(Scatter(step.axis, False, ""), parent, result, Tracked(step.place))
    return cast("Tracked", result)


def _scattered(base: Tracked, steps: list[ViewStep], new: Tracked) -> Tracked:
    """`write_through`, element by element. Places that show one element must agree, and one gets its gradient."""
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
    values = eager(WINDOWS_AGREE, landed(writers).eq(writers).select(new, plain), agreed)
    return cast("Tracked", put(base.reshape(flat), values).reshape(base.shape))
