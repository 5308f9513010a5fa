import math

import pytest
import torch

import anfold

FACTORS = [math.inf, 1.0, 2.0, 1.0, math.nan, 0.5, 1.0]


def train(fw, kind, options, jit):
    weight = fw.nn.Parameter(fw.tensor([1.0, -2.0, 3.0]))
    optimizer = getattr(fw.optim, kind)([weight], lr=0.1, **options)
    scaler = fw.amp.GradScaler("cpu", init_scale=64, growth_interval=2)

    @jit
    def step(factor):
        optimizer.zero_grad()
        scaler.scale((weight * weight).sum() * factor).backward()
        if kind == "SGD":
            scaler.unscale_(optimizer)
            fw.nn.utils.clip_grad_norm_([weight], 4.0)
        scaler.step(optimizer)
        scaler.update()

    history = []
    for factor in FACTORS:
        step(fw.tensor(factor))
        history += [*weight.tolist(), scaler.get_scale()]
    return history, scaler.state_dict()


@pytest.mark.parametrize(("kind", "options"), [("AdamW", {}), ("SGD", dict(momentum=0.9, dampening=0.5))])
def test_steps_are_skipped_and_the_scale_moves_as_in_pytorch(kind, options, jit):
    traces = anfold.stats()["traces"]
    (found, state), (wanted, their_state) = train(anfold, kind, options, jit), train(torch, kind, options, lambda f: f)
    assert found == pytest.approx(wanted, rel=1e-5) and state == their_state
    assert anfold.stats()["traces"] - traces <= 1
    fresh = anfold.amp.GradScaler("cpu")
    fresh.load_state_dict(their_state)
    assert fresh.state_dict() == their_state


def test_misuse_is_refused():
    weight = anfold.nn.Parameter(anfold.ones(2))
    optimizer, scaler = anfold.optim.SGD([weight], lr=1), anfold.amp.GradScaler("cpu")
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match=r"unscale_\(\) has already"):
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    with pytest.raises(RuntimeError, match=r"step\(\) has already"):
        scaler.step(optimizer)
    scaler.update()
    anfold.jit(lambda: scaler.unscale_(optimizer))()
    scaler.step(optimizer)
    assert weight.tolist() == [-(2**-16)] * 2  # the gradient was unscaled once more


def test_a_disabled_scaler_only_steps():
    weight, scaler = anfold.nn.Parameter(anfold.ones(2)), anfold.amp.GradScaler(enabled=False)
    scaler.scale(weight.sum()).backward()
    scaler.step(anfold.optim.SGD([weight], lr=1))
    scaler.update()
    assert (weight.tolist(), scaler.get_scale(), scaler.state_dict()) == ([0, 0], 1, {})
