"""Work that a backend runs whole, by a library or a kernel of its own."""

from typing import Any

from anfold._core.ir.extents import Shape
from anfold._core.ir.types import Types
from anfold._core.ops.lowered.physical import Physical


class Routine(Physical):
    """One launch that is no loop nest, with row-major results of these types. `call` is a library's plan for it."""

    results: Types
    call: Any = None
    flops: int = 0  # for reports

    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return self.results
