"""Sampling an image at the points of a grid, and the grid of an affine map."""

import math
from collections.abc import Sequence

from anfold._core.functions import api
from anfold._core.ir.dtypes import widened
from anfold._core.ops.composites.grid_sample import GridSample
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import fresh
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold.nn.functional._checks import check_choice, check_floats, check_tensors, whole

__all__ = ["affine_grid", "grid_sample"]

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}


@autocasting
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """`input` of [batch, channels, height, width] at the points (x, y) of a `grid` of [batch, rows, columns, 2].

    The result is [batch, channels, rows, columns]. A volume has a depth before the height, and points (x, y, z).
    -1 and 1 are the outer edges of the first and the last element, or with `align_corners` their centres.

    `mode` is "bilinear", "nearest" or, for images, "bicubic". What lies outside is chosen by `padding_mode`: "zeros",
    "border" or "reflection".
    """
    op = "grid_sample"
    check_choice(op, "mode", mode, list(TAPS))
    check_choice(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check_tensors(op, grid)
    check_floats(op, input, grid)
    rank = input.ndim - 2
    if rank not in (2, 3) or grid.ndim != input.ndim or (grid.shape[0], grid.shape[-1]) != (input.shape[0], rank):
        expected = "[N, C, H, W] with a grid of [N, H, W, 2], or [N, C, D, H, W] with one of [N, D, H, W, 3]"
        raise error(RuntimeError, op, f"expected an input of {expected}, got {list(input.shape)}, {list(grid.shape)}")
    if 0 in input.shape[2:]:
        raise error(RuntimeError, op, f"expected an input with no empty spatial axis, got {list(input.shape)}")
    if mode == "bicubic" and rank == 3:
        raise error(RuntimeError, op, "the mode 'bicubic' is for images only, and the input is a volume")
    return apply(GridSample(TAPS[mode], padding_mode, bool(align_corners)), input, grid)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` gives a result of `size`, each point p of which reads `theta` @ (p, 1).

    `theta` is [batch, 2, 3] for a `size` of [batch, channels, height, width], and [batch, 3, 4] for that of a volume.
    Give `grid_sample` the same `align_corners`.
    """
    op = "affine_grid"
    check_tensors(op, theta)
    shape = [whole(op, "size", extent) for extent in size]
    rank = len(shape) - 2
    if rank not in (2, 3):
        raise error(NotImplementedError, op, f"expected the size of a batch of images or volumes, got {shape}")
    if not theta.is_floating_point() or theta.shape[1:] != (rank, rank + 1) or min(shape) <= 0:
        expected = f"a floating-point theta of [N, {rank}, {rank + 1}] and positive sizes"
        raise error(ValueError, op, f"expected {expected}, got {theta._type} and {shape}")
    if theta.shape[0] != shape[0]:
        raise error(RuntimeError, op, f"a theta of {list(theta.shape)} does not fit the batch of {shape}")
    wide = widened(theta.dtype)
    *slopes, grid = theta.to(wide).reshape(shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    for axes_after, (slope, extent) in enumerate(zip(slopes, reversed(shape[2:])), 1):
        half_width = (extent - 1 if align_corners else extent) / 2 or math.inf
        points = (api.arange(extent, dtype=wide, device=theta.device) - (extent - 1) / 2) / half_width
        grid = grid + slope * points.reshape(extent, *[1] * axes_after)
    return fresh(grid.to(theta.dtype))
