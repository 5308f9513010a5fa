"""PyTorch's dtype promotion, and elementwise calls on tensors and numbers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from anfold._core.backends.arrays import copy_from_numpy
from anfold._core.differentiation.mode import mode
from anfold._core.frontend.host_scalars import HostScalar
from anfold._core.frontend.tensor import Tensor, apply
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType, Kind, Number
from anfold._core.ir.layout import Layout
from anfold._core.ops.arithmetic import Cast
from anfold._core.ops.elementwise import Elementwise
from anfold._core.ops.sources import Constant
from anfold._core.support.errors import error
from anfold._core.support.lru import LruCache

Operand: TypeAlias = Tensor | Number | HostScalar


class Defaults:
    dtype: DType = dtypes.float32


defaults = Defaults()
_scalars: LruCache[Tensor] = LruCache(1024)


def promote_types(first: DType, second: DType) -> DType:
    """The smallest dtype that is no narrower than either, and of no lower kind."""
    if first is second or first.kind != second.kind:
        return first if first.kind > second.kind else second
    narrow, wide = sorted((first, second), key=lambda dtype: dtype.itemsize)
    if narrow.itemsize == wide.itemsize:
        return dtypes.float32 if wide.is_floating_point else dtypes.int16
    return wide


def number_dtype(number: object, op: str) -> DType:
    if isinstance(number, bool | np.bool_):
        return dtypes.bool_
    if isinstance(number, int | np.integer):
        return dtypes.int64
    if isinstance(number, float | np.floating | HostScalar):
        return defaults.dtype
    raise error(TypeError, op, f"expected a tensor or a number, got {type(number).__name__}")


def common_dtype(op: str, operands: Sequence[Operand]) -> DType:
    """Tensors with axes decide. 0-d tensors, and then numbers, count only if they are of a higher kind."""
    classes: tuple[list[DType], ...] = ([], [], [])
    for operand in operands:
        if isinstance(operand, Tensor):
            classes[0 if operand._type.shape else 1].append(operand._type.dtype)
        else:
            classes[2].append(number_dtype(operand, op))
    result, *weaker = (functools.reduce(promote_types, members) for members in classes if members)
    for dtype in weaker:
        result = dtype if dtype.kind > result.kind else result
    return result


def constant(number: Number | HostScalar, dtype: DType) -> Tensor:
    """A 0-d tensor to use as an operand. It may be shared, so it must never be written or reach the user."""
    if isinstance(number, HostScalar):
        return number.as_tensor(dtype)
    if mode.trace is not None:
        return apply(Constant(dtype, dtypes.encode(number, dtype)))
    key = (dtype, number, number == 0 and math.copysign(1, number))
    tensor = _scalars.get(key)
    if tensor is None:
        value = np.frombuffer(dtypes.encode(number, dtype), dtype.numpy).reshape(())
        tensor = _scalars.put(key, Tensor._wrap(copy_from_numpy(value)))
    return tensor


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`; itself if it is one already."""
    if not isinstance(operand, Tensor):
        return constant(operand, dtype)
    return operand if operand._type.dtype is dtype else apply(Cast(dtype), operand)


def elementwise(op: Elementwise, *operands: Operand, floats: bool = False) -> Tensor:
    """Promote the operands, to a floating dtype at least if `floats`, and apply `op`."""
    first = operands[0]
    if isinstance(first, Tensor) and first._layout is None and (not floats or first._type.dtype.is_floating_point):
        dtype = first._type.dtype
        for operand in operands[1:]:
            if not isinstance(operand, Tensor) or operand._type.dtype is not dtype:
                break
        else:
            return apply(op, *operands)  # type: ignore[arg-type]
    dtype = common_dtype(op.name, operands)
    if floats and dtype.kind is not Kind.FLOAT:
        dtype = defaults.dtype
    return arranged_like(apply(op, *[convert(operand, dtype) for operand in operands]), operands)


def arranged_like(result: Tensor, operands: Sequence[Operand]) -> Tensor:
    """Give a new tensor the order of strides of its first operand of that shape, as PyTorch does."""
    for operand in operands:
        if isinstance(operand, Tensor) and operand._type.shape == result._type.shape:
            if operand._layout is not None and not operand._layout.is_row_major():
                result._layout = Layout.dense(result._shape, operand._layout.order())
            break
    return result
