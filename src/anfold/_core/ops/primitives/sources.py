"""Ops without operands. Kernels compute their elements where they are read, so they take no memory."""

from collections.abc import Sequence

import numpy as np

from anfold._core.ir.dtypes import DType, Number, decode, int64
from anfold._core.ir.emitter import Term
from anfold._core.ir.extents import Shape
from anfold._core.ir.graph import Value, producer
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types


class Generated(Op):
    differentiable = False


class Constant(Generated):
    """A number, held as bits so that -0.0 and each NaN equal only themselves."""

    dtype: DType
    bits: bytes

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(self.dtype, ()),)

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [np.frombuffer(self.bits, self.dtype.numpy).reshape(())]


class Size(Generated):
    """A symbolic extent as a number. It becomes a constant when its symbols are bound."""

    dtype: DType

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(self.dtype, ()),)


class Iota(Generated):
    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (TensorType(int64, sizes),)

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        return [np.arange(sizes[0])]


def is_generated(value: Value) -> bool:
    return value.node is not None and isinstance(value.node.op, Generated)


def constant_value(term: Term) -> Number | None:
    """The number that `term` is, if it is a constant."""
    node = producer(term)
    return decode(node.op.bits, node.op.dtype) if node is not None and isinstance(node.op, Constant) else None


def other_than(number: Number, operands: Sequence[Term]) -> list[Term] | None:
    """The other of two operands, if one is the constant `number`."""
    for constant, other in (operands, operands[::-1]):
        if constant_value(constant) == number:
            return [other]
    return None
