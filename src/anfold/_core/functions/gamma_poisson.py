"""Gamma, Dirichlet and Poisson numbers, and the gamma distribution's cumulative function."""

from __future__ import annotations

from anfold._core.functions.generators import Generator, draw
from anfold._core.ir.dtypes import float64, float_limits, int64
from anfold._core.ops.composites.incomplete_gamma import GammaCdf
from anfold._core.ops.primitives.random import RandomBits
from anfold._core.ops.primitives.rejection import LogGammaDraw, PoissonDraw, Rejection
from anfold._core.tensor.arguments import check_floating, joint_shape
from anfold._core.tensor.building import require, stretched
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import convert, result_dtype
from anfold._core.tensor.public import public


def _drawn(op: Rejection, parameters: Tensor, generator: Generator | None = None) -> Tensor:
    check_floating(parameters)
    return apply(op, convert(parameters, float64), draw(RandomBits(int64), (2,), generator, parameters._device))


@public
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """A count from the Poisson distribution at each rate in `input`, in its dtype."""
    rates = require(Tensor._alias(input), input >= 0, "poisson", "expects every rate to be non-negative")
    return convert(_drawn(PoissonDraw(), rates, generator), input._dtype)


@public
def gamma(concentration: Tensor, rate: Tensor) -> Tensor:
    """A positive gamma number for each concentration, differentiable by both parameters."""
    dtype = result_dtype((concentration, rate))
    numbers = convert(_drawn(LogGammaDraw(), concentration).exp() / rate, dtype)
    return numbers.clamp_min(float(float_limits(dtype).tiny))


@public
def dirichlet(concentration: Tensor) -> Tensor:
    """Differentiable Dirichlet numbers along the last axis. They stay clear of 0 and 1, where the density may not."""
    limits = float_limits(concentration._dtype)
    shares = convert(_drawn(LogGammaDraw(), concentration).softmax(-1), concentration._dtype)
    return shares.clamp(float(limits.tiny), 1 - float(limits.epsneg))


@public
def gamma_cdf(concentration: Tensor, x: Tensor) -> Tensor:
    """The probability that a gamma number of rate one is at most `x`."""
    shape = joint_shape(concentration._shape, x._shape)
    operands = [stretched(convert(each, float64), shape) for each in (concentration, x)]
    return convert(apply(GammaCdf(), *operands), result_dtype((concentration, x)))
