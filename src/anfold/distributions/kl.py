"""The Kullback-Leibler divergence, for the pairs of distributions that have it in closed form."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

from anfold._core.functions import api
from anfold._core.functions.api import Tensor
from anfold._core.support.errors import error
from anfold.distributions.bernoulli import Bernoulli
from anfold.distributions.beta import Beta
from anfold.distributions.categorical import Categorical
from anfold.distributions.dirichlet import Dirichlet
from anfold.distributions.distribution import Distribution
from anfold.distributions.exponential import Exponential
from anfold.distributions.gamma import Gamma
from anfold.distributions.independent import Independent
from anfold.distributions.multivariate_normal import MultivariateNormal
from anfold.distributions.normal import Normal
from anfold.distributions.one_hot_categorical import OneHotCategorical
from anfold.distributions.poisson import Poisson
from anfold.distributions.transformed_distribution import TransformedDistribution
from anfold.distributions.uniform import Uniform
from anfold.distributions.utils import _sum_rightmost
from anfold.nn.functional import logsigmoid

__all__ = ["kl_divergence", "register_kl"]

F = TypeVar("F", bound=Callable[[Any, Any], Tensor])

_rules: dict[tuple[type, type], Callable[[Any, Any], Tensor]] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[F], F]:
    """A decorator that makes a function of `p` and `q` the `kl_divergence` for these classes and their subclasses."""
    for cls in (type_p, type_q):
        if not (isinstance(cls, type) and issubclass(cls, Distribution)):
            raise error(TypeError, "register_kl", f"expected a subclass of Distribution, got {cls!r}")

    def register(rule: F) -> F:
        _rules[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean under `p` of log p - log q, for each distribution of the broadcast batch.

    The rule for the nearest class of `p`, and then of `q`, is taken. Without any, this raises NotImplementedError.
    """
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _rules:
            return _rules[pair](p, q)
    raise _no_rule(p, q)


def _no_rule(p: Distribution, q: Distribution, reason: str = "") -> NotImplementedError:
    return error(
        NotImplementedError, "kl_divergence", f"has no rule for {type(p).__name__} and {type(q).__name__}{reason}"
    )


def _for_each(first: tuple[type, ...], *second: type) -> Callable[[F], F]:
    def register(rule: F) -> F:
        _rules.update(dict.fromkeys(itertools.product(first, second), rule))
        return rule

    return register


def _weighted(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """What an outcome with these probabilities adds. One that never happens adds nothing, nor NaN to a gradient."""
    return (p * log_ratio.where((p != 0) & (q != 0), 0)).masked_fill((p != 0) & (q == 0), math.inf)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    ones = _weighted(p.probs, q.probs, logsigmoid(p.logits) - logsigmoid(q.logits))
    return ones + _weighted(1 - p.probs, 1 - q.probs, logsigmoid(-p.logits) - logsigmoid(-q.logits))


@_for_each((Categorical,), Categorical)
@_for_each((OneHotCategorical,), OneHotCategorical)
def _categorical(p: Categorical, q: Categorical) -> Tensor:
    return _weighted(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Poisson, Poisson)
def _poisson(p: Poisson, q: Poisson) -> Tensor:
    return _weighted(p.rate, q.rate, p.rate.log() - q.rate.log()) + q.rate - p.rate


@register_kl(Bernoulli, Poisson)
def _bernoulli_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - api.xlogy(p.probs, q.rate) - p.entropy()


@register_kl(Normal, Normal)
def _normal(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


@register_kl(MultivariateNormal, MultivariateNormal)
def _multivariate_normal(p: MultivariateNormal, q: MultivariateNormal) -> Tensor:
    if p.event_shape != q.event_shape:
        raise error(ValueError, "kl_divergence", f"events of {list(p.event_shape)} and {list(q.event_shape)} differ")
    squares = q._squared_distance(p._unbroadcasted_scale_tril) + q._squared_distance((p.loc - q.loc).unsqueeze(-1))
    return (squares - p.event_shape[0]) / 2 + q._log_scale() - p._log_scale()


@register_kl(Dirichlet, Dirichlet)
def _dirichlet(p: Dirichlet, q: Dirichlet) -> Tensor:
    return ((p.concentration - q.concentration) * p._mean_log()).sum(-1) + q._log_normalizer() - p._log_normalizer()


@register_kl(Beta, Beta)
def _beta(p: Beta, q: Beta) -> Tensor:
    return _dirichlet(p._dirichlet, q._dirichlet)


@register_kl(Independent, Independent)
def _independent(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _no_rule(p, q, " with different reinterpreted_batch_ndims")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _no_rule(p, q, " with different transforms or events")
    return kl_divergence(p.base_dist, q.base_dist)


# The other rules take the entropy of p from the mean of -log q, for which a few moments of p are enough.


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (api.xlogy(high, high) - api.xlogy(low, low)) / (high - low) - 1


def _mean_log(p: Beta | Exponential | Gamma | Uniform) -> Tensor:
    if isinstance(p, Uniform):
        return _mean_log_between(p.low, p.high)
    if isinstance(p, Beta):
        return p._dirichlet._mean_log()[..., 0]
    return (p.concentration.digamma() if isinstance(p, Gamma) else -0.5772156649015329) - p.rate.log()  # digamma(1)


def _within(divergence: Tensor, p: Distribution, low: Tensor | float, high: Tensor | float = math.inf) -> Tensor:
    """Infinite where `p` reaches outside the support of q, which goes from `low` to `high`."""
    outside = (p.support.lower_bound < low) | (getattr(p.support, "upper_bound", math.inf) > high)
    return divergence if outside is False else divergence.masked_fill(outside, math.inf)


@_for_each((Beta, Exponential, Gamma, Uniform), Normal)
def _to_normal(p: Distribution, q: Normal) -> Tensor:
    squares = (p.variance + (p.mean - q.loc).square()) / q.variance
    return q.entropy() + (squares - 1) / 2 - p.entropy()


@_for_each((Beta, Exponential, Gamma, Uniform), Exponential)
def _to_exponential(p: Distribution, q: Exponential) -> Tensor:
    return _within(q.rate * p.mean - q.rate.log() - p.entropy(), p, 0)


@_for_each((Beta, Exponential, Gamma, Uniform), Gamma)
def _to_gamma(p: Beta | Exponential | Gamma | Uniform, q: Gamma) -> Tensor:
    a = q.concentration
    return _within(a.lgamma() - a * q.rate.log() - (a - 1) * _mean_log(p) + q.rate * p.mean - p.entropy(), p, 0)


@_for_each((Beta, Uniform), Uniform)
def _to_uniform(p: Distribution, q: Uniform) -> Tensor:
    return _within(q.entropy() - p.entropy(), p, q.low, q.high)


@register_kl(Uniform, Beta)
def _uniform_beta(p: Uniform, q: Beta) -> Tensor:
    logs = (q.concentration1 - 1) * _mean_log(p) + (q.concentration0 - 1) * _mean_log_between(1 - p.high, 1 - p.low)
    return _within(q._dirichlet._log_normalizer() - logs - p.entropy(), p, 0, 1)


@_for_each((Exponential, Gamma, Normal), Beta, Uniform)
@_for_each((Normal,), Exponential, Gamma)
@register_kl(Poisson, Bernoulli)
def _unsupported(p: Distribution, q: Distribution) -> Tensor:
    """`p` always has outcomes that `q` rules out."""
    return p.mean.new_full(api.broadcast_shapes(p.batch_shape, q.batch_shape), math.inf)
