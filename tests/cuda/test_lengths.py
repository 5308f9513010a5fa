"""After the first few lengths, a new one compiles no kernel and runs none of the passes that work on graphs."""

import copy

import pytest

import anfold
import anfold.nn.functional as F
from anfold._core.backends.cuda import backend
from anfold._core.support.counters import counters
from anfold._core.support.settings import settings


@pytest.mark.parametrize("verify", [False, True])
def test_new_lengths_of_a_transformer_layer(gpu, monkeypatch, verify):
    anfold.manual_seed(0)
    table, layer = anfold.nn.Embedding(50, 16), anfold.nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    model = anfold.nn.ModuleList([table, layer]).cuda()

    def step(ids):
        model.zero_grad()
        with anfold.autocast("cuda", anfold.bfloat16):
            mixed = layer(table(ids), src_key_padding_mask=ids == 0)
            loss = F.cross_entropy(F.linear(mixed, table.weight).flatten(0, 1), ids.flatten())
        loss.backward()
        return loss.detach(), table.weight.grad

    compiled, lowered, lower = anfold.jit(step), [], backend.lower
    monkeypatch.setattr(settings, "verify", verify)  # which runs the passes again, to compare
    monkeypatch.setattr(backend, "lower", lambda *given: lowered.append(1) or lower(*given))
    for length in (17, 18, 19, 21, 22, 23, 25, 26, 27, 29):
        ids = anfold.randint(50, (3, length)).cuda()
        before = len(lowered), counters.kernels_compiled + counters.kernels_loaded
        found = compiled(ids)
        if length > 23:
            assert (len(lowered) - verify, counters.kernels_compiled + counters.kernels_loaded) == before
    for got, wanted in zip(found, step(ids)):
        assert (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("kind", [anfold.nn.LSTM, anfold.nn.GRU])
def test_a_recurrent_layer_is_not_unrolled(gpu, kind):
    anfold.manual_seed(0)
    layer = kind(4, 8, bidirectional=True)
    layers, launches = {"cuda": copy.deepcopy(layer).cuda(), "cpu": layer}, {}

    def step(x):
        layer = layers[x.device.type]
        out = layer(x)[0]
        return out.detach(), *anfold.autograd.grad(out.square().sum(), list(layer.parameters()))

    compiled = anfold.jit(step)
    for length in (1, 3, 5, 6, 7, 7, 7):  # the last are replayed as a graph
        x = anfold.randn(length, 3, 4)
        anfold.testing.assert_close([each.cpu() for each in compiled(x.cuda())], list(step(x)), rtol=1e-4, atol=1e-5)
        launches[length] = len(anfold.explain(compiled).kernels)
    assert launches[5] == launches[7]
