"""Runs one piece of code on Anfold and on PyTorch."""

import numpy as np
import pytest
import torch

import anfold


def assert_alike(got, expected):
    if isinstance(expected, torch.Tensor):
        assert (tuple(got.shape), str(got.dtype).split(".")[1]) == (expected.shape, str(expected.dtype).split(".")[1])
        np.testing.assert_allclose(got.detach().numpy(), expected.detach().numpy(), rtol=1e-8, atol=1e-10)
    elif isinstance(expected, dict):
        assert list(got) == list(expected)
        assert_alike(list(got.values()), list(expected.values()))
    elif isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair)
    else:
        assert got == expected


@pytest.fixture
def compare(jit):
    """`compare(code, *shapes)` calls `code(library, *tensors)`. Compiled, the second call must build no graph."""

    def run(code, *shapes):
        ours = jit(code)
        for seed in range(2):
            rng = np.random.default_rng(seed)
            arrays = [np.asarray(rng.normal(size=shape)) for shape in shapes]
            traces = anfold.stats()["traces"]
            assert_alike(ours(anfold, *map(anfold.tensor, arrays)), code(torch, *map(torch.tensor, arrays)))
        assert anfold.stats()["traces"] == traces

    return run
