"""The movement family: ops that pick and arrange elements without computing, and so are strided views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.emitter import Emitter, Gradients, Operand, Term, Use, named
from anfold._core.ir.extents import Extent, Shape, broadcast_shapes, differ, known, product
from anfold._core.ir.graph import producer
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite


class Movement(Op):
    linear = True

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        raise NotImplementedError

    def view(self, layout: Layout, sizes: Ints) -> Layout | None:
        """The lowering: where the result's elements lie, or None if no strides can say so."""
        raise NotImplementedError

    def overlapping_axes(self, rank: int, sizes: Ints) -> Ints:
        """The axes of the result, which has `rank`, along which a write through it may reach one element twice."""
        return ()

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        """`base` with `new` in the place of the elements that this op picks from it."""
        raise self.refuse("cannot write through a view in which several elements share one place. Clone it first")

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, self.result_shape(inputs[0].shape, sizes)),)


class Reshape(Movement):
    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        if differ([product(shape)], [product(sizes)]):
            raise self.refuse(f"cannot arrange the {product(shape)} elements of {list(shape)} as {list(sizes)}")
        return sizes

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [inputs[0].reshape(sizes)]

    def view(self, layout: Layout, sizes: Ints) -> Layout | None:
        return layout.reshape(sizes)

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        return new.reshape(base.shape)

    def backward(self, use: Use) -> Gradients:
        return [use.dout.reshape(use.inputs[0].shape)]

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        if (node := producer(inputs[0])) and node.op is self:
            return [node.inputs[0].reshape(sizes)]
        return inputs if inputs[0].shape == sizes else None


class Permute(Movement):
    order: Ints

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        if sorted(self.order) != list(range(len(shape))):
            raise self.refuse(f"{list(self.order)} is not an order of the axes of {list(shape)}")
        return tuple([shape[axis] for axis in self.order])

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [inputs[0].transpose(self.order)]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        return layout.permute(self.order)

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        return new.permute(inverse_order(self.order))

    def backward(self, use: Use) -> Gradients:
        return [use.dout.permute(inverse_order(self.order))]

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        if (node := producer(inputs[0])) and isinstance(node.op, Permute):
            return [node.inputs[0].permute([node.op.order[axis] for axis in self.order])]
        return None


class Broadcast(Movement):
    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        joined = broadcast_shapes(shape, sizes)
        if joined is None or differ(joined, sizes):
            raise self.refuse(f"cannot broadcast {list(shape)} to {list(sizes)}")
        return sizes

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [np.broadcast_to(inputs[0], sizes)]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        return layout.broadcast(sizes)

    def backward(self, use: Use) -> Gradients:
        return [use.dout.sum_to(use.inputs[0].shape)]

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        return inputs if inputs[0].shape == sizes else None


class Slice(Movement):
    """The sizes are a start, a length and a step for each of `axes`. Those in `dropped` have length one and vanish.

    Callers keep the slices inside their axes.
    """

    axes: Ints
    dropped: Ints

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        lengths = dict(zip(self.axes, sizes[1::3]))
        return tuple([lengths.get(axis, extent) for axis, extent in enumerate(shape) if axis not in self.dropped])

    def pick(self, array: NDArray[Any], sizes: Ints) -> NDArray[Any]:
        index: list[Any] = [slice(None)] * array.ndim
        for axis, start, length, step in zip(self.axes, sizes[::3], sizes[1::3], sizes[2::3]):
            index[axis] = start if axis in self.dropped else slice(start, start + length * step, step)
        picked: NDArray[Any] = array[(*index, ...)]
        return picked

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [self.pick(inputs[0], sizes)]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        for axis, start, length, step in zip(self.axes, sizes[::3], sizes[1::3], sizes[2::3]):
            if length and not (step > 0 and start >= 0 and start + (length - 1) * step < layout.shape[axis]):
                raise self.refuse(f"{length} steps of {step} from {start} leave an axis of size {layout.shape[axis]}")
            layout = layout.slice(axis, start, length, step)
        return layout.permute([axis for axis in range(len(layout.shape)) if axis not in self.dropped])

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        return base.emit(named("update", self, ""), base, new, sizes=sizes)

    def backward(self, use: Use) -> Gradients:
        return [self.write_back(use.emit.full(use.inputs[0].type, 0), use.dout, use.sizes)]


class Flip(Movement):
    axes: Ints

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        return shape

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [np.flip(inputs[0], self.axes)]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        for axis in self.axes:
            layout = layout.slice(axis, layout.shape[axis] - 1, layout.shape[axis], -1)
        return layout

    def backward(self, use: Use) -> Gradients:
        return [use.emit(self, use.dout)]


class Windows(Movement):
    """Sliding windows. The sizes are a length, a step and a dilation for each of `axes`.

    Each such axis then counts the windows, and a new last axis for each runs through one window.
    """

    axes: Ints

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        extents: list[Extent] = list(shape)
        for axis, length, step, dilation in zip(self.axes, sizes[::3], sizes[1::3], sizes[2::3]):
            room = shape[axis] - (length - 1) * dilation - 1
            if isinstance(room, int) and room < 0:
                raise self.refuse(f"a window of {length} with dilation {dilation} does not fit into {shape[axis]}")
            extents[axis] = room // step + 1
        return (*extents, *sizes[::3])

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        (x,) = inputs
        for axis, length, step, dilation in zip(self.axes, sizes[::3], sizes[1::3], sizes[2::3]):
            starts = np.arange(0, x.shape[axis] - (length - 1) * dilation, step)
            x = np.moveaxis(np.take(x, starts[:, None] + np.arange(length) * dilation, axis), axis + 1, -1)
        return [x]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        strides = list(layout.strides)
        for axis, step, dilation in zip(self.axes, sizes[1::3], sizes[2::3]):
            strides.append(strides[axis] * dilation)
            strides[axis] *= step
        return Layout(known(self.result_shape(layout.shape, sizes)), tuple(strides), layout.offset)

    def overlapping_axes(self, rank: int, sizes: Ints) -> Ints:
        axes = zip(self.axes, range(rank - len(self.axes), rank), sizes[::3], sizes[1::3], sizes[2::3])
        return tuple(a for *pair, length, step, dilation in axes if (length - 1) * dilation >= step for a in pair)

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        return base.emit(named("update", self, ""), base, new, sizes=sizes)

    def backward(self, use: Use) -> Gradients:
        zeros = use.emit.full(use.inputs[0].type, 0)
        return [use.emit(named("update", self, "add"), zeros, use.dout, sizes=use.sizes)]


class Dense(Movement):
    """The same tensor, held in row-major order: a request to the layout pass."""

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        return shape

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return inputs

    def view(self, layout: Layout, sizes: Ints) -> Layout | None:
        return layout if layout.is_row_major() else None

    def backward(self, use: Use) -> Gradients:
        return use.douts


class DenseRows(Dense):
    """The same tensor, with the elements along its last axis next to each other."""

    def view(self, layout: Layout, sizes: Ints) -> Layout | None:
        return layout if layout.strides[-1] == 1 or layout.shape[-1] == 1 else None


class Concat(Op):
    """Joins its operands along an axis. Their producers write straight into the result, row-major if `dense`."""

    axis: int
    dense: bool = False
    linear = True

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        first, axis = inputs[0], self.axis
        total: Extent = 0
        for part in inputs:
            rest, expected = (t.shape[:axis] + t.shape[axis + 1 :] for t in (part, first))
            if part.dtype is not first.dtype or len(part.shape) != len(first.shape) or differ(rest, expected):
                raise self.refuse(f"cannot join {first} and {part} along axis {axis}")
            total = total + part.shape[axis]
        return (TensorType(first.dtype, (*first.shape[:axis], total, *first.shape[axis + 1 :])),)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        return [np.concatenate(inputs, self.axis)]

    def backward(self, use: Use) -> Gradients:
        return use.emit.apply(Split(self.axis), use.douts, tuple(part.shape[self.axis] for part in use.inputs))


class Split(Composite):
    """Consecutive slices, with the sizes as their lengths. One concatenation is the gradient of them all."""

    axis: int
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        parts: list[Term] = []
        start: Extent = 0
        for length in sizes:
            parts.append(inputs[0].slice(self.axis, start, length))
            start = start + length
        return parts

    def backward(self, use: Use) -> Gradients:
        return [use.emit.concat(use.douts, self.axis)]


class Unbind(Composite):
    """The `count` slices along an axis, without that axis."""

    axis: int
    count: int
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [emit(Slice((self.axis,), (self.axis,)), inputs[0], sizes=(i, 1, 1)) for i in range(self.count)]

    def backward(self, use: Use) -> Gradients:
        return [use.emit(Stack(self.axis), *use.douts)]


class Stack(Composite):
    axis: int
    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [emit.concat([part.unsqueeze(self.axis) for part in inputs], self.axis)]

    def backward(self, use: Use) -> Gradients:
        return use.emit.apply(Unbind(self.axis, len(use.inputs)), use.douts)


def pad(x: Term, amounts: dict[int, tuple[int, int]], fill: Operand = 0, dense: bool = False) -> Term:
    """`x` with `fill` before and after it along some axes. A negative amount cuts elements off."""
    for axis, (before, after) in sorted(amounts.items(), reverse=True):
        if before < 0 or after < 0:
            (extent,) = known([x.shape[axis]])
            total, length = extent + before + after, max(0, extent + min(before, 0) + min(after, 0))
            x = x.slice(axis, -min(before, 0), length)
            before = min(max(before, 0), total - length)
            after = total - length - before
        if before or after:
            first, last = ((*x.shape[:axis], amount, *x.shape[axis + 1 :]) for amount in (before, after))
            filler = x.lift(fill)
            x = x.emit(Concat(axis, dense), filler.broadcast(first), x, filler.broadcast(last))
    return x
