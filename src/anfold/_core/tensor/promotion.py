"""PyTorch's dtype promotion, and elementwise calls on tensors and numbers."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from anfold._core.differentiation.mode import mode
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType, Kind, Number, float_limits
from anfold._core.ir.layout import Layout
from anfold._core.ops.formula import Formula, Promoted
from anfold._core.ops.primitives.arithmetic import Cast
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.logic import Comparison
from anfold._core.ops.primitives.sources import Constant
from anfold._core.runtime.arrays import copy_from_numpy
from anfold._core.support.errors import error
from anfold._core.support.lru import LruCache
from anfold._core.tensor.arguments import refuse
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor

Operand: TypeAlias = Tensor | Number

FULL_FLOATS = dtypes.FLOATS - dtypes.HALVES
PLAIN_NUMBERS = (float, int)


class Defaults(threading.local):
    """The class holds the process's setting. A thread overrides it while it follows PyTorch's."""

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
    if isinstance(number, float | np.floating):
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


def _encoded(number: Number, dtype: DType) -> bytes:
    if isinstance(number, int) and not -(2**63) <= number < 2**64:
        raise refuse(f"an int of {number.bit_length()} bits does not fit into 64", OverflowError)
    return dtypes.encode(number, dtype)


def constant(number: Number, dtype: DType) -> Tensor:
    """A 0-d tensor to use as an operand. It may be shared, so it must never be written or reach the user.

    Under `jit` it is an input of the program, so another number builds no other graph.
    """
    if mode.constant is not None:
        return Tensor._wrap(mode.constant(_encoded(number, dtype), dtype))
    key = (dtype, number, number == 0 and math.copysign(1, number))
    tensor = _scalars.get(key)
    if tensor is None:
        value = np.frombuffer(_encoded(number, dtype), dtype.numpy).reshape(())
        tensor = _scalars.put(key, Tensor._wrap(copy_from_numpy(value)))
    trace = mode.trace
    return tensor if trace is None else trace.constant(tensor._storage.value)


def literal(number: Number, dtype: DType) -> Tensor:
    """`constant` for a number that is the same on every call, which `jit` may then build into its program."""
    return constant(number, dtype) if mode.trace is None else apply(Constant(dtype, _encoded(number, dtype)))


def convert(operand: Operand, dtype: DType) -> Tensor:
    """`operand` as a tensor of `dtype`; itself if it is one already."""
    if not isinstance(operand, Tensor):
        return constant(operand, dtype)
    return operand if operand._type.dtype is dtype else apply(Cast(dtype), operand)


def element(value: Operand, dtype: DType) -> Tensor:
    """A number or 0-d tensor as an element of `dtype`, which must have room for it."""
    if isinstance(value, Tensor):
        if value._type.shape:
            raise refuse(f"expected a number or a 0-d tensor, got the shape {list(value._shape)}")
        return convert(value, dtype)
    number_dtype(value, "fill")
    if dtype.kind is not Kind.BOOL:
        low, high = _room(dtype)
        number = value.item() if isinstance(value, np.generic) else value
        if not low <= number <= high and (dtype.kind is Kind.INTEGER or abs(number) < math.inf):
            raise refuse(f"the value {value} cannot be converted to {dtype.name} without overflow")
    return constant(value, dtype)


@functools.cache
def _room(dtype: DType) -> tuple[Number, Number]:
    if dtype.is_floating_point:
        largest = float(float_limits(dtype).max)
        return -largest, largest
    low, high = dtypes.extremes(dtype)
    return low or -high, high  # negative numbers wrap into an unsigned type


def result_dtype(operands: Sequence[Operand], floats: bool = False) -> DType:
    dtype = common_dtype("anfold", operands)
    return defaults.dtype if floats and dtype.kind is not Kind.FLOAT else dtype


def elementwise(op: Elementwise, *operands: Operand, floats: bool = False) -> Tensor:
    """Promote the operands, to a floating dtype at least if `floats`, and apply `op`."""
    dtype = result_dtype(operands, floats)
    if dtype in dtypes.HALVES and not isinstance(op, Comparison) and not all(_has(each, dtype) for each in operands):
        return _fused(Promoted(dtype, op), operands)
    return arranged_like(apply(op, *[convert(operand, dtype) for operand in operands]), operands)


def _has(operand: Operand, dtype: DType) -> bool:
    return isinstance(operand, Tensor) and operand._type.dtype is dtype


def binary(op: Elementwise, x: Operand, y: Operand, floats: bool = False) -> Tensor:
    """`elementwise`, with a short path for the operands that training code is full of."""
    if isinstance(x, Tensor):
        if x._layout is None:
            dtype = x._type.dtype
            if isinstance(y, Tensor):
                if y._type.dtype is dtype and (not floats or dtype.is_floating_point):
                    return apply(op, x, y)
            elif dtype in FULL_FLOATS and type(y) in PLAIN_NUMBERS:
                return apply(op, x, constant(y, dtype))
    elif isinstance(y, Tensor) and y._layout is None and y._type.dtype in FULL_FLOATS and type(x) in PLAIN_NUMBERS:
        return apply(op, constant(x, y._type.dtype), y)
    return elementwise(op, x, y, floats=floats)


def evaluate(formula: type[Formula], *operands: Operand, floats: bool = False, then: Sequence[Operand] = ()) -> Tensor:
    """Apply `formula` to the promoted operands, followed by those in `then`, which have no say in the dtype."""
    dtype = result_dtype(operands, floats)
    for extra in then:
        fractional = not isinstance(extra, Tensor) and number_dtype(extra, formula.name).is_floating_point
        if fractional and not dtype.is_floating_point:
            raise refuse(f"the factor {extra} must not be a floating-point number for tensors of {dtype.name}")
    return _fused(formula(dtype), (*operands, *then))


def _fused(op: Formula, operands: Sequence[Operand]) -> Tensor:
    wide = dtypes.widened(op.dtype)
    tensors = [operand if isinstance(operand, Tensor) else constant(operand, wide) for operand in operands]
    return arranged_like(apply(op, *tensors), operands)


def arranged_like(result: Tensor, operands: Sequence[Operand]) -> Tensor:
    """Give a new tensor the order of strides of its first operand of that shape, as PyTorch does."""
    shape = result._type.shape
    for operand in operands:
        if isinstance(operand, Tensor) and operand._type.shape == shape:
            if operand._layout is not None and (layout := without_gaps(operand._layout)):
                result._layout = layout
            break
    return result


@functools.lru_cache(maxsize=4096)
def without_gaps(layout: Layout) -> Layout | None:
    """None if that is row-major."""
    dense = Layout.dense(layout.shape, layout.order())
    return None if layout.is_row_major() or dense.is_row_major() else dense
