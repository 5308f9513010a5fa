"""Running totals stay in memory between micro-batches, and fuse in a recurrent network."""

import copy

import pytest

import anfold as af
from anfold import nn


def perceptron(width, inner):
    blocks = [nn.Sequential(nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)) for _ in range(4)]
    return nn.Sequential(*blocks)


def convolutional():
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(3)]
    return nn.Sequential(*blocks)


MODELS = {
    "large activations": (lambda: perceptron(16, 128), (512, 16)),
    "large weights": (lambda: perceptron(256, 256), (8, 256)),
    "convolutions": (convolutional, (16, 8, 20, 20)),
}


@pytest.mark.parametrize("name", MODELS)
def test_sixteen_micro_batches_need_little_more_memory_than_two(name):
    make, shape = MODELS[name]
    model, arenas = make(), []
    plain = copy.deepcopy(model)

    def accumulate(model, batches):
        model.zero_grad()
        for x in batches:
            model(x).square().mean().backward()

    step = af.jit(accumulate)
    for count in (2, 16):
        batches = af.randn(count, *shape)
        step(model, batches)
        arenas.append(af.explain(step).arena_bytes)
    accumulate(plain, batches)
    for ours, wanted in zip(model.parameters(), plain.parameters()):
        af.testing.assert_close(ours.grad, wanted.grad, rtol=1e-3, atol=1e-4)
    gradient_bytes = sum(parameter.nbytes for parameter in model.parameters())
    assert arenas[1] < 1.3 * arenas[0] + gradient_bytes  # with two, the totals are results and need no room there


def test_a_total_of_losses_does_not_keep_every_batch_alive():
    model, arenas = perceptron(64, 128), []
    evaluate = af.jit(af.no_grad()(lambda batches: sum(model(x).square().sum() for x in batches)))
    for count in (2, 16):
        evaluate(af.randn(count, 1024, 64))
        arenas.append(af.explain(evaluate).arena_bytes)
    assert arenas[1] < 1.3 * arenas[0]


def test_the_gradient_of_a_recurrent_weight_is_still_one_product():
    weight, steps = af.randn(384, 384, requires_grad=True), 12

    @af.jit
    def step(state):
        for _ in range(steps):
            state = (state @ weight).tanh()
        state.sum().backward()

    step(af.randn(64, 384))
    products = [kernel for kernel in af.explain(step).kernels if kernel.flops >= 2 * 64 * 384 * 384]
    assert len(products) == steps + (steps - 1) + 1
