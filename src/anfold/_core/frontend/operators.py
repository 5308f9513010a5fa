"""Python's operators on tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anfold._core.frontend.creation import tensor
from anfold._core.frontend.host_scalars import HostScalar
from anfold._core.frontend.promotion import binary
from anfold._core.frontend.tensor import Tensor
from anfold._core.ops.elementwise import Elementwise

Operator = Callable[[Tensor, Any], Tensor]

OPERANDS: Any = (Tensor, float, int, np.number, np.bool_, HostScalar)


def forward(function: Callable[[Any, Any], Tensor]) -> Operator:
    """`tensor op other`. An array counts as a tensor, and anything else that is no number is left to its own type."""

    def operator(self: Tensor, other: Any) -> Any:
        if isinstance(other, OPERANDS):
            return function(self, other)
        return function(self, tensor(other)) if isinstance(other, np.ndarray) else NotImplemented

    return operator


def reflected(function: Callable[[Any, Any], Tensor]) -> Operator:
    return forward(lambda self, other: function(other, self))


def direct(op: Elementwise, floats: bool = False) -> Operator:
    """`forward` for one primitive, in fewer calls."""
    general = forward(lambda self, other: binary(op, self, other, floats))

    def operator(self: Tensor, other: Any) -> Tensor:
        return binary(op, self, other, floats) if isinstance(other, OPERANDS) else general(self, other)

    return operator
