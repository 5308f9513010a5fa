"""Padding, resizing, and moving elements between space and channels."""

import math
from collections.abc import Sequence

from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.convolution import Sliding
from anfold._core.ops.composites.resampling import Antialias, Extend, Interpolate, Pad
from anfold._core.ops.primitives.indexing import Update
from anfold._core.ops.primitives.movement import Windows
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant, element
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import (
    Sizes,
    batched,
    check_choice,
    check_floats,
    check_tensors,
    composed,
    number,
    per_axis,
)
from anfold.nn.functional._convolution import check_fit
from anfold.nn.functional._pooling import adaptive_average_pool

__all__ = ["fold", "interpolate", "pad", "pixel_shuffle", "pixel_unshuffle", "unfold"]

# For each mode that blends neighbours: its number of spatial axes, and of neighbours along each.
BLENDS = {"linear": (1, 2), "bilinear": (2, 2), "trilinear": (3, 2), "bicubic": (2, 4)}


@replayable
@composed
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Extend the last axes of `input`. `pad` has an amount before and one after each axis, starting from the last.

    Negative amounts cut. `mode` says what fills the new places, here for abc: "constant" (`value`, or 0), "reflect"
    (cb|abc|ba), "replicate" (aa|abc|cc) or "circular" (bc|abc|ab).
    """
    check_tensors("pad", input)
    check_choice("pad", "mode", mode, ("constant", "reflect", "replicate", "circular"), NotImplementedError)
    if len(pad) % 2 or len(pad) > 2 * input.ndim:
        raise error(RuntimeError, "pad", f"expected pairs of amounts for axes of {list(input.shape)}, got {list(pad)}")
    amounts = per_axis("pad", "pad", pad, len(pad))
    axes = tuple(range(input.ndim - 1, input.ndim - 1 - len(pad) // 2, -1))
    for axis, before, after in zip(axes, amounts[::2], amounts[1::2]):
        if not _can_pad(mode, input._shape[axis], before, after):
            raise error(
                RuntimeError,
                "pad",
                f"cannot pad axis {axis} of {list(input.shape)} by ({before}, {after}) in {mode} mode",
            )
    if mode == "constant":
        return apply(Pad(axes), input, element(0 if value is None else value, input.dtype), sizes=amounts)
    if value:
        raise error(RuntimeError, "pad", f"{mode} mode takes no value, got {value}")
    if mode == "circular" and min(amounts, default=0) < 0:  # wraps around what is left after cutting
        input = apply(Pad(axes), input, constant(0, input.dtype), sizes=tuple(min(amount, 0) for amount in amounts))
        amounts = tuple(max(amount, 0) for amount in amounts)
    return apply(Extend(axes, mode), input, sizes=amounts)


def _can_pad(mode: str, extent: int, before: int, after: int) -> bool:
    left = extent + min(before, 0) + min(after, 0)
    if mode == "constant":
        return left >= 0
    if mode == "circular":
        return max(before, after, 0) <= left
    return extent > 0 and extent + before + after > 0 and (mode == "replicate" or max(before, after) < extent)


def _target_size(
    space: Ints, size: Sizes | None, scale_factor: float | Sequence[float] | None, recompute: bool | None
) -> tuple[Ints, list[float]]:
    """The new extents, and along each axis how far the input moves for one element of the result."""
    op, given = "interpolate", scale_factor if size is None else size
    if given is None or (size is not None and (scale_factor is not None or recompute)):
        raise error(ValueError, op, "give either size, or scale_factor with or without recompute_scale_factor")
    factors = list(given) if isinstance(given, Sequence) else [given] * len(space)
    if len(factors) != len(space):
        raise error(
            ValueError, op, f"expected a size or factor for each of the spatial axes {list(space)}, got {given}"
        )
    wanted = [math.floor(extent * factor) for extent, factor in zip(space, factors)] if size is None else size
    sizes = per_axis(op, "the output size", wanted, len(space), 1)
    if size is None and not recompute:
        return sizes, [1 / factor for factor in factors]
    return sizes, [extent / new for extent, new in zip(space, sizes)]


@autocasting
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the one to three spatial axes of [batch, channels, ...] to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact" (which measures from the centres of pixels), "area" (adaptive average pooling),
    "linear", "bilinear", "trilinear" or "bicubic". For the last four, `align_corners` makes the centres of the corner
    pixels coincide, rather than their outer edges. With `recompute_scale_factor`, positions follow from the rounded
    output size and not from the given factor. `antialias` widens the bilinear or bicubic filter when shrinking.
    """
    op = "interpolate"
    (check_floats if mode in BLENDS else check_tensors)(op, input)
    check_choice(op, "mode", mode, ("nearest", "nearest-exact", "area", *BLENDS), NotImplementedError)
    space = input._shape[2:]
    rank, taps = BLENDS.get(mode, (len(space), 1))
    if len(space) != rank or rank not in (1, 2, 3) or 0 in space:
        raise error(NotImplementedError, op, f"{mode} mode cannot resize an input of {list(input.shape)}")
    if align_corners is not None and taps == 1:
        raise error(ValueError, op, f"align_corners can only be set for modes {', '.join(BLENDS)}, got {mode}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise error(ValueError, op, f"antialias needs bilinear or bicubic mode, got {mode}")
    sizes, steps = _target_size(space, size, scale_factor, recompute_scale_factor)
    if mode == "area":
        return adaptive_average_pool(rank, input, sizes)
    if align_corners:
        steps = [(extent - 1) / (new - 1) if new > 1 else 0 for extent, new in zip(space, sizes)]
    if taps == 2:  # as in PyTorch, linear modes copy an axis that keeps its size, whatever the factor
        steps = [1 if new == extent else step for extent, new, step in zip(space, sizes, steps)]
    if mode == "nearest" and rank == 2:  # and so does this one, which also ignores it if the size doubles
        steps = [
            extent / new if new in (extent, 2 * extent) else step for extent, new, step in zip(space, sizes, steps)
        ]
    if antialias:
        for axis, (new, step) in enumerate(zip(sizes, steps), 2):
            reach = 2 * math.ceil(max(step, 1) * taps / 2) + 1
            input = apply(Antialias(axis, taps == 4), input, number(step, input), sizes=(new, reach))
        return input
    # Which neighbour is nearest is decided in float32 for every dtype, as in PyTorch.
    dtype = dtypes.float32 if taps == 1 else dtypes.widened(input.dtype)
    offset = 0 if align_corners or mode == "nearest" else 0.5
    return apply(
        Interpolate(taps), input, *[constant(value, dtype) for step in steps for value in (step, offset)], sizes=sizes
    )


def _patches(
    op: str, space: Ints, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[Ints, Ints, list[int], Ints]:
    """The window, its numbers of positions, the amounts for `pad`, and the sizes for `Windows`."""
    window, gaps, steps = (
        per_axis(op, name, value, 2, 1)
        for name, value in (("kernel_size", kernel_size), ("dilation", dilation), ("stride", stride))
    )
    rows, columns = per_axis(op, "padding", padding, 2, 0)
    positions = check_fit(op, Sliding(steps, ((rows, rows), (columns, columns)), gaps), space, window)
    sizes = tuple(size for axis in zip(window, steps, gaps) for size in axis)
    return window, positions, [columns, columns, rows, rows], sizes


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """The patches of [batch, channels, height, width], as [batch, channels * patch elements, positions].

    They are the windows of a `conv2d` with this `kernel_size`, `dilation`, `padding` and `stride`.
    """
    x = batched("unfold", input, 2)
    window, positions, amounts, sizes = _patches("unfold", x._shape[2:], kernel_size, dilation, padding, stride)
    patches = apply(Windows((2, 3)), pad(x, amounts), sizes=sizes).permute(0, 1, 4, 5, 2, 3)
    return reshaped(patches, (*input._shape[:-3], x._shape[1] * math.prod(window), math.prod(positions)))


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """Add up patches of [batch, channels * patch elements, positions] into [batch, channels, *output_size].

    It is the transpose of `unfold` with this `kernel_size`, `dilation`, `padding` and `stride`.
    """
    x, (height, width) = batched("fold", input, 1), per_axis("fold", "output_size", output_size, 2, 1)
    window, positions, amounts, sizes = _patches("fold", (height, width), kernel_size, dilation, padding, stride)
    channels, rest = divmod(x._shape[1], math.prod(window))
    if rest or x._shape[2] != math.prod(positions):
        expected = f"[batch, a multiple of {math.prod(window)}, {math.prod(positions)}]"
        raise error(RuntimeError, "fold", f"expected an input of {expected}, got {list(input.shape)}")
    patches = reshaped(x, (len(x), channels, *window, *positions)).permute(0, 1, 4, 5, 2, 3)
    canvas = x.new_zeros(len(x), channels, height + 2 * amounts[2], width + 2 * amounts[0])
    total = pad(apply(Update(Windows((2, 3)), "add"), canvas, patches, sizes=sizes), [-amount for amount in amounts])
    return total if input.ndim == 3 else reshaped(total, total._shape[1:])


@composed
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange [..., c * r * r, height, width] into [..., c, height * r, width * r], with r = `upscale_factor`."""
    factor = upscale_factor
    if input.ndim < 3 or factor < 1 or input.shape[-3] % factor**2:
        raise error(RuntimeError, "pixel_shuffle", f"cannot upscale {list(input.shape)} by a factor of {factor}")
    *batch, channels, height, width = input.shape
    channels //= factor**2
    blocks = reshaped(input, (math.prod(batch) * channels, factor, factor, height, width)).permute(0, 3, 1, 4, 2)
    return reshaped(blocks, (*batch, channels, height * factor, width * factor))


@composed
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Rearrange [..., c, height * r, width * r] into [..., c * r * r, height, width], with r = `downscale_factor`."""
    factor = downscale_factor
    if input.ndim < 3 or factor < 1 or input.shape[-2] % factor or input.shape[-1] % factor:
        raise error(RuntimeError, "pixel_unshuffle", f"cannot downscale {list(input.shape)} by a factor of {factor}")
    *batch, channels, height, width = input.shape
    blocks = reshaped(input, (math.prod(batch) * channels, height // factor, factor, width // factor, factor))
    return reshaped(blocks.permute(0, 2, 4, 1, 3), (*batch, channels * factor**2, height // factor, width // factor))
