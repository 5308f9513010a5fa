"""The accuracy of generated arithmetic: elementary functions, half precision and random bits."""

import math

import numpy as np
import pytest

from anfold._core.backends.cpu import vector_math
from anfold._core.compiler.eager import run
from anfold._core.ir.dtypes import bfloat16, float16, float32
from anfold._core.ir.emitter import named
from anfold._core.runtime.arrays import as_numpy, share_numpy

MOST_ULPS = {"exp": 1.5, "expm1": 2, "log": 1, "log1p": 3, "tanh": 3, "erf": 3, "sigmoid": 3}
EXACT = {"erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x))}


def computed(op, *arrays):
    return as_numpy(run(op, [share_numpy(array) for array in arrays])[0])


def test_every_vector_function_has_a_bound():
    assert vector_math.FUNCTIONS.keys() <= MOST_ULPS.keys()


@pytest.mark.parametrize("name", MOST_ULPS)
def test_error_in_units_of_the_last_place(name):
    everywhere = np.arange(0, 2**32, 4099, dtype=np.uint64).astype(np.uint32).view(np.float32)  # 2,000 to a binade
    x = np.concatenate([everywhere, np.linspace(-110, 110, 200_001, dtype=np.float32)])
    got = computed(named(name), x)
    with np.errstate(all="ignore"):
        exact = (EXACT.get(name) or getattr(np, name))(x.astype(np.float64))
        nearest = exact.astype(np.float32)
    finite = np.isfinite(nearest)
    np.testing.assert_array_equal(got[~finite], nearest[~finite])
    if name == "sigmoid":  # 1 / (1 + exp(-x)) has no subnormal results
        finite &= exact > 2.0**-126
    assert (np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(nearest[finite]))).max() <= MOST_ULPS[name]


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
