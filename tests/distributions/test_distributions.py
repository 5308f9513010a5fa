"""Every closed form of every distribution against PyTorch: values, two orders of derivatives, shapes and errors."""

import math
import pickle

import numpy as np
import pytest
import torch

import anfold
from anfold.distributions import constraints

# `a` and `b` are positive and of [2, 3], `c` of [3].
FAMILIES = [
    "Normal(a, c)",
    "LogNormal(a, c)",
    "Uniform(a / 9, c / 9 + 0.5)",
    "Exponential(a)",
    "Gamma(a, c)",
    "Poisson(a)",
    "Beta(a + 1, c)",
    "Dirichlet(a + 1)",
    "Bernoulli(a / 4)",
    "Bernoulli(logits=a - c)",
    "Categorical(a)",
    "Categorical(logits=a)",
    "OneHotCategorical(logits=a)",
    "MultivariateNormal(a, b.T @ b + c.diag())",
    "MultivariateNormal(c, precision_matrix=a[..., None] * a[:, None] + c.diag())",
    "MultivariateNormal(a, scale_tril=(b.T @ b).tril())",
    "Independent(Normal(a, c), 1)",
    "TransformedDistribution(Normal(a / 4, c / 4), [TanhTransform(), AffineTransform(c, -2.0)])",
    "TransformedDistribution(Normal(c, 1), ComposeTransform([AffineTransform(a, b, 1), SigmoidTransform()]))",
    "TransformedDistribution(Gamma(a + 1, c), ExpTransform().inv)",
]
PAIRS = [
    *[(family, family.replace("(a", "(b")) for family in FAMILIES if "Transformed" not in family and "(a" in family],
    ("Bernoulli(logits=a)", "Bernoulli(b / 4)"),
    ("Uniform(a / 9, 0.5)", "Uniform(0, b)"),
    ("Bernoulli(a / 4)", "Poisson(c)"),
    *[("Beta(a, b)", q) for q in ("Normal(c, a)", "Gamma(c, b)", "Exponential(c)", "Uniform(-a, c)")],
    *[("Uniform(a / 9, 0.5)", q) for q in ("Normal(c, a)", "Gamma(c, b)", "Exponential(c)", "Beta(c, b)")],
    *[("Exponential(a)", q) for q in ("Normal(c, a)", "Gamma(c, b)")],
    *[("Gamma(a, b)", q) for q in ("Normal(c, a)", "Exponential(c)")],
]


def parameters(fw):
    rng = np.random.default_rng(0)
    return [fw.tensor(rng.uniform(0.6, 3, shape), requires_grad=True) for shape in ((2, 3), (2, 3), (3,))]


def make(fw, code, leaves=None):
    names = dict(zip("abc", leaves or parameters(fw)))
    return eval(code, {**vars(fw.distributions), **names, "fw": fw, "T": fw.tensor, "nan": math.nan, "inf": math.inf})


def with_derivatives(fw, results, leaves, orders=1):
    found = level = list(results)
    for order in range(orders):
        total = sum((x * x.sin()).sum() for x in level if x.requires_grad) + sum(leaf.sum() * 0 for leaf in leaves)
        level = list(fw.autograd.grad(total, leaves, create_graph=order + 1 < orders))
        found = found + level
    return found


def assert_alike(ours, theirs, tolerance=1e-7):
    for place, (got, want) in enumerate(zip(ours, theirs, strict=True)):
        assert (tuple(got.shape), f"torch.{got.dtype.name}") == (tuple(want.shape), str(want.dtype)), place
        np.testing.assert_allclose(got.tolist(), want.tolist(), tolerance, tolerance, err_msg=f"result {place}")


def closed_forms(fw, distribution, value):
    """Each by its name, or None where the distribution lacks it."""
    forms = {
        "log_prob": lambda: distribution.log_prob(value),
        "entropy": distribution.entropy,
        "cdf": lambda: distribution.cdf(value).detach(),
        "icdf": lambda: distribution.icdf(fw.tensor([0.1, 0.5, 0.8], dtype=fw.float64)),
        "enumerate_support": distribution.enumerate_support,
        **{name: lambda name=name: getattr(distribution, name) for name in ("mean", "variance", "stddev")},
        **{name: lambda name=name: getattr(distribution, name) for name in distribution.arg_constraints},
        "mode": lambda: distribution.mode.detach().double(),
    }
    found = {}
    for name, form in forms.items():
        try:
            found[name] = form()
        except NotImplementedError:
            continue
    return found


def a_sample(code):
    torch.manual_seed(0)
    return make(torch, code).sample((2,)).numpy()


@pytest.mark.parametrize("code", FAMILIES)
def test_closed_forms_and_their_gradients(code):
    outcomes, value = [], a_sample(code)
    for fw in (anfold, torch):
        leaves = parameters(fw)
        distribution = make(fw, code, leaves)
        forms = closed_forms(fw, distribution, fw.tensor(value))
        facts = [tuple(distribution.batch_shape), tuple(distribution.event_shape), distribution.has_rsample]
        outcomes.append(([*facts, *forms], with_derivatives(fw, forms.values(), leaves)))
    assert outcomes[0][0] == outcomes[1][0]
    assert_alike(outcomes[0][1], outcomes[1][1])


@pytest.mark.parametrize("code", FAMILIES)
def test_expanded_samples_have_their_shape_and_lie_in_the_support(code):
    ours, theirs = (make(fw, code) for fw in (anfold, torch))
    ours, theirs = (each.expand((4, *each.batch_shape)) for each in (pickle.loads(pickle.dumps(ours)), theirs))
    sample, model = ours.sample((2,)), theirs.sample((2,))
    assert (sample.shape, f"torch.{sample.dtype.name}") == (model.shape, str(model.dtype))
    assert not sample.requires_grad and (not ours.has_rsample or ours.rsample().requires_grad)
    assert_alike([ours.log_prob(sample)], [theirs.log_prob(torch.tensor(sample.numpy()))])


def test_second_derivatives_in_one_compiled_step():
    codes = [FAMILIES[place] for place in (0, 4, 11, 13)]
    values = list(map(a_sample, codes))

    def step(fw, leaves, values):
        scores = [make(fw, code, leaves).log_prob(value) for code, value in zip(codes, values)]
        return [x.detach() for x in with_derivatives(fw, scores, leaves, orders=2)]

    compiled = anfold.jit(lambda *given: step(anfold, *given))
    ours = compiled(parameters(anfold), list(map(anfold.tensor, values)))
    assert not anfold.explain(compiled).reads
    assert_alike(ours, step(torch, parameters(torch), list(map(torch.tensor, values))), 1e-6)


@pytest.mark.parametrize("pair", PAIRS, ids="|".join)
def test_kl_divergence_and_its_gradient(pair):
    outcomes = []
    for fw in (anfold, torch):
        leaves = parameters(fw)
        divergence = make(fw, "kl_divergence({}, {})".format(*pair), leaves)
        outcomes.append([divergence, *with_derivatives(fw, [divergence[divergence.isfinite()]], leaves)])
    assert_alike(*outcomes)


@pytest.mark.parametrize(
    "code",
    [
        "kl_divergence(Categorical(T([0.0, 1, 1])), Categorical(T([[0.0, 1, 3], [1, 0, 1]])))",
        "kl_divergence(Bernoulli(T([0.0, 1, 0.5])), Bernoulli(T([0.0, 0.5, 1])))",
        "kl_divergence(Normal(a, b), Gamma(a, b))",
        "kl_divergence(Uniform(-a, b), Exponential(c))",
        "Categorical(logits=T([0.0, -inf, 1])).entropy()",
        "Categorical(logits=T([0.0, -inf, 1])).log_prob(T([0.0, 1]))",
        "Dirichlet(T([[0.5, 0.3], [0.5, 3], [1, 1]])).mode",
        "Bernoulli(T([0.5, 0.2, 0.7])).mode",
        "Uniform(0, 1, validate_args=False).log_prob(T([0.0, 1, 2]))",
        "Poisson(T([0.0, 2])).log_prob(T(0))",
        "Gamma(T([1e-3, 1, 30, 1e4]), 1).cdf(T([[0.0], [1e-4], [29], [1.01e4], [inf]]))",
        "TransformedDistribution(Normal(0, 1), t := TanhTransform(cache_size=1)).log_prob(t(T([12.0])))",
        "Normal(0, -1, validate_args=False).stddev",
    ],
)
def test_corners(code):
    assert_alike([make(anfold, code)], [make(torch, code)], 1e-5)


def test_a_masked_class_leaves_gradients_finite():
    logits = anfold.tensor([0.0, -math.inf, 1], requires_grad=True)
    p, q = (anfold.distributions.Categorical(logits=x) for x in (logits, logits * 2))
    (p.entropy() + anfold.distributions.kl_divergence(p, q)).backward()
    assert logits.grad.isfinite().all() and logits.grad[0] != 0


@pytest.mark.parametrize(
    "code",
    [
        "Normal(a, -b).sample()", "Normal(a * nan, b).mean", "Uniform(a, a).mean", "Bernoulli(a).sample()",
        "Categorical(a - b).sample()", "Categorical(logits=a * nan).sample()", "Poisson(-a).sample()",
        "Dirichlet(-a).sample()", "MultivariateNormal(a, -c.diag()).sample()", "LogNormal(a, -b).mean",
        "MultivariateNormal(a, scale_tril=a.T @ a).mean", "OneHotCategorical(a).log_prob(b)",
        "Gamma(a, b).log_prob(-c)", "Categorical(a).log_prob(c[:2].long() + 3)", "Poisson(a).log_prob(b)",
    ],
)  # fmt: skip
def test_bad_values_raise_when_the_program_runs(code, jit):
    with pytest.raises(ValueError):
        make(torch, code)
    with pytest.raises(ValueError, match="expected"):
        jit(lambda *leaves: make(anfold, code, leaves))(*parameters(anfold)).tolist()


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("Normal(a, b).log_prob(c[:2])", ValueError),
        ("Normal(a, b).log_prob(1.0)", ValueError),
        ("Normal(a, [1])", ValueError),
        ("Normal(a, c[:2])", RuntimeError),
        ("Dirichlet(a).log_prob(c[:1])", ValueError),
        ("Bernoulli()", ValueError),
        ("Categorical(a, a)", ValueError),
        ("MultivariateNormal(a)", ValueError),
        ("Independent(Normal(a, b), 3)", ValueError),
        ("TransformedDistribution(Normal(a, b), [abs])", ValueError),
        ("Categorical(a).rsample()", NotImplementedError),
        ("kl_divergence(Categorical(a), Normal(a, b))", NotImplementedError),
        ("MultivariateNormal(a, -c.diag(), validate_args=False)", RuntimeError),
    ],
)
def test_bad_arguments(code, kind):
    for fw in (torch, anfold):
        with pytest.raises(kind):
            make(fw, code)


def test_a_users_own_distribution_and_rule():
    class Unit(anfold.distributions.Normal):
        def __init__(self, loc):
            super().__init__(loc, 1.0)

    class Count(anfold.distributions.Distribution):
        arg_constraints = {"total": constraints.positive_integer}  # noqa: RUF012

        def __init__(self, total):
            self.total = total
            super().__init__(total.shape)

    unit = Unit(anfold.zeros(2))
    assert anfold.distributions.kl_divergence(unit, Unit(anfold.ones(2))).tolist() == [0.5, 0.5]
    anfold.distributions.register_kl(Unit, Unit)(lambda p, q: "nearer")
    assert anfold.distributions.kl_divergence(unit, unit) == "nearer"
    with pytest.raises(NotImplementedError, match="its own __init__"):
        unit.expand((3, 2))
    assert repr(Count(anfold.tensor(2))) == "Count(total: 2)"
    with pytest.raises(ValueError, match="total"):
        Count(anfold.tensor(2.5))
