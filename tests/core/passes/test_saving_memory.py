"""What a large step keeps for its backward pass, and that keeping less changes no bit."""

import pytest

import anfold
import anfold.nn.functional as F
from anfold._core.support.settings import settings


def run(function, operands, monkeypatch, disabled=()):
    """The gradients, and the bytes of scratch memory."""
    monkeypatch.setattr(settings, "threads", 2)
    monkeypatch.setattr(settings, "disabled_passes", frozenset(disabled))
    step = anfold.jit(lambda: anfold.autograd.grad(function(*operands), operands))
    return step(), anfold.explain(step).arena_bytes


def test_activations_are_computed_again(monkeypatch):
    def network(x, *weights):
        for up, down in zip(weights[::2], weights[1::2]):
            x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, (16,)), up)), down)
        return x.square().mean()

    shapes = [(2048, 16), *[(512, 16), (16, 512)] * 16]
    operands = [(anfold.randn(shape) / 8).requires_grad_() for shape in shapes]
    (found, less), (wanted, more) = (run(network, operands, monkeypatch, off) for off in ((), ["recompute"]))
    assert all(map(anfold.equal, found, wanted)) and less < 0.7 * more


@pytest.mark.parametrize("dtype", [anfold.float32, anfold.bfloat16])
def test_cross_entropy_holds_its_scores_once(monkeypatch, dtype):
    rows, words = 2048, 8192
    target = anfold.randint(words, (rows,))
    operands = [anfold.randn(count, 16).to(dtype).requires_grad_() for count in (rows, words)]

    def loss(x, table):
        return F.cross_entropy(F.linear(x.tanh(), table).float().view(2, -1, words).flatten(0, 1), target)

    (found, nbytes), (wanted, _) = (run(loss, operands, monkeypatch, off) for off in ((), ["overwrite_operands"]))
    assert all(map(anfold.equal, found, wanted)) and nbytes < 1.6 * rows * words * dtype.itemsize
