"""Draws by rejection, which take an unknown number of steps.

Each op gets its parameters in float64 and a key of two int64 from our generator. The key starts a Philox stream for
NumPy's samplers, so a draw depends on nothing but its operands.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from anfold._core.ir.emitter import Gradients, Use
from anfold._core.ir.extents import Shape
from anfold._core.ir.op import Arrays
from anfold._core.ir.types import Types
from anfold._core.ops.composites.incomplete_gamma import LogQuantileSlope
from anfold._core.ops.primitives.in_numpy import InNumpy

NORMAL_FROM = 1e11  # from this rate on, rounding in the test for rejection is larger than a Poisson count's skew


class Rejection(InNumpy):
    def infer(self, inputs: Types, sizes: Shape) -> Types:
        return inputs[:1]

    def sample(self, stream: Any, parameters: NDArray[np.float64]) -> NDArray[Any]:
        raise NotImplementedError

    def evaluate(self, inputs: Arrays, sizes: tuple[int, ...]) -> Arrays:
        parameters, key = inputs
        # Unlike those of `Generator`, the samplers of `RandomState` give the same numbers in every version of NumPy.
        return [self.sample(np.random.RandomState(np.random.Philox(key=key.astype(np.uint64))), parameters)]


class LogGammaDraw(Rejection):
    """The logarithms of gamma numbers of rate one, which themselves underflow at a small concentration."""

    def sample(self, stream: Any, parameters: NDArray[np.float64]) -> NDArray[Any]:
        valid = parameters > 0
        # Gamma(a) is Gamma(a + 1) times a uniform number to the power 1 / a.
        boosted = stream.standard_gamma(np.where(valid, parameters, 0) + 1, parameters.shape)
        return np.where(valid, np.log(boosted) - stream.standard_exponential(parameters.shape) / parameters, np.nan)

    def backward(self, use: Use) -> Gradients:
        return use.dout * use.emit(LogQuantileSlope(), use.inputs[0], use.out), None


class PoissonDraw(Rejection):
    differentiable = False

    def sample(self, stream: Any, parameters: NDArray[np.float64]) -> NDArray[Any]:
        exact = (parameters >= 0) & (parameters < NORMAL_FROM)
        counts = np.array(stream.poisson(np.where(exact, parameters, 0), parameters.shape), np.float64)
        rates = parameters[~exact]
        counts[~exact] = np.round(rates * (1 + stream.standard_normal(rates.shape) / np.sqrt(rates)))
        return counts
