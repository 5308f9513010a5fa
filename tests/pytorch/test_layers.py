"""Layers that call PyTorch's raw functions, or functions written in Python, and calls that Anfold lacks."""

import pytest
import torch
from routes import ROUTES, as_one_program, by_every_route, gradients, under_jit
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

import anfold


def through(jit, layer, *args, **kwargs):
    @jit
    def train():
        results = layer(*args, **kwargs)
        sum(each.sin().sum() for each in tree_leaves(results) if each is not None).backward()
        return results

    yield train(), gradients(layer), layer.state_dict()


@pytest.mark.parametrize("name", ["LSTM", "GRU", "RNN"])
@as_one_program
def test_recurrent_layers(jit, name):
    return through(jit, getattr(nn, name)(3, 4, batch_first=True), torch.randn(2, 5, 3))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell", "RNNCell"])
@as_one_program
def test_cells(jit, name):
    return through(jit, getattr(nn, name)(3, 4, bias=name != "RNNCell"), torch.randn(2, 3))


@under_jit
def test_packed_sequences(jit):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)

    def encode():
        packed, state = layer(nn.utils.rnn.pack_padded_sequence(x * 2, [2, 5], enforce_sorted=False))
        return nn.utils.rnn.pad_packed_sequence(packed)[0], state

    yield jit(encode)()


@pytest.mark.parametrize("need_weights", [False, True])
@as_one_program
def test_multihead_attention(jit, need_weights):
    x, padding = torch.randn(3, 2, 4), torch.tensor([[False, False, True], [False] * 3])
    return through(jit, nn.MultiheadAttention(4, 2), x, x, x, key_padding_mask=padding, need_weights=need_weights)


@as_one_program
def test_a_transformer(jit):
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0, batch_first=True)
    source, target, causal = torch.randn(2, 3, 4), torch.randn(2, 3, 4), model.generate_square_subsequent_mask(3)
    padding = torch.tensor([[False, False, True], [False] * 3])
    masks = dict(tgt_mask=causal, src_key_padding_mask=padding, memory_key_padding_mask=padding)
    yield from through(jit, model, source, target, **masks)
    yield jit(lambda: model.eval()(source, target, **masks))()
    with torch.no_grad():
        yield jit(lambda: model(source, target, tgt_mask=causal))()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [[False, False, True], [False, True, False]], ids=["nested", "not left-aligned"])
@under_jit
def test_an_encoder_in_inference_agrees_at_its_padded_places(jit, padding):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).eval()
    x, mask = torch.randn(2, 3, 4), torch.tensor([padding, [False] * 3])
    with torch.no_grad():
        yield jit(lambda: encoder(x * 2, src_key_padding_mask=mask).mean(1))()


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm"])
@as_one_program
def test_parametrisations(jit, name):
    return through(jit, getattr(parametrizations, name)(nn.Linear(3, 4)), torch.randn(2, 3))


@under_jit
def test_an_orthogonal_weight(jit):
    return through(jit, parametrizations.orthogonal(nn.Linear(3, 3)), torch.randn(2, 3))


@by_every_route
def test_a_call_that_anfold_lacks_runs_in_pytorch_with_its_gradient(step, forward):
    weight = torch.randn(3, 4, requires_grad=True)
    loss = forward(lambda x: torch.fft.rfft((x @ weight).tanh()).abs().square().mean())
    train = step(lambda x: loss(x).backward())
    for _ in range(2):
        train(torch.randn(2, 3))
        yield weight.grad


def test_explain_names_such_a_call_at_the_users_line():
    function = anfold.jit(lambda x: nn.CTCLoss()(x.log_softmax(2), torch.ones(1, 1).long(), [3], [1]).unique())
    function(torch.randn(3, 1, 2))
    report = anfold.explain(function)
    (read,) = report.reads
    assert "unique" in read.reason and "runs in PyTorch" in read.reason and read.line.file == __file__
    assert "inside a program:\n  torch.ctc_loss x1" in str(report)


@pytest.mark.parametrize("route", ROUTES)
def test_random_draws_follow_pytorchs_generator(route):
    step, forward = ROUTES[route]
    drop, ones = step(forward(lambda x: F.dropout(x, 0.4))), torch.ones(10, 10, 3)
    torch.manual_seed(1)
    first, state, second = drop(ones), torch.get_rng_state(), drop(ones)
    assert not first.equal(second)
    torch.set_rng_state(state)
    assert drop(ones).equal(second)
    torch.manual_seed(1)
    assert drop(ones).equal(first)


def test_a_draw_from_a_given_generator_leaves_the_default_one_alone():
    draw, state = anfold.jit(lambda generator: torch.randn(9, generator=generator)), torch.get_rng_state()
    assert draw(torch.Generator().manual_seed(1)).equal(draw(torch.Generator().manual_seed(1)))
    assert torch.get_rng_state().equal(state)


@as_one_program
def test_an_argument_that_pytorch_hides_from_modes(jit):
    x, y, weight = torch.rand(3, 4)
    yield jit(lambda: F.l1_loss(x * 2, y, weight=weight))()


@pytest.mark.parametrize(
    "function", [lambda x: F.pad(x, (1, 2)), lambda x: F.threshold(x, 0.1, 2.0), lambda x: F.rms_norm(x, [3])]
)
def test_what_torch_compile_inlines_is_no_read(function):
    x, graphs = torch.randn(2, 3), []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    jitted = anfold.jit(graphs[0].forward)
    torch.testing.assert_close(jitted(x)[0], function(x))
    assert not anfold.explain(jitted).reads


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "bidirectional": True, "bias": False}], ids=str)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@as_one_program
def test_dropout_between_recurrent_layers(jit, kind, options):
    model = kind(3, 4, 3, dropout=0.4, **options)

    @jit
    def step(x):
        output, last = model(x)
        sum(each.square().sum() for each in tree_leaves((output, last))).backward()
        return output.detach()

    yield step(torch.randn(5, 2, 3)), gradients(model), torch.rand(2)


@under_jit
def test_functions_that_choose_their_body_by_a_flag(jit):
    x = torch.tensor([3.0, 1.0, 3.0, 2.0])
    yield jit(lambda: (torch.unique(x * 2, return_counts=True), torch.unique_consecutive(x + 1), (x - 1).unique()))()


@under_jit
def test_statistics_that_a_raw_batch_norm_writes(jit):
    x, mean, variance = torch.randn(4, 2, requires_grad=True), torch.zeros(2), torch.ones(2)
    step = jit(
        lambda: torch.native_batch_norm(x * 2, None, None, mean, variance, True, 0.1, 1e-5)[0].sin().sum().backward()
    )
    for _ in range(2):
        step()
        yield mean, variance, x.grad
