"""A checkpoint that does more than compute is taken over by PyTorch part of the way through, and nothing shows it."""

import contextlib
import gc
import weakref

import pytest
import torch
from routes import gradients, under, under_jit
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import anfold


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
