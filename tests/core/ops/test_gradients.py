"""Every gradient rule is right to second order, and gives the same under each emitter."""

import numpy as np
import pytest
from core.ops.samples import SAMPLES, graph_of, label

import anfold
from anfold._core.ir.dtypes import float64
from anfold._core.ops.interpreter import interpret
from anfold._core.support.settings import settings
from anfold._core.tensor.dispatch import apply_all

STEP = 1e-6


def results_of(sample):
    return graph_of(sample.op, sample.arrays(float64), sample.sizes).outputs


DIFFERENTIABLE = [
    sample
    for sample in SAMPLES
    if sample.derivatives and float64 in sample.dtypes and results_of(sample)[0].dtype is float64
]


class Problem:
    """The squares of an op's results, randomly weighted and added up, so that even a linear op has curvature."""

    def __init__(self, sample):
        rng = np.random.default_rng(2)
        self.sample, self.arrays = sample, sample.arrays(float64)
        self.free = [place for place, operand in enumerate(sample.operands) if isinstance(operand, tuple)]
        self.directions = [rng.normal(size=self.arrays[place].shape) for place in self.free]
        self.weights = {
            place: rng.normal(size=value.shape)
            for place, value in enumerate(results_of(sample))
            if value.dtype is float64 and place not in sample.constants
        }

    def at(self, distance, only=None):
        arrays = list(self.arrays)
        for place, direction in zip(self.free, self.directions):
            arrays[place] = np.asarray(arrays[place] + distance * direction * (only in (None, place)))
        return arrays

    def reference_loss(self, arrays):
        results = interpret(graph_of(self.sample.op, arrays, self.sample.sizes), arrays)
        return sum((results[place] ** 2 * weight).sum() for place, weight in self.weights.items())

    def tensors(self, distance=0):
        return [anfold.tensor(x, requires_grad=place in self.free) for place, x in enumerate(self.at(distance))]

    def derivative(self, outputs, douts, tensors, again):
        wrt, pairs = [tensors[place] for place in self.free], [p for p in zip(outputs, douts) if p[0].requires_grad]
        found = [None] * len(wrt)
        if pairs:
            outputs, douts = zip(*pairs)
            found = anfold.autograd.grad(outputs, wrt, douts, create_graph=again, allow_unused=True)
        return [anfold.zeros_like(x) if dx is None else dx for x, dx in zip(wrt, found)]

    def gradients(self, *tensors, again=False):
        results = apply_all(self.sample.op, *tensors, sizes=self.sample.sizes)
        douts = [results[place] * anfold.tensor(2 * weight) for place, weight in self.weights.items()]
        return self.derivative([results[place] for place in self.weights], douts, tensors, again)


def assert_close(tensors, expected, tolerance):
    for tensor, wanted in zip(tensors, expected, strict=True):
        got = tensor.detach().numpy()
        assert got.shape == wanted.shape
        np.testing.assert_allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=1), equal_nan=False)


@pytest.mark.parametrize("sample", DIFFERENTIABLE, ids=label)
def test_first_derivatives(sample):
    problem = Problem(sample)
    for place, direction, gradient in zip(problem.free, problem.directions, problem.gradients(*problem.tensors())):
        above, below = (problem.reference_loss(problem.at(distance, place)) for distance in (STEP, -STEP))
        assert gradient.shape == direction.shape
        assert (gradient.numpy() * direction).sum() == pytest.approx((above - below) / (2 * STEP), rel=1e-6, abs=1e-6)


@pytest.mark.parametrize("sample", DIFFERENTIABLE, ids=label)
def test_second_derivatives(sample):
    problem = Problem(sample)
    tensors, directions = problem.tensors(), [anfold.tensor(direction) for direction in problem.directions]
    curvature = problem.derivative(problem.gradients(*tensors, again=True), directions, tensors, False)
    above, below = (problem.gradients(*problem.tensors(distance)) for distance in (STEP, -STEP))
    assert_close(curvature, [(a.numpy() - b.numpy()) / (2 * STEP) for a, b in zip(above, below)], 1e-6)


@pytest.mark.parametrize("sample", DIFFERENTIABLE, ids=label)
def test_the_cached_graph_the_eager_emitter_and_the_trace_agree(sample, monkeypatch):
    problem = Problem(sample)
    cached = [gradient.numpy() for gradient in problem.gradients(*problem.tensors())]
    assert_close(anfold.jit(problem.gradients)(*problem.tensors()), cached, 1e-13)
    monkeypatch.setattr(settings, "backward_cache", False)
    assert_close(problem.gradients(*problem.tensors()), cached, 1e-13)
