"""The ops that this backend's passes put into a graph."""

import math

from anfold._core.ir.dtypes import float32, widened
from anfold._core.ir.extents import Shape
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType, Types
from anfold._core.ops.lowered.physical import Physical, flat
from anfold._core.ops.primitives.contraction import Contract


class RoundedContract(Contract, Physical):
    """A contraction that rounds its operands, each float32 or bfloat16, to bfloat16, and sums in float32."""

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return Contract.infer(self, tuple(TensorType(float32, shape) for _, shape in inputs), sizes)


class Product(Physical):
    """Row-major [batch..., rows..., columns...] from `left` and `right`, laid out as a contraction's operands."""

    left: Layout
    right: Layout
    batch: int
    depth: int
    rounds: bool = False  # as a `RoundedContract` does

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        shape = self.left.shape[: -self.depth] + self.right.shape[self.batch + self.depth :]
        return (flat(widened(inputs[0].dtype), math.prod(shape)),)


class Transposition(Physical):
    """A row-major copy of the elements at `view`, which are adjacent along an axis other than its last."""

    view: Layout

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return (flat(inputs[0].dtype, self.view.size),)
