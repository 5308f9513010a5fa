"""Elementwise arithmetic, rounding and conversion."""

from collections.abc import Sequence

import numpy as np

from anfold._core.ir.dtypes import FLOATS, INTEGERS, NUMBERS, DType, bool_, int64
from anfold._core.ir.emitter import Gradients, Term, Use, Zero
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Arrays
from anfold._core.loops.scalars import LoopBuilder, Scalar
from anfold._core.ops.primitives.elementwise import Binary, Elementwise, Unary
from anfold._core.ops.primitives.sources import constant_value, other_than


class Copy(Unary):
    linear = True
    reference = np.copy

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        return operands[0]

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout


class Recomputed(Copy):
    """Its operand, which is computed for a second time. Fusion must not move that work back to the first."""


class LayoutLike(Elementwise):
    """The second operand, computed in the memory order of the first, so that what reads both can be one kernel."""

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return operands[1]

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [np.broadcast_arrays(*inputs)[1]]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        return operands[1]

    def partials(self, use: Use) -> Gradients:
        return None, use.dout


class Cast(Unary):
    dtype: DType
    linear = True

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return self.dtype

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        (x,) = inputs
        if self.dtype in INTEGERS and x.dtype.kind == "f":
            # What does not fit becomes the lowest int64 on every processor. NumPy's own cast saturates on Arm.
            x = np.where(np.abs(x) < 2.0**63, x, -(2.0**63))
        return [x.astype(np.int64) if self.dtype in INTEGERS else x]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        (x,) = operands
        if x.dtype.is_floating_point and self.dtype in INTEGERS:
            x = loop.cast(x, int64)  # narrow integers then wrap, as PyTorch's do
        return loop.cast(x, self.dtype)

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout.cast(x.dtype)

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        return inputs if inputs[0].dtype is self.dtype else None


class Neg(Unary):
    dtypes = NUMBERS
    linear = True
    reference = np.negative

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return -dout


class Abs(Unary):
    dtypes = NUMBERS
    reference = np.abs

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout * x.call("sign")


class Stepped(Unary):
    """Constant between its steps."""

    dtypes = FLOATS

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return dout.emit.full(x.type, 0)


class Sign(Stepped):
    dtypes = NUMBERS

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [(inputs[0] > 0).astype(np.int8) - (inputs[0] < 0)]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        (x,) = operands
        zero = loop.literal(0, x.dtype)
        above, below = loop.apply("lt", zero, x), loop.apply("lt", x, zero)
        return loop.apply("sub", loop.cast(above, x.dtype), loop.cast(below, x.dtype))


class Floor(Stepped):
    reference = np.floor


class Ceil(Stepped):
    reference = np.ceil


class Trunc(Stepped):
    reference = np.trunc


class Round(Stepped):
    """To the nearest whole number, and to the even one at a tie."""

    reference = np.rint


class Add(Binary):
    reference = np.add

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout, dout


class Sub(Binary):
    dtypes = NUMBERS
    reference = np.subtract

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout, -dout


class Mul(Binary):
    reference = np.multiply

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout * y, dout * x

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        return other_than(1, inputs)


class Div(Binary):
    dtypes = FLOATS
    reference = np.divide

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout / y, -dout * (x / y / y)

    def fold(self, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term] | None:
        return inputs[:1] if constant_value(inputs[1]) == 1 else None


class Quotient(Binary):
    """Integer division towards zero. Dividing by zero gives zero; callers refuse that first with `Require`."""

    dtypes = INTEGERS
    function = "div"
    costly = True

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        x, y = inputs
        return [(x - np.fmod(x, y)) // y]


class Fmod(Binary):
    """The remainder of division towards zero, which has the sign of the dividend."""

    dtypes = NUMBERS
    function = "rem"
    costly = True
    reference = np.fmod

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout, -dout * (x / y).call("trunc")


class Copysign(Binary):
    dtypes = FLOATS
    reference = np.copysign

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return dout * x.call("sign") * out.call("sign"), dout.emit.full(out.type, 0)


class Maximum(Binary):
    """NaN if either operand is. Equal operands share the gradient."""

    function = "max"
    reference = np.maximum

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        share = x.eq(y).select(dout * 0.5, dout)
        return (x < y).select(0, share), (x > y).select(0, share)


class Minimum(Binary):
    function = "min"
    reference = np.minimum

    def gradient(self, x: Term, y: Term, out: Term, dout: Term) -> Gradients:
        return Maximum().gradient(y, x, out, dout)


class Where(Elementwise):
    function = "select"
    reference = np.where

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        if operands[0] is not bool_:
            raise self.refuse(f"expected a bool condition, got {operands[0].name}")
        return super().result_dtype(operands[1:])

    def partials(self, use: Use) -> Gradients:
        condition = use.inputs[0]
        return None, condition.select(use.dout, 0), condition.select(0, use.dout)


def present(gradient: Term | None) -> Term | None:
    """The gradient, unless it is a symbolic zero."""
    return None if isinstance(gradient, Zero) else gradient


class Relu(Unary):
    dtypes = NUMBERS

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [np.where(inputs[0] < 0, 0, inputs[0])]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        (x,) = operands
        zero = loop.literal(0, x.dtype)
        return loop.apply("select", loop.apply("lt", x, zero), zero, x)

    def gradient(self, x: Term, out: Term, dout: Term) -> Term:
        return (out <= 0).select(0, dout)
