from math import inf, nan

import numpy as np
import pytest
import torch

import anfold

DATA = [
    3,
    2.5,
    [1.0, 20.0, 0.0],
    [-1.5, 0.0, nan, inf],
    [1e-6, 1.0],
    [1e9, 2e9],
    [True, False],
    [],
    np.zeros((0, 3), np.int64),
    np.arange(-3, 40, dtype=np.int16),
    np.linspace(1, 2, 24).reshape(2, 3, 4),
    np.arange(2000),
    np.arange(4000, dtype=np.float32).reshape(2, 40, 50),
    np.ones(2, np.float16),
]


@pytest.mark.parametrize("data", DATA, ids=range(len(DATA)))
def test_repr_is_pytorchs(data):
    assert repr(anfold.tensor(data)) == repr(torch.tensor(data)).replace("torch", "anfold")


def test_history_is_shown():
    x = anfold.ones(1, requires_grad=True)
    assert repr(x) == "tensor([1.], requires_grad=True)"
    assert repr(x * 2) == "tensor([2.], grad_fn=<backward of mul>)"


def test_options():
    anfold.set_printoptions(precision=1, threshold=3, edgeitems=1)
    try:
        assert repr(anfold.arange(5) / 2) == "tensor([0.,  ..., 2.])"
        assert repr(anfold.tensor([0.26])) == "tensor([0.3])"
    finally:
        anfold.set_printoptions(profile="default")


def test_format():
    loss = anfold.tensor(0.12345, requires_grad=True)
    assert f"{loss:.3f} {anfold.tensor(3)} {anfold.ones(1)}" == "0.123 3 tensor([1.])"


def test_a_pending_tensor_prints_its_values(capsys):
    anfold.jit(lambda x: print(x * 2))(anfold.ones(2))
    assert capsys.readouterr().out == "tensor([2., 2.])\n"
