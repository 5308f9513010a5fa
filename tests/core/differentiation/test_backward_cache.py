"""What the tape keeps, and the two levels of the cache."""

import pytest

import anfold as af
from anfold import nn
from anfold._core.support.settings import settings

SHAPE = (4, 8, 16, 16)
BYTES = 4 * 4 * 8 * 16 * 16


def frozen(module):
    return module.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("make", "tensors_kept"),
    [
        (lambda: lambda h: h + h, 0),
        (lambda: lambda h: h * 3, 0),
        (lambda: frozen(nn.Linear(16, 16)), 0),
        (lambda: frozen(nn.Conv2d(8, 8, 3, padding=1)), 0),
        (lambda: frozen(nn.BatchNorm2d(8)), 0),
        (lambda: af.tanh, 1),
        (lambda: nn.Softmax(-1), 1),
    ],
    ids=["add", "scale", "matmul", "convolution", "batch_norm", "tanh", "softmax"],
)
def test_the_tape_keeps_only_what_backward_reads(jit, make, tensors_kept):
    op, x = jit(make()), af.rand(SHAPE, requires_grad=True)
    for _ in ("miss", "hit"):
        before = af.memory_allocated()
        h = x + 1
        y = op(h).sum()
        del h
        assert round((af.memory_allocated() - before) / BYTES) == tensors_kept
        y.backward()
        x.grad = None
        assert af.memory_allocated() - before < BYTES / 2


def test_new_batch_sizes_miss_only_the_second_level():
    model = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.GELU(), nn.Linear(7, 3))

    def step(size):
        nn.functional.cross_entropy(model(af.ones(size, 5)), af.zeros(size, dtype=af.int64)).backward()

    for size in (2, 3, 33):
        step(size)
    before = af.stats()
    for size in range(34, 64):
        step(size)
    after = af.stats()
    assert after["bprop_misses"] == before["bprop_misses"]
    assert after["bprop_level1_hits"] >= before["bprop_level1_hits"] + 30
    assert after["kernels_compiled"] <= before["kernels_compiled"] + 5


def test_clearing_leaves_existing_tapes_usable():
    x = af.tensor(2.0, requires_grad=True)
    y = x * x
    af.autograd.clear_backward_cache()
    assert af.stats()["bprop_entries"] == 0
    y.backward()
    before = af.stats()
    x * x, x * x
    after = af.stats()
    assert x.grad.item() == 4
    assert [after[name] - before[name] for name in ("bprop_misses", "bprop_level2_hits", "bprop_entries")] == [1, 1, 2]


def test_without_the_cache(monkeypatch, jit):
    monkeypatch.setattr(settings, "backward_cache", False)
    assert jit(af.grad(af.grad(lambda x: x * x * x)))(af.tensor(2.0)).item() == 12
