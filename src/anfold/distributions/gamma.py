"""The gamma distribution."""

from collections.abc import Sequence

from anfold._core.functions import api, gamma_poisson
from anfold._core.functions.api import Tensor
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.distributions.utils import broadcast_all

__all__ = ["Gamma"]


class Gamma(_Parametric):
    """The distribution whose density goes with x ** (`concentration` - 1) * exp(-`rate` * x)."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, concentration: Tensor | float, rate: Tensor | float, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = broadcast_all(concentration, rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clamp_min(0)

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return gamma_poisson.gamma(self.concentration.expand(self._extended_shape(sample_shape)), self.rate)

    def log_prob(self, value: Tensor) -> Tensor:
        a, value = self.concentration, api.as_tensor(value, self.rate.dtype, self.rate.device)
        self._check_sample(value)
        return a * self.rate.log() - a.lgamma() + api.xlogy(a - 1, value) - self.rate * value

    def cdf(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        return gamma_poisson.gamma_cdf(self.concentration, self.rate * value)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + a.lgamma() + (1 - a) * a.digamma() - self.rate.log()
