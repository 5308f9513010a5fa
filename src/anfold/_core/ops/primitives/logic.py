"""Comparisons, operations on bits, and checks made while a program runs."""

from collections.abc import Sequence

import numpy as np

from anfold._core.ir.dtypes import BITS, INTEGERS, DType, bool_, int64
from anfold._core.ir.emitter import Gradients, Use
from anfold._core.ir.op import Arrays
from anfold._core.loops.scalars import Check, LoopBuilder, Scalar
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.support.errors import error
from anfold._core.support.sizes import pure


class Comparison(Elementwise):
    def result_dtype(self, operands: Sequence[DType]) -> DType:
        super().result_dtype(operands)
        return bool_


class Eq(Comparison):
    reference = np.equal


class Ne(Comparison):
    reference = np.not_equal


class Lt(Comparison):
    reference = np.less


class Le(Comparison):
    reference = np.less_equal


class BitwiseNot(Elementwise):
    dtypes = BITS
    function = "not"
    reference = np.invert


class BitwiseAnd(Elementwise):
    dtypes = BITS
    function = "and"
    reference = np.bitwise_and


class BitwiseOr(Elementwise):
    dtypes = BITS
    function = "or"
    reference = np.bitwise_or


class BitwiseXor(Elementwise):
    dtypes = BITS
    function = "xor"
    reference = np.bitwise_xor


class ShiftLeft(Elementwise):
    dtypes = INTEGERS
    function = "shl"
    reference = np.left_shift


class ShiftRight(Elementwise):
    dtypes = INTEGERS
    function = "shr"
    reference = np.right_shift


@pure
def _with_sizes(message: str, sizes: tuple[int, ...]) -> str:
    return message.format(*sizes, value="{}")


class Require(Elementwise):
    """`require(x, condition)` is `x`, and raises `kind` for the user's op `caller` where the condition is false.

    `message` may hold `{value}` for the offending element, as an integer, and `{0}`, `{1}`... for the sizes.
    Failed elements become zero, so that an index which was checked is safe to use before the program has stopped.
    """

    kind: type[Exception]
    caller: str
    message: str
    has_effect = True

    def result_dtype(self, operands: Sequence[DType]) -> DType:
        return operands[0]

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        x, condition = np.broadcast_arrays(*inputs)
        if not condition.all():
            raise error(self.kind, self.caller, self.message.format(*sizes, value=x[~condition].astype(np.int64)[0]))
        return [x]

    def lower(self, loop: LoopBuilder, operands: Sequence[Scalar], sizes: tuple[int, ...]) -> Scalar:
        x, condition = operands
        message = _with_sizes(self.message, sizes)
        loop.check(condition, loop.cast(x, int64), Check(self.kind, self.caller, message))
        return loop.apply("select", condition, x, loop.literal(0, x.dtype))

    def partials(self, use: Use) -> Gradients:
        return use.dout, None
