"""Modules as functions: per-sample gradients and ensembles."""

import pytest
import torch

import anfold
from anfold import func, nn


def twins(build):
    """The same model in each library, in float64."""
    theirs = build(torch.nn).double()
    ours = build(nn).double()
    ours.load_state_dict({name: anfold.tensor(x.numpy()) for name, x in theirs.state_dict().items()})
    return {anfold: ours, torch: theirs}


def network(nn):
    first = [nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*first, nn.Conv2d(4, 2, 2), nn.Flatten(), nn.Linear(8, 3))


def test_per_sample_gradients_of_a_convolutional_network(compare):
    models = twins(network)

    def code(lib, images, scores):
        def loss(parameters, image, label):
            logits = lib.func.functional_call(models[lib], parameters, image[None])
            return lib.nn.functional.cross_entropy(logits, label[None])

        parameters = {name: x.detach() for name, x in models[lib].named_parameters()}
        return lib.vmap(lib.func.grad(loss), (None, 0, 0))(parameters, images, scores.argmax(1))

    compare(code, (5, 1, 6, 6), (5, 3))


def test_training_an_ensemble(compare):
    members = [twins(lambda nn: nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Linear(3, 2))) for _ in "ab"]

    def code(lib, x):
        state = parameters, buffers = lib.func.stack_module_state([member[lib] for member in members])
        y = lib.vmap(lambda state: lib.func.functional_call(members[0][lib], state, x))(state)
        y.sin().sum().backward()
        return y, [parameter.grad for parameter in parameters.values()], buffers

    compare(code, (5, 2, 4))


def test_a_recurrent_layer_agrees_with_a_loop(jit):
    layer = nn.LSTM(2, 3).double()
    parameters, x = dict(layer.named_parameters()), anfold.randn(2, 3, 2, dtype=anfold.float64)
    gradient = func.grad(lambda state, steps: func.functional_call(layer, state, steps)[0].square().sum())
    stacked = {name: anfold.stack([each, -each]) for name, each in parameters.items()}
    with anfold.no_grad():
        for dim, state in ((None, parameters), (0, stacked)):
            got = jit(anfold.vmap(gradient, (dim, 0)))(state, x)
            for n in range(2):
                own = state if dim is None else {name: each[n] for name, each in state.items()}
                anfold.testing.assert_close({name: each[n] for name, each in got.items()}, gradient(own, x[n]))


def test_functional_call_ties_weights_and_gives_the_module_back():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    own = model[1].weight = model[0].weight = nn.Parameter(anfold.full((1, 1), 2.0))
    new, x = {"0.weight": anfold.full((1, 1), 3.0)}, anfold.ones(1)
    assert func.functional_call(model, new, x, strict=True).item() == 9
    assert func.functional_call(model, [new], (), {"input": x}, tie_weights=False).item() == 6
    for state, options, kind, message in [
        (new, {"strict": True, "tie_weights": False}, RuntimeError, r"missing keys \['1.weight'\]"),
        ({**new, "1.weight": x}, {}, ValueError, "are tied"),
        ([new, new], {}, ValueError, "several of the dicts"),
        ({"0": x}, {}, TypeError, "is a Linear"),
        ({"0.weight": anfold.ones(2, 2)}, {}, RuntimeError, "cannot multiply"),
    ]:
        with pytest.raises(kind, match=message):
            func.functional_call(model, state, x, **options)
    assert model[0].weight is own and model[1].weight is own


def test_stack_module_state_refuses_unlike_models():
    for models in ([], [nn.Linear(1, 1), nn.Linear(1, 1).eval()], [nn.Linear(1, 1), nn.Linear(1, 1, bias=False)]):
        with pytest.raises(RuntimeError, match="stack_module_state"):
            func.stack_module_state(models)
