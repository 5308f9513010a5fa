"""Elementary functions on vectors of float32, each within a few units in the last place.

The polynomials are minimax fits for relative error. Other functions, and all of float64, call the C library.
"""

import math
from collections.abc import Callable, Sequence

from anfold._core.backends.cpu.builder import F32, I32, Register

# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2, good to 1.4e-8
EXP_TAIL = (0.499999981, 0.16666543, 0.0416672023, 0.0083666004, 0.00138825174)
# -log(erfc(x)) / x for 0 <= x <= 4, good to 3.6e-8 in erf
ERF_RATE = (
    1.12837921,
    0.636616481,
    0.102814568,
    -0.0193223012,
    2.06733194e-4,
    1.25086621e-3,
    -3.80634736e-4,
    4.06500484e-5,
)
LN2_HIGH = 0.693145751953125  # has few bits, so its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
ROUNDER = 1.5 * 2**23  # adding this leaves the nearest whole number in the low bits
EXP_LOWEST, EXP_HIGHEST = -104.0, 89.0  # beyond these exp is 0 and infinity
SATURATED = 20.0  # beyond this, exp(x) - 1 and exp(x) are the same float


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def _reduce(x: Register) -> tuple[Register, Register]:
    """n and q such that exp(x) = 2^n (1 + q)."""
    shifted = x.multiply_add(1 / math.log(2), ROUNDER)
    whole = shifted - ROUNDER
    rest = whole.multiply_add(-LN2_LOW, whole.multiply_add(-LN2_HIGH, x))
    exponent = shifted.convert("bitcast", I32) - 0x4B400000  # the bits of ROUNDER
    return exponent, (rest * rest).multiply_add(_polynomial(rest, EXP_TAIL), rest)


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 127) << 23).convert("bitcast", F32)


def exp(x: Register) -> Register:
    # Two factors reach both the subnormal numbers and infinity. Results that are zero skip that slow arithmetic.
    vanishes = x < EXP_LOWEST
    exponent, tail = _reduce(vanishes.select(0, x).at_most(EXP_HIGHEST))
    half = exponent >> 1
    scale = _power_of_two(half)
    return vanishes.select(0, tail.multiply_add(scale, scale) * _power_of_two(exponent - half))


def _moderate_expm1(x: Register) -> Register:
    exponent, tail = _reduce(x)
    scale = _power_of_two(exponent)
    return tail.multiply_add(scale, scale - 1)


def expm1(x: Register) -> Register:
    small = _moderate_expm1(x.at_least(-SATURATED).at_most(SATURATED)).intrinsic("copysign", x)
    return (x > SATURATED).select(exp(x), small)


def tanh(x: Register) -> Register:
    grown = _moderate_expm1((x.intrinsic("fabs") * 2).at_most(SATURATED))
    return (grown / (grown + 2)).intrinsic("copysign", x)


def erf(x: Register) -> Register:
    size = x.intrinsic("fabs").at_most(4)
    return _moderate_expm1(-size * _polynomial(size, ERF_RATE)).intrinsic("copysign", x)


def log(x: Register) -> Register:
    subnormal = x < 2.0**-126
    offset = subnormal.select(x * 2.0**23, x).convert("bitcast", I32) - 0x3F3504F3  # the bits of sqrt(1/2)
    exponent = (offset >> 23).convert("sitofp", F32) - subnormal.select(x.like(23), 0)
    excess = ((offset & 0x7FFFFF) + 0x3F3504F3).convert("bitcast", F32) - 1
    # log(1 + f) = 2 atanh(s) with s = f / (2 + f), and 2s = f - sf keeps the leading term exact.
    ratio = excess / (excess + 2)
    square = ratio * ratio
    series = square * _polynomial(square, [2 / 3, 2 / 5, 2 / 7, 2 / 9])
    result = exponent.multiply_add(
        LN2_HIGH, exponent.multiply_add(LN2_LOW, ratio.multiply_add(series - excess, excess))
    )
    special = x.eq(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Register) -> Register:
    # The quotient corrects for the rounding of 1 + x.
    total = x + 1
    return (total.eq(1) | x.eq(math.inf)).select(x, log(total) * (x / (total - 1)))


FUNCTIONS: dict[str, Callable[[Register], Register]] = {f.__name__: f for f in (exp, expm1, tanh, erf, log, log1p)}
