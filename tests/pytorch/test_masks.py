"""Our dropout mask has PyTorch's values, and leaves PyTorch's generator where PyTorch would."""

import threading

import pytest
import torch
import torch.nn.functional as F

from anfold._pytorch.handlers import masks
from anfold._pytorch.handlers.masks import keep_mask


@pytest.fixture(autouse=True)
def generator(monkeypatch):
    monkeypatch.setattr(masks, "LEAST_ELEMENTS", 1)
    with torch.random.fork_rng():
        yield
    masks._default_twister.cache_clear()


def check(shape, strides, keep, words_before=0):
    outcomes = []
    for draw in (keep_mask, lambda *_: torch.empty_strided(shape, strides).bernoulli_(keep) != 0):
        torch.manual_seed(7)
        torch.rand(words_before)
        outcomes.append((draw(shape, strides, keep).view(torch.uint8), torch.get_rng_state()))
    assert all(map(torch.equal, *outcomes)), (shape, words_before)


def test_this_build_of_pytorch_takes_our_kernel():
    assert masks._default_twister() is not None


@pytest.mark.parametrize("words_before", [0, 1, 2, 622, 623, 624, 625])
def test_every_place_in_a_block(words_before):
    for count in (0, 1, 15, 16, 17, 311, 312, 313, 1871, 1872, 1873, 2183, 2184, 2185, 50_001):
        check((count,), (1,), 0.9, words_before)


@pytest.mark.parametrize("keep", [0, 1e-300, 1e-3, 0.5, 1 - 2**-53, 1])
def test_shares(keep):
    check((3000,), (1,), keep)


def test_a_share_that_equals_a_draw():
    drawn = torch.rand(20, dtype=torch.float64, generator=torch.Generator().manual_seed(7))[11].item()
    for keep in (drawn, drawn + 2**-53, drawn + 2**-54):
        check((20,), (1,), keep)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_the_mask_of_dropout(dtype, order):
    x = torch.ones(6, 1, 35, 9, dtype=dtype).permute(order)
    torch.manual_seed(3)
    wanted, after = F.dropout(x, 0.25) != 0, torch.randn(3)
    torch.manual_seed(3)
    found = keep_mask(x.shape, x.stride(), 0.75)
    assert found.dtype is torch.bool and found.stride() == x.stride()
    assert torch.equal(found, wanted) and torch.equal(torch.randn(3), after)


def test_what_is_left_to_pytorch(monkeypatch):
    with pytest.raises(RuntimeError, match="bernoulli"):
        keep_mask((900,), (1,), 1.5)
    torch.manual_seed(0)
    wanted = torch.empty_strided((30, 30), (64, 2)).bernoulli_(0.5) != 0
    torch.manual_seed(0)
    assert torch.equal(keep_mask((30, 30), (64, 2), 0.5), wanted)


@pytest.mark.parametrize(("name", "other"), [("LOCK_SIZES", (32,)), ("draw_mask", lambda *_: None)])
def test_a_build_that_differs(monkeypatch, name, other):
    masks._default_twister.cache_clear()
    monkeypatch.setattr(masks, name, other)
    check((3000,), (1,), 0.5)
    assert masks._default_twister() is None


def test_no_draw_of_another_thread_is_undone():
    """In whichever order two threads draw, the generator ends where the sum of their draws leads."""
    rounds, count = 300, 20_000
    torch.manual_seed(0)
    other = threading.Thread(target=lambda: [torch.rand(count) for _ in range(rounds)])
    other.start()
    for _ in range(rounds):
        keep_mask((count,), (1,), 0.5)
    other.join()
    found = torch.get_rng_state()
    torch.manual_seed(0)
    for _ in range(3 * rounds):
        torch.rand(count)
    assert torch.equal(found, torch.get_rng_state())
