"""Recurrent layers as loops: against PyTorch, against the unrolled expansion, and whatever the length or threads."""

from unittest import mock

import pytest
import torch
from nn.oracle import Maker, assert_alike, flatten, layer_pair, outcome, run_layer, table

import anfold
from anfold import nn
from anfold._core.support.settings import settings

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")  # PyTorch's


@pytest.mark.parametrize(
    ("code", "arguments"),
    table("""
    LSTM(3, 5, 2, bidirectional=True, proj_size=2) | X(4, 24, 3), (X(4, 24, 2), X(4, 24, 5))
    LSTM(3, 5, batch_first=True) | X(16, 1, 3)
    GRU(3, 5, bidirectional=True) | X(2, 17, 3), X(2, 17, 5)
    RNN(3, 1, bias=False) | X(5, 16, 3)
    """),
)
def test_blocks_of_rows_agree_with_pytorch(code, arguments, jit):
    ours, theirs = layer_pair(code)
    assert_alike(run_layer(anfold, ours, arguments, jit), run_layer(torch, theirs, arguments))


@pytest.mark.parametrize("code", ["LSTM(3, 4, proj_size=2, bidirectional=True)", "GRU(3, 4)", "RNN(3, 4)"])
@pytest.mark.parametrize("packed", [False, True])
def test_second_derivatives(code, packed):
    found = []
    for fw, layer in zip((anfold, torch), layer_pair(code, "float64")):
        x = Maker(fw, "float64")("X(3, 2, 3)")
        output, state = layer(fw.nn.utils.rnn.pack_padded_sequence(x, [3, 1]) if packed else x)
        loss = (output.data if packed else output).sin().sum() + flatten(state)[-1].square().sum()
        leaves = [x, *layer.parameters()]
        found.append(outcome(fw, fw.autograd.grad(loss, leaves, create_graph=True), leaves))
    assert_alike(*found, 1e-9)


def test_only_some_gradients_are_wanted():
    found = []
    for fw, layer in zip((anfold, torch), layer_pair("LSTM(3, 4)")):
        layer.requires_grad_(False).bias_hh_l0.requires_grad_()
        found.append(outcome(fw, layer(Maker(fw)("W(3, 2, 3)"))[1][1], list(layer.parameters())))
    assert_alike(*found)


def gradients(layer, x):
    output = layer(x)[0]
    return [output.detach(), *anfold.autograd.grad(output.square().sum(), list(layer.parameters()))]


@pytest.mark.parametrize("hidden", [24, 200])  # threads share out the rows, or the work of each step
def test_bits_do_not_depend_on_threads(hidden):
    layer, x, found = nn.LSTM(8, hidden), anfold.randn(9, 32, 8), []
    for threads in (1, 3):
        with mock.patch.object(settings, "threads", threads):
            found.append(anfold.jit(lambda: gradients(layer, x))())
    assert all(map(anfold.equal, *found))


@pytest.mark.parametrize("disabled", ["keep_loops", "hoist_invariants", "fuse"])
def test_passes_can_be_disabled(disabled):
    layer, x = nn.GRU(3, 4, bidirectional=True), anfold.randn(3, 16, 3)
    with mock.patch.object(settings, "disabled_passes", frozenset({disabled})):
        plain = anfold.jit(lambda: gradients(layer, x))()
    anfold.testing.assert_close(plain, gradients(layer, x))


def test_the_program_does_not_grow_with_the_length():
    layer, counts = nn.LSTM(3, 4), []
    for steps in (5, 60):
        step = anfold.jit(lambda x: gradients(layer, x))
        step(anfold.randn(steps, 2, 3))
        counts.append(len(anfold.explain(step).kernels))
    assert counts[0] == counts[1]


def test_dropout_acts_between_layers_while_training():
    layer, x = nn.GRU(3, 4, 2, dropout=1.0), anfold.randn(3, 2, 3)
    last = anfold.gru(anfold.zeros(3, 2, 4), anfold.zeros(1, 2, 4), list(layer.parameters())[4:], True, 1, 0, 0, 0, 0)
    assert anfold.equal(layer(x)[0], last[0])
    assert not anfold.equal(layer.eval()(x)[0], last[0])


def test_an_empty_batch():
    layer = nn.LSTM(3, 4)
    output, *rest = gradients(layer, anfold.ones(5, 0, 3))
    assert output.shape == (5, 0, 4) and not any(gradient.any() for gradient in rest)


@pytest.mark.parametrize(("name", "dtype"), [("LSTM", "bfloat16"), ("RNN", "bfloat16"), ("GRU", "float32")])
def test_autocast(name, dtype):
    layer, x = getattr(nn, name)(3, 4), anfold.randn(6, 2, 3)
    with anfold.autocast("cpu"):
        output, *rest = gradients(layer, x.bfloat16())
    assert output.dtype.name == dtype
    anfold.testing.assert_close([output.float(), *rest], gradients(layer, x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    table("""
    X(2, 3, 5), X(1, 3, 4), [X(4, 5), X(4, 4)], True, 1, 0, False, False, False | expected 4 tensors
    X(2, 3, 5), X(1, 3, 4), [X(4, 5), X(4, 3)], False, 1, 0, False, False, False | params.1. to have the shape
    X(2, 3, 5), X(1, 2, 4), [X(4, 5), X(4, 4)], False, 1, 0, False, False, False | hidden state of .1, 3, 4
    X(0, 3, 5), X(1, 3, 4), [X(4, 5), X(4, 4)], False, 1, 0, False, False, False | at least one step
    X(4, 5), fw.tensor([3, 2]), X(1, 3, 4), [X(4, 5), X(4, 4)], False, 1, 0, False, False | add up to the data
    """),
)
def test_bad_arguments(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        Maker(anfold)(f"fw.rnn_tanh({arguments})")
