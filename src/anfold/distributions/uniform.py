"""The uniform distribution."""

import math
from collections.abc import Sequence
from typing import Any

from anfold._core.functions import api
from anfold._core.functions.api import Tensor
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.distributions.utils import broadcast_all

__all__ = ["Uniform"]


class Uniform(_Parametric):
    """The uniform distribution from `low` up to, but without, `high`."""

    has_rsample = True

    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self.low, self.high = broadcast_all(low, high)
        super().__init__(self.low.shape, validate_args=validate_args)

    @property
    def arg_constraints(self) -> Any:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @property
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def stddev(self) -> Tensor:
        return (self.high - self.low) / math.sqrt(12)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        value = self.icdf(api.rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device))
        return value.where(value < self.high, self.low)  # rounding may reach the open end

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        return (-(self.high - self.low).log()).where((value >= self.low) & (value < self.high), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
