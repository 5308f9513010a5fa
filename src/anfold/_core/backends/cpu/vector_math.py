"""Exponentials, logarithms and their kin on vectors of float32 and float64, each within a few units in the last place.

A polynomial is a fit where its numbers are spelt out, and else a Taylor series. What is not in `vector_function`
calls the C library for each lane.
"""

import math
import struct
from collections.abc import Callable

from anfold._core.backends.cpu import trigonometry
from anfold._core.backends.cpu.builder import F32, F64, I32, Register
from anfold._core.backends.cpu.float_formats import DOUBLE, SINGLE, Format, bits_of, format_of, mended, polynomial

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2; the fit is good to 1.4e-8
EXP_TAIL = {
    SINGLE: (0.499999981, 0.16666543, 0.0416672023, 0.0083666004, 0.00138825174),
    DOUBLE: tuple(1 / math.factorial(n) for n in range(2, 14)),
}
# In two parts. The first has few bits, so its product with an exponent is exact.
LN2 = {
    SINGLE: (0.693145751953125, math.log(2) - 0.693145751953125),
    DOUBLE: (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33")),
}
EXP_RANGE = {SINGLE: (-104.0, 90.0), DOUBLE: (-746.0, 711.0)}  # beyond these exp, and half of it, is 0 and infinity
SATURATED = {SINGLE: 20.0, DOUBLE: 40.0}  # beyond this, exp(x) - 1 and exp(x) are the same float
ATANH_TAIL = {format: [2 / (2 * n + 1) for n in range(1, end)] for format, end in ((SINGLE, 5), (DOUBLE, 11))}
# -log(erfc(x)) / x for 0 <= x <= 4, good to 3.6e-8 in erf
ERF_RATE = (
    1.12837921, 0.636616481, 0.102814568, -0.0193223012, 2.06733194e-4, 1.25086621e-3, -3.80634736e-4, 4.06500484e-5,
)  # fmt: skip
# erf(x) / x - 1 in x^2, for |x| < 1
ERF_SERIES = (
    0.1283791670955126,
    *[(-1) ** n * 2 / math.sqrt(math.pi) / math.factorial(n) / (2 * n + 1) for n in range(1, 18)],
)
# (1 + 2x) exp(x^2) erfc(x) in (x - c) / (x + c), as Shepherd and Laframboise arrange it: c, and a Chebyshev fit
ERFC_FIT = {
    SINGLE: (2.0, (
        1.27697838, -0.0927639562, -0.166030427, 0.16405506, -0.0542140764, -0.00806145042, 0.00866313716,
        0.00132829174, -0.0012623772, -0.000423322257,
    )),
    DOUBLE: (4.0, (
        1.2329951186255526, -0.13962111684056264, 0.015379652102606434, 0.06809705425471074, -0.10103906603559304,
        0.09373283499772478, -0.0663303658271374, 0.03716751554600587, -0.01619773389628393, 0.005031969925454691,
        -0.0007577743135517262, -0.00019925657847632148, 0.00015062573837285406, -2.4398917153665706e-05,
        -1.12323425606321e-05, 5.707283228489271e-06, 3.104608870181641e-07, -8.190803148450041e-07,
        5.829586025103651e-08, 1.018155763923159e-07, -9.229782964906567e-09, -8.827824139476265e-09,
    )),
}  # fmt: skip
LARGEST_QUOTIENT = 2.0**24  # of float32 numbers, whose whole part float64 gets right and multiplies exactly


def _bits(number: float, format: Format) -> int:
    return int.from_bytes(struct.pack("<f" if format is SINGLE else "<d", number), "little")


def _reduce(x: Register, extra: Register | None = None) -> tuple[Register, Register]:
    """n and q such that exp(x + extra) = 2^n (1 + q). A small `extra` holds digits that `x` has no room for."""
    format = format_of(x)
    shifted = (x if extra is None else x + extra).multiply_add(1 / math.log(2), format.rounder)
    whole, (high, low) = shifted - format.rounder, LN2[format]
    rest = whole.multiply_add(-high, x)
    rest = whole.multiply_add(-low, rest if extra is None else rest + extra)
    exponent = bits_of(shifted) - _bits(format.rounder, format)
    return exponent, (rest * rest).multiply_add(polynomial(rest, EXP_TAIL[format]), rest)


def _power_of_two(exponent: Register, format: Format) -> Register:
    return ((exponent + format.bias) << format.fraction_bits).convert("bitcast", format.type)


def _exp(x: Register, extra: Register | None = None, halved: bool = False) -> Register:
    # Results that are zero skip the slow arithmetic of subnormal numbers.
    format = format_of(x)
    vanishes = x < EXP_RANGE[format][0]
    exponent, tail = _reduce(vanishes.select(0, x).at_most(EXP_RANGE[format][1]), extra)
    return vanishes.select(0, _scaled(tail, exponent - 1 if halved else exponent))


def _scaled(tail: Register, exponent: Register) -> Register:
    """(1 + tail) 2^exponent. Two factors reach both the subnormal numbers and infinity."""
    format, half = format_of(tail), exponent >> 1
    scale = _power_of_two(half, format)
    return tail.multiply_add(scale, scale) * _power_of_two(exponent - half, format)


def exp(x: Register) -> Register:
    return _exp(x)


def exp2(x: Register) -> Register:
    """Exact at whole numbers."""
    format = format_of(x)
    low, high = (limit / math.log(2) for limit in EXP_RANGE[format])
    vanishes = x < low
    x = vanishes.select(0, x).at_most(high)
    shifted = x + format.rounder
    rest = (x - (shifted - format.rounder)) * math.log(2)
    tail = (rest * rest).multiply_add(polynomial(rest, EXP_TAIL[format]), rest)
    return vanishes.select(0, _scaled(tail, bits_of(shifted) - _bits(format.rounder, format)))


def _moderate_expm1(x: Register) -> Register:
    exponent, tail = _reduce(x)
    scale = _power_of_two(exponent, format_of(x))
    return tail.multiply_add(scale, scale - 1)


def expm1(x: Register) -> Register:
    # Where the one no longer counts, an eighth of the result is worked out, whose power of two is always finite.
    format = format_of(x)
    large = x > SATURATED[format]
    exponent, tail = _reduce(x.at_least(-SATURATED[format]).at_most(EXP_RANGE[format][1]))
    scale = _power_of_two(large.select(exponent - 3, exponent), format)
    return (tail.multiply_add(scale, scale - 1) * large.select(x.like(8), 1)).intrinsic("copysign", x)


def sinh(x: Register) -> Register:
    size, limit = x.intrinsic("fabs"), SATURATED[format_of(x)]
    grown = _moderate_expm1(size.at_most(limit))
    return (size > limit).select(_exp(size, halved=True), (grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)


def cosh(x: Register) -> Register:
    half = _exp(x.intrinsic("fabs"), halved=True)
    return half + x.like(0.25) / half


def tanh(x: Register) -> Register:
    grown = _moderate_expm1((x.intrinsic("fabs") * 2).at_most(SATURATED[format_of(x)]))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erfc(x: Register) -> Register:
    format = format_of(x)
    size, (centre, fit) = x.intrinsic("fabs").at_most(math.sqrt(1 - EXP_RANGE[format][0])), ERFC_FIT[format]
    high = (bits_of(size) & -(1 << format.fraction_bits // 2 + 1)).convert(
        "bitcast", format.type
    )  # has an exact square
    scaled = polynomial((size - centre) / (size + centre), fit) / size.multiply_add(2, 1)
    tail = _exp(-high * high, (high - size) * (high + size)) * scaled
    # Near zero the series of erf is more precise, and gives exactly one.
    near = 1 - x.multiply_add(polynomial(x * x, ERF_SERIES[: 6 if format is SINGLE else 12]), x)
    return (size < 0.5).select(near, (x < 0).select(2 - tail, tail))


def erf(x: Register) -> Register:
    size = x.intrinsic("fabs")
    if format_of(x) is SINGLE:
        size = size.at_most(4)
        return _moderate_expm1(-size * polynomial(size, ERF_RATE)).intrinsic("copysign", x)
    near = size.multiply_add(polynomial(size * size, ERF_SERIES), size)
    return (size < 1).select(near, 1 - erfc(size.at_most(6))).intrinsic("copysign", x)


def log(x: Register) -> Register:
    format = format_of(x)
    digits, root, (high, low) = format.fraction_bits, _bits(math.sqrt(0.5), format), LN2[format]
    subnormal = x < 2.0 ** (1 - format.bias)
    offset = bits_of(subnormal.select(x * 2.0**digits, x)) - root
    exponent = (offset >> digits).convert("trunc", I32).convert("sitofp", format.type)
    exponent = exponent - subnormal.select(x.like(digits), 0)
    excess = ((offset & (1 << digits) - 1) + root).convert("bitcast", format.type) - 1
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - sf keeps the leading term exact.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    series = square * polynomial(square, ATANH_TAIL[format])
    result = exponent.multiply_add(high, exponent.multiply_add(low, ratio.multiply_add(series - excess, excess)))
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Register) -> Register:
    # The quotient corrects for the rounding of 1 + x.
    total = x + 1
    return (total.eq(1) | x.eq(math.inf)).select(x, log(total) * (x / (total - 1)))


def pow(x: Register, y: Register) -> Register:
    """For float32. Worked out in float64, it is exact wherever float32 can hold the result."""
    size = x.intrinsic("fabs")
    result = exp(log(size.convert("fpext", F64)) * y.convert("fpext", F64)).convert("fptrunc", F32)
    result = (y.eq(0) | size.eq(1)).select(1, result)
    whole = y.intrinsic("trunc").eq(y)
    odd = whole & (y * 0.5).intrinsic("trunc").ne(y * 0.5)
    return ((x < 0) & (x > -math.inf) & ~whole).select(math.nan, odd.select(result.intrinsic("copysign", x), result))


def rem(x: Register, y: Register) -> Register:
    """For float32: exact, with the sign of `x`."""
    wide, divisor = (each.convert("fpext", F64) for each in (x, y))
    quotient = (wide / divisor).intrinsic("trunc")
    result = (wide - quotient * divisor).convert("fptrunc", F32).intrinsic("copysign", x)
    unusual = (quotient.intrinsic("fabs") >= LARGEST_QUOTIENT) | y.intrinsic("fabs").eq(math.inf)
    return mended(result, unusual, "fmod", x, y)


FUNCTIONS: dict[str, Callable[..., Register]] = {
    **{each.__name__: each for each in (exp, exp2, expm1, sinh, cosh, tanh, erf, erfc, log, log1p, pow, rem)},
    **{name: getattr(trigonometry, name) for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")},
}


def vector_function(name: str, format: Format) -> Callable[..., Register] | None:
    """`pow` and `rem` of float64 would need a wider format to work in."""
    return None if format is DOUBLE and name in ("pow", "rem") else FUNCTIONS.get(name)
