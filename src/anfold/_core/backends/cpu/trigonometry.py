"""Trigonometric functions on vectors of float32 and float64, from their Taylor series on a reduced range."""

import math

from anfold._core.backends.cpu.builder import F64, Register
from anfold._core.backends.cpu.float_formats import (
    DOUBLE,
    SINGLE,
    alternating_series,
    bits_of,
    format_of,
    mended,
    polynomial,
)

# pi / 2 in parts. All but the last have 33 bits, so their products with a count of quarter turns are exact.
QUARTER_TURN = {
    SINGLE: ("0x1.921fb544p0", "0x1.0b4611a626331p-34"),
    DOUBLE: ("0x1.921fb544p0", "0x1.0b4611a6p-34", "0x1.3198a2ep-69", "0x1.b839a252049c1p-104"),
}
LARGEST_ANGLE = 1.5 * 2**20  # from here on that count has more than 20 bits, and the C library takes over
SINE_TAIL = {SINGLE: alternating_series(3, 9), DOUBLE: alternating_series(3, 17)}
COSINE_TAIL = {SINGLE: alternating_series(2, 10), DOUBLE: alternating_series(2, 16)}
ATAN_TAIL = {format: [(-1) ** n / (2 * n + 1) for n in range(1, end)] for format, end in ((SINGLE, 9), (DOUBLE, 20))}


def _reduced(x: Register) -> tuple[Register, Register, Register]:
    """The sine and cosine of what is left of |x| beyond the nearest quarter turn, and a count of those, modulo four."""
    format, rest = format_of(x), x.intrinsic("fabs").convert("fpext", F64)
    shifted = rest.multiply_add(2 / math.pi, DOUBLE.rounder)
    turns = shifted - DOUBLE.rounder
    for part in QUARTER_TURN[format]:
        rest = turns.multiply_add(-float.fromhex(part), rest)
    rest = rest.convert("fptrunc", format.type)
    square = rest * rest
    sine = (rest * square).multiply_add(polynomial(square, SINE_TAIL[format]), rest)
    cosine = square.multiply_add(polynomial(square, COSINE_TAIL[format]), 1)
    return sine, cosine, bits_of(shifted).convert("trunc", format.integer)


def _negated_by(value: Register, bits: Register) -> Register:
    """`value`, negated where the highest of `bits` is set."""
    return (bits_of(value) ^ (bits & (1 << bits.type.bits - 1))).convert("bitcast", value.type)


def _for_any_angle(name: str, x: Register, result: Register) -> Register:
    return mended(result, x.intrinsic("fabs") >= LARGEST_ANGLE, name, x)


def sin(x: Register) -> Register:
    sine, cosine, turns = _reduced(x)
    sign = turns << (x.type.bits - 2) ^ bits_of(x)
    return _for_any_angle("sin", x, _negated_by((turns & 1).eq(0).select(sine, cosine), sign))


def cos(x: Register) -> Register:
    sine, cosine, turns = _reduced(x)
    sign = (turns + 1) << (x.type.bits - 2)
    return _for_any_angle("cos", x, _negated_by((turns & 1).eq(0).select(cosine, sine), sign))


def tan(x: Register) -> Register:
    sine, cosine, turns = _reduced(x)
    even = (turns & 1).eq(0)
    return _for_any_angle("tan", x, _negated_by(even.select(sine, -cosine) / even.select(cosine, sine), bits_of(x)))


def _angle(rise: Register, run: Register) -> Register:
    """atan(rise / run) for sides that are not negative, and whose sum is finite unless one of them is infinite."""
    steep, flat = rise > run * math.tan(3 * math.pi / 8), rise < run * math.tan(math.pi / 8)
    # Measured from the nearest multiple of pi / 4, the angle has a tangent below 0.42.
    slope = steep.select(-run, flat.select(rise, rise - run)) / steep.select(rise, flat.select(run, rise + run))
    square = slope * slope
    rest = (slope * square).multiply_add(polynomial(square, ATAN_TAIL[format_of(slope)]), slope)
    return steep.select(math.pi / 2, flat.select(slope.like(0), math.pi / 4)) + rest


def atan(x: Register) -> Register:
    return _angle(x.intrinsic("fabs"), x.like(1)).intrinsic("copysign", x)


def atan2(y: Register, x: Register) -> Register:
    y, x = y.paired(x)
    rise, run = y.intrinsic("fabs"), x.intrinsic("fabs")
    slope = rise.eq(run).select(rise.eq(0).select(rise, 1), rise / run)  # two zeros and two infinities have one too
    angle = _angle(slope, x.like(1))
    return (bits_of(x) < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


def _other_side(x: Register) -> Register:
    """sqrt(1 - x^2), which does not cancel near one."""
    return ((1 - x) * (x + 1)).intrinsic("sqrt")


def asin(x: Register) -> Register:
    return _angle(x.intrinsic("fabs"), _other_side(x)).intrinsic("copysign", x)


def acos(x: Register) -> Register:
    angle = _angle(_other_side(x), x.intrinsic("fabs"))
    return (x < 0).select(math.pi - angle, angle)
