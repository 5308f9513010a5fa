import numpy as np
import pytest
import torch

import anfold
from anfold.optim import swa_utils

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch wants optimizer.step() to come first

KINDS = {
    "equal": lambda swa: {},
    "equal, one by one": lambda swa: {"avg_fn": swa.get_swa_avg_fn(), "use_buffers": True},
    "equal, together": lambda swa: {"multi_avg_fn": swa.get_swa_multi_avg_fn(), "device": "cpu"},
    "exponential, one by one": lambda swa: {"avg_fn": swa.get_ema_avg_fn(0.9)},
    "exponential, together": lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
    "the user's": lambda swa: {"avg_fn": lambda average, current, count: average / count + current},
}


def assert_same_state(ours, theirs):
    ours, theirs = ({name: x.tolist() for name, x in model.state_dict().items()} for model in (ours, theirs))
    assert list(ours) == list(theirs)
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)


def averaged_over_training(fw, wrap=lambda function: function, **settings):
    rng, model = np.random.default_rng(0), fw.nn.Sequential(fw.nn.Linear(3, 2), fw.nn.BatchNorm1d(2))
    averaged = fw.optim.swa_utils.AveragedModel(model, **settings)
    update = wrap(lambda: averaged.update_parameters(model))
    for _ in range(4):
        for parameter in model.parameters():
            parameter.data.copy_(fw.tensor(rng.standard_normal(parameter.shape)))
        model(fw.tensor(rng.standard_normal((5, 3), "f")))
        update()
    return averaged


@pytest.mark.parametrize("kind", KINDS)
def test_averages_match_pytorch(jit, kind):
    ours = averaged_over_training(anfold, jit, **KINDS[kind](swa_utils))
    assert_same_state(ours, averaged_over_training(torch, **KINDS[kind](torch.optim.swa_utils)))


def test_statistics_of_batch_norm_match_pytorch():
    def updated(fw):
        averaged, batches = averaged_over_training(fw).eval(), (fw.arange(36.0).view(3, 4, 3) ** 2).unbind()
        fw.optim.swa_utils.update_bn([batches[0], (batches[1], "label"), [batches[2]]], averaged, "cpu")
        assert not averaged.module[1].training and averaged.module[1].momentum == 0.1
        return averaged

    assert_same_state(updated(anfold), updated(torch))


def test_an_average_in_bfloat16_does_not_stall_and_constants_stay():
    model = anfold.nn.PReLU(init=1.0).bfloat16()
    constants = {"positions": list(range(300)), "mask": [True, False], "bias": [0.1, -np.inf]}
    for name, values in constants.items():
        model.register_buffer(name, anfold.tensor(np.array(values)))
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.999), use_buffers=True)
    averaged.update_parameters(model)
    model.weight.data.fill_(2)
    for _ in range(50):
        averaged.update_parameters(model)
    assert averaged.module.weight.item() == pytest.approx(2 - 0.999**50, abs=2**-8)
    assert {name: buffer.tolist() for name, buffer in averaged.module.named_buffers()} == constants
    averaged.module.load_state_dict(model.state_dict())
    averaged.update_parameters(model)
    assert averaged.module.weight.item() == 2


def test_another_model_is_refused():
    with pytest.raises(ValueError, match="number or shape"):
        swa_utils.AveragedModel(anfold.nn.Linear(2, 2)).update_parameters(anfold.nn.Linear(1, 2))


@pytest.mark.parametrize("arguments", [(0.05,), ([0.01, 0.9], 4, "linear"), (0.05, 0), (0.05, 1)])
def test_the_schedule_matches_pytorch(arguments):
    def rates(fw):
        optimizer = fw.optim.SGD([{"params": [fw.zeros(1)], "lr": rate} for rate in (0.1, 0.5)])
        scheduler = fw.optim.swa_utils.SWALR(optimizer, *arguments)
        return [scheduler.get_last_lr()] + [scheduler.step() or scheduler.get_last_lr() for _ in range(12)]

    np.testing.assert_allclose(rates(anfold), rates(torch), rtol=1e-10)


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (ValueError, lambda swa, fw: swa.get_ema_multi_avg_fn(1.5)),
        (ValueError, lambda swa, fw: swa.SWALR(fw.optim.SGD([fw.zeros(1)]), 0.1, -1)),
        (ValueError, lambda swa, fw: swa.SWALR(fw.optim.SGD([fw.zeros(1)]), 0.1, 2, "square")),
        (AssertionError, lambda swa, fw: swa.AveragedModel(fw.nn.ReLU(), None, max, max)),
    ],
)
@pytest.mark.parametrize("fw", [anfold, torch])
def test_bad_input(fw, kind, make):
    with pytest.raises(kind):
        make(fw.optim.swa_utils, fw)
