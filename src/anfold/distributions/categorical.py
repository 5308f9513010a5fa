"""The categorical distribution."""

import math
from collections.abc import Sequence
from typing import Any

from anfold._core.functions import api
from anfold._core.functions.api import Size, Tensor
from anfold._core.support.errors import error
from anfold.distributions import constraints
from anfold.distributions.distribution import _Parametric
from anfold.distributions.utils import lazy_property, logits_to_probs, probs_to_logits

__all__ = ["Categorical"]


class Categorical(_Parametric):
    """An int64 place along the last axis of `probs` or `logits`. Give one of the two; neither need be normalised."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    has_enumerate_support = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = logits if probs is None else probs
        if given is None or (probs is not None and logits is not None):
            raise error(ValueError, "Categorical", "expected either probs or logits")
        if given.ndim < 1:
            raise error(ValueError, "Categorical", "probs or logits needs at least one axis")
        if probs is None:
            self.logits = given.log_softmax(-1).to(given.dtype)
        else:
            self.probs = given / given.sum(-1, keepdim=True)
        super().__init__(given.shape[:-1], validate_args=validate_args)

    @lazy_property
    def probs(self) -> Tensor:
        """The probabilities."""
        return logits_to_probs(self.logits)

    @lazy_property
    def logits(self) -> Tensor:
        """The logarithms of the probabilities."""
        return probs_to_logits(self.probs)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self._param.shape

    @property
    def _param(self) -> Tensor:
        return next(iter(self._given_parameters().values()))

    @property
    def support(self) -> Any:
        return constraints.integer_interval(0, self.param_shape[-1] - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self.batch_shape, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        rows = self._for_sampler("probs", constraints.nonnegative).reshape(-1, self.param_shape[-1])
        return api.multinomial(rows, math.prod(sample_shape), True).T.reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        self._check_sample(value)
        places, count = value.long(), self.param_shape[-1]
        if self._validate_args:  # the two checks may share a kernel, and the error should be that of the support
            places = places.clamp(0, count - 1)
        shape = api.broadcast_shapes(value.shape, self.batch_shape)
        return self.logits.expand(*shape, count).gather(-1, places.expand(shape).unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.logits.clamp_min(api.finfo(self.logits.dtype).min)  # a masked class must add 0, not 0 * -inf
        return -(self.probs * finite).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(api.arange(self.param_shape[-1], device=self._param.device), expand)
