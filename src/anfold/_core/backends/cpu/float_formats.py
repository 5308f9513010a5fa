"""What the vector functions share: the two floating-point formats, polynomials, and the way out to the C library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.backends.cpu.builder import F32, F64, I32, I64, Register, Type, Variable


class Format(NamedTuple):
    type: Type
    integer: Type  # of the same width
    fraction_bits: int
    bias: int  # of the exponent

    @property
    def rounder(self) -> float:
        """Adding this leaves the nearest whole number in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


SINGLE, DOUBLE = Format(F32, I32, 23, 127), Format(F64, I64, 52, 1023)


def format_of(x: Register) -> Format:
    return SINGLE if x.type.bits == 32 else DOUBLE


def bits_of(x: Register) -> Register:
    return x.convert("bitcast", format_of(x).integer)


def polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """The coefficients start at the constant. A long one is two chains in x^2, which run side by side."""
    if len(coefficients) > 12:
        square = x * x
        return polynomial(square, coefficients[1::2]).multiply_add(x, polynomial(square, coefficients[::2]))
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.multiply_add(x, coefficient)
    return result


def alternating_series(first: int, last: int) -> list[float]:
    """Every other term of the series of sine or cosine, as -1/first!, 1/(first + 2)!, ... up to `last`."""
    return [(-1) ** (step + 1) / math.factorial(n) for step, n in enumerate(range(first, last + 1, 2))]


def library_call(name: str, operands: Sequence[Register], lane: Register | int) -> Register:
    """The C library's function on one lane."""
    type = operands[0].type.times(1)
    return operands[0].function.call(name + "f" * (type.bits == 32), type, *[x.lane(lane) for x in operands])


def mended(result: Register, unusual: Register, name: str, *operands: Register) -> Register:
    """`result`, with the C library's in the `unusual` lanes. No lane depends on its neighbours."""
    function, chosen = result.function, Variable(result)
    with function.when(unusual.any()), function.loop(0, result.type.lanes, at_least_once=True) as lane:
        value = library_call(name, operands, lane)
        chosen.set(unusual.select(chosen.get().with_lane(lane, value) if result.type.lanes > 1 else value, result))
    return chosen.get()
