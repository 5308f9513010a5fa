"""Python's operators on tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from anfold._core.functions.creation import tensor
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.support.errors import error
from anfold._core.support.foreign import is_from_pytorch, type_name
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import FULL_FLOATS, arranged_like, constant

Operator = Callable[[Tensor, Any], Tensor]

OPERANDS: Any = (Tensor, float, int, np.number, np.bool_)


def forward(function: Callable[[Any, Any], Tensor]) -> Operator:
    """`tensor op other`. An array counts as a tensor, and anything else that is no number is left to its own type."""

    def operator(self: Tensor, other: Any) -> Any:
        if isinstance(other, OPERANDS):
            return function(self, other)
        if is_from_pytorch(other, "Tensor"):  # Python would say "'Tensor' and 'Tensor'", or for == just False
            raise error(TypeError, function.__name__, f"the other operand is {type_name(other)}")
        return function(self, tensor(other)) if isinstance(other, np.ndarray) else NotImplemented

    return operator


def reflected(function: Callable[[Any, Any], Tensor]) -> Operator:
    return forward(functools.wraps(function)(lambda self, other: function(other, self)))


def direct(op: Elementwise, function: Callable[[Any, Any], Tensor]) -> Operator:
    """`forward(function)`, going straight to `op` for floats that need no promotion."""
    general = forward(function)

    def operator(self: Tensor, other: Any) -> Tensor:
        dtype = self._type.dtype
        if dtype in FULL_FLOATS:
            if type(other) is float:
                other = constant(other, dtype)
            if isinstance(other, Tensor) and other._type.dtype is dtype:
                result = apply(op, self, other)
                return result if self._layout is None else arranged_like(result, (self, other))
        return general(self, other)

    return operator
