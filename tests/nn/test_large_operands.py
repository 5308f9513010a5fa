"""Functions that change their method for long, wide or many operands, against PyTorch's."""

import numpy as np
import pytest
import torch
from nn.oracle import Maker, assert_alike, outcome, run_function, table

import anfold
import anfold.nn.functional as F
from anfold._core.compiler import eager
from anfold._core.compiler.pipeline import compile_graph
from anfold._core.ir.graph import build_graph
from anfold._core.ops.composites import attention
from anfold._core.runtime.arrays import share_numpy
from anfold._core.support.settings import settings
from anfold.nn.functional import _attention


def arena_bytes(function, *shapes):
    jitted = anfold.jit(function)
    jitted(*map(anfold.zeros, shapes))
    return anfold.explain(jitted).arena_bytes


@pytest.mark.parametrize(
    "arguments",
    table("""
    X(2, 23, 4), X(2, 23, 4), X(2, 23, 3), is_causal=True
    X(2, 26, 4), X(2, 11, 4), X(2, 11, 3), is_causal=True
    X(2, 21, 4), X(2, 14, 4), X(2, 14, 3), X(21, 14)
    X(1, 9, 4), X(1, 14, 4), X(1, 14, 3), fw.arange(14) >= fw.arange(9)[:, None] * 2
    """),
)
def test_attention_in_many_tiles(arguments, monkeypatch):
    for name, value in dict(QUERY_BLOCK=8, FEW_QUERIES=16, TILE_SCORES=8 * 6).items():
        monkeypatch.setattr(attention, name, value)
    assert_alike(*[run_function(fw, "scaled_dot_product_attention", arguments) for fw in (anfold, torch)])


@pytest.mark.parametrize("source", ["drawn whole", "drawn by tiles", "given"])
@pytest.mark.parametrize(("causal", "masked", "heads"), [(False, False, 4), (True, False, 2), (False, True, 4)])
def test_attention_drops_what_dropout_would(jit, monkeypatch, source, causal, masked, heads):
    for name, value in dict(QUERY_BLOCK=8, FEW_QUERIES=16, TILE_SCORES=8 * 9).items():
        monkeypatch.setattr(attention, name, value)
    monkeypatch.setattr(_attention, "MOST_KEYS_OF_A_MASK", 0 if source == "drawn by tiles" else 100)
    shapes = [(2, 4, 11, 3), (2, heads, 13, 3), (2, heads, 13, 5), *[(2, 1, 1, 13)] * masked]
    operands = [anfold.randn(shape, dtype=anfold.float64, requires_grad=True) for shape in shapes]

    def whole(query, key, value, mask=None):
        if source == "given":
            kept = anfold.rand(2, 4, 11, 13) >= 0.3
            return _attention.attention_with_kept(query, key, value, mask, kept, 0.3, causal, 0.7, True)
        return F.scaled_dot_product_attention(query, key, value, mask, 0.3, causal, scale=0.7, enable_gqa=True)

    def composed(query, key, value, mask=None):
        key, value = (x.repeat_interleave(4 // heads, 1) for x in (key, value))
        return F.dropout(_attention.attention_weights(query, key, mask, causal, 0.7), 0.3) @ value

    def step(function):
        out = function(*operands)
        return out.detach(), *anfold.autograd.grad(out.square().sum(), operands), anfold.rand(3)

    results = []
    for function in (whole, composed):
        anfold.manual_seed(0)
        results.append(jit(step)(function))
    anfold.testing.assert_close(*results)


def test_attention_that_drops_every_weight():
    x = anfold.randn(2, 5, 3)
    assert not F.scaled_dot_product_attention(x, x, x, dropout_p=1.0).any()


def test_long_attention_with_dropout_and_a_mask_stores_no_scores():
    def gradient(x, mask):
        x = x.requires_grad_()
        return anfold.autograd.grad(F.scaled_dot_product_attention(x, x, x, mask, 0.1).sum(), x)

    assert arena_bytes(gradient, (1, 1, 4096, 8), (4096,)) < 4096**2


def test_long_attention_plans_for_a_small_part_of_its_scores(monkeypatch):
    monkeypatch.setattr(settings, "threads", 2)
    length = 16384
    arrays = [share_numpy(np.zeros(shape, np.float32)) for shape in (*[(length, 16)] * 3, ())]
    graph = build_graph(lambda emit, *x: emit.apply(attention.Attention(True), x), tuple(x.type for x in arrays))
    assert compile_graph(graph, [x.meta for x in arrays]).plan.arena_bytes < length**2 * 4 // 64


@pytest.mark.parametrize(
    ("name", "arguments"),
    table("""
    conv1d | X(2, 1, 300), X(5, 1, 50), X(5), 20, 7
    conv1d | X(2, 4, 130), X(6, 2, 9), None, 19, 0, 3, 2
    conv2d | X(2, 3, 13, 12), X(40, 3, 5, 4), None, 2, (2, 0)
    conv2d | X(1, 3, 17, 16), X(3, 1, 6, 5), None, 5, 1, 1, 3
    conv_transpose1d | X(2, 6, 5), X(6, 2, 40), X(2), 18, 1, 5
    conv_transpose2d | X(2, 12, 4, 3), X(12, 2, 3, 3), None, 1, 2, 1, 1, 2
    """),
)
def test_convolutions_with_long_strides_or_few_channels(name, arguments):
    assert_alike(*[run_function(fw, name, arguments) for fw in (anfold, torch)])


def run(fw, code):
    maker = Maker(fw)
    return outcome(fw, maker(code), maker.leaves)


@pytest.mark.parametrize(
    "code",
    table("""
    fw.cdist(X(2, 1, 9, 5), X(3, 37, 5))
    fw.cdist(X(2, 70, 6), X(19, 6))
    fw.cdist(X(3, 40), X(2, 40), 1)
    fw.cdist(X(7, 4), X(20, 4), 2.5)
    fw.cdist(X(7, 4), X(20, 4), inf)
    fw.nn.utils.rnn.pad_sequence([X(3, 2), X(0, 2), X(5, 2), X(2, 5).t()], padding_value=-1)
    fw.nn.utils.rnn.pad_sequence([X(1), X(4), X(2)], True, 2, 'left')
    fw.nn.utils.rnn.pad_sequence([X(3, 2), X(0, 2), X(5, 2), X(4, 2)], padding_value=-1)
    fw.cat([X(1, 3, 2), X(1, 0, 2), X(2, 5, 2)[1:], X(1, 4, 2)], 1)
    fw.cat([X(2, 3), X(2, 1), X(2, 5), X(2, 4)], 1)
    """),
)
def test_values_and_gradients(code):
    assert_alike(run(anfold, code), run(torch, code))


def test_distances_of_near_points_keep_their_digits():
    x = 1000 + np.random.default_rng(0).standard_normal((50, 20)).astype(np.float32) / 1000
    exact = np.linalg.norm(x.astype(np.float64)[:, None] - x, axis=-1)
    np.testing.assert_allclose(anfold.cdist(anfold.tensor(x), anfold.tensor(x)).numpy(), exact, rtol=1e-6)


@pytest.mark.parametrize("p", [1, 2, 3])
def test_distances_never_store_the_differences(p):
    def step(*points):
        points = [each.clone().requires_grad_() for each in points]
        return anfold.autograd.grad(anfold.cdist(*points, p).sin().sum(), points)

    assert arena_bytes(step, (100, 64), (90, 64)) < 100 * 90 * 64 * 4 // 8


def test_new_lengths_are_joined_without_a_plan(monkeypatch):
    def join(*sequences):
        return anfold.nn.utils.rnn.pad_sequence(sequences, True, 9).tolist(), anfold.cat(sequences).tolist()

    a, b, c = (anfold.full((length,), length) for length in (1, 2, 3))
    join(a, b, c, c)
    monkeypatch.setattr(eager, "compile_graph", None)
    assert join(c, a, a, b) == ([[3, 3, 3], [1, 9, 9], [1, 9, 9], [2, 2, 9]], [3, 3, 3, 1, 1, 2, 2])


def test_bits_do_not_depend_on_the_threads(monkeypatch):
    def results(threads):
        monkeypatch.setattr(settings, "threads", threads)
        anfold.manual_seed(0)
        x, F = anfold.randn(300, 200), anfold.nn.functional
        tokens = x.view(1, 1500, 40)

        @anfold.jit
        def program():
            attended = F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)
            spread = F.conv_transpose1d(x, x[:, None], stride=20)
            return *x.topk(7), *x.round().sort(), (x**9).sin(), anfold.cdist(x, x), attended, spread

        return [each.numpy().tobytes() for each in program()]

    assert results(1) == results(3)


@pytest.mark.parametrize(
    ("space", "window", "options"),
    [
        ((1, 1), (3, 3), dict(padding=1)),
        ((2, 2), (3, 3), dict(padding=1, stride=2)),
        ((1, 4), (5, 3), dict(padding=(2, 1), groups=2)),
        ((3, 2), (3, 4), dict(padding=(4, 5), dilation=(4, 3))),
        ((2, 1), (3, 2), dict(padding=(3, 2), dilation=(2, 4), stride=(3, 1))),
        ((2, 2), (7, 1), dict(padding=(3, 0), groups=32)),
    ],
)
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_taps_that_meet_only_padding(name, space, window, options):
    weight = torch.randn(32, 32 // options.get("groups", 1), *window, dtype=torch.float64)
    x = torch.randn(2, 32, *space, dtype=torch.float64)
    if name == "conv_transpose2d":
        x = torch.randn_like(torch.conv2d(x, weight, **options))

    def results(fw):
        operands = [fw.tensor(each.numpy(), requires_grad=True) for each in (x, weight)]
        out = getattr(fw.nn.functional, name)(*operands, **options)
        return [each.detach().numpy() for each in (out, *fw.autograd.grad(out.square().sum(), operands))]

    for found, wanted in zip(results(anfold), results(torch)):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)
