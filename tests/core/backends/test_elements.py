"""The accuracy of generated arithmetic: elementary functions, half precision and random bits."""

import math

import numpy as np
import pytest

from anfold._core.backends.cpu import vector_math
from anfold._core.compiler.eager import run
from anfold._core.ir.dtypes import bfloat16, float16, float32
from anfold._core.ir.emitter import named
from anfold._core.runtime.arrays import as_numpy, share_numpy

MOST_ULPS = {
    "exp": 1.5, "expm1": 2, "log": 1, "log1p": 3, "tanh": 3, "erf": 3, "sigmoid": 3, "sinh": 3, "cosh": 2, "erfc": 6,
    "sin": 2.5, "cos": 2.5, "tan": 4, "asin": 4, "acos": 4, "atan": 3, "exp2": 1.5,
}  # fmt: skip
MOST_ULPS_OF_TWO = {"atan2": 4, "pow": 0.501, "rem": 0}
EXACT = {
    "erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc), "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "atan2": np.arctan2, "pow": np.power, "rem": np.fmod,
}  # fmt: skip
SPECIAL = [0, 0.5, 1, 2, 3, 1e-45, 3e38, math.inf, math.nan]


def computed(op, *arrays):
    return as_numpy(run(op, [share_numpy(array) for array in arrays])[0])


def test_every_vector_function_has_a_bound():
    assert vector_math.FUNCTIONS.keys() <= MOST_ULPS.keys() | MOST_ULPS_OF_TWO.keys()


def arguments(dtype):
    """Some of every binade, more where functions bend or overflow, and the neighbours of multiples of pi / 2."""
    rng, limit = np.random.default_rng(0), 1.25 * math.log(np.finfo(dtype).max)
    everywhere = np.frombuffer(rng.bytes(100_000 * np.dtype(dtype).itemsize), dtype)
    spread = [rng.uniform(-reach, reach, 30_000).astype(dtype) for reach in (1.1, 4, 30, limit, 4e6)]
    turns = np.arange(0, 1_200_000, 37) * (np.pi / 2)
    return np.concatenate([everywhere, *spread, np.array([*turns, *SPECIAL, *np.negative(SPECIAL)], dtype)])


def assert_within(most, name, *operands):
    """The C library stands for the exact value: in long double, but for erf and erfc, which may add its own error."""
    dtype = operands[0].dtype
    got = computed(named({"rem": "fmod"}.get(name, name)), *operands)
    with np.errstate(all="ignore"):
        wide = np.float64 if dtype == np.float32 else np.longdouble
        exact = (EXACT.get(name) or getattr(np, name))(*[x.astype(wide) for x in operands])
        nearest = exact.astype(dtype)
        finite = np.isfinite(nearest)
        np.testing.assert_array_equal(got[~finite], nearest[~finite])
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(nearest[finite]))
        if name == "sigmoid":  # 1 / (1 + exp(-x)) has no subnormal results
            finite &= exact > np.finfo(dtype).tiny
        assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))).max() <= most


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", MOST_ULPS)
def test_error_in_units_of_the_last_place(name, dtype):
    assert_within(1.5 if (name, dtype) == ("log", np.float64) else MOST_ULPS[name], name, arguments(dtype))


@pytest.mark.parametrize(("name", "dtype"), [*[(name, np.float32) for name in MOST_ULPS_OF_TWO], ("atan2", np.float64)])
def test_error_of_functions_of_two(name, dtype):
    special = np.array([*SPECIAL, *np.negative(SPECIAL)], dtype)
    with np.errstate(invalid="ignore"):
        x = arguments(dtype) + 0  # quietens NaN
    y = np.random.default_rng(1).permutation(x)
    y[::3] = y[::3].round()
    pairs = [np.append(numbers, grid) for numbers, grid in zip((x, y), np.meshgrid(special, special))]
    assert_within(MOST_ULPS_OF_TWO[name], name, *pairs)


def test_a_huge_angle_leaves_its_neighbours_alone():
    x = np.linspace(0, 50, 999, dtype=np.float32)
    mixed = np.where(np.arange(999) % 3, x, np.float32(1e30))
    assert computed(named("sin"), mixed)[1::3].tobytes() == computed(named("sin"), x)[1::3].tobytes()


def assert_same_bits(got, wanted):
    with np.errstate(invalid="ignore"):
        number = ~np.isnan(wanted)
        assert np.isnan(got[~number]).all()
    assert got[number].tobytes() == wanted[number].tobytes()


@pytest.mark.parametrize("half", [float16, bfloat16], ids=str)
def test_every_half_widens_exactly_and_every_boundary_rounds_to_even(half):
    halves = np.arange(2**16, dtype=np.uint16).view(half.numpy)
    with np.errstate(all="ignore"):
        wide = halves.astype(np.float32)
        assert_same_bits(computed(named("cast", float32), halves), wide)
        ties = np.append(wide[:-1] + (wide[1:] - wide[:-1]) / 2, np.float32([65520, -65520, 3.3961775e38]))
        near = np.concatenate([(points.view(np.int32) + step) for points in (wide, ties) for step in (-1, 0, 1)])
        assert_same_bits(computed(named("cast", half), near.view(np.float32)), near.view(np.float32).astype(half.numpy))


@pytest.mark.parametrize(
    ("counter", "key", "answer"),
    [
        ((0x00000000, 0x00000000), 0x00000000, (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, answer):
    operands = [np.array([key]), np.array(counter, np.uint32).view(np.int64)]
    for result in (computed(named("philox"), *operands), named("philox").evaluate(operands, ())[0]):
        assert tuple(result.view(np.uint32)) == answer
