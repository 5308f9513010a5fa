import numpy as np
import pytest
import torch
from nn.oracle import table

import anfold
from anfold.nn import init


@pytest.mark.parametrize(
    "code",
    table("""
    uniform_(w, -1, 3)
    normal_(w, 1, 2)
    trunc_normal_(w, 0.5, 2, -1, 3)
    trunc_normal_(w, std=0.02)
    xavier_uniform_(w, calculate_gain('tanh'))
    xavier_normal_(w)
    kaiming_uniform_(w, 0.5)
    kaiming_normal_(w, mode='fan_out', nonlinearity='relu')
    """),
)
def test_distributions_are_pytorchs(code):
    samples = []
    for fw in (anfold, torch):
        fw.manual_seed(0)
        weight = fw.nn.Parameter(fw.empty(200, 20, 3, 3))
        assert eval(code, vars(fw.nn.init) | {"w": weight}) is weight and weight.is_leaf
        samples.append(weight.detach().numpy())
    levels = [np.quantile(sample, [0.01, 0.2, 0.5, 0.8, 0.99]) for sample in samples]
    np.testing.assert_allclose(*levels, atol=0.08 * samples[1].std())


@pytest.mark.parametrize(
    ("name", "shape", "rest"), [("eye_", (2, 3), ()), ("dirac_", (6, 2, 3, 2), (2,)), ("constant_", (2,), (0.5,))]
)
def test_fixed_patterns_are_pytorchs(name, shape, rest):
    ours, theirs = (getattr(fw.nn.init, name)(fw.ones(shape, requires_grad=True), *rest) for fw in (anfold, torch))
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("shape", [(3, 2, 4), (8, 3), (12, 12)])
def test_orthogonal(shape):
    matrix = init.orthogonal_(anfold.empty(shape), 2).numpy().reshape(shape[0], -1)
    products = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
    np.testing.assert_allclose(products, 4 * np.eye(min(matrix.shape)), atol=1e-5)


def test_bad_input():
    with pytest.raises(ValueError, match=r"xavier_uniform_: .*\[3\]"):
        init.xavier_uniform_(anfold.empty(3))
    with pytest.raises(ValueError, match="fan_avg"):
        init.kaiming_normal_(anfold.empty(3, 3), mode="fan_avg")
    with pytest.raises(ValueError, match="gelu"):
        init.calculate_gain("gelu")
