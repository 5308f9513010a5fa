"""The distribution of a function of another's samples."""

from collections.abc import Sequence
from typing import Any, Self

from anfold._core.functions.api import Tensor
from anfold._core.support.errors import error
from anfold._core.tensor.grad_modes import no_grad
from anfold.distributions import constraints
from anfold.distributions.distribution import Distribution
from anfold.distributions.independent import Independent
from anfold.distributions.transforms import ComposeTransform, Transform
from anfold.distributions.utils import _sum_rightmost

__all__ = ["TransformedDistribution"]


class TransformedDistribution(Distribution):
    """The samples of `base_distribution`, put through one invertible `Transform` or through a list of them in order."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = [transforms] if isinstance(transforms, Transform) else transforms
        if not isinstance(self.transforms, list) or not all(isinstance(each, Transform) for each in self.transforms):
            raise error(ValueError, "TransformedDistribution", "expected a Transform or a list of them")
        whole, base = ComposeTransform(self.transforms), base_distribution
        base_shape, base_events, needed = base._extended_shape(), len(base.event_shape), whole.domain.event_dim
        if len(base_shape) < needed:
            message = f"the transforms need events of {needed} axes, and the samples have the shape {list(base_shape)}"
            raise error(ValueError, "TransformedDistribution", message)
        shape = whole.forward_shape(base_shape)
        broadcast = whole.inverse_shape(shape)
        if broadcast != base_shape:
            base = base.expand(broadcast[: len(broadcast) - base_events])
        self.base_dist = Independent(base, needed - base_events) if needed > base_events else base
        batch_axes = len(shape) - whole.codomain.event_dim - max(base_events - needed, 0)
        super().__init__(shape[:batch_axes], shape[batch_axes:], validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: Self | None = None) -> Self:
        new = self._get_checked_instance(TransformedDistribution, _instance)
        shape = ComposeTransform(self.transforms).inverse_shape((*batch_shape, *self.event_shape))
        new.base_dist = self.base_dist.expand(shape[: len(shape) - len(self.base_dist.event_shape)])
        new.transforms = self.transforms
        return self._reshaped(new, batch_shape)

    @property
    def has_rsample(self) -> Any:
        return self.base_dist.has_rsample

    @property
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        return constraints._widened(self.transforms[-1].codomain, len(self.event_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        event_dim, stretches = len(self.event_shape), []
        for transform in reversed(self.transforms):
            before = transform.inv(value)
            spare = event_dim - transform.codomain.event_dim
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(before, value), spare))
            value, event_dim = before, transform.domain.event_dim + spare
        total = _sum_rightmost(self.base_dist.log_prob(value), event_dim - len(self.base_dist.event_shape))
        for stretch in stretches:
            total = total - stretch
        return total

    def _oriented(self, probability: Tensor) -> Tensor:
        """`probability`, or its complement where the transforms together fall."""
        sign = ComposeTransform(self.transforms).sign
        if isinstance(sign, Tensor):
            return probability.where(sign > 0, 1 - probability)
        return probability if sign > 0 else 1 - probability

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))
