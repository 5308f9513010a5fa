"""Gradients where a formula's steps would give NaN, lose count or round to the next whole number."""

import numpy as np
import pytest
import torch

import anfold


def gradients(fw, jit, function, *columns, dtype="float32"):
    operands = [fw.tensor(column, dtype=getattr(fw, dtype), requires_grad=True) for column in columns]
    found = jit(lambda *xs: fw.autograd.grad(function(fw, *xs).sum(), xs))(*operands)
    return [gradient.tolist() for gradient in found]


def check(jit, function, *columns, dtype="float32"):
    expected = gradients(torch, lambda f: f, function, *columns, dtype=dtype)
    np.testing.assert_allclose(gradients(anfold, jit, function, *columns, dtype=dtype), expected, rtol=1e-6)


@pytest.mark.parametrize("function", [lambda fw, x: x.logit(), lambda fw, x: fw.special.entr(x), lambda fw, x: x**-2])
def test_at_the_ends_of_the_domain(jit, function):
    check(jit, function, [-1.0, -0.0, 0.0, 0.25, 1.0, 2.0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", [lambda fw, x, y: x % y, lambda fw, x, y: x.fmod(y)])
def test_a_quotient_that_rounds_to_a_whole_number(jit, function, dtype):
    check(jit, function, [1.0, -1.0, 13.8, 26.1, 6.0], [0.1, 0.1, 0.3, -0.1, 2.0], dtype=dtype)


def test_fmod_does_not_round_its_quotient_to_half_precision(jit):
    x, y = [9.0, -7.0], np.float16([0.3, 0.7]).tolist()  # PyTorch's own float16 rounds to 30 and -10
    expected = gradients(torch, lambda f: f, lambda fw, x, y: x.fmod(y), x, y, dtype="float64")
    assert gradients(anfold, jit, lambda fw, x, y: x.fmod(y), x, y, dtype="float16") == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda fw, x: x.amax(),
        lambda fw, x: fw.full((1,), -1.0, dtype=x.dtype).scatter_reduce(0, fw.zeros_like(x).long(), x, "amax"),
    ],
)
def test_more_ties_than_half_precision_can_count(jit, function):
    (found,) = gradients(anfold, jit, function, [0.0] * 2**16, dtype="float16")
    assert set(found) == {2.0**-16}
