"""Counter-based random numbers: a draw depends only on the generator's state and the element's place."""

import math
from collections.abc import Sequence

import numpy as np

from anfold._core.ir.dtypes import HALVES, DType, bfloat16, float16, float32, float64, int32, int64, widened
from anfold._core.ir.emitter import Emitter, Term
from anfold._core.ir.extents import Shape, product
from anfold._core.ir.op import Arrays
from anfold._core.loops.scalars import PHILOX_INCREMENT, PHILOX_MULTIPLIER, PHILOX_ROUNDS
from anfold._core.ops.composite import Composite
from anfold._core.ops.primitives.elementwise import Elementwise

PRECISION = {bfloat16: 8, float16: 11, float32: 24, float64: 53}


class Philox(Elementwise):
    """`philox(key, counter)`: the 64 bits of Philox2x32-10, keyed by the low half of `key`."""

    dtypes = frozenset({int64})
    costly = True

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        key, counter = (x.astype(np.uint64) for x in inputs)
        half = 0xFFFFFFFF
        left, right = counter & half, counter >> 32
        for _ in range(PHILOX_ROUNDS):
            wide = left * PHILOX_MULTIPLIER
            left, right = ((wide >> 32) ^ key ^ right) & half, wide & half
            key = key + PHILOX_INCREMENT
        return [(right << 32 | left).astype(np.int64)]


class Draw(Composite):
    """From a state of two int64, key and counter: numbers in the shape of the sizes, and the next state."""

    dtype: DType
    differentiable = False

    def transform(self, bits: Term) -> Term:
        raise NotImplementedError

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        (state,), count = inputs, product(sizes)
        bits = bits_at(state, emit.iota(count)).reshape(sizes)
        return self.transform(bits).cast(self.dtype), state + emit.iota(2) * count


class Reservation(Draw):
    """Sets numbers aside without drawing them. Its first result is the state from which `bits_at` gives any of them."""

    def expand(self, emit: Emitter, inputs: Sequence[Term], sizes: Shape) -> Sequence[Term]:
        return inputs[0], inputs[0] + emit.iota(2) * product(sizes)


def bits_at(state: Term, places: Term) -> Term:
    """The random bits that a draw from `state` has at these row-major places."""
    key, counter = (state.slice(0, place, 1).reshape(()) for place in (0, 1))
    return state.emit(Philox(), key, places + counter)


def _fraction(bits: Term, dtype: DType) -> Term:
    """The low bits as a number in [0, 1) that `dtype` holds exactly.

    Half precision takes as many bits as float32 and rounds down, so that a draw is below 0.001 once in a thousand.
    """
    digits = PRECISION[widened(dtype)]
    whole = bits & ((1 << digits) - 1)
    whole = whole if dtype is float64 else whole.cast(int32)
    if dtype in HALVES:
        excess = whole.call("shift_right", PRECISION[dtype])
        for distance in (1, 2, 4, 8):  # sets every bit below the highest
            excess = excess | excess.call("shift_right", distance)
        whole = whole & ~excess
    return whole.cast(widened(dtype)) * 2.0**-digits


class RandomBits(Draw):
    def transform(self, bits: Term) -> Term:
        return bits


class Uniform(Draw):
    def transform(self, bits: Term) -> Term:
        return _fraction(bits, self.dtype)


class Normal(Draw):
    """By the Box-Muller transform, with one half of the bits for the radius and one for the angle."""

    def transform(self, bits: Term) -> Term:
        dtype = widened(self.dtype)
        radius, angle = (
            ((half & 0xFFFFFFFF).cast(dtype) + 0.5) * 2.0**-32 for half in (bits, bits.call("shift_right", 32))
        )
        return (radius.log() * -2).sqrt() * (angle * (2 * math.pi)).call("cos")
