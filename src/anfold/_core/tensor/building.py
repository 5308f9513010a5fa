"""Building blocks of the public functions. They trust their arguments, and make no views.

Those that have nothing to do return their operand itself, which a public function must not pass off as a new tensor.
"""

from __future__ import annotations

from collections.abc import Iterable

from anfold._core.differentiation.mode import mode
from anfold._core.ir.dtypes import DType, Number
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.arrangement import Fill
from anfold._core.ops.primitives.logic import Require
from anfold._core.ops.primitives.movement import Broadcast, Permute, Reshape, Slice
from anfold._core.ops.primitives.sources import Iota
from anfold._core.runtime.device import CPU
from anfold._core.tensor.arguments import check_limits
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import literal


class BadElementError(RuntimeError):
    """An element outside the range that an op accepts."""


def fresh(x: Tensor, shape: Ints | None = None) -> Tensor:
    """A new row-major tensor with the elements of `x`. Values are immutable, so nothing needs to be copied yet."""
    return apply(Reshape(), x, sizes=x._shape if shape is None else check_limits(shape))


def reshaped(x: Tensor, shape: Ints) -> Tensor:
    return x if x._shape == shape else fresh(x, shape)


def permuted(x: Tensor, order: Iterable[int]) -> Tensor:
    order = tuple(order)
    return x if order == tuple(range(len(order))) else apply(Permute(order), x)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(len(x._shape)) if axis != source]
    return permuted(x, (*order[:destination], source, *order[destination:]))


def stretched(x: Tensor, shape: Ints) -> Tensor:
    return x if x._shape == shape else apply(Broadcast(), x, sizes=check_limits(shape))


def sliced(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x if length == x._shape[axis] else apply(Slice((axis,), ()), x, sizes=(start, length, 1))


def flattened(x: Tensor) -> Tensor:
    return reshaped(x, (x._type.size,))


def at_least_1d(x: Tensor) -> Tensor:
    return x if x._type.shape else fresh(x, (1,))


def filled(x: Tensor, shape: Ints) -> Tensor:
    """A new tensor of `x` broadcast to `shape`. Under `jit` it takes no memory until something needs it to."""
    return apply(Fill() if mode.trace is None else Broadcast(), x, sizes=shape)


def repeated(number: Number, dtype: DType, shape: Ints, other: Tensor | None) -> Tensor:
    """On the device of `other`, or else on the CPU."""
    return filled(beside(literal(number, dtype), other), check_limits(shape))


def iota(extent: int, other: Tensor | None, axes_after: int = 0) -> Tensor:
    """0, 1, 2, ... as int64, shaped to broadcast along the axis that has `axes_after` more behind it."""
    return reshaped(beside(apply(Iota(), sizes=check_limits((extent,))), other), (extent,) + (1,) * axes_after)


def beside(x: Tensor, other: Tensor | None) -> Tensor:
    """`x` on the device of `other`, unless that is the CPU."""
    return x if other is None or other._device is CPU else x._placed(other._device)


def require(x: Tensor, condition: Tensor, caller: str, message: str) -> Tensor:
    """`x`, and an error for the user's op `caller` when the program finds the condition false anywhere."""
    return apply(Require(BadElementError, caller, message), x, condition)
