"""Ops for a GPU: the work that NVIDIA's libraries do whole."""

from typing import Any

from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.ops.lowered.physical import Physical


class Routine(Physical):
    """One launch that is no loop nest, with row-major results of these types. `call` is a library's plan for it."""

    results: Types
    call: Any = None

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.results


class MatrixProduct(Routine):
    """[batch, rows, depth] times [batch, depth, columns], plus any [columns]. Without a `call`, it is generated."""


class Affine(Routine):
    """[rows..., depth] times [depth, columns], plus [columns], before it is known how its operands lie."""


class Cudnn(Routine):
    """Its operands are row-major and aligned."""
