"""The multivariate normal distribution."""

import math
from collections.abc import Sequence
from typing import Self

from anfold._core.functions import api
from anfold._core.functions.api import Tensor
from anfold._core.functions.factorizations import cholesky_ex
from anfold._core.functions.solvers import solve_triangular
from anfold._core.support.errors import error
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.distributions.utils import lazy_property

__all__ = ["MultivariateNormal"]


class MultivariateNormal(_Parametric):
    """The normal distribution over vectors with the mean `loc`.

    Give one of `covariance_matrix`, its inverse `precision_matrix`, and its lower Cholesky factor `scale_tril`.
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = dict(covariance_matrix=covariance_matrix, precision_matrix=precision_matrix, scale_tril=scale_tril)
        given = [(name, matrix) for name, matrix in forms.items() if matrix is not None]
        if len(given) != 1:
            raise error(ValueError, "MultivariateNormal", f"expected exactly one of {', '.join(forms)}")
        ((name, matrix),) = given
        if loc.ndim < 1 or matrix.shape[-2:] != loc.shape[-1:] * 2:
            shapes = f"a loc of {list(loc.shape)} and a {name} of {list(matrix.shape)}"
            raise error(ValueError, "MultivariateNormal", f"expected vectors and matrices of one size, got {shapes}")
        batch_shape = api.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        self.loc = loc.expand(*batch_shape, -1)
        setattr(self, name, matrix.expand(*batch_shape, -1, -1))
        super().__init__(batch_shape, loc.shape[-1:], validate_args)
        # The factor is not broadcast, so that a matrix which the batch shares is factorised and solved with once.
        unchecked = not self._validate_args
        if precision_matrix is not None:
            # Reversing both axes turns the factors of the inverse into upper @ lower.
            factor = cholesky_ex(matrix.flip(-2, -1), check_errors=unchecked).L
            matrix = _inverse(factor.flip(-2, -1).mT)
        elif covariance_matrix is not None:
            matrix = cholesky_ex(matrix, check_errors=unchecked).L
        self._unbroadcasted_scale_tril = matrix

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new._unbroadcasted_scale_tril = self._unbroadcasted_scale_tril
        return new

    @lazy_property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of the covariance."""
        return self._unbroadcasted_scale_tril.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        """The covariance."""
        factor = self._unbroadcasted_scale_tril
        return (factor @ factor.mT).expand(*self.batch_shape, -1, -1)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        """The inverse of the covariance."""
        return self._unbroadcasted_scale_tril.cholesky_inverse().expand(*self.batch_shape, -1, -1)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self._extended_shape())

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = api.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + (noise.unsqueeze(-2) @ self._unbroadcasted_scale_tril.mT).squeeze(-2)

    def _squared_distance(self, columns: Tensor) -> Tensor:
        """The sum of the squared Mahalanobis lengths of each matrix's columns."""
        factor = self._unbroadcasted_scale_tril
        return solve_triangular(factor, columns.to(factor.dtype), upper=False).square().sum((-2, -1))

    def _log_scale(self) -> Tensor:
        return self._unbroadcasted_scale_tril.diagonal(0, -2, -1).log().sum(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        distance = self._squared_distance((value - self.loc).unsqueeze(-1))
        return (distance + self.event_shape[0] * math.log(2 * math.pi)) * -0.5 - self._log_scale()

    def entropy(self) -> Tensor:
        return (self._log_scale() + self.event_shape[0] * math.log(2 * math.pi * math.e) / 2).expand(self.batch_shape)


def _inverse(lower: Tensor) -> Tensor:
    return solve_triangular(lower, api.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device), upper=False)
