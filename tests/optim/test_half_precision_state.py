"""What an optimiser keeps for a half-precision parameter is float32."""

import copy

import numpy as np
import pytest

import anfold

OPTIMIZERS = [
    ("SGD", {"momentum": 0.999}),
    ("Adam", {"amsgrad": True}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {}),
]
GRADIENT = 2.0**-13  # its square is zero in float16


def with_gradient(name, settings, dtype):
    weight = anfold.ones(1, dtype=dtype, requires_grad=True)
    weight.grad = anfold.full_like(weight, GRADIENT)
    return weight, getattr(anfold.optim, name)([weight], 0.01, **settings)


def test_adam_moves_a_float16_parameter_by_its_rate(jit):
    weight, optimizer = with_gradient("Adam", {}, anfold.float16)
    step = jit(lambda: optimizer.step())
    for _ in range(30):
        step()
    assert weight.item() == pytest.approx(0.7, abs=0.02)


@pytest.mark.parametrize("dtype", [anfold.float16, anfold.bfloat16])
@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_state_is_that_of_a_float32_parameter(name, settings, dtype):
    def state_of(dtype):
        weight, optimizer = with_gradient(name, settings, dtype)
        for _ in range(5):
            optimizer.step()
        return {name: (slot.dtype, slot.tolist()) for name, slot in optimizer.state[weight].items()}

    assert state_of(dtype) == state_of(anfold.float32)


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS)
def test_state_saved_in_half_precision_resumes_in_float32(name, settings):
    _, first = with_gradient(name, settings, anfold.bfloat16)
    first.step()
    saved = copy.deepcopy(first.state_dict())
    slots = saved["state"][0]
    slots.update({key: slot.bfloat16() for key, slot in slots.items() if key != "step"})
    weight, second = with_gradient(name, settings, anfold.bfloat16)
    second.load_state_dict(saved)
    first.step(), second.step()
    for key, slot in first.state_dict()["state"][0].items():
        assert second.state[weight][key].dtype is anfold.float32
        np.testing.assert_allclose(second.state[weight][key].tolist(), slot.tolist(), rtol=2e-2)


def test_lbfgs_with_products_beyond_float16():
    weight = anfold.zeros(64, dtype=anfold.float16, requires_grad=True)
    optimizer = anfold.optim.LBFGS([weight], max_iter=4, max_eval=20, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = ((weight.float() - 3).square() * anfold.linspace(50, 100, 64)).sum()
        loss.backward()
        return loss.detach()

    optimizer.step(closure)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["old_stps"] = [step.half() for step in saved["state"][0]["old_stps"]]
    optimizer.load_state_dict(saved)
    assert {step.dtype for step in optimizer.state[weight]["old_stps"]} == {anfold.float32}
    optimizer.step(closure)
    np.testing.assert_allclose(weight.tolist(), 3, atol=0.05)
