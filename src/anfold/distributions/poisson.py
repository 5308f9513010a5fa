"""The Poisson distribution."""

from collections.abc import Sequence

from anfold._core.functions import api, gamma_poisson
from anfold._core.functions.api import Tensor
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.distributions.utils import broadcast_all

__all__ = ["Poisson"]


class Poisson(_Parametric):
    """The number of independent events, of which `rate` are expected."""

    arg_constraints = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer

    def __init__(self, rate: Tensor | float, validate_args: bool | None = None) -> None:
        (self.rate,) = broadcast_all(rate)
        super().__init__(self.rate.shape, validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rate = self._for_sampler("rate", constraints.nonnegative)
        return gamma_poisson.poisson(rate.expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        rate, count = broadcast_all(self.rate, value)
        return api.xlogy(count, rate) - rate - (count + 1).lgamma()
