import copy

import numpy as np
import pytest
import torch

import anfold

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch wants optimizer.step() to come first

SCHEDULES = {
    "lambda": lambda s, o: s.LambdaLR(o, [lambda epoch: epoch / 3, lambda epoch: 0.9**epoch]),
    "multiplicative": lambda s, o: s.MultiplicativeLR(o, lambda epoch: 0.8),
    "step": lambda s, o: s.StepLR(o, 3, 0.5),
    "multi-step": lambda s, o: s.MultiStepLR(o, [0, 2, 7, 7]),
    "exponential": lambda s, o: s.ExponentialLR(o, 0.7),
    "constant": lambda s, o: s.ConstantLR(o),
    "linear": lambda s, o: s.LinearLR(o, 0.1, 0.0, 8),
    "polynomial": lambda s, o: s.PolynomialLR(o, 9, 2.0),
    "cosine": lambda s, o: s.CosineAnnealingLR(o, 4, 0.01),
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.01),
    "one cycle": lambda s, o: s.OneCycleLR(o, [1.0, 2.0], total_steps=13),
    "three phases": lambda s, o: s.OneCycleLR(o, 1.0, None, 7, 2, anneal_strategy="linear", three_phase=True),
    "cyclic": lambda s, o: s.CyclicLR(o, [0.1, 0.2], 1.0, 2, 3),
    "halving cycles": lambda s, o: s.CyclicLR(o, 0.1, [1.0, 2.0], 2, mode="triangular2", cycle_momentum=False),
    "decaying cycles": lambda s, o: s.CyclicLR(o, 0.1, 1.0, 3, 1, "exp_range", 0.9, base_momentum=[0.5, 0.6]),
    "scaled cycles": lambda s, o: s.CyclicLR(o, 0.1, 1.0, 2, scale_fn=lambda cycle: 1 / cycle),
    "sequence": lambda s, o: s.SequentialLR(
        o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 5), s.CosineAnnealingWarmRestarts(o, 2)], [3, 8]
    ),
    "chain": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.5, 3), s.ExponentialLR(o, 0.9), s.StepLR(o, 4)]),
    "plateau": lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=1, min_lr=[0.03, 0]),
    "plateau of a score": lambda s, o: s.ReduceLROnPlateau(o, "max", patience=0, threshold=0.5, threshold_mode="abs"),
}
METRICS = [3, 2, 2, 2.4, 3.6, 1, 1, 1, 5, 5, 5, 5]


def build(fw, make, kind="SGD"):
    groups = [{"params": [fw.zeros(1, requires_grad=True)], "lr": rate} for rate in (0.1, 0.5)]
    optimizer = getattr(fw.optim, kind)(groups)
    return make(fw.optim.lr_scheduler, optimizer)


def settings(scheduler):
    groups = scheduler.optimizer.param_groups
    return [
        [g["lr"], last, g.get("momentum", 0), *g.get("betas", ())] for g, last in zip(groups, scheduler.get_last_lr())
    ]


def follow(scheduler, metrics=METRICS):
    rows = [settings(scheduler)]
    for metric in metrics:
        scheduler.step(*[metric] * (type(scheduler).__name__ == "ReduceLROnPlateau"))
        rows.append(settings(scheduler))
    return rows


@pytest.mark.parametrize("kind", ["SGD", "Adam"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_matches_pytorch(name, kind):
    ours, theirs = (build(fw, SCHEDULES[name], kind) for fw in (anfold, torch))
    np.testing.assert_allclose(follow(ours), follow(theirs), rtol=1e-10, atol=1e-15)
    unneeded = {"_get_lr_called_within_step"} | ({"use_beta1"} if name == "halving cycles" else set())
    assert ours.state_dict().keys() - unneeded == theirs.state_dict().keys() - unneeded


@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_from_its_state(name):
    first, second = build(anfold, SCHEDULES[name]), build(anfold, SCHEDULES[name])
    follow(first, METRICS[:5])
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert follow(second, METRICS[5:]) == follow(first, METRICS[5:])


@pytest.mark.parametrize(
    "name", ["lambda", "step", "multi-step", "exponential", "constant", "linear", "cosine", "restarts"]
)
def test_jumping_to_an_epoch(name):
    def jumps(fw):
        scheduler = build(fw, SCHEDULES[name])
        return [
            scheduler.step(epoch) or settings(scheduler) for epoch in (7, None, 2, 3.5 if name == "restarts" else 3)
        ]

    np.testing.assert_allclose(jumps(anfold), jumps(torch), rtol=1e-10, atol=1e-15)


@pytest.mark.parametrize(("name", "argument"), [("ExponentialLR", 0.5), ("CosineAnnealingLR", 20), ("LinearLR", 0.2)])
def test_resuming_by_last_epoch(name, argument):
    def resumed(fw):
        first = build(fw, lambda s, o: getattr(s, name)(o, argument))
        follow(first, METRICS[:3])
        return follow(type(first)(first.optimizer, argument, last_epoch=2))

    np.testing.assert_allclose(resumed(anfold), resumed(torch), rtol=1e-10)


@pytest.mark.parametrize("name", SCHEDULES)
def test_resumes_when_the_optimizer_is_loaded_before_the_scheduler_is_made(name):
    first = build(anfold, SCHEDULES[name])
    follow(first, METRICS[:4])
    second = build(anfold, lambda s, o: o.load_state_dict(first.optimizer.state_dict()) or SCHEDULES[name](s, o))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert follow(second, METRICS[4:]) == follow(first, METRICS[4:])


def test_loading_keeps_a_rate_that_the_user_has_changed():
    first, second = (build(anfold, SCHEDULES["step"]) for _ in range(2))
    second.optimizer.param_groups[0]["lr"] = 7.0
    second.load_state_dict(first.state_dict())
    assert second.optimizer.param_groups[0]["lr"] == 7


@pytest.mark.parametrize("steps_saved", [5, 6])
@pytest.mark.parametrize(
    "make",
    [
        lambda s, o, last: s.StepLR(o, 3, 0.5, last),
        lambda s, o, last: s.MultiStepLR(o, [2, 6, 6], 0.5, last),
        lambda s, o, last: s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=3), s.StepLR(o, 3)], [3], last),
        lambda s, o, last: s.CyclicLR(o, 0.1, 1.0, 4, last_epoch=last),
    ],
)
def test_resuming_by_last_epoch_at_a_milestone(make, steps_saved):
    """The optimiser is saved in epoch 5, after the scheduler's step or before it."""
    straight, stopped = (build(anfold, lambda s, o: make(s, o, -1)) for _ in range(2))
    follow(stopped, METRICS[:steps_saved])
    resumed = make(anfold.optim.lr_scheduler, stopped.optimizer, 5)
    np.testing.assert_allclose(follow(resumed, METRICS[6:]), follow(straight)[6:], rtol=1e-12)


def test_a_sequence_inside_a_sequence_starts_at_its_turn():
    def nested(s, o):
        inner = s.SequentialLR(o, [s.ConstantLR(o, 0.5, 9), s.ExponentialLR(o, 0.1)], [2])
        return s.SequentialLR(o, [s.ConstantLR(o, 0.2, 9), inner], [1])

    rates = [row[0][0] for row in follow(build(anfold, nested), METRICS[:4])]
    assert rates == pytest.approx([0.02, 0.05, 0.05, 0.1, 0.01])


@pytest.mark.parametrize("name", ["step", "restarts", "sequence", "chain", "plateau"])
def test_stepping_inside_jit(name):
    inside, outside = (build(anfold, SCHEDULES[name]) for _ in range(2))
    step = anfold.jit(lambda metric: follow(inside, [metric])[1])
    assert [step(metric) for metric in METRICS] == follow(outside)[1:]


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        (TypeError, lambda s, o: s.StepLR(None, 1)),
        (KeyError, lambda s, o: s.StepLR(o, 1, last_epoch=3)),
        (ValueError, lambda s, o: s.LambdaLR(o, [abs])),
        (ValueError, lambda s, o: s.LinearLR(o, 0)),
        (ValueError, lambda s, o: s.OneCycleLR(o, 1.0)),
        (ValueError, lambda s, o: s.CyclicLR(o, 0.1, 1.0, mode="square")),
        (ValueError, lambda s, o: s.CyclicLR(o, [0.1], 1.0)),
        (ValueError, lambda s, o: follow(s.OneCycleLR(o, 1.0, total_steps=5))),
        (ValueError, lambda s, o: s.SequentialLR(o, [s.ConstantLR(o)], [1])),
        (ValueError, lambda s, o: s.ReduceLROnPlateau(o, factor=1)),
    ],
)
@pytest.mark.parametrize("fw", [anfold, torch])
def test_bad_input(fw, kind, make):
    with pytest.raises(kind):
        build(fw, make)
