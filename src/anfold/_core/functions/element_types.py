"""The dtypes under their public names, their limits, and the default one."""

from __future__ import annotations

import builtins

from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import DType
from anfold._core.support.errors import error
from anfold._core.tensor import promotion
from anfold._core.tensor.arguments import dtype_of, refuse
from anfold._core.tensor.promotion import Operand, defaults
from anfold._core.tensor.public import public

__all__ = [
    "bfloat16", "bool", "can_cast", "double", "dtype", "finfo", "float", "float16", "float32", "float64",
    "get_default_dtype", "half", "iinfo", "int", "int8", "int16", "int32", "int64", "long", "promote_types",
    "result_type", "set_default_dtype", "short", "uint8",
]  # fmt: skip

dtype = DType
bool = dtypes.bool_
uint8 = dtypes.uint8
int8 = dtypes.int8
int16 = short = dtypes.int16
int32 = int = dtypes.int32
int64 = long = dtypes.int64
float16 = half = dtypes.float16
bfloat16 = dtypes.bfloat16
float32 = float = dtypes.float32
float64 = double = dtypes.float64


class Limits:
    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

    def __eq__(self, other: object) -> builtins.bool:
        return type(other) is type(self) and vars(other) == vars(self)


class finfo(Limits):
    """The limits of a floating-point dtype, by default the default one.

    `min` and `max` are its finite extremes, `eps` the gap above 1, `tiny` or `smallest_normal` the least positive
    normal number, `resolution` its decimal precision, and `bits` its width.
    """

    def __init__(self, type: DType | None = None) -> None:
        type = dtype_of(type, defaults.dtype)
        if not type.is_floating_point:
            raise error(TypeError, "finfo", f"expected a floating-point dtype, got {type.name}. Use iinfo")
        limits = dtypes.float_limits(type)
        self.resolution = 10.0**-limits.precision
        self.min, self.max, self.eps = map(builtins.float, (limits.min, limits.max, limits.eps))
        self.smallest_normal = self.tiny = builtins.float(limits.tiny)
        self.bits, self.dtype = 8 * type.itemsize, type.name


class iinfo(Limits):
    """The limits of an integer dtype: its extremes `min` and `max`, and its width in `bits`."""

    def __init__(self, type: DType) -> None:
        type = dtype_of(type)
        if type not in dtypes.INTEGERS:
            raise error(TypeError, "iinfo", f"expected an integer dtype, got {type.name}. Use finfo")
        self.min, self.max = map(builtins.int, dtypes.extremes(type))
        self.bits, self.dtype = 8 * type.itemsize, type.name


def get_default_dtype() -> DType:
    """The dtype of Python floats and of new tensors: float32, unless `set_default_dtype` chose another."""
    return defaults.dtype


@public
def set_default_dtype(d: DType) -> None:
    """Choose the dtype of Python floats and of new tensors."""
    if not dtype_of(d).is_floating_point:
        raise refuse(f"the default must be a floating-point dtype, got {d}", TypeError)
    type(defaults).dtype = dtype_of(d)


@public
def promote_types(type1: DType, type2: DType) -> DType:
    """The dtype in which tensors of `type1` and `type2` are combined."""
    return promotion.promote_types(dtype_of(type1), dtype_of(type2))


@public
def result_type(tensor: Operand, other: Operand) -> DType:
    """The dtype of `tensor + other`. Numbers and 0-d tensors count only if they are of a higher kind, such as float."""
    return promotion.result_dtype((tensor, other))


@public
def can_cast(from_: DType, to: DType) -> builtins.bool:
    """Whether a result of the dtype `from_` may be stored as `to`: no float as an integer, and no number as a bool."""
    return dtype_of(from_).kind <= dtype_of(to).kind
