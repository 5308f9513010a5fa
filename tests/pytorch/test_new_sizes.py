"""A known order of calls with new sizes follows a stencil, and gives what a translation would."""

import pytest
import torch
from routes import gradients, under_jit
from torch import nn
from torch.nn import functional as F

import anfold
from anfold._pytorch.pending import paths

SIZES = [11, 23, 17, 40, 12, 1, 33, 2, 29, 16, 64, 19]


def translated(jitted):
    """How many calls of PyTorch's functions the last call had to translate."""
    return getattr(jitted, "_jitted", jitted)._memory.last.translated


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.mix, self.head = (
            nn.Embedding(9, 4),
            nn.Embedding(70, 4),
            nn.Linear(4, 12),
            nn.Linear(4, 9),
        )

    def forward(self, ids):
        batch, length = ids.shape
        x = F.dropout(self.words(ids) + self.places(torch.arange(length)), 0.1)
        query, key, value = (each.view(batch, length, 2, 2).transpose(1, 2) for each in self.mix(x).split(4, -1))
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).reshape(
            batch, length, 4
        )
        return self.head(x), x[:, length // 2 :], x.masked_fill(ids[..., None] == 0, length).sum() / length


@pytest.mark.parametrize("whole", [True, False])
@under_jit
def test_changing_lengths(jit, whole):
    model = Reader()
    forward, optimizer = model if whole else jit(model), torch.optim.Adam(model.parameters(), 1e-2, eps=1e-2)

    def step(ids):
        optimizer.zero_grad()
        scores, half, total = forward(ids)
        (F.cross_entropy(scores.flatten(0, 1), ids.flatten()) + half.mean() + total / 99).backward()
        optimizer.step()
        return half.detach()

    step = jit(step) if whole else step
    for length in SIZES:
        yield step(torch.randint(9, (3, length)))
    yield model.state_dict()
    if jit is anfold.jit:
        assert not translated(step if whole else forward)


@under_jit
def test_a_backward_that_the_stencil_does_not_cover(jit):
    layer = nn.Linear(3, 4)
    forward = jit(lambda x: layer(x).tanh().sort(1).values * 2)
    for rows in SIZES:
        x = torch.randn(rows, 3, requires_grad=True)
        (slope,) = torch.autograd.grad(forward(x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        yield gradients(layer)


@under_jit
def test_a_position_that_moves(jit):
    ring = torch.zeros(50, 3)

    @jit
    def push(x, place):
        ring[place] = x * 2
        return ring[place - 4 : place].sum(0)

    for place in range(9, 30):
        yield push(torch.randn(3), place)
    if jit is anfold.jit:
        assert not translated(push)


def test_sizes_that_do_not_belong_together_are_refused_in_pytorchs_words():
    add = anfold.jit(lambda x, y: (x * 2 + y).sum())
    for size in SIZES:
        assert add(torch.ones(size), torch.ones(size)) == 3 * size
    with pytest.raises(RuntimeError, match="must match the size of tensor b"):
        add(torch.ones(13), torch.ones(14))
    assert add(torch.ones(13), torch.ones(1)) == 39


def test_a_plain_result_that_depends_on_sizes():
    same = anfold.jit(lambda x, y: ((x + 1).is_same_size(y), x * 2))
    pairs = [(size, size) for size in SIZES] + [(30, 31), (35, 35)]
    assert [same(torch.ones(a), torch.ones(b))[0] for a, b in pairs] == [a == b for a, b in pairs]


def test_the_bits_do_not_depend_on_which_sizes_came_before():
    torch.manual_seed(0)
    model, ids, results = Reader(), torch.randint(9, (3, 27)), []
    for earlier in ([], SIZES):
        step = anfold.jit(lambda ids: torch.autograd.grad(model(ids)[0].square().mean(), model.mix.weight))
        for length in earlier:
            step(torch.randint(9, (3, length)))
        torch.manual_seed(1)
        results += step(ids)
    assert not translated(step) and torch.equal(*results)


def test_small_ops_whose_sizes_never_repeat_are_left_to_pytorch():
    total = anfold.jit(lambda x: (x * 2).sum())
    with pytest.warns(anfold.PerformanceWarning, match="new sizes") as said:
        assert [total(torch.ones(size)) for size in range(100)] == list(range(0, 200, 2))
    assert len(said) == 1 and "runs uncompiled" in str(anfold.explain(total))


def test_a_full_tree_is_forgotten_and_its_stencils_are_not(monkeypatch):
    monkeypatch.setattr(paths, "MOST_STEPS", 60)

    @anfold.jit
    def step(x):
        y = (x * 2).tanh()
        return y, y.sum().item(), (y + 1).exp()

    for size in range(9, 30):
        x = torch.randn(size, 50_000)
        torch.testing.assert_close(step(x), step.__wrapped__(x), rtol=1e-3, atol=1e-2)
    (tree,) = step._memory.foreign["torch"]
    assert len(tree.root.children) < 30 and not translated(step)
