"""Adadelta and RAdam against PyTorch."""

import pytest
import torch
from optim.test_optimizers import assert_same, parameters, train, training_step

import anfold


@pytest.mark.parametrize(
    ("name", "settings", "compiled"),
    [
        ("Adadelta", {}, True),
        ("Adadelta", {"lr": 0.5, "rho": 0.6, "eps": 1e-2, "weight_decay": 0.1, "maximize": True}, False),
        ("RAdam", {"lr": 0.1, "weight_decay": 0.2, "eps": 1e-2}, True),
        ("RAdam", {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.2, "decoupled_weight_decay": True}, False),
        ("RAdam", {"lr": 0.1, "betas": (0.5, 0.5), "maximize": True}, False),
    ],
)
def test_weights_and_state_match_pytorch(name, settings, compiled):
    def run(fw):
        weights = parameters(fw, "float64")
        optimizer = getattr(fw.optim, name)(weights, **settings)
        step = training_step(weights, optimizer)
        train(fw, anfold.jit(step) if compiled and fw is anfold else step, 9)  # RAdam changes its rule at the sixth
        return [weights, optimizer.state_dict()]

    assert_same(run(anfold), run(torch), 1e-10)


def test_adadelta_widens_state_that_was_saved_in_half_precision():
    weight = anfold.ones(2).half().requires_grad_()
    optimizer = anfold.optim.Adadelta([weight])
    slots = {"step": anfold.tensor(1.0), "square_avg": anfold.ones(2).half(), "acc_delta": anfold.ones(2).half()}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": {0: slots}})
    assert {slot.dtype for slot in optimizer.state[weight].values()} == {anfold.float32}


@pytest.mark.parametrize(
    ("name", "settings"), [("Adadelta", {"rho": 1.5}), ("Adadelta", {"lr": -1}), ("RAdam", {"betas": (0.9, 1.0)})]
)
def test_bad_settings(name, settings):
    for fw in (torch, anfold):
        with pytest.raises(ValueError):
            getattr(fw.optim, name)(parameters(fw), **settings)
