"""`grid_sample` and `affine_grid` against PyTorch."""

import numpy as np
import pytest
import torch
from nn.oracle import Maker, assert_alike, outcome

import anfold

IMAGE, VOLUME = "X(2, 3, 4, 5), X(2, 3, 2, 2) * 1.5", "X(2, 2, 3, 1, 4), X(2, 2, 1, 3, 3) * 1.5"
WHOLE_POINTS = "X(1, 1, 3, 5), V([[[[-1, -1], [0, 0], [0.5, 1], [0.25, 3], [-2, 0.5]]]])"


def run(fw, code, wrap=lambda function: function):
    maker = Maker(fw, "float64")
    name, _, arguments = code.partition("(")
    args, kwargs = maker(f"arguments({arguments}")
    return outcome(fw, wrap(getattr(fw.nn.functional, name))(*args, **kwargs), maker.leaves)


@pytest.mark.parametrize(
    "code",
    [
        f"grid_sample({IMAGE}, 'bilinear', 'zeros', False)",
        f"grid_sample({IMAGE}, 'nearest', 'reflection', True)",
        f"grid_sample({IMAGE}, 'bicubic', 'reflection', False)",
        f"grid_sample({VOLUME}, 'bilinear', 'reflection', True)",
        *[f"grid_sample({WHOLE_POINTS}, 'bilinear', {padding!r}, True)" for padding in ("zeros", "border")],
        "affine_grid(X(2, 2, 3), (2, 1, 3, 4), False)",
        "affine_grid(X(2, 3, 4), (2, 1, 3, 1, 2), True)",
    ],
)
@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
def test_values_and_gradients(code):
    assert_alike(run(anfold, code), run(torch, code), 1e-10)


def test_a_compiled_spatial_transformer():
    def warp(fw, image, theta):
        functions = fw.nn.functional
        return functions.grid_sample(image, functions.affine_grid(theta, image.shape, False), align_corners=False)

    found = []
    for fw, wrap in ((anfold, anfold.jit), (torch, lambda function: function)):
        maker = Maker(fw)
        warped = wrap(lambda *operands, fw=fw: warp(fw, *operands))(*maker("X(2, 3, 6, 5), X(2, 2, 3)"))
        found.append(outcome(fw, warped, maker.leaves))
    assert_alike(*found)


def test_second_derivatives():
    operands = Maker(anfold, "float64")("X(1, 2, 3, 3), P(1, 1, 2, 2)")
    assert anfold.autograd.gradgradcheck(anfold.nn.functional.grid_sample, operands)


@pytest.mark.parametrize("padding", ["zeros", "border"])
def test_points_that_are_not_finite_read_nothing_outside(padding):
    grid = anfold.tensor([[[[np.nan, 0], [np.inf, 0], [-1e30, 1e30], [0, 0]]]])
    found = anfold.nn.functional.grid_sample(anfold.full((1, 1, 2, 2), 2.0), grid, padding_mode=padding)
    np.testing.assert_equal(found.flatten().numpy(), [np.nan, np.nan, 0, 2] if padding == "zeros" else [2] * 4)


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (f"grid_sample({IMAGE}, 'linear', 'zeros', True)", ValueError),
        (f"grid_sample({IMAGE}, 'nearest', 'wrap', True)", ValueError),
        ("grid_sample(X(1, 1, 2, 2), X(1, 1, 1, 2).float(), align_corners=True)", RuntimeError),
        (f"grid_sample({VOLUME}, 'bicubic', 'zeros', True)", RuntimeError),
        ("grid_sample(X(2, 3, 4, 5), X(1, 3, 2, 2), align_corners=True)", RuntimeError),
        ("grid_sample(X(2, 3, 0, 5), X(2, 3, 2, 2), align_corners=True)", RuntimeError),
        ("affine_grid(X(2, 3, 3), (2, 1, 3, 4), True)", ValueError),
        ("affine_grid(X(2, 2, 3), (2, 1, 0, 4), True)", ValueError),
        ("affine_grid(X(2, 2, 3), (2, 1, 3), True)", NotImplementedError),
    ],
)
def test_bad_arguments(code, kind):
    for fw in (torch, anfold):
        with pytest.raises(kind):
            run(fw, code)
