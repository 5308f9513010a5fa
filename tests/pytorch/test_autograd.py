"""Whoever runs backward, every hook sees all of its gradient."""

import os
import subprocess
import sys

import pytest
import torch
from ranks import leave
from routes import ROUTES, by_every_route, classifier, gradients, images, perceptron, under_jit
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anfold


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


@by_every_route
def test_a_custom_function(step, forward):
    model = perceptron()
    loss = forward(lambda x: (Rounded.apply(model(x) * 3) + 1).square().sum())
    train = step(lambda x: loss(x).backward())
    for _ in range(2):
        train(torch.randn(2, 3))
        yield gradients(model)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Product(torch.autograd.Function):
    @staticmethod
    def forward(x, weight, scale=2):
        return x * weight * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        x, weight, scale = inputs
        ctx.save_for_backward(x * scale, weight * scale)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum(0), None


reverse, multiply = Reversed.apply, Product.apply


@by_every_route
def test_custom_functions_that_were_bound_before_the_call(step, forward):
    model, weight = perceptron(), torch.randn(3, requires_grad=True)
    loss = forward(lambda x: multiply(reverse(model(x)).tanh(), weight, 3).square().sum())
    train = step(lambda x: loss(x).backward())
    for _ in range(2):
        train(torch.randn(2, 3))
        yield gradients(model), weight.grad
    with torch.inference_mode():
        yield loss(torch.randn(2, 3))


def test_a_custom_function_is_no_read():
    function = anfold.jit(lambda x: Product.apply(Reversed.apply(x * 2) + 1, x[0]).sum().backward())
    function(torch.randn(2, 3, requires_grad=True))
    assert not anfold.explain(function).reads


def hook_on_a_parameter(model, log):
    return model[0].bias.register_hook(lambda gradient: log(gradient) * 2)


def hook_after_accumulation(model, log):
    return model[0].bias.register_post_accumulate_grad_hook(lambda bias: log(bias.grad).mul_(2) is None or None)


def hook_on_the_accumulator(model, log):
    node = torch.autograd.graph.get_gradient_edge(model[0].bias).node
    return node, node.register_prehook(lambda douts: (log(douts[0]) * 2,))


def hook_on_a_modules_gradient(model, log):
    return model[2].register_full_backward_hook(lambda module, dins, douts: (log(dins[0]) * 2,))


def hook_on_a_modules_result(model, log):
    return model[1].register_forward_hook(lambda module, args, result: log(result) * 2)


def hook_on_an_intermediate(model, log):
    return model[1].register_forward_hook(lambda module, args, result: result.register_hook(log) and None)


HOOKS = [value for name, value in list(globals().items()) if name.startswith("hook_")]


@pytest.mark.parametrize("attach", HOOKS)
@by_every_route
def test_hooks(step, forward, attach):
    model, seen = perceptron(), []
    handle = attach(model, lambda tensor: seen.append(tensor.detach().clone()) or tensor)
    fast = forward(model)
    train = step(lambda x: fast(x).square().sum().backward())
    for _ in range(2):
        train(torch.randn(2, 3))
        yield seen, gradients(model)
    del handle


@under_jit
def test_an_intermediate_result_gets_all_of_its_gradient_after_the_call(jit):
    model, seen = perceptron(), []

    @jit
    def loss(x):
        before = model[0](x)
        hidden = before.tanh()
        return hidden, hidden[0], (model[2](hidden) + before[:, :3]).square().sum()

    hidden, row, value = loss(torch.randn(2, 3))
    yield torch.autograd.grad(value + row.sum(), hidden, retain_graph=True)
    hidden.register_hook(lambda gradient: seen.append(gradient) or gradient * 2)
    hidden.retain_grad()
    (value + row.sum()).backward()
    yield seen, hidden.grad, gradients(model)


@under_jit
def test_retain_grad_and_grad_of_an_intermediate_inside(jit):
    model = perceptron()

    @jit
    def train(x, retain):
        hidden = model[0](x)
        if retain:
            hidden.retain_grad()
        loss = model[1:](hidden).square().sum()
        (slope,) = torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward(inputs=[model[0].weight])
        return slope, hidden.grad if retain else None

    for retain in (False, True):
        yield train(torch.randn(2, 3), retain), gradients(model)


@by_every_route
def test_second_derivatives(step, forward):
    model = perceptron()
    fast = forward(model)

    @step
    def penalise(x):
        (slope,) = torch.autograd.grad(fast(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()

    for _ in range(2):
        x = torch.randn(2, 3, requires_grad=True)
        penalise(x)
        yield gradients(model), x.grad


@under_jit
def test_a_history_from_outside_the_call(jit):
    model = perceptron()
    hidden = model[0](torch.randn(2, 3))
    jit(lambda: model[2](hidden.relu_()).sum().backward())()
    yield gradients(model), hidden


@under_jit
def test_batched_gradients_and_forward_mode(jit):
    model, x = perceptron(), torch.randn(3)
    yield jit(lambda: torch.autograd.functional.jacobian(model, x * 2, vectorize=True))()
    yield torch.autograd.functional.jacobian(jit(model), x, vectorize=True)

    def tangent():
        with torch.autograd.forward_ad.dual_level():
            return tuple(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x * 2, x))))

    yield jit(tangent)()


def test_a_second_backward_needs_retain_graph():
    x = torch.ones(3, requires_grad=True)
    for run in (anfold.jit(lambda loss: loss.backward()), torch.Tensor.backward):
        loss = anfold.jit(lambda: x.exp().sum())()
        run(loss)
        with pytest.raises(RuntimeError, match="second time"):
            run(loss)


def test_a_write_spoils_a_backward_that_needs_the_old_value():
    x = torch.ones(3, requires_grad=True)
    for forward, write in ((anfold.jit(torch.sin), torch.Tensor.zero_), (torch.sin, anfold.jit(torch.Tensor.zero_))):
        loss = forward(x).sum()
        with torch.no_grad():
            write(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@under_jit
def test_running_statistics_and_writes_through_data_spoil_none(jit):
    model = classifier()
    loss = model(images()[0]).square().sum()
    jit(lambda x: (model(x), model[4].weight.data[0].mul_(1)))(images()[0])
    loss.backward()
    yield gradients(model)


@under_jit
def test_what_pytorch_would_not_have_saved_may_be_written_before_backward(jit):
    layer, (x, y) = nn.Linear(3, 3), (torch.randn(2, 3), torch.tensor([0, 2]))
    logits, loss = jit(lambda: (logits := layer(x), F.cross_entropy(logits, y)))()
    logits.detach().div_(2)
    loss.backward()
    yield gradients(layer)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("route", [*ROUTES, "both"])
def test_a_checkpoint_draws_the_same_dropout_again(route, reentrant):
    step, forward = ROUTES.get(route, (anfold.jit, anfold.jit))
    region = forward(lambda x: x * F.dropout(x))

    @step
    def train(x):
        y = checkpoint(region, x * 1, use_reentrant=reentrant)
        y.sum().backward()
        return y

    for _ in range(2):
        x = torch.ones(100, requires_grad=True)
        y = train(x)
        assert 0 < y.count_nonzero() < 100 and x.grad.equal(2 * y)


@pytest.mark.parametrize("reentrant", [False, True])
@by_every_route
def test_a_checkpoint_inside_the_model(step, forward, reentrant):
    model = perceptron()
    loss = forward(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant).square().sum())
    step(lambda x: loss(x).backward())(torch.randn(2, 3))
    yield gradients(model)


@under_jit
def test_function_transforms(jit):
    model, x = perceptron(), torch.randn(2, 3)

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).square().sum()

    @jit
    def transformed():
        weights = {name: each * 2 for name, each in model.named_parameters()}
        per_row = torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x + 1)
        return per_row, torch.func.jacrev(model)(x[0] * 2), torch.func.jvp(model, (x * 2,), (x + 1,))

    yield transformed()
    yield torch.func.vmap(torch.func.grad(jit(lambda row: model(row).sum())))(x)


def test_data_parallel_and_collectives(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([sys.executable, __file__, tmp_path / "store", rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


class WithSpareLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.used, self.spare = nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        return self.used(self.norm(x))


def run_rank(store, rank):
    distributed = torch.distributed
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)

    @by_every_route
    def data_parallel(step, forward):
        model = nn.parallel.DistributedDataParallel(WithSpareLayer(), find_unused_parameters=True)
        fast, optimizer = forward(model), torch.optim.SGD(model.parameters(), 0.1)

        @step
        def train(x):
            optimizer.zero_grad()
            for _ in range(2):
                fast(x).sin().sum().backward()
            optimizer.step()

        for _ in range(2):
            train(torch.randn(4, 3) * (rank + 1))
            yield model.state_dict(), gradients(model)

    @under_jit
    def collectives(jit):
        @jit
        def exchange(total, gathered):
            distributed.broadcast(total.add_(rank + 1), 1)
            distributed.all_gather(gathered, total * rank)
            distributed.all_reduce(mean := total / 2)
            return mean, total, gathered

        yield exchange(torch.zeros(2), [torch.zeros(2), torch.zeros(2)])

    for route in ROUTES:
        data_parallel(route)
    collectives()
    leave()


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]))
