"""Sums, draws and positions in half precision: each gives what float64 gives, rounded once."""

import numpy as np
import pytest

import anfold
from anfold import nn
from anfold.nn import functional as F

f16, bf16 = anfold.float16, anfold.bfloat16
MANY = 4096  # ones, added one by one, stall at 256 in bfloat16 and at 2048 in float16


def index(*shape):
    return anfold.zeros(shape, dtype=anfold.int64)


def gradient(function, x):
    x = x.detach().requires_grad_()
    return anfold.autograd.grad(function(x).sum(), x)[0]


def summed_in_place(dtype):
    table, places = anfold.ones(2 * MANY, 3, dtype=dtype), anfold.arange(MANY) % 2 * 5
    return table.index_add_(0, places, anfold.ones(MANY, 3, dtype=dtype))[:8]


def ones(*shape, dtype):
    return anfold.ones(shape, dtype=dtype)


def large(*shape, dtype):
    return anfold.full(shape, 32768.0, dtype=dtype)


def shortened(dtype):
    return F.embedding(index(1), large(1, 16, dtype=dtype), max_norm=4.0)


def wave(dtype):
    return (anfold.arange(MANY) * 7 % 251).to(dtype)


CASES = {
    "index_add": (bf16, lambda t: ones(1, 32, dtype=t).index_add(0, index(MANY), ones(MANY, 32, dtype=t))),
    "few rows of a table": (bf16, summed_in_place),
    "scatter_add": (bf16, lambda t: ones(2, dtype=t).scatter_add(0, index(MANY), ones(MANY, dtype=t))),
    "index_put": (bf16, lambda t: ones(4, 3, dtype=t).index_put((index(64, 64),), ones(3, dtype=t), True)),
    "index_put, few": (bf16, lambda t: ones(999, dtype=t).index_put((index(30, 20),), ones(1, dtype=t), True)),
    "mean": (f16, lambda t: ones(1, dtype=t).scatter_reduce(0, index(MANY), large(MANY, dtype=t), "mean")),
    "product": (bf16, lambda t: ones(1, dtype=t).index_reduce(0, index(200), ones(200, dtype=t) * 0.99609375, "prod")),
    "fold": (bf16, lambda t: F.fold(ones(1, 400, 400, dtype=t), 39, 20)),
    "unfold's gradient": (bf16, lambda t: gradient(lambda x: x.unfold(0, 400, 1), ones(800, dtype=t))),
    "embedding's gradient": (bf16, lambda t: gradient(lambda w: F.embedding(index(MANY), w), ones(2, 3, dtype=t))),
    "gradient by frequency": (
        f16,
        lambda t: gradient(lambda w: F.embedding(index(70_000), w, scale_grad_by_freq=True), ones(2, 1, dtype=t)),
    ),
    "cumsum": (bf16, lambda t: ones(MANY, dtype=t).cumsum(0)),
    "prod's gradient": (f16, lambda t: gradient(anfold.prod, anfold.tensor([512, 512, 2**-9, 2**-9], dtype=t))),
    "logsumexp's gradient": (bf16, lambda t: gradient(lambda x: x.logsumexp(0), ones(3, dtype=t) * 200)),
    "histc": (bf16, lambda t: wave(t).histc(100, 0, 256)),
    "quantile": (bf16, lambda t: (anfold.arange(MANY) >= 4000).to(t).quantile(0.977)),
    "cov": (f16, lambda t: wave(t).cov()),
    "corrcoef": (f16, lambda t: (wave(t) * 16).view(2, -1).corrcoef()),
    "normalize": (f16, lambda t: F.normalize(large(1, 16, dtype=t))),
    "normalize zeros": (f16, lambda t: F.normalize(anfold.zeros(1, 4, dtype=t))),
    "renorm": (f16, lambda t: large(2, 16, dtype=t).renorm(2, 0, 4)),
    "max_norm": (f16, shortened),
    "cosine_similarity": (f16, lambda t: F.cosine_similarity(large(2, 16, dtype=t), ones(2, 16, dtype=t).triu(8))),
    "local_response_norm": (f16, lambda t: F.local_response_norm(large(1, 4, 2, dtype=t), 3)),
    "weighted mean": (f16, lambda t: F.l1_loss(wave(t), wave(t) * 0, weight=ones(MANY, dtype=t) * 32)),
    "batchmean": (f16, lambda t: F.kl_div(-wave(t)[:, None], ones(MANY, 1, dtype=t), reduction="batchmean")),
    "gaussian_nll_loss": (f16, lambda t: F.gaussian_nll_loss(ones(2, dtype=t) * 512, ones(2, dtype=t), 1024.0)),
    "triplet_margin_loss": (f16, lambda t: F.triplet_margin_loss(ones(1, 16, dtype=t), *large(2, 1, 16, dtype=t))),
    "interpolate": (bf16, lambda t: F.interpolate(wave(t)[None, None], 3000, mode="linear") + 256),
}


@pytest.mark.parametrize("name", CASES)
def test_rounded_once(name, jit):
    dtype, program = CASES[name]
    ours = jit(lambda: program(dtype))()
    assert ours.dtype is dtype
    np.testing.assert_allclose(ours.tolist(), program(anfold.float64).tolist(), rtol=anfold.finfo(dtype).eps)


def test_clipping_gradients_whose_norm_overflows(jit):
    weight = nn.Parameter(anfold.zeros(16, dtype=f16))
    weight.grad = large(16, dtype=f16)
    assert jit(lambda: nn.utils.clip_grad_norm_([weight], 4.0))().item() == 4 * 32768
    assert weight.grad.tolist() == [1] * 16


@pytest.mark.parametrize(
    ("dtype", "low", "high", "expected"),
    [
        (bf16, 0, 1000, (0, 996)),
        (bf16, 257, 300, (258, 298)),
        (anfold.float32, 2**25 - 9, 2**25, (2**25 - 8, 2**25 - 2)),
    ],
    ids=str,
)
def test_random_integers_stay_in_their_range(dtype, low, high, expected, jit):
    numbers = jit(lambda: anfold.randint(low, high, (50_000,), dtype=dtype))().tolist()
    assert (min(numbers), max(numbers)) == expected


def test_a_range_without_a_number_is_refused():
    with pytest.raises(RuntimeError, match="bfloat16 has no number from 1001 to below 1003"):
        anfold.randint(1001, 1003, (1,), dtype=bf16)


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_uniform_numbers_stay_in_their_range(dtype):
    numbers = anfold.empty(50_000, dtype=dtype).uniform_(0.7, 0.9).tolist()
    assert 0.7 <= min(numbers) < 0.705 and 0.895 < max(numbers) < 0.9
    assert anfold.empty(2, dtype=dtype).uniform_(0.5, 0.5).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", [f16, bf16], ids=str)
def test_rand_is_the_float32_draw_rounded_down(dtype):
    wide, narrow = (
        anfold.rand(50_000, dtype=each, generator=anfold.Generator().manual_seed(1)).double().numpy()
        for each in (anfold.float32, dtype)
    )
    assert np.all((narrow <= wide) & (wide <= narrow * (1 + anfold.finfo(dtype).eps)))


@pytest.mark.parametrize(
    "make", [lambda: nn.BatchNorm1d(1, momentum=0.01).bfloat16(), lambda: nn.BatchNorm1d(1, momentum=0.01, dtype=bf16)]
)
def test_running_statistics_keep_moving(make):
    layer, x = make(), anfold.tensor([[0.0], [1.5]], dtype=bf16)
    for _ in range(100):
        layer(x)
    assert layer.running_var.item() == pytest.approx(1.125 - 0.125 * 0.99**100, rel=1e-4)
    assert layer.weight.dtype is layer.eval()(x).dtype is bf16
    assert layer.double().running_var.dtype is anfold.float64
