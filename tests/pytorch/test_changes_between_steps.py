"""What is known of a model's tensors is remembered from step to step. Any change to one of them must still count."""

import copy

import pytest
import torch
from routes import gradients, under_jit
from torch import nn

from anfold._pytorch.private.imprints import remembered

SETTLED = 5  # steps, after which every list has its imprint


def state_of(optimizer, parameter, name):
    return optimizer.state[parameter][name]


def set_data(tensor, data):
    tensor.data = data


def replace_moment(weight, optimizer):
    state = optimizer.state[weight]
    state["exp_avg"] = state["exp_avg_sq"].clone()


def hook_on_accumulation(weight, optimizer):
    node = torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(lambda gradients: (-gradients[0],))
    return node


CHANGES = {
    "new data": lambda weight, _: set_data(weight, torch.eye(4)),
    "other strides": lambda weight, _: set_data(weight, weight.detach().t()),
    "a part of a larger tensor": lambda weight, _: set_data(weight, torch.randn(6, 4)[2:]),
    "a lazy negation": lambda weight, _: set_data(weight, torch._neg_view(weight.detach())),
    "frozen": lambda weight, _: weight.requires_grad_(False),
    "a hook": lambda weight, _: weight.register_hook(torch.neg),
    "a later hook": lambda weight, _: weight.register_post_accumulate_grad_hook(lambda x: (x.grad.neg_(), None)[1]),
    "a hook on its node": hook_on_accumulation,
    "shared with NumPy": lambda weight, _: weight.detach().numpy(),
    "shared with processes": lambda weight, _: weight.share_memory_(),
    "a swap": lambda weight, _: torch.utils.swap_tensors(weight, nn.Parameter(torch.eye(4))),
    "a held gradient": lambda weight, _: weight.grad,
    "a held view of a gradient": lambda weight, _: weight.grad[1],
    "a gradient with other strides": lambda weight, _: set_data(weight.grad, weight.grad.t()),
    "a new moment": replace_moment,
    "a moment with other strides": lambda weight, o: state_of(o, weight, "exp_avg").t_(),
    "a new count": lambda weight, o: o.state[weight].update(step=torch.tensor(40.0)),
    "a count with new data": lambda weight, o: set_data(state_of(o, weight, "step"), torch.tensor(40.0)),
    "a count in float64": lambda weight, o: set_data(state_of(o, weight, "step"), torch.tensor(40.0).double()),
    "a written count": lambda weight, o: state_of(o, weight, "step").fill_(40),
    "loaded state": lambda _, o: o.load_state_dict(copy.deepcopy(o.state_dict())),
    "no state": lambda weight, o: o.state.pop(weight),
}


def training(jit):
    model = nn.Sequential(*[layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())])
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    @jit
    def step(x, afterwards=lambda: None):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100.0)
        optimizer.step()
        return afterwards()

    for _ in range(SETTLED):
        step(torch.randn(2, 4))
    return model, optimizer, step


@pytest.mark.parametrize("name", CHANGES)
@under_jit
def test_a_change_after_several_steps(jit, name):
    model, optimizer, step = training(jit)
    held = CHANGES[name](model[2].weight, optimizer)
    for _ in range(SETTLED):
        step(torch.randn(2, 4))
        yield [*model.parameters()], gradients(model), [*optimizer.state.values()], torch.is_tensor(held) and held


@under_jit
def test_a_hook_that_joins_the_place_of_a_removed_one(jit):
    model, _, step = training(jit)
    model[2].weight.register_hook(torch.neg).remove()
    for turn in range(2 * SETTLED):
        if turn == SETTLED:
            model[2].weight.register_hook(torch.neg)
        step(torch.randn(2, 4))
        yield gradients(model)


@under_jit
def test_numpy_sees_the_update_of_a_moment_that_it_has_come_to_share(jit):
    model, optimizer, step = training(jit)
    array = state_of(optimizer, model[2].weight, "exp_avg").numpy()
    for _ in range(2):
        yield step(torch.randn(2, 4), lambda: torch.tensor(array.tolist()))


@pytest.mark.filterwarnings("error")
@under_jit
def test_a_write_to_the_base_of_views_that_came_as_a_list(jit):
    @jit
    def function(parts, base):
        total = torch.stack(parts).sum()
        base.mul_(3)
        return total + parts[0].sum()

    for _ in range(SETTLED):
        leaf = torch.ones(4, 2, requires_grad=True)
        bases = [leaf * number for number in range(1, 5)]
        yield torch.autograd.grad(function([each[1:] for each in bases], bases[0]), leaf)


def test_an_answer_is_kept_until_a_tensor_changes():
    calls = []
    shapes = remembered(lambda tensors: calls.append(1) or [each.shape for each in tensors])
    tensors = [torch.zeros(2), torch.zeros(3)]
    assert [shapes(tensors) for _ in range(SETTLED)][-1] == [(2,), (3,)] and len(calls) == 2
    tensors[1].resize_(2)
    assert shapes(tensors) == [(2,), (2,)]
    tensors[1] = torch.zeros([1] * 6)
    for _ in range(SETTLED):
        shapes(tensors)
    tensors[1].resize_(*[1] * 5, 0)
    assert shapes(tensors)[1][-1] == 0
