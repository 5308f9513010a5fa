"""The elementwise family: operands broadcast, and each result depends on one element of each."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from anfold._core.ir.dtypes import ALL, DType
from anfold._core.ir.emitter import Gradients, Term, Use
from anfold._core.ir.extents import Shape, broadcast_shapes
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.loops.scalars import LoopBuilder, Scalar


class Elementwise(Op):
    """A member gives `reference` and its derivative. It lowers to the loop function of its name unless it says more."""

    dtypes: ClassVar[frozenset[DType]] = ALL
    reference: ClassVar[Callable[..., Any]]
    function: ClassVar[str] = ""
    costly: ClassVar[bool] = False  # worth keeping rather than computing again

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if any(dtype is not operands[0] for dtype in operands):
            raise self.refuse(f"expected operands of one dtype, got {' and '.join(d.name for d in operands)}")
        if operands[0] not in self.dtypes:
            raise self.refuse(f"is not defined for {operands[0].name}")
        return operands[0]

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        shape = inputs[0].shape
        for operand in inputs[1:]:
            joined = broadcast_shapes(shape, operand.shape)
            if joined is None:
                raise self.refuse(f"shapes {' and '.join(str(list(t.shape)) for t in inputs)} do not broadcast")
            shape = joined
        return (TensorType(self.result_dtype([operand.dtype for operand in inputs]), shape),)

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [type(self).reference(*inputs)]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        return loop.apply(self.function or self.name, *operands)

    def partials(self, use: Use) -> Gradients:
        """The gradients at the result's shape."""
        return super().backward(use)

    def backward(self, use: Use) -> Gradients:
        return [
            partial.sum_to(operand.shape) if wanted and partial is not None else None
            for operand, partial, wanted in zip(use.inputs, self.partials(use), use.wants)
        ]


class Unary(Elementwise):
    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        raise NotImplementedError

    def backward(self, use: Use) -> Gradients:
        return [self.gradient(use.inputs[0], use.out, use.dout)]


class Binary(Elementwise):
    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        raise NotImplementedError

    def partials(self, use: Use) -> Gradients:
        x, y = use.inputs
        return self.gradient(x, y, use.out, use.dout)
