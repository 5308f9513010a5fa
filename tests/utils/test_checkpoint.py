import numpy as np
import pytest

import anfold as af
from anfold import nn
from anfold.utils.checkpoint import checkpoint, checkpoint_sequential


def gradients(call, compiled):
    af.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 3)), af.randn(4, 3)

    def forward(x):
        return call(model, call(model, x)).square().sum()

    def step(x):
        (af.jit(forward) if compiled == "forward" else forward)(x).backward()

    (af.jit(step) if compiled == "step" else step)(x)
    return np.concatenate([each.flatten().tolist() for each in (*[p.grad for p in model.parameters()], af.rand(2))])


@pytest.mark.parametrize("compiled", ["nothing", "forward", "step"])
@pytest.mark.parametrize(
    "call",
    [
        checkpoint,
        lambda model, x: checkpoint_sequential(model, 2, x),
        lambda model, x: checkpoint(checkpoint, model, x),
    ],
    ids=["plain", "sequential", "nested"],
)
def test_gradients_and_later_draws_are_unchanged(call, compiled):
    expected = gradients(lambda model, x: model(x), "nothing")
    np.testing.assert_allclose(gradients(call, compiled), expected, rtol=1e-4, atol=1e-6)


def test_second_order(jit):
    f = jit(lambda x: checkpoint(lambda pair, *, k: {"y": (pair[0] * pair[1]).sin() * k}, (x, x.exp()), k=2)["y"])
    assert af.autograd.gradgradcheck(f, af.tensor([0.3, 0.5], dtype=af.float64, requires_grad=True))


def deep(x):
    for _ in range(4):
        x = x.tanh()
    return x


def test_only_the_input_is_kept(jit):
    x = af.rand(10_000, requires_grad=True)
    before = af.memory_allocated()
    y = jit(lambda x: checkpoint(deep, x).sum())(x)
    assert y.requires_grad and af.memory_allocated() - before < 1000


def test_a_function_that_changes_is_refused():
    weights = [af.ones(1, requires_grad=True)]
    y = checkpoint(lambda x: x * weights[0], af.ones(1))
    weights[0] = af.ones(1, requires_grad=True)
    with pytest.raises(RuntimeError, match="other tensors"):
        y.backward()


def test_a_compiled_step_needs_less_memory():
    w = af.randn(16, 16, requires_grad=True)

    def block(x):
        for _ in range(5):
            x = (x @ w).tanh()
        return x

    def scratch(call):
        @af.jit
        def step(x):
            for _ in range(5):
                x = call(block, x)
            x.sum().backward()

        step(af.ones(512, 16))
        return af.explain(step).arena_bytes

    assert scratch(checkpoint) < 0.6 * scratch(lambda f, x: f(x))


def test_the_second_run_gets_arguments_like_the_first(jit):
    def function(first, second):
        return first * (getattr(first, "scale", 1) if first is second else 0)

    def step(x):
        y = x * 2
        y.scale = 3
        checkpoint(function, y, y).backward()

    x = af.tensor(1.0, requires_grad=True)
    jit(step)(x)
    assert x.grad.item() == 6


def test_a_closure_made_in_a_loop_runs_again_with_its_own_turn(jit):
    x, runs = af.ones(1, requires_grad=True), 0

    def step():
        y = x
        for factor in (2.0, 3.0):

            def scale(h):
                nonlocal runs
                runs += 1
                return h * factor  # noqa: B023

            y = checkpoint(scale, y)
        y.backward()

    jit(step)()
    assert (x.grad.item(), runs) == (6, 4)
