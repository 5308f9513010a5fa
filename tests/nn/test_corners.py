"""Layers in corners where a wrong result would pass unnoticed. Each is compared with PyTorch."""

import copy

import pytest
import torch
from nn.oracle import Maker, assert_alike, layer_pair, outcome, table

import anfold

EXPRESSIONS = """
F.interpolate(X(1, 1, 5, 5), scale_factor=(1.1, 2.1))
F.cosine_embedding_loss(W(2, 3) * 1e-6, X(2, 3), fw.tensor([1, -1]), reduction='none')
F.cosine_similarity(W(2, 3), X(2, 3), eps=5.0)
F.embedding(fw.tensor([0, 0, 1]), V([[inf], [1]]), scale_grad_by_freq=True)
[F.mse_loss(X(2), X(2), 0), F.mse_loss(X(2), X(2), None, 0)]
(AlphaDropout(0.5, True)(x := W(4)), x)[1]
utils.rnn.PackedSequence(X(3), fw.tensor([3]), fw.tensor([2, 0, 1])).unsorted_indices
utils.rnn.pad_packed_sequence(utils.rnn.PackedSequence(X(4), fw.tensor([3, 1]), None, fw.tensor([2, 0, 1])))
ParameterDict({'a': W(1), 'b': W(2)}).popitem()[1]
(layers := Sequential(Softsign()), layers.__imul__(2))[0](X(2))
"""


@pytest.mark.filterwarnings("ignore:.*size_average")
@pytest.mark.parametrize("code", table(EXPRESSIONS))
def test_expressions(code):
    makers = Maker(anfold), Maker(torch)
    assert_alike(*(outcome(maker.fw, maker(code), maker.leaves) for maker in makers))


UNDER_AUTOCAST = """
Sequential(Conv2d(1, 2, 1), ConvTranspose2d(2, 1, 1)) | X(1, 1, 2, 2),
Sequential(Linear(2, 2), Conv1d(1, 1, 1)) | X(1, 1, 2),
MaxPool3d(1) | X(1, 1, 2, 2, 2).bfloat16(),
AdaptiveAvgPool3d(2) | X(1, 1, 2, 2, 2).bfloat16(),
GRUCell(2, 2) | X(1, 2).bfloat16(), X(1, 2)
"""


@pytest.mark.parametrize(("layer", "arguments"), table(UNDER_AUTOCAST))
def test_layers_follow_autocast(layer, arguments):
    def result(fw, module):
        with fw.autocast("cpu", dtype=fw.bfloat16):
            return [module(*Maker(fw)(arguments))]

    assert_alike(*map(result, (anfold, torch), layer_pair(layer)), tolerance=2e-2)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("padding", [[[0, 0, 1], [0, 1, 1]], [[0, 0, 1], [1, 0, 0]]])
@pytest.mark.parametrize("options", ["batch_first=True", "batch_first=True, norm_first=True"])
def test_padded_places_of_an_encoder_in_inference(padding, options):
    def result(fw, encoder):
        with fw.no_grad():
            return [encoder.eval()(Maker(fw)("X(2, 3, 4)"), src_key_padding_mask=fw.tensor(padding).bool())]

    pair = layer_pair(f"TransformerEncoder(TransformerEncoderLayer(4, 2, 6, {options}), 2, LayerNorm(4))")
    assert_alike(*map(result, (anfold, torch), pair))


def test_overridden_blocks_of_a_transformer_layer_are_called():
    def result(fw):
        class Layer(fw.nn.TransformerDecoderLayer):
            def _sa_block(self, x, *masks):
                return x.square()

            def _mha_block(self, x, memory, *masks):
                return memory

            def _ff_block(self, x):
                return x.sin()

        return [Layer(4, 2)(*Maker(fw)("X(3, 4), X(3, 4)"))]

    assert_alike(result(anfold), result(torch))


def test_a_copied_model_starts_without_gradients():
    def result(fw):
        model = fw.nn.PReLU()
        model(-fw.ones(1)).backward()
        model.twin = fw.nn.Parameter(model.weight.data)
        copied = copy.deepcopy(model)
        copied(-fw.ones(1)).backward()
        copied.twin.data.zero_()
        return [copied.weight.grad, copied.weight, model.weight]

    assert_alike(result(anfold), result(torch))


@pytest.mark.parametrize("side", [1, -1])
def test_a_truncated_normal_far_out_in_a_tail(side):
    numbers = side * anfold.nn.init.trunc_normal_(anfold.empty(2000), 0, 1, *sorted((9 * side, 12 * side)))
    assert numbers.min() >= 9 and numbers.mean().item() == pytest.approx(9 + 1 / 9, abs=0.02)
