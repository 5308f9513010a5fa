import copy

import numpy as np
import pytest
import torch

import anfold


def rosenbrock(fw, wrap=lambda closure: closure, **settings):
    x = fw.tensor([-1.2, 0.5], dtype=fw.float64, requires_grad=True)
    y = fw.tensor([[1.0, -0.5]], dtype=fw.float64, requires_grad=True)
    unused = fw.zeros(3, dtype=fw.float64, requires_grad=True)
    optimizer = fw.optim.LBFGS([x, y, unused], **settings)

    def closure():
        optimizer.zero_grad()
        loss = (100 * (y - x * x) * (y - x * x) + (1 - x) * (1 - x)).sum()
        loss.backward()
        return loss.detach()

    return x, optimizer, wrap(closure)


@pytest.mark.parametrize(
    "settings",
    [
        {"lr": 0.1, "max_iter": 4},
        {"max_iter": 6, "line_search_fn": "strong_wolfe"},
        {"lr": 0.01, "max_iter": 5, "max_eval": 30, "history_size": 3, "line_search_fn": "strong_wolfe"},
    ],
)
def test_follows_the_path_of_pytorch(jit, settings):
    def path(x, optimizer, closure):
        return [[float(optimizer.step(closure)), *x.tolist(), optimizer.state[x]["func_evals"]] for _ in range(3)]

    np.testing.assert_allclose(path(*rosenbrock(anfold, jit, **settings)), path(*rosenbrock(torch, **settings)), 1e-6)


def test_reaches_the_minimum_with_one_trace():
    x, optimizer, closure = rosenbrock(anfold, anfold.jit, max_iter=100, history_size=5, line_search_fn="strong_wolfe")
    before = anfold.stats()["traces"]
    optimizer.step(closure)
    np.testing.assert_allclose(x.tolist(), [1, 1], atol=1e-4)
    assert anfold.stats()["traces"] == before + 1


def test_backs_away_from_a_loss_that_is_not_a_number():
    x = anfold.tensor([0.9], dtype=anfold.float64, requires_grad=True)
    optimizer = anfold.optim.LBFGS([x], lr=10, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = (4 * x - x.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert x.item() == pytest.approx(0.25, abs=1e-3)


def test_resumes_from_its_state():
    x, optimizer, closure = rosenbrock(anfold, max_iter=3, line_search_fn="strong_wolfe")
    optimizer.step(closure)
    twin_x, twin, twin_closure = rosenbrock(anfold)
    twin.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for target, source in zip(twin.param_groups[0]["params"], optimizer.param_groups[0]["params"]):
        target.data.copy_(source.data)
    optimizer.step(closure)
    twin.step(twin_closure)
    assert twin_x.tolist() == x.tolist()


def test_a_jitted_step_reads_where_it_must():
    (x, optimizer, closure), (twin_x, twin, twin_closure) = rosenbrock(anfold), rosenbrock(anfold)
    optimizer.param_groups[0]["max_iter"] = twin.param_groups[0]["max_iter"] = 3
    anfold.jit(optimizer.step)(closure)
    twin.step(twin_closure)
    assert x.tolist() == pytest.approx(twin_x.tolist(), rel=1e-4)


def test_the_whole_step_can_be_jitted():
    results = []
    for jit in (lambda step: step, anfold.jit):
        x, optimizer, closure = rosenbrock(anfold, max_iter=3, line_search_fn="strong_wolfe")
        step = jit(optimizer.step)
        step(closure), step(closure)
        results.append(x.tolist())
    assert results[1] == pytest.approx(results[0]) and results[0] != [-1.2, 0.5]
