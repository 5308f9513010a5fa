"""Clipping and `zero_grad` find a module's parameters without PyTorch's generators, and must find the same ones."""

import pytest
import torch
from routes import as_one_program
from torch import nn

from anfold._pytorch import private


def tangled():
    """A model with a module that is used twice, tied weights, and places that hold None."""
    shared, head = nn.Linear(4, 4, bias=False), nn.Linear(4, 4)
    inner = nn.Sequential(nn.LayerNorm(4), shared, nn.Tanh())
    head.weight = shared.weight
    inner[0].register_module("absent", None)
    return nn.Sequential(inner, nn.Linear(4, 4), shared, head)


def with_method(name, place):
    """A model in which one module hides part of itself from one of the methods that list parameters."""
    model = tangled()
    module = model.get_submodule(place)
    stock = getattr(module, name)
    setattr(module, name, lambda *args, **kwargs: iter([*stock(*args, **kwargs)][:-2]))
    return model


class Frozen(nn.Sequential):
    def parameters(self, recurse=True):
        return (each for each in super().parameters(recurse) if each.ndim == 1)


MODELS = {
    "tangled": tangled,
    "subclass": lambda: Frozen(*tangled()),
    "named_parameters": lambda: with_method("named_parameters", ""),
    "_named_members": lambda: with_method("_named_members", ""),
    "named_modules of a child": lambda: with_method("named_modules", "0"),
}


def started(model):
    next(generator := model.parameters())
    return generator


def finished(model):
    list(generator := model.parameters())
    return generator


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize(
    "ask", [lambda m: m.parameters(), lambda m: m[1].parameters(False), nn.Module.parameters, started, finished]
)
def test_the_list_is_pytorchs(make, ask):
    model = make()
    generator = ask(model)
    assert [*map(id, private.listed(generator))] == [*map(id, ask(model))]
    assert next(generator, None) is None


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
@as_one_program
def test_a_step_that_clips_and_zeroes_through_the_module(jit, make):
    model = make()
    everything = [each for layer in (model[0][0], *[*model][1:]) for each in layer.parameters()]

    @jit
    def step(x):
        model.zero_grad()
        model(x).square().sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    for _ in range(3):
        yield step(torch.randn(3, 4)), [each.grad for each in everything]
    model.zero_grad()
    yield [each.grad is None for each in everything]
