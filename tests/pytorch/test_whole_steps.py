"""What real training code holds should not cut a step into pieces, and the line should never do nothing in silence."""

import os
import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import anfold


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.saved_tensors[0].sigmoid()


@torch.library.custom_op("cases::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, g: 3 * g * ctx.x**2, setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0])
)

MIDDLES = {
    "checkpoint": lambda layer, h: checkpoint(lambda h: F.dropout(layer(h).tanh(), 0.2), h, use_reentrant=False),
    "reentrant checkpoint": lambda layer, h: checkpoint(
        lambda h: F.dropout(layer(h).tanh(), 0.2), h, use_reentrant=True
    ),
    "custom function": lambda layer, h: Reversed.apply(layer(h)),
    "hook": lambda layer, h: (h.register_hook(lambda g: g.clamp(-0.01, 0.01)), layer(h))[1],
    "fft": lambda layer, h: torch.fft.irfft(torch.fft.rfft(layer(h)) * 1j + 1),
    "an operator that we lack": lambda layer, h: torch.special.i1e(layer(h)),
    "an extension's operator": lambda layer, h: cube(layer(h)),
}


@pytest.mark.parametrize("middle", MIDDLES)
def test_a_step_is_one_program(middle):
    def train(jit):
        torch.manual_seed(0)
        first, second, last = net = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
        optimizer = torch.optim.SGD(net.parameters(), 0.3, 0.9)

        @jit
        def step(x):
            optimizer.zero_grad()
            last(MIDDLES[middle](second, first(x))).square().mean().backward()
            optimizer.step()

        for _ in range(3):
            step(torch.randn(4, 8))
        return net.state_dict(), step

    (wanted, _), (found, step) = train(lambda function: function), train(anfold.jit)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-5)
    report = anfold.explain(step)
    assert report.kernels and not report.reads


def graphs_built(work):
    before = anfold.stats()["traces"]
    work()
    return anfold.stats()["traces"] - before


def test_a_method_of_a_jitted_module_compiles_the_submodule_that_it_calls():
    class Task(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 9), nn.Tanh())

        def training_step(self, x):
            return self.net(x).sum()

    assert graphs_built(lambda: anfold.jit(Task()).training_step(torch.ones(2, 4)).backward())


def test_wrapping_one_function_again_builds_nothing():
    def function(x):
        return x.sin() * 2

    counts = [graphs_built(lambda: anfold.jit(function)(torch.ones(3))) for _ in range(3)]
    assert counts == [1, 0, 0]


def test_a_function_that_is_left_to_pytorch_says_so_once():
    layers, x, draws = [torch.sin, torch.cos, torch.tanh, torch.neg], torch.ones(3), random.Random(0)

    @anfold.jit
    def never_the_same(x):
        for layer in draws.choices(layers, k=20):
            x = layer(x)
        return x

    with pytest.warns(anfold.PerformanceWarning, match="never_the_same") as said:
        for _ in range(200):
            never_the_same(x)
    assert len(said) == 1


def test_explain_gives_no_reason_for_a_graph_that_was_not_built_again():
    layer = nn.Linear(8, 8)
    step = anfold.jit(lambda x: (layer.zero_grad(), print(y := layer(x)), y.exp().mean().backward()))
    for _ in range(4):
        step(torch.ones(4, 8))
    assert "built again" not in str(anfold.explain(step))


def test_explain_takes_what_the_backend_compiled():
    compiled = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()), backend="anfold")
    compiled(torch.ones(2, 4))
    assert anfold.explain(compiled).kernels


SCRIPT = """
import anfold, torch
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.Dropout(0.2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)

@anfold.jit
def train(x):
    optimizer.zero_grad(), (loss := model(x).square().mean()).backward(), optimizer.step()
    return loss.detach() + {extra}

for _ in range({steps}):
    train(torch.randn(8, 16))
print("graphs", anfold.stats()["traces"])
"""


def test_one_variable_turns_jit_off():
    command = [sys.executable, "-c", SCRIPT.format(extra=0, steps=2)]
    assert subprocess.check_output(command, env=os.environ | {"ANFOLD_DISABLE_JIT": "1"}, text=True) == "graphs 0\n"


def test_more_micro_batches_need_little_more_memory():
    layers = nn.Sequential(*[nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16)) for _ in range(12)])
    optimizer, sizes = torch.optim.SGD(layers.parameters(), 1e-3), []

    @anfold.jit
    def step(batches):
        optimizer.zero_grad()
        for x in batches:
            layers(x).square().mean().backward()
        optimizer.step()

    for count in (2, 16):
        step(torch.randn(count, 2048, 16))
        sizes.append(anfold.explain(step).arena_bytes)
    assert sizes[1] < 1.3 * sizes[0]


@pytest.mark.parametrize(("others", "gives_up"), [(0, True), (24, False)])
def test_a_function_that_is_mostly_pytorchs_own_work_is_left_to_it(others, gives_up):
    def filtered(x):
        x = torch.fft.irfft(torch.fft.rfft(x))
        for _ in range(others):
            x = x.neg()
        return x

    jitted, x = anfold.jit(filtered), torch.randn(256, 256)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(50):
            torch.testing.assert_close(jitted(x), filtered(x))
    assert ["ops that Anfold lacks" in str(each.message) for each in said] == [True] * gives_up


def test_a_call_that_is_a_read_does_not_also_count_as_a_node():
    x = torch.randn(256, 256, requires_grad=True)

    @anfold.jit
    def routed():
        total = torch.zeros_like(x)
        for sign in (1, -1):
            (rows,) = torch.where(x[:, 0] * sign > 0)
            total.index_add_(0, rows, x[rows] * 2)
        return total

    with pytest.warns(anfold.PerformanceWarning, match="its reads"):
        for _ in range(30):
            assert torch.equal(routed(), x * 2)


def test_a_function_that_reads_after_every_op_is_left_to_pytorch():
    @anfold.jit
    def halvings(x):
        return next(count for count in range(99) if (x := x / 2).sum() < 1)

    with pytest.warns(anfold.PerformanceWarning, match="halvings.*reads") as said:
        assert {halvings(torch.full((2,), 40.0)) for _ in range(50)} == {6}
    assert len(said) == 1
