"""On a CPU, attention leaves out the tiles that a causal mask hides, however that mask was made."""

import math

import pytest
import torch
import transformers
from routes import under_jit
from torch.nn import functional as F

import anfold
from anfold._pytorch.handlers import attention

LENGTH = 300


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(attention, "LEAST_CAUSAL_WORK", 1)


def ranges(shift=0):
    return torch.arange(LENGTH) <= torch.arange(LENGTH)[:, None] + shift


def with_one_later_key():
    mask = ranges()
    mask[3, 200] = True
    return mask


PADDING = torch.arange(LENGTH) < torch.tensor([150, LENGTH]).view(2, 1, 1, 1)
BOOLS, FLOATS, NEARLY = ranges(), torch.full((LENGTH, LENGTH), -math.inf).triu(1), with_one_later_key()
MASKS = {  # what makes each inside the jitted call, and whether it hides all later keys
    "ranges": (ranges, True),
    "ranges and padding": (lambda: ranges() & PADDING, True),
    "ranges or padding": (lambda: ranges() | PADDING, False),
    "ranges that see one more": (lambda: ranges(1), False),
    "real bools": (lambda: BOOLS, True),
    "real floats": (lambda: FLOATS, True),
    "real floats that are finite": (lambda: FLOATS.clamp(min=-5), False),
    "a real one with a gap": (lambda: NEARLY, False),
    "a pending one with a gap": (with_one_later_key, False),
}


def flops(jitted):
    return sum(kernel.flops for kernel in anfold.explain(jitted).kernels if "matmul" in kernel.name)


@pytest.mark.parametrize("rate", [0.0, 0.25])
@pytest.mark.parametrize("name", MASKS)
@under_jit
def test_a_mask(jit, name, rate):
    (make, hides), x = MASKS[name], torch.randn(3, 2, 2, LENGTH, 16, requires_grad=True)

    def step(make):
        result = F.scaled_dot_product_attention(*x, make(), rate)
        return result.detach(), *torch.autograd.grad(result.square().sum(), x)

    step = jit(step)
    yield step(make)
    if jit is anfold.jit:
        with_mask = flops(step)
        step(lambda: NEARLY)
        assert (with_mask < 0.8 * flops(step)) == hides


@under_jit
def test_numbers_that_change_what_ranges_hide(jit):
    x, step = torch.randn(3, 1, 2, LENGTH, 4), jit(lambda n: F.scaled_dot_product_attention(*x, ranges(n)))
    yield [step(shift) for shift in (0, 0, 0, 50, 0)]


@under_jit
def test_a_real_mask_that_is_written_first(jit):
    x, mask = torch.randn(3, 1, 2, LENGTH, 4), ranges()
    yield jit(lambda: F.scaled_dot_product_attention(*x, mask.fill_(True)))()


@pytest.mark.parametrize("padding", [None, PADDING.view(2, LENGTH).long()], ids=["whole", "padded"])
def test_a_language_model(monkeypatch, padding):
    sizes = dict(vocab_size=9, hidden_size=16, intermediate_size=8, num_attention_heads=2, num_hidden_layers=1)
    model, ids = (
        transformers.LlamaModel(transformers.LlamaConfig(**sizes, use_cache=False)),
        torch.randint(9, (2, LENGTH)),
    )
    fast = anfold.jit(model)
    torch.testing.assert_close(fast(ids, padding)[0], model(ids, padding)[0])
    skipping = flops(fast)
    monkeypatch.setattr(attention, "LEAST_CAUSAL_WORK", math.inf)
    fast(ids, padding)
    assert skipping < 0.85 * flops(fast)
