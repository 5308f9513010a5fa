"""Probability distributions to sample from, score with and differentiate through."""

from anfold.distributions import constraints, kl, transforms, utils
from anfold.distributions.bernoulli import Bernoulli
from anfold.distributions.beta import Beta
from anfold.distributions.categorical import Categorical
from anfold.distributions.dirichlet import Dirichlet
from anfold.distributions.distribution import Distribution
from anfold.distributions.exponential import Exponential
from anfold.distributions.gamma import Gamma
from anfold.distributions.independent import Independent
from anfold.distributions.kl import kl_divergence, register_kl
from anfold.distributions.log_normal import LogNormal
from anfold.distributions.multivariate_normal import MultivariateNormal
from anfold.distributions.normal import Normal
from anfold.distributions.one_hot_categorical import OneHotCategorical, OneHotCategoricalStraightThrough
from anfold.distributions.poisson import Poisson
from anfold.distributions.transformed_distribution import TransformedDistribution
from anfold.distributions.transforms import (
    AffineTransform,
    ComposeTransform,
    ExpTransform,
    SigmoidTransform,
    TanhTransform,
    Transform,
)
from anfold.distributions.uniform import Uniform

__all__ = [
    "AffineTransform", "Bernoulli", "Beta", "Categorical", "ComposeTransform", "Dirichlet", "Distribution",
    "ExpTransform", "Exponential", "Gamma", "Independent", "LogNormal", "MultivariateNormal", "Normal",
    "OneHotCategorical", "OneHotCategoricalStraightThrough", "Poisson", "SigmoidTransform", "TanhTransform",
    "Transform", "TransformedDistribution", "Uniform", "constraints", "kl", "kl_divergence", "register_kl",
    "transforms", "utils",
]  # fmt: skip
