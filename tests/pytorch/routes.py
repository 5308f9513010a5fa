"""Runs a small program with plain PyTorch and under Anfold's compiler, and compares all that it yields."""

import functools
import inspect

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map

import anfold


def unchanged(function):
    return function


def backend(function):
    return torch.compile(function, backend="anfold")


def one_program(function):
    """`anfold.jit`, for a function that must need no read."""
    jitted = anfold.jit(function)

    def call(*args):
        result = jitted(*args)
        report = anfold.explain(jitted)
        assert report.kernels and not report.reads, [str(read) for read in report.reads]
        return result

    return call


def snapshot(value):
    if not isinstance(value, torch.Tensor):
        return value
    traits = (type(value).__name__, value.requires_grad, value.is_contiguous())
    return torch.tensor(list(repr(traits).encode())), torch.Tensor.clone(value.detach()).as_subclass(torch.Tensor)


def compare(program, plain, compiled, tolerance):
    runs = []
    for wrappers in (plain, compiled):
        torch.manual_seed(0)
        runs.append([tree_map(snapshot, each) for each in program(*wrappers)])
    assert runs[0]
    torch.testing.assert_close(runs[1], runs[0], rtol=10 * tolerance, atol=tolerance)


def _as_test(program, wrappers, check):
    """The program's parameters after its wrappers are the test's."""
    signature = inspect.signature(program)
    test = functools.wraps(program)(check)
    del test.__wrapped__
    own = [each for each in inspect.signature(test).parameters.values() if each.kind is not each.VAR_KEYWORD]
    test.__signature__ = signature.replace(parameters=own + list(signature.parameters.values())[wrappers:])
    return test


ROUTES = {"step": (anfold.jit, unchanged), "forward": (unchanged, anfold.jit), "backend": (unchanged, backend)}


def by_every_route(program):
    """`program(step, forward)` puts the one round a whole step, and the other round a model or a loss."""

    def check(route, **options):
        torch.compiler.reset()
        compare(functools.partial(program, **options), (unchanged, unchanged), ROUTES[route], 1e-4)

    return pytest.mark.parametrize("route", ROUTES)(_as_test(program, 2, check))


def under(wrapper, tolerance=1e-4):
    """For a `program(jit)`."""

    def decorate(program):
        def check(**options):
            compare(functools.partial(program, **options), [unchanged], [wrapper], tolerance)

        return _as_test(program, 1, check)

    return decorate


under_jit, as_one_program = under(anfold.jit), under(one_program)


def classifier():
    features = [nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(36, 3))


def images(count=4):
    return torch.randn(count, 2, 5, 5), torch.randint(3, (count,))


def perceptron():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))


def gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def trainer(model, optimizer, loss=F.cross_entropy):
    def train(x, y):
        optimizer.zero_grad()
        value = loss(model(x), y)
        value.backward()
        optimizer.step()
        return value

    return train
