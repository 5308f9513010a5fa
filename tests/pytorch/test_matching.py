"""A call that has repeated is matched without its key. Whatever only looks like it must still be told apart."""

import contextlib
import math

import numpy as np
import pytest
import torch
from routes import under_jit
from torch.nn import functional as F

import anfold
from anfold._pytorch.matching.session import Session

TURNS = [0, 0, 0, 1, 0, 1, 1, 1, 0]  # each of two calls meets the other's matcher


def numbers():
    return torch.arange(6.0).view(2, 3) - 2


def with_signs(x):
    return x, x.signbit(), str(x.dtype).encode()[-1]


ARGUMENTS = {
    "int and float": (lambda x, a: x.long() * a, 1, 1.0),
    "int and bool": (lambda x, a: (x > 0) + a, 1, True),
    "two numbers": (lambda x, a: a * x - a, 2.0, 3.0),
    "a number or a tensor on the left": (lambda x, a: a * (a + x), 2.0, torch.full((3,), 2.0)),
    "a large int": (lambda x, a: x.long() + a, 1, 2**53 + 1),
    "a NumPy number": (lambda x, a: x.add(a), 2.0, np.float64(3)),
    "zeros": (lambda x, a: x.masked_fill(x > 0, a), 0.0, -0.0),
    "nan": (lambda x, a: x.masked_fill(x > 0, a).nan_to_num(7.0), math.nan, 1.0),
    "exponents": (lambda x, a: x.long().pow(a), 2, 2.0),
    "sizes": (lambda x, a: x.view(a), (3, 2), (1, 6)),
    "more sizes": (lambda x, a: x.view(*a), (3, 2), (3, 2, 1)),
    "tuple and list": (lambda x, a: x[a], (0, 1), [0, 1]),
    "slices": (lambda x, a: x[:, a], slice(1), slice(1, None)),
    "index and flag": (lambda x, a: x[a], 1, True),
    "keywords": (lambda x, a: x.clamp(**a), {"min": 0.5}, {"max": 0.5}),
    "no keywords": (lambda x, a: x.sum(1, **a), {"keepdim": True}, {}),
    "dtypes": (lambda x, a: x.to(a), torch.float64, torch.int32),
}


@pytest.mark.parametrize("name", ARGUMENTS)
@under_jit
def test_arguments_that_look_alike(jit, name):
    function, *pair = ARGUMENTS[name]
    jitted = jit(lambda x, a: function(x * 1, a))
    for turn in TURNS:
        yield with_signs(jitted(numbers(), pair[turn]))


OPERANDS = {
    "dtype": lambda x: x.double(),
    "strides": lambda x: x.t().contiguous().t(),
    "shape": lambda x: x[:1].clone(),
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "itself": lambda x: x,
    "an alias": lambda x: x[:],
    "a lazy negation": lambda x: torch._neg_view(x.clone()),
    "a number": lambda x: 2.0,
}


@pytest.mark.parametrize("name", OPERANDS)
@under_jit
def test_operands_that_look_alike(jit, name):
    jitted = jit(lambda x, y: x.add_(1) * y)
    for turn in TURNS:
        x = numbers()
        yield with_signs(jitted(x, OPERANDS[name](x) if turn else x.clone())), x


@under_jit
def test_an_operand_that_numpy_has_come_to_share(jit):
    @jit
    def function(x, y, array):
        total = x * 2 + y
        array += 1
        return total

    for turn in TURNS:
        y = numbers()
        yield function(numbers(), y, y.numpy() if turn else np.zeros(1))


@under_jit
def test_none_is_not_a_result_whose_tensor_was_changed(jit):
    @jit
    def function(x, has_bias):
        bias = x.sum(1)
        bias.note = "its slot no longer holds it"
        return F.linear(x, x, bias if has_bias else None)

    for turn in TURNS:
        yield function(numbers(), not turn)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {}) * 2


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "default dtype": lambda: default_dtype(torch.float64),
    "hooks on saved tensors": lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x * 2, lambda x: x),
    "a function mode": Doubling,
}


@pytest.mark.parametrize("name", MODES)
@under_jit
def test_a_mode_that_is_entered_between_two_calls(jit, name):
    @jit
    def function(x, context):
        y, counts = x * 1, x.long()
        with context():
            return y @ y.t(), counts / 2, torch.mm(y, y.t()), y.view(6), counts.t().contiguous()

    for turn in TURNS:
        x = numbers().requires_grad_()
        results = function(x, MODES[name] if turn else contextlib.nullcontext)
        yield results, results[0].requires_grad and torch.autograd.grad(results[0].sum(), x)


@pytest.mark.parametrize("name", MODES)
@under_jit
def test_a_view_as_the_first_call_in_a_mode(jit, name):
    @jit
    def function(x, context):
        y = x * 1
        with context():
            z = y.t().reshape(6)
            return z * z, z

    for turn in TURNS:
        x = numbers().requires_grad_()
        results = function(x, MODES[name] if turn else contextlib.nullcontext)
        yield results, results[0].requires_grad and torch.autograd.grad(results[0].sum(), x)[0].contiguous()


@under_jit
def test_a_method_that_is_patched_later(jit):
    jitted, original = jit(lambda x: (x * 1).neg() + 1), torch.Tensor.neg
    yield [jitted(numbers()) for _ in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "neg", lambda x: torch.neg(x) * 5)
        yield jitted(numbers())
    assert torch.Tensor.neg is original


def test_a_repeated_step_builds_no_key(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.LayerNorm(4))
    optimizer = torch.optim.AdamW(model.parameters())

    @anfold.jit
    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            (0.5 * model(x).view(-1)[1:]).sum(dim=0).backward()
        optimizer.step()

    for _ in range(3):
        step(numbers())
    monkeypatch.setattr(Session, "_look_up", lambda *args: pytest.fail(f"a key was built for {args[2]}"))
    step(numbers())


def test_the_profiler_still_sees_an_optimisers_step():
    weight = torch.nn.Parameter(numbers())
    optimizer = torch.optim.SGD([weight], 0.1)
    step = anfold.jit(lambda: (weight.sum().backward(), optimizer.step()))
    step()
    with torch.autograd.profiler.profile() as profile:
        step()
    assert "Optimizer.step#SGD.step" in [event.name for event in profile.function_events]
