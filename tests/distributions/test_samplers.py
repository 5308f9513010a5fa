"""Seeded samples against the exact distributions, and the gradients that pass through them."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import anfold
from anfold import distributions

COUNT = 20_000
LEAST_P_VALUE = 1e-3


def T(*values):
    return anfold.tensor(values, dtype=anfold.float64)


@pytest.fixture(autouse=True)
def seeded():
    anfold.manual_seed(0)


@pytest.mark.parametrize(
    ("code", "exact"),
    [
        ("Normal(T(1), 2)", stats.norm(1, 2)),
        ("LogNormal(T(1), 0.5)", stats.lognorm(0.5, scale=np.e)),
        ("Uniform(T(-1), 3)", stats.uniform(-1, 4)),
        ("Exponential(T(4))", stats.expon(scale=0.25)),
        *[(f"Gamma(T({a}), 2)", stats.gamma(a, scale=0.5)) for a in (0.05, 1, 3.5, 1e6)],
        ("Beta(T(0.5), 3)", stats.beta(0.5, 3)),
        ("Dirichlet(T(2, 0.3, 4))", stats.beta(2, 4.3)),
        ("MultivariateNormal(T(1, 0), T([4, 1], [1, 2]))", stats.norm(1, 2)),
        ("Poisson(T(1e14))", stats.norm(1e14, 1e7)),
    ],
)
def test_continuous_samples(code, exact):
    samples = eval(code, {**vars(distributions), "T": T}).sample((COUNT,))
    assert stats.kstest(samples[:, 0].numpy(), exact.cdf).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize(
    "code", ["Poisson(T(0.7, 40))", "Bernoulli(T(0.3, 0.9))", "Categorical(T([1, 0, 3, 2], [4, 1, 1, 0]))"]
)
def test_discrete_samples(code):
    distribution = eval(code, {**vars(distributions), "T": T})
    samples = distribution.sample((COUNT,))
    outcomes = anfold.arange(int(samples.max()) + 1).double()[:, None]
    expected = distribution.log_prob(outcomes).exp() * COUNT
    counts = (samples[:, None] == outcomes).sum(0)
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + (expected > 1e-3)).all()


def test_correlations():
    covariance = T([4, -1.5], [-1.5, 2])
    samples = distributions.MultivariateNormal(T(0, 0), precision_matrix=covariance.inverse()).sample((COUNT,))
    np.testing.assert_allclose(samples.T.cov().numpy(), covariance.numpy(), atol=0.12)


def test_tiny_concentrations_give_corners_with_finite_scores():
    beta = distributions.Beta(1e-4, 3e-4)
    samples = beta.sample((COUNT,))
    assert ((samples < 0.01) | (samples > 0.99)).float().mean() > 0.998
    assert samples.mean().item() == pytest.approx(0.25, abs=0.012)
    assert beta.log_prob(samples).isfinite().all()


def test_a_gamma_sample_keeps_its_quantile_as_the_concentration_moves():
    a = T(0.03, 0.4, 1, 2.5, 30, 1e4).repeat(50).requires_grad_()
    x = distributions.Gamma(a, 1).rsample()
    (slope,) = anfold.autograd.grad(x.sum(), a)
    a, x = a.detach().numpy(), x.detach().numpy()
    above, below = (special.gammaincinv(a * (1 + step), special.gammainc(a, x)) for step in (1e-6, -1e-6))
    np.testing.assert_allclose(slope.numpy(), (above - below) / (2e-6 * a), 1e-6)
    np.testing.assert_allclose(slope.numpy(), torch._standard_gamma_grad(torch.tensor(a), torch.tensor(x)), 5e-3)


def test_the_gamma_cdf_and_its_gradients():
    a, x = T(1e-3, 0.5, 1, 4, 300, 1e5)[:, None], T(1e-9, 0.3, 1, 1.6, 5, 40, 310, 1.002e5)
    np.testing.assert_allclose(distributions.Gamma(a, 1).cdf(x).numpy(), special.gammainc(a.numpy(), x.numpy()), 1e-9)
    operands = [T(0.5, 4, 4).requires_grad_(), T(0.3, 2, 9).requires_grad_()]
    assert anfold.autograd.gradcheck(lambda a, x: distributions.Gamma(a, 1).cdf(x), operands)


def test_the_mean_gradient_of_dirichlet_samples_is_that_of_their_mean():
    a = T(0.4, 1, 3).requires_grad_()
    dirichlet = distributions.Dirichlet(a)
    (found,), (wanted,) = (anfold.autograd.grad(x[0], a) for x in (dirichlet.rsample((COUNT,)).mean(0), dirichlet.mean))
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), 0.05)


def test_straight_through():
    logits = T(0, 1, 2).requires_grad_()
    sample = distributions.OneHotCategoricalStraightThrough(logits=logits).rsample()
    assert sorted(sample.tolist()) == [0, 0, 1]
    assert anfold.allclose(
        anfold.autograd.grad(sample[0], logits)[0], anfold.autograd.grad(logits.softmax(0)[0], logits)[0]
    )


def test_eager_and_compiled_draws_are_equal_and_follow_the_seed():
    def draws(a):
        shares = distributions.Dirichlet(a).rsample((5,))
        numbers = distributions.Gamma(a, 1).sample(), anfold.poisson(a * 9), distributions.Categorical(a).sample((40,))
        return *numbers, shares.detach(), *anfold.autograd.grad(shares.square().sum(), a)

    a, runs = anfold.tensor([0.5, 2, 7], requires_grad=True), []
    for function in (draws, compiled_draws := anfold.jit(draws)):
        anfold.manual_seed(1)
        runs.append([function(a), function(a)])
    assert not anfold.explain(compiled_draws).reads
    for eager, compiled in zip(*runs):
        assert all(anfold.equal(x, y) for x, y in zip(eager[:4], compiled))
        assert anfold.allclose(eager[4], compiled[4], atol=1e-6)
    assert not any(anfold.equal(x, y) for x, y in zip(*runs[1]))


def test_poisson():
    generator = anfold.Generator().manual_seed(3)
    state, rates = generator.get_state(), anfold.tensor([0, 50, float("inf")]).half()
    first = anfold.poisson(rates, generator)
    assert first.dtype is anfold.float16 and first[0] == 0 and first[2].isinf()
    assert anfold.equal(first, anfold.poisson(rates, generator.set_state(state)))
    assert anfold.poisson(anfold.ones(0)).shape == (0,) and anfold.poisson(anfold.tensor(2.0)).shape == ()
    for bad in (anfold.tensor([-1.0]), anfold.tensor([float("nan")]), anfold.tensor([1])):
        with pytest.raises(RuntimeError, match="poisson"):
            anfold.poisson(bad)
