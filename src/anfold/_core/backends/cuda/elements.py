"""The loop IR's functions as CUDA C++ expressions. Half precision is float in registers, rounded after every op."""

import math

from anfold._core.backends.cuda.builder import memory_type, register_type
from anfold._core.ir.dtypes import HALVES, DType, Kind, Number, float64
from anfold._core.loops.scalars import COMPARISONS

_EXACT = COMPARISONS | {"neg", "abs", "max", "min", "select", "copysign", "floor", "ceil", "trunc", "round"}
_COMMON = {
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "select": "{} ? {} : {}",
    "max": "greater({}, {})", "min": "lesser({}, {})", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}",
}  # fmt: skip
_FORMS = {
    Kind.BOOL: {**_COMMON, "add": "{} | {}", "mul": "{} & {}", "not": "!{}"},
    Kind.INTEGER: {
        **_COMMON, "add": "u64({}) + u64({})", "sub": "u64({}) - u64({})", "mul": "u64({}) * u64({})",
        "neg": "0 - u64({})", "abs": "{0} < 0 ? 0 - u64({0}) : u64({0})", "not": "~{}",
        "div": "quotient({}, {})", "rem": "remainder_of({}, {})", "shl": "shift_left({}, {})",
        "shr": "shift_right({}, {})", "philox": "philox({}, {})",
    },
    Kind.FLOAT: {**_COMMON, "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}"},
}  # fmt: skip
_C_NAMES = {"abs": "fabs", "rem": "fmod", "round": "rint"}


def literal(number: Number, dtype: DType) -> str:
    """A whole number, or an infinity."""
    if isinstance(number, float) and math.isinf(number):
        return f"{register_type(dtype)}({'-' * (number < 0)}__uint_as_float(0x7F800000))"
    return f"{register_type(dtype)}({int(number) if abs(number) < 2**31 else f'{int(number) % 2**64}ULL'})"


def rounded(value: str, dtype: DType) -> str:
    return f"rounded<{memory_type(dtype)}>({value})" if dtype in HALVES else value


def cast(value: str, source: DType, target: DType) -> str:
    if source.is_floating_point and target.kind is Kind.INTEGER:
        return f"truncated<{register_type(target)}>({value})"
    return rounded(f"{register_type(target)}({value})", target)


def compute(function: str, dtype: DType, *operands: str) -> str:
    """`function` on operands of `dtype`, at the precision of the registers."""
    if form := _FORMS[dtype.kind].get(function):
        return f"{'bool' if function in COMPARISONS else register_type(dtype)}({form.format(*operands)})"
    if function == "sigmoid":
        return f"1 / (1 + {compute('exp', dtype, '-' + operands[0])})"
    return f"{_C_NAMES.get(function, function)}{'' if dtype is float64 else 'f'}({', '.join(operands)})"


def apply(function: str, dtype: DType, *operands: str) -> str:
    """`function` on operands of `dtype`, rounded to that dtype."""
    result = compute(function, dtype, *operands)
    return result if function in _EXACT else rounded(result, dtype)
