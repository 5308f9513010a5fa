"""A call that is skipped on replay gives what the function would."""

import math

import pytest

import anfold as af
from anfold._core.tensor.public import replayable
from anfold.nn import functional as F


def counted(function):
    @replayable
    def call(*args, **kwargs):
        call.count += 1
        return function(*args, **kwargs)

    call.count = 0
    return call


def test_a_call_runs_once_at_each_place():
    affine = counted(lambda x, w, shift: (x * w + shift, x.sum()))
    step, w = af.jit(lambda x: affine(affine(x, w, 1.0)[0], w, shift=2.0)), af.full((2,), 3.0, requires_grad=True)
    for value in (1.0, 2.0, 3.0):
        w.grad = None
        result, total = step(af.full((2,), value))
        result.sum().backward()
        assert (result.tolist(), total.item()) == ([9 * value + 5] * 2, 6 * value + 2)
        assert w.grad.tolist() == [6 * value + 1] * 2
    assert affine.count == 2


def test_arguments_are_compared_by_type_and_bits():
    full = counted(lambda numbers: af.full((1,), numbers[0]).clone())
    step = af.jit(lambda number: full([number]))
    for number in [1, 1.0, True, 0.0, -0.0, 0, False, math.inf] * 2:
        assert repr(step(number).item()) == repr(number)
    assert full.count == 8


def test_modes_and_strides_count():
    w = af.ones(4, 4, requires_grad=True)
    step = af.jit(lambda x: F.linear(x.sin(), w).tanh())
    scaled = af.jit(lambda x, turn: (x.sin().t() if turn else x.sin()).exp())
    for _ in range(2):
        assert step(w.detach()).requires_grad
        assert not af.no_grad()(step)(w.detach()).requires_grad
        assert af.autocast("cpu")(step)(w.detach()).dtype is af.bfloat16
        assert [scaled(w.detach(), turn).stride() for turn in (False, True)] == [(4, 1), (1, 4)]


def test_the_default_dtype_counts():
    step = af.jit(lambda x: (x + x).exp())
    try:
        for dtype in (af.float32, af.float64) * 2:
            af.set_default_dtype(dtype)
            assert step(af.arange(2)).dtype is dtype
    finally:
        af.set_default_dtype(af.float32)


@pytest.mark.parametrize(
    "function", [lambda x: x.add_(1) * 1, lambda x: x + af.rand(2), lambda x: (x * 2)[:1], lambda x: x]
)
def test_writes_draws_and_views_are_never_skipped(function):
    call = counted(function)
    step = af.jit(lambda: call(af.zeros(2) + 1))
    for _ in range(3):
        step()
    assert call.count == 3
