"""Ops that arrange elements for the frontend: diagonals, and tensors that fill memory of their own."""

from collections.abc import Sequence

import numpy as np

from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Arrays
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Concat, Dense, Movement, Slice


class Fill(Composite):
    """Its operand, broadcast to the sizes and written out in row-major order."""

    linear = True

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return [emit(Dense(), emit(Copy(), inputs[0].broadcast(sizes)))]


class PadSequences(Composite):
    """`(filler, sequences...)` as [sequences, steps, ...]. The start of `filler` brings each up to its length."""

    fills_start: bool

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(inputs[0].dtype, (len(inputs) - 1, *inputs[0].shape)),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        filler, parts = inputs[0], []
        for x in inputs[1:]:
            rest = filler.slice(0, 0, filler.shape[0] - x.shape[0])
            parts += [rest, x] if self.fills_start else [x, rest]
        return [emit(Concat(0, True), *parts).reshape((len(inputs) - 1, *filler.shape))]

    def backward(self, use: Use) -> Gradients:
        """The filler is a constant."""
        pick, gradients = Slice((0, 1), (0,)), []
        for place, x in enumerate(use.inputs[1:]):
            start = use.inputs[0].shape[0] - x.shape[0] if self.fills_start else 0
            gradients.append(use.emit(pick, use.dout, sizes=(place, 1, 1, start, x.shape[0], 1)))
        return None, *gradients


class Diagonal(Movement):
    """Two axes give way to a last one that walks along both. The sizes are its start on each, and its length."""

    first: int
    second: int

    def _others(self, rank: int) -> list[int]:
        return [axis for axis in range(rank) if axis not in (self.first, self.second)]

    def result_shape(self, shape: Shape, sizes: Shape) -> Shape:
        return (*[shape[axis] for axis in self._others(len(shape))], sizes[2])

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        steps = np.arange(sizes[2])
        return [np.moveaxis(inputs[0], (self.first, self.second), (-2, -1))[..., sizes[0] + steps, sizes[1] + steps]]

    def view(self, layout: Layout, sizes: Ints) -> Layout:
        down, across = layout.strides[self.first], layout.strides[self.second]
        shape, strides, offset = layout.permute(self._others(len(layout.shape)))
        start = sizes[0] * down + sizes[1] * across if sizes[2] else 0
        return Layout((*shape, sizes[2]), (*strides, down + across), offset + start)

    def write_back(self, base: Term, new: Term, sizes: Shape) -> Term:
        return base.emit(Update(self, ""), base, new, sizes=sizes)

    def backward(self, use: Use) -> Gradients:
        return [self.write_back(use.emit.full(use.inputs[0].type, 0), use.dout, use.sizes)]
