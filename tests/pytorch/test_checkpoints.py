"""A checkpoint's function runs as it would in PyTorch, which takes it over if it does more than compute."""

import contextlib
import gc
import queue
import random
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from routes import gradients, one_program, unchanged, under, under_jit
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anfold
from anfold._pytorch.handlers.second_runs import SecondRun
from anfold._pytorch.matching import session


class Block(nn.Module):
    """It computes for a while before `last` makes PyTorch take over."""

    def __init__(self, first, last):
        super().__init__()
        self.first, self.last, self.runs = FIRSTS[first], LASTS[last], 0
        self.linear, self.attention = nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, 0.3)
        self.lstm, self.norm = nn.LSTM(4, 4, 2, dropout=0.3), nn.BatchNorm1d(3)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

    def forward(self, x):
        self.runs += 1
        return self.last(self, self.first(self, self.linear(x))).tanh()


def joined(block, x):
    parts = [x]
    for _ in range(2):
        parts.append(torch.cat(parts, 1).sin().mean(1, keepdim=True))
    return x * parts[-1]


def with_hooks_on_saved_tensors(block, x):
    with torch.autograd.graph.save_on_cpu():
        x = x.sin()
    return x.cos()


def with_a_caught_error(block, x):
    with contextlib.suppress(RuntimeError):
        x = x @ x
    return x


FIRSTS = {
    "attention": lambda block, x: block.attention(x),
    "recurrent": lambda block, x: block.lstm(x)[0],
    "in place": lambda block, x: F.dropout(x.relu_() * 2, 0.3, inplace=True),
    "dropped rows": lambda block, x: x * x.new_empty(len(x), 1, 1).bernoulli_(0.7) + torch.rand(4) * F.dropout1d(x),
    "a growing list": joined,
    "views": lambda block, x: x.transpose(0, 1).contiguous().chunk(3)[1].transpose(0, 1).expand_as(x) * x[0],
    "complex": lambda block, x: torch.fft.irfft(torch.fft.rfft(x).square(), 4),
}
LASTS = {
    "statistics": lambda block, x: block.norm(x),
    "a read": lambda block, x: x * x[x > 0].mean(),
    "power iteration": lambda block, x: block.spectral(x),
    "hooks on saved tensors": with_hooks_on_saved_tensors,
    "a caught error": with_a_caught_error,
}


@pytest.mark.parametrize(
    ("first", "last"), [*[(first, "statistics") for first in FIRSTS], *[("in place", last) for last in [*LASTS][1:]]]
)
@under_jit
def test_pytorch_takes_over(jit, first, last):
    block = Block(first, last)
    step = jit(lambda x: checkpoint(block, x * 2, use_reentrant=False).square().sum().backward())
    for _ in range(3):
        step(torch.randn(2, 3, 4))
        yield gradients(block), block.state_dict(), block.runs, torch.rand(2)


@under(anfold.jit, 2e-2)
def test_pytorch_takes_over_in_another_autocast(jit):
    layer = nn.Linear(4, 4)

    def region(x):
        x = layer(x).relu()
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            scale = x.float().abs().max().item()
        return layer(x / scale)

    with torch.autocast("cpu", torch.bfloat16):
        y = jit(lambda x: checkpoint(region, x, use_reentrant=False))(torch.randn(3, 4))
    y.sum().backward()
    yield y, gradients(layer)


@pytest.mark.parametrize("reads", [False, True])
@under_jit
def test_an_error_closes_the_checkpoint(jit, reads):
    layer = nn.Linear(4, 4)

    def region(x):
        raise KeyError(layer(x).sum().item() if reads else None)

    @jit
    def step(x):
        with contextlib.suppress(KeyError):
            checkpoint(region, x, use_reentrant=False)
        layer(x).sin().sum().backward()

    step(torch.randn(3, 4))
    yield gradients(layer)


@pytest.mark.parametrize("reads", [False, True])
def test_a_checkpoint_keeps_nothing_that_it_has_computed(reads):
    inner = []

    def region(x):
        hidden = x.sin()
        scale = hidden.sum().item() if reads else 2
        inner.append(weakref.ref(hidden.untyped_storage() if reads else hidden))
        return hidden.cos() * scale

    x = torch.ones(3, requires_grad=True)
    y = anfold.jit(lambda: checkpoint(region, x, use_reentrant=False))()
    gc.collect()
    assert inner[0]() is None
    y.sum().backward()
    torch.testing.assert_close(x.grad, -x.sin().sin() * x.cos() * (x.sin().sum() if reads else 2))


# The Python of a checkpoint that only computes


def one_backward(loss):
    loss.backward()


def two_backwards(loss):
    loss.backward(retain_graph=True)
    loss.backward()


def after_a_read(loss):
    loss.item()
    loss.backward()


@pytest.mark.parametrize("backward", [one_backward, two_backwards, after_a_read])
@pytest.mark.parametrize("options", [{}, {"early_stop": False}, {"preserve_rng_state": False}], ids=str)
@pytest.mark.parametrize("whole", [True, False])
@under_jit
def test_the_function_runs_again_as_far_as_in_pytorch(jit, whole, options, backward):
    block, seen, chance = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh()), [], random.Random(0)
    for number, layer in enumerate(block):
        layer.register_forward_hook(lambda _, __, y, number=number: seen.append((number, chance.random(), y.detach())))

    def forward(x):
        for _ in range(2):
            x = checkpoint(block, x, use_reentrant=False, **options)
        return x.square().sum()

    forward = forward if whole else jit(forward)
    step = (jit if whole else unchanged)(lambda x: backward(forward(x)))
    for _ in range(3):
        step(torch.randn(3, 4))
        yield seen, gradients(block), torch.rand(2)


def test_the_second_run_adds_nothing_to_the_program(monkeypatch):
    block = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Tanh())
    optimizer = torch.optim.SGD(block.parameters(), 0.1, fused=True)

    def kernels():
        @one_program
        def step(ids):
            checkpoint(lambda: block(ids + 1), use_reentrant=False).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        with anfold.profiler.profile() as profile:
            step(torch.arange(3))
        return sorted((each.key, each.count) for each in profile.key_averages())

    with_second_run = kernels()
    monkeypatch.setattr(SecondRun, "run", lambda *_: None)
    assert with_second_run == kernels()


@under_jit
def test_another_thread_waits_for_an_open_checkpoint(jit):
    block, mail, runs = nn.Linear(4, 4), queue.SimpleQueue(), []

    def region(x, earlier):
        runs.append(1)
        if len(runs) == 1:
            mail.put(earlier)
            time.sleep(0.2)
        return block(x).tanh()

    step = jit(lambda x: checkpoint(region, x, x.sum(), use_reentrant=False).sum().backward())
    with ThreadPoolExecutor(1) as pool:
        total = pool.submit(lambda: mail.get().item())
        step(torch.randn(3, 4))
    yield total.result(), runs, gradients(block)


def test_threads_that_wait_for_each_other_in_a_checkpoint_get_an_error(monkeypatch):
    monkeypatch.setattr(session, "CHECKPOINT_PATIENCE", 0.05)
    there, back = queue.SimpleQueue(), queue.SimpleQueue()

    def answer():
        with pytest.raises(RuntimeError, match="waits in a checkpoint") as failure:
            there.get().item()
        back.put(failure)

    def region(x):
        there.put(x.sum())
        return back.get(timeout=60)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(answer)
        assert anfold.jit(lambda: checkpoint(region, torch.ones(2), use_reentrant=False))().type is RuntimeError
