import math

import pytest
import torch
from nn.oracle import Maker, assert_alike, layer_pair, outcome, table

import anfold
from anfold import nn


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("clip_grad_norm_", (0.5,)),
        ("clip_grad_norm_", (99, 1)),
        ("clip_grad_norm_", (0.5, "inf")),
        ("clip_grad_value_", (0.5,)),
    ],
)
def test_clipping(jit, name, arguments):
    found = []
    for fw, wrap in ((anfold, jit), (torch, lambda function: function)):
        weights = Maker(fw)("[X(2, 3), X(4), X(1)]")
        sum(weight.square().sum() for weight in weights[:2]).backward()
        total = wrap(getattr(fw.nn.utils, name))(weights, *arguments)
        found.append([total, *[weight.grad for weight in weights]])
    assert_alike(*found)


def test_a_norm_that_is_not_finite_is_refused_on_request(jit):
    weight = nn.Parameter(anfold.ones(2))
    weight.grad = anfold.tensor([1.0, math.inf])
    with pytest.raises(RuntimeError, match="non-finite"):
        jit(nn.utils.clip_grad_norm_)(weight, 1.0, error_if_nonfinite=True)
    assert weight.grad.tolist() == [1, math.inf]


def test_parameters_as_a_vector():
    layer = nn.Linear(2, 1)
    nn.utils.vector_to_parameters(anfold.tensor([1.0, 2.0, 3.0]), layer.parameters())
    assert layer(anfold.ones(2)).item() == 6
    assert nn.utils.parameters_to_vector(layer.parameters()).tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "code",
    table("""
    pad_sequence([X(2, 3), X(4, 3), X(0, 3)], padding_value=7)
    pad_sequence([I(5, 2), I(5, 4)], True, -1, 'left')
    unpad_sequence(X(3, 2) * 2, fw.tensor([1, 3]))
    pack_padded_sequence(X(3, 4, 2), fw.tensor([2, 4, 1]), True, False)
    pad_packed_sequence(pack_sequence([X(1, 2), X(3, 2), X(2, 2)], False), True, 5.0, 4)
    """),
)
def test_padding_and_packing(code):
    found = []
    for fw in (anfold, torch):
        maker = Maker(fw)
        found.append(outcome(fw, eval(code, maker.names() | vars(fw.nn.utils.rnn)), maker.leaves))
    assert_alike(*found)


@pytest.mark.parametrize(
    ("code", "state"), [("LSTM(2, 3, 2, bidirectional=True)", "None"), ("GRU(2, 3)", "X(1, 3, 3)")]
)
def test_recurrent_layers_take_packed_sequences(code, state):
    found = []
    for fw, layer in zip((anfold, torch), layer_pair(code)):
        maker = Maker(fw)
        packed = fw.nn.utils.rnn.pack_sequence(maker("[X(1, 2), X(3, 2), X(2, 2)]"), enforce_sorted=False)
        found.append(outcome(fw, layer(packed, maker(state)), [*maker.leaves, *layer.parameters()]))
    assert_alike(*found)


@pytest.mark.parametrize("lengths", [[1, 3], [3, 0], [4, 1], [3]])
def test_bad_lengths(lengths):
    with pytest.raises(RuntimeError, match="pack_padded_sequence"):
        nn.utils.rnn.pack_padded_sequence(anfold.ones(3, 2), lengths)
