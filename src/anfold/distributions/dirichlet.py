"""The Dirichlet distribution."""

from collections.abc import Sequence

from anfold._core.functions import api, gamma_poisson
from anfold._core.functions.api import Tensor
from anfold._core.support.errors import error
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.nn.functional import one_hot

__all__ = ["Dirichlet"]


class Dirichlet(_Parametric):
    """The distribution over vectors of shares whose density goes with the product of x ** (`concentration` - 1)."""

    arg_constraints = {"concentration": constraints.independent(constraints.positive, 1)}
    support = constraints.simplex
    has_rsample = True

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise error(ValueError, "Dirichlet", "concentration needs at least one axis")
        self.concentration = concentration
        super().__init__(concentration.shape[:-1], concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        excess = (self.concentration - 1).clamp_min(0)
        corner = one_hot(excess.argmax(-1), excess.shape[-1]).to(excess.dtype)
        in_corners = (self.concentration < 1).all(-1, keepdim=True)
        return corner.where(in_corners, excess / excess.sum(-1, keepdim=True).masked_fill(in_corners, 1))

    @property
    def variance(self) -> Tensor:
        total = self.concentration.sum(-1, keepdim=True)
        return self.concentration * (total - self.concentration) / (total.square() * (total + 1))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return gamma_poisson.dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    def _log_normalizer(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        return api.xlogy(self.concentration - 1, value).sum(-1) - self._log_normalizer()

    def entropy(self) -> Tensor:
        return self._log_normalizer() - ((self.concentration - 1) * self._mean_log()).sum(-1)
