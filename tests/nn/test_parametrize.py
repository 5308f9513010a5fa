"""Parametrizations, and weight and spectral norm, against PyTorch."""

import copy
import pickle

import pytest
import torch
from nn.oracle import Maker, assert_alike

import anfold
from anfold import nn
from anfold.nn.utils import parametrize
from anfold.nn.utils.parametrizations import spectral_norm, weight_norm


def build(fw, code):
    names = {**vars(fw.nn), **vars(fw.nn.utils.parametrizations)}
    return eval(code, names)


def as_ours(state):
    return {key: anfold.tensor(x.numpy()) for key, x in state.items()}


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(
    ("code", "shape", "compiled"),
    [
        ("weight_norm(Conv1d(3, 4, 2))", (2, 3, 5), False),
        ("weight_norm(weight_norm(Linear(3, 4), dim=None), 'bias')", (2, 3), True),
        ("weight_norm(RNN(3, 4), 'weight_hh_l0', 1)", (5, 2, 3), False),
        ("spectral_norm(Linear(3, 4))", (2, 3), True),
        (
            "spectral_norm(spectral_norm(ConvTranspose1d(3, 4, 2), n_power_iterations=2), 'bias', dim=0)",
            (2, 3, 5),
            False,
        ),
    ],
)
def test_training_follows_pytorch(code, shape, compiled):
    ours, theirs = build(anfold, code), build(torch, code)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    assert type(ours).__name__ == type(theirs).__name__
    ours.load_state_dict(as_ours(theirs.state_dict()))
    found = []
    for fw, layer in ((anfold, ours), (torch, theirs)):
        optimizer, x = fw.optim.SGD(layer.parameters(), 0.1), Maker(fw)(f"W{shape}")

        def step(x, layer=layer, optimizer=optimizer):
            optimizer.zero_grad()
            (first(layer(x)) * first(layer(x + 1))).mean().backward()  # two reads before one backward, as in a GAN
            optimizer.step()

        step = anfold.jit(step) if compiled and fw is anfold else step
        for _ in range(3):
            step(x)
        found.append([first(layer.eval()(x)), *layer.state_dict().values()])
    assert_alike(*found)


def test_spectral_norm_starts_near_one_and_rests_in_evaluation():
    anfold.manual_seed(0)
    layer = spectral_norm(nn.Linear(3, 4)).eval()
    estimate = layer.parametrizations.weight[0]._u.clone()
    assert anfold.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=1e-3)
    assert anfold.equal(estimate, layer.parametrizations.weight[0]._u)


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
def test_checkpoints_of_the_earlier_weight_norm_load():
    theirs = torch.nn.Sequential(torch.nn.utils.weight_norm(torch.nn.Linear(3, 4)))
    ours = nn.Sequential(weight_norm(nn.Linear(3, 4)))
    ours.load_state_dict(as_ours(theirs.state_dict()))
    assert_alike([ours[0].weight], [theirs[0].weight])


class Positive(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.exp()

    def right_inverse(self, y):
        return y.log()


def positive_layer():
    layer = nn.Linear(2, 2)
    nn.init.constant_(layer.weight, 2.0)
    return layer, layer.weight


def test_registering_assigning_stacking_and_removing():
    layer, weight = positive_layer()
    parametrize.register_parametrization(layer, "weight", Positive())
    assert layer.parametrizations.weight.original is weight and anfold.allclose(layer.weight, anfold.tensor(2.0))
    assert parametrize.is_parametrized(layer, "weight") and not parametrize.is_parametrized(layer, "bias")
    assert parametrize.type_before_parametrizations(layer) is nn.Linear and isinstance(layer, nn.Linear)
    layer.weight = anfold.ones(2, 2)
    assert not weight.any()
    parametrize.register_parametrization(layer, "weight", nn.Softsign())
    twin = copy.deepcopy(layer)
    parametrize.remove_parametrizations(layer, "weight")
    assert type(layer) is nn.Linear and layer.weight is weight and weight.tolist() == [[0.5] * 2] * 2
    assert list(layer.state_dict()) == ["bias", "weight"] and anfold.equal(twin.weight, weight)
    assert not parametrize.remove_parametrizations(twin, "weight", leave_parametrized=False).weight.any()


def test_buffers_frozen_tensors_and_several_originals():
    norm = parametrize.register_parametrization(nn.BatchNorm1d(2), "running_var", Positive())
    assert "parametrizations.running_var.original" in dict(norm.named_buffers())
    layer = weight_norm(nn.Linear(2, 2).requires_grad_(False))
    assert not any(parameter.requires_grad for parameter in layer.parameters())
    value = layer.requires_grad_().double().weight
    assert anfold.equal(parametrize.remove_parametrizations(layer, "weight").weight, value)
    assert isinstance(layer.weight, nn.Parameter) and layer.weight.requires_grad


def test_the_cache():
    positive = Positive()
    layer = parametrize.register_parametrization(positive_layer()[0], "weight", positive, unsafe=True)
    with parametrize.cached():
        with parametrize.cached():
            value = layer.weight
        assert layer.weight is value
    assert layer.weight is not value and positive.calls == 2


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("register_parametrization(layer, 'nothing', Tanh())", ValueError),
        ("register_parametrization(layer, 'bias', Unflatten(0, (1, 2)))", ValueError),
        ("register_parametrization(layer, 'weight', Flatten(0))", ValueError),
        ("remove_parametrizations(layer, 'bias')", ValueError),
        ("remove_parametrizations(layer, 'weight', False)", ValueError),
        ("setattr(layer, 'weight', Parameter(fw.ones(2, 2)))", KeyError),
        ("setattr(layer, 'weight', fw.ones(2, 2).double())", ValueError),
        ("setattr(register_parametrization(Linear(2, 2), 'bias', Tanh()), 'bias', fw.ones(2))", RuntimeError),
        ("spectral_norm(layer, 'bias', 0)", ValueError),
        ("spectral_norm(layer, 'bias', dim=1)", IndexError),
        ("pickle.dumps(layer)", RuntimeError),
    ],
)
def test_a_refusal_changes_nothing(code, kind):
    for fw in (torch, anfold):
        layer = build(fw, "weight_norm(Linear(2, 2))")
        before = {key: x.tolist() for key, x in layer.state_dict().items()}
        names = {**vars(fw.nn), **vars(fw.nn.utils.parametrize), "spectral_norm": build(fw, "spectral_norm")}
        with pytest.raises(kind):
            eval(code, {**names, "layer": layer, "fw": fw, "pickle": pickle})
        assert {key: x.tolist() for key, x in layer.state_dict().items()} == before
