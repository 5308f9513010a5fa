"""Makes views: tensors that share the storage of another, and show its value through a chain of movement ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from anfold._core.differentiation import tape
from anfold._core.differentiation.mode import mode
from anfold._core.differentiation.tape import Edge, edge_of
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.ops.primitives.movement import Movement, Slice
from anfold._core.runtime.arrays import Array
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.storage import ViewStep, look, look_through, with_moving_starts


def view(op: Movement, x: Tensor, sizes: Ints = ()) -> Tensor:
    """The result of a movement op: it shares the elements of `x` if PyTorch's strides would allow that."""
    layout, step = _seen_through(op, x._logical_layout(), sizes), ViewStep(x._view, op, sizes, x._layout)
    if layout is None:
        return apply(op, x, sizes=sizes)
    if type(op) is Slice and mode.trace is not None:
        parts = None if x._piece is None else with_moving_starts(step, x._shape)
        if parts is None or parts[0] is not step:
            version, base = x._storage.version, x._tracked()
            seen = look_through(base, [step]) if parts is None else functools.reduce(look, parts, base)
            return _new_view(x, step, layout, version, seen.value, seen.edge)
    return _views(op, x, sizes, [step], [layout])[0]


Picks: TypeAlias = Callable[[Any, Shape], Sequence[tuple[Slice, Ints]]]


def views(op: Op, x: Tensor, sizes: Shape, picks: Picks) -> list[Tensor]:
    """The results of `op` on `x`. Each is the view that the matching slice and sizes of `picks(op, sizes)` give."""
    steps, layouts = _sliced(op, sizes, picks, x._type.shape, x._layout)
    if x._view is not None:
        steps = [ViewStep(x._view, *step[1:]) for step in steps]
    return _views(op, x, sizes, steps, layouts)


@functools.lru_cache(maxsize=8192)
def _seen_through(op: Movement, layout: Layout, sizes: Ints) -> Layout | None:
    return op.view(layout, sizes)


@functools.lru_cache(maxsize=512)
def _sliced(
    op: Op, sizes: Shape, picks: Picks, shape: Ints, layout: Layout | None
) -> tuple[Sequence[ViewStep], Sequence[Layout]]:
    steps = [ViewStep(None, pick, at, layout) for pick, at in picks(op, sizes)]
    return steps, [pick.view(layout or Layout.dense(shape), at) for pick, at in picks(op, sizes)]


def _views(op: Op, x: Tensor, sizes: Shape, steps: Sequence[ViewStep], layouts: Sequence[Layout]) -> list[Tensor]:
    piece, trace = x._piece, mode.trace
    if piece is not None and trace is not None and (mode.grad or x._slot[1] is None):
        base = x if x._base is None else x._base
        if (
            trace.piece is piece
            and (results := trace.defer(op, (x,), sizes))
            and piece.add_views(results, base, steps, layouts)
        ):
            return results
    edge, version = x._grad_edge(), x._storage.version
    values, entry = tape.apply(op, [x._read()], sizes, [edge])
    return [
        _new_view(x, step, layout, version, value, edge_of(entry, index))
        for index, (value, step, layout) in enumerate(zip(values, steps, layouts))
    ]


def pending_select(x: Tensor, axis: int, place: Tensor) -> Tensor:
    """The view of `x` at a checked place along `axis` that is only known once the jitted call's program runs."""
    first, sizes, layout, version = Slice((axis,), (axis,)), (0, 1, 1), x._logical_layout(), x._storage.version
    step = ViewStep(x._view, first, sizes, layout, place._placed(x._device)._read())
    seen = look_through(x._tracked(), [step])
    return _new_view(x, step, first.view(layout, sizes), version, seen.value, seen.edge)


def _new_view(x: Tensor, step: ViewStep, layout: Layout, version: int, value: Array, edge: Edge | None) -> Tensor:
    """The handle one `step` on from `x`, which shows `value` as long as their storage stays at `version`."""
    tensor, base = object.__new__(Tensor), x if x._base is None else x._base
    tensor._storage, tensor._type, tensor._edge = x._storage, value.type, edge
    tensor._view, tensor._layout = step, layout
    if mode.grad or base._edge is None:
        tensor._base, tensor._base_edge = base, base._edge
    else:
        tensor._cut_off = True
    tensor._remember(version, x._storage.value, value)
    return tensor
