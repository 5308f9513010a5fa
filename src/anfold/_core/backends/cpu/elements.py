"""How each dtype is held in memory and in registers, and the loop IR's functions on it.

Booleans are bytes in memory and bits in registers. Half precision is float32 in registers, rounded after every op,
and converted with integer operations, since the processor may have no instruction for it.
"""

from anfold._core.backends.cpu import vector_math
from anfold._core.backends.cpu.builder import F32, F64, I1, I8, I16, I32, Register, Type
from anfold._core.backends.cpu.float_formats import format_of, library_call
from anfold._core.ir import dtypes
from anfold._core.ir.dtypes import HALVES, DType, bfloat16, bool_
from anfold._core.loops.scalars import COMPARISONS, PHILOX_INCREMENT, PHILOX_MULTIPLIER, PHILOX_ROUNDS

_ROUNDING = {"floor": "floor", "ceil": "ceil", "trunc": "trunc", "round": "rint"}
_EXACT = frozenset({"neg", "abs", "max", "min", "select", "copysign", *_ROUNDING})  # give a half for halves


def memory_type(dtype: DType) -> Type:
    return F32 if dtype is dtypes.float32 else F64 if dtype is dtypes.float64 else Type(f"i{8 * dtype.itemsize}")


def register_type(dtype: DType) -> Type:
    return I1 if dtype is bool_ else memory_type(dtypes.widened(dtype))


def decode(bits: Register, dtype: DType) -> Register:
    if dtype is bool_:
        return bits.ne(0)
    if dtype not in HALVES:
        return bits
    wide = bits.convert("zext", I32)
    if dtype is bfloat16:
        return (wide << 16).convert("bitcast", F32)
    size = wide & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)  # moves the exponent's bias
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).convert("bitcast", I32)
    return ((size < 0x400).select(subnormal, normal) | (wide & 0x8000) << 16).convert("bitcast", F32)


def encode(value: Register, dtype: DType) -> Register:
    """Rounds to the nearest, and to even at a tie."""
    if dtype is bool_:
        return value.convert("zext", I8)
    if dtype not in HALVES:
        return value
    bits = value.convert("bitcast", I32)
    if dtype is bfloat16:
        nearest = (bits + 0x7FFF + (bits.shift_down(16) & 1)).shift_down(16)
        return value.ne(value).select(0x7FC0, nearest).convert("trunc", I16)
    size = bits & 0x7FFFFFFF
    normal = (size - (112 << 23) + 0xFFF + (size.shift_down(13) & 1)).shift_down(13).at_most(0x7C00)
    subnormal = (size.convert("bitcast", F32) + 0.5).convert("bitcast", I32) - 0x3F000000  # a step of 0.5 is 2^-24
    result = value.ne(value).select(0x7E00, (size < 113 << 23).select(subnormal, normal))
    return (result | bits.shift_down(16) & 0x8000).convert("trunc", I16)


def from_word(word: Register, dtype: DType) -> Register:
    """A constant, whose bits are the low ones of `word`."""
    return decode(word.convert("trunc", Type(f"i{8 * dtype.itemsize}")).convert("bitcast", memory_type(dtype)), dtype)


def rounded(value: Register, dtype: DType) -> Register:
    return decode(encode(value, dtype), dtype) if dtype in HALVES else value


def cast(value: Register, source: DType, target: DType) -> Register:
    old, new = value.type, register_type(target)
    if target is bool_:
        return value.ne(0)
    if new.is_float:
        growing = "fpext" if new.bits > old.bits else "fptrunc"
        return rounded(
            value.convert(growing if old.is_float else "sitofp" if source.is_signed else "uitofp", new), target
        )
    if old.is_float:
        fits = value.intrinsic("fabs") < 2.0 ** (new.bits - 1)
        return fits.select(fits.select(value, 0).convert("fptosi", new), -(1 << new.bits - 1))
    return value.convert("trunc" if new.bits < old.bits else "sext" if source.is_signed else "zext", new)


def apply(function: str, dtype: DType, *operands: Register) -> Register:
    """`function` on operands of `dtype`, rounded to that dtype."""
    result = compute(function, dtype, *operands)
    return result if function in _EXACT or function in COMPARISONS else rounded(result, dtype)


def compute(function: str, dtype: DType, *operands: Register) -> Register:
    """`function` at the precision of the registers."""
    x, y = operands[0], operands[-1]
    if function == "select":
        return x.select(operands[1], y)
    if function in COMPARISONS:
        return x.compare(function, y, dtype.is_signed)
    if function in ("max", "min"):
        chosen = x.compare("gt" if function == "max" else "lt", y, dtype.is_signed).select(x, y)
        return x.ne(x).select(x, chosen) if dtype.is_floating_point else chosen
    if function == "add":
        return x | y if dtype is bool_ else x + y
    if function in ("sub", "mul", "neg"):
        return x - y if function == "sub" else x * y if function == "mul" else -x
    return _floating(function, operands) if dtype.is_floating_point else _integer(function, dtype, x, y)


def _floating(function: str, operands: tuple[Register, ...]) -> Register:
    x = operands[0]
    if function == "div":
        return x / operands[1]
    if function == "sigmoid":
        return x.like(1) / (_floating("exp", (-x,)) + 1)
    if function in ("abs", "sqrt", "copysign", *_ROUNDING):
        return x.intrinsic("fabs" if function == "abs" else _ROUNDING.get(function, function), *operands[1:])
    if vector := vector_math.vector_function(function, format_of(x)):
        return vector(*operands)
    name, lanes = "fmod" if function == "rem" else function, max(operand.type.lanes for operand in operands)
    return gathered([library_call(name, operands, lane) for lane in range(lanes)])


def gathered(lanes: list[Register]) -> Register:
    """The vector of these scalars."""
    if len(lanes) == 1:
        return lanes[0]
    vector = lanes[0].function.undefined(lanes[0].type.times(len(lanes)))
    for number, value in enumerate(lanes):
        vector = vector.with_lane(number, value)
    return vector


def _integer(function: str, dtype: DType, x: Register, y: Register) -> Register:
    if function in ("and", "or", "xor"):
        return x.binary(function, "", y)
    if function in ("not", "abs"):
        return ~x if function == "not" else (x < 0).select(-x, x) if dtype.is_signed else x
    if function == "philox":
        return _philox(x, y)
    if function in ("shl", "shr"):
        beyond = y.compare("ge", x.type.bits, signed=False)
        amount = beyond.select(x.type.bits - 1, y)
        if function == "shr" and dtype.is_signed:
            return x >> amount
        return beyond.select(0, x << amount if function == "shl" else x.shift_down(amount))
    # The processor traps on division by zero, and on the lowest number divided by -1.
    negates = y.eq(-1) if dtype.is_signed else y.ne(y)
    result = x.binary(("s" if dtype.is_signed else "u") + function, "", (y.eq(0) | negates).select(1, y))
    return y.eq(0).select(0, negates.select(-x, result)) if function == "div" else result


def _philox(key: Register, counter: Register) -> Register:
    half = 0xFFFFFFFF
    left, right = counter & half, counter.shift_down(32)
    for _ in range(PHILOX_ROUNDS):
        wide = left * PHILOX_MULTIPLIER
        left, right = (wide.shift_down(32) ^ key ^ right) & half, wide
        key = key + PHILOX_INCREMENT
    return right << 32 | left
