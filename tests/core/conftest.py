import warnings

import numpy as np
import pytest

import anfold


def plain(value):
    """Tensors of either framework, however nested, as their dtype's name, shape and elements."""
    if hasattr(value, "requires_grad"):
        wide = value.detach().double() if value.is_floating_point() else value
        return str(value.dtype).partition(".")[2], tuple(value.shape), np.array(wide.tolist())
    return [plain(member) for member in value] if isinstance(value, tuple | list) else value


def assert_alike(got, want, rtol):
    if isinstance(want, list):
        assert len(got) == len(want)
        for pair in zip(got, want):
            assert_alike(*pair, rtol)
    elif isinstance(want, tuple):
        assert got[:2] == want[:2]
        if want[2].dtype.kind == "f":
            np.testing.assert_allclose(got[2], want[2], rtol=rtol, atol=0)
        else:
            np.testing.assert_array_equal(got[2], want[2])
    else:
        assert got == want


@pytest.fixture
def agree():
    """Checks that a program, a function of the framework, gives what it gives on PyTorch."""
    import torch  # not at the top, so that the tests without an oracle also run where PyTorch is not installed

    def check(program, wrap=lambda function: function, rtol=1e-5):
        with warnings.catch_warnings(action="ignore"):
            want = plain(program(torch))
        wrapped = wrap(lambda: program(anfold))
        for _ in range(2):  # the second call of a jitted program must start from the same values
            assert_alike(plain(wrapped()), want, rtol)

    return check
