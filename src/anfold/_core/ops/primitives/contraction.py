"""The contraction family: one primitive that matrix products, convolution and attention are all lowered to."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anfold._core.ir.dtypes import NUMBERS, widened
from anfold._core.ir.emitter import Emitter, Gradients, Term, Use
from anfold._core.ir.extents import Shape, differ
from anfold._core.ir.layout import Ints
from anfold._core.ir.op import Arrays, Op
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.composite import Composite


class Groups(NamedTuple):
    """The axes of a contraction's operands, by their role."""

    batch: range
    rows: range  # of the left operand
    left_depth: range
    right_depth: range
    columns: range  # of the right operand


class Contract(Op):
    """[batch..., rows..., depth...] times [batch..., depth..., columns...] gives [batch..., rows..., columns...].

    The attributes count the batch and depth axes.
    """

    batch: int
    depth: int
    name = "matmul"

    def groups(self, left_rank: int, right_rank: int) -> Groups:
        batch, inner, outer = self.batch, left_rank - self.depth, self.batch + self.depth
        return Groups(
            range(batch), range(batch, inner), range(inner, left_rank), range(batch, outer), range(outer, right_rank)
        )

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        left, right = inputs
        inner, outer = len(left.shape) - self.depth, self.batch + self.depth
        if left.dtype is not right.dtype or left.dtype not in NUMBERS:
            raise self.refuse(f"cannot multiply {left.dtype.name} by {right.dtype.name}")
        if differ(left.shape[: self.batch] + left.shape[inner:], right.shape[:outer]):
            raise self.refuse(f"cannot multiply {list(left.shape)} by {list(right.shape)}")
        return (TensorType(left.dtype, left.shape[:inner] + right.shape[outer:]),)

    def evaluate(self, inputs: Arrays, sizes: Ints) -> Arrays:
        left, right = (x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs)
        axes = self.groups(left.ndim, right.ndim)
        columns = [left.ndim + axis for axis in axes.columns]
        right_labels = [*axes.batch, *axes.left_depth, *columns]
        arguments: Any = (left, range(left.ndim), right, right_labels, [*axes.batch, *axes.rows, *columns])
        return [np.einsum(*arguments, optimize=left.dtype.kind == "f")]

    def backward(self, use: Use) -> Gradients:
        (left, right), dleft, dright = use.inputs, None, None
        axes, dout = self.groups(left.rank, right.rank), use.dout.cast(left.dtype)
        if use.wants[0]:
            turned = right.permute((*axes.batch, *axes.columns, *axes.right_depth))
            dleft = use.emit(Contract(self.batch, len(axes.columns)), dout, turned)
        if use.wants[1]:
            turned = left.permute((*axes.batch, *axes.left_depth, *axes.rows))
            dright = use.emit(Contract(self.batch, len(axes.rows)), turned, dout)
        return dleft, dright


class WideContract(Contract):
    """A contraction that leaves the sums of half-precision operands in float32, for a caller that rounds later.

    Widening the operands would give the same values, but would keep the product off the processor's matrix unit.
    For the same reason the gradients are products in the operands' dtype.
    """

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        (result,) = super().infer(inputs, sizes)
        return (TensorType(widened(result.dtype), result.shape),)


class Linear(Composite):
    """`linear(x, weight[, bias])`, with a weight of [out, in], or of [in, out] if it is `transposed`.

    The weight's gradient comes out in the weight's own order.
    """

    transposed: bool = False

    def right_operand(self, weight: Term) -> Term:
        """The weight as [in, out]."""
        return weight if self.transposed else weight.transpose()

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        x, weight, *bias = inputs
        shape = weight.shape[::-1] if self.transposed else weight.shape
        if any(other.dtype is not x.dtype for other in inputs) or x.dtype not in NUMBERS:
            raise self.refuse(f"expected numbers of one dtype, got {', '.join(t.dtype.name for t in inputs)}")
        if not x.shape or len(shape) != 2 or differ(x.shape[-1:], shape[1:]):
            raise self.refuse(
                f"cannot multiply an input of {list(x.shape)} by a weight of {list(weight.shape)}: "
                "the input's last size must equal the weight's second"
            )
        if bias and differ(bias[0].shape, shape[:1]):
            raise self.refuse(f"a bias of {list(bias[0].shape)} does not fit a weight of {list(weight.shape)}")
        return (TensorType(x.dtype, (*x.shape[:-1], shape[0])),)

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        x, weight, *bias = (term.widen() for term in inputs)
        product = emit(Contract(0, 1), x, self.right_operand(weight))
        return [(product + bias[0] if bias else product).cast(inputs[0].dtype)]

    def backward(self, use: Use) -> Gradients:
        (x, weight, *bias), dout, rows = use.inputs, use.dout, range(use.dout.rank - 1)
        left, right = (x, dout) if self.transposed else (dout, x)
        dx = use.emit(Contract(0, 1), dout, weight.transpose() if self.transposed else weight) if use.wants[0] else None
        dweight = use.emit(Contract(0, len(rows)), left.permute((len(rows), *rows)), right) if use.wants[1] else None
        return dx, dweight, *[dout.sum(rows) for _ in bias]
