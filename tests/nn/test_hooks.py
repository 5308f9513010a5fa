import copy

import pytest
import torch

import anfold
from anfold import nn


def pair(fw):
    class Pair(fw.nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = fw.nn.Parameter(fw.tensor([2.0]))

        def forward(self, x, shift=0.0, y=1.0):
            return x * self.gain + shift, x * y, "label"

    return Pair()


def test_forward_hooks_run_in_order_and_replace_values(jit):
    layer = pair(anfold)
    run, x = jit(lambda x: layer(x, y=3.0)[:2]), anfold.ones(1)
    assert [y.item() for y in run(x)] == [2, 3]
    handles = [
        layer.register_forward_pre_hook(lambda module, args: args[0] + 1),
        layer.register_forward_pre_hook(
            lambda m, a, k: ((a[0] * 5,), k | {"shift": 1}), prepend=True, with_kwargs=True
        ),
        layer.register_forward_hook(lambda module, args, output: None),
        layer.register_forward_hook(lambda m, args, kwargs, out: (out[0], args[0] * kwargs["y"] * 2), with_kwargs=True),
    ]
    assert [y.item() for y in run(x)] == [13, 36]
    for handle in handles * 2:
        handle.remove()
    assert [y.item() for y in run(x)] == [2, 3]


def test_always_call():
    layer, seen = nn.Linear(2, 2), []
    layer.register_forward_hook(lambda module, args, output: seen.append("plain"))
    layer.register_forward_hook(lambda module, args, output: seen.append(output), always_call=True)
    with pytest.raises(RuntimeError, match="linear"):
        layer(anfold.ones(3))
    assert seen == [None]


def test_a_handle_follows_its_module_into_a_copy():
    layer = nn.Identity()
    layer.handle = layer.register_forward_hook(lambda module, args, output: output + 1)
    twin = copy.deepcopy(layer)
    assert twin(1) == 2
    twin.handle.remove()
    assert (layer(1), twin(1)) == (2, 1)


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("wants_gradient", [True, False])
def test_backward_hooks_see_what_pytorchs_see(wants_gradient):
    def record(fw):
        layer, seen = pair(fw), []

        def note(module, *gradients):
            seen.append([[x if x is None else x.tolist() for x in each] for each in gradients])

        layer.register_full_backward_pre_hook(note)
        layer.register_full_backward_hook(note)
        x = fw.ones(1, requires_grad=wants_gradient)
        first, second, label = layer(x, 1.0, fw.ones(1, requires_grad=wants_gradient))
        (first * 3 + second * 5 + x * 7).sum().backward()
        return seen, label, layer.gain.grad.item()

    assert record(anfold) == record(torch)


def test_backward_hooks_replace_gradients(jit):
    layer, x = pair(anfold), anfold.ones(1, requires_grad=True)
    layer.register_full_backward_pre_hook(lambda module, douts: (douts[0] * 10, *douts[1:]))
    layer.register_full_backward_hook(lambda module, dinputs, douts: (dinputs[0] + douts[0],))
    jit(lambda x: (layer(x)[0] + x).sum().backward())(x)
    assert (x.grad.item(), layer.gain.grad.item()) == (31, 10)


def test_a_backward_hook_with_too_many_gradients():
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda module, dinputs, douts: dinputs * 2)
    with pytest.raises(RuntimeError, match="tuple of 1 gradients"):
        layer(anfold.ones(1, requires_grad=True)).sum().backward()


def test_an_in_place_layer_after_a_hooked_one():
    model, x, seen = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True)), anfold.tensor([-1.0, 2.0]), []
    model[0].register_full_backward_hook(lambda module, dinputs, douts: seen.append(douts[0].tolist()))
    model(x.requires_grad_() * 3).sum().backward()
    assert (seen, x.grad.tolist()) == ([[0, 1]], [0, 3])
