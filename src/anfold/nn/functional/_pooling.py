"""Pooling with a sliding window, and adaptive pooling to a given size."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.convolution import MaxPool, Sliding
from anfold._core.ops.composites.resampling import AdaptiveAverage, AveragePool
from anfold._core.ops.primitives.reductions import Mean
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import Sizes, batched, batched_like, check_floats, per_axis, whole
from anfold.nn.functional._convolution import check_fit

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

OutputSize: TypeAlias = int | Sequence[int | None]  # None keeps the input's extent


def _sliding(
    op: str, space: Ints, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Ints, Sliding]:
    rank = len(space)
    window, dilation = per_axis(op, "kernel_size", kernel_size, rank, 1), per_axis(op, "dilation", dilation, rank, 1)
    stride = window if stride in (None, (), []) else per_axis(op, "stride", stride or 0, rank, 1)
    pairs = []
    for extent, length, step, amount, gap in zip(
        space, window, stride, per_axis(op, "padding", padding, rank, 0), dilation
    ):
        if amount > length // 2:
            raise error(RuntimeError, op, f"padding {padding} must be at most half of kernel_size {kernel_size}")
        # A last, partial window counts only if it starts before the padding after the input.
        room = extent + 2 * amount - (length - 1) * gap - 1
        overhang = -room % step if ceil_mode and room + -room % step < extent + amount else 0
        pairs.append((amount, amount + overhang))
    sliding = Sliding(stride, tuple(pairs), dilation)
    check_fit(op, sliding, space, window)
    return window, sliding


def _along(axis: int, space: Sequence[int], like: Tensor) -> Tensor:
    """0, 1, 2... along one axis of `space`, shaped to broadcast against it."""
    return api.arange(space[axis], device=like.device).reshape(space[axis], *[1] * (len(space) - 1 - axis))


@replayable
def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    op = f"max_pool{rank}d"
    x = batched(op, input, rank)
    if not x._shape[1]:
        raise error(RuntimeError, op, f"expected at least one channel, got {list(input.shape)}")
    space = x._shape[2:]
    window, sliding = _sliding(op, space, kernel_size, stride, padding, dilation, ceil_mode)
    values, places = (batched_like(result, input) for result in apply_all(MaxPool(window, sliding), x))
    if not return_indices:
        return values
    index = api.zeros_like(places, dtype=dtypes.int64)
    for axis, (step, (before, _), gap) in enumerate(zip(*sliding)):
        tap = places // math.prod(window[axis + 1 :]) % window[axis]
        index = index * space[axis] + (_along(axis, values._shape[-rank:], x) * step - before + tap * gap)
    return values, index


@replayable
def average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    op = f"avg_pool{rank}d"
    x = batched(op, input, rank)
    check_floats(op, x)
    if divisor == 0:
        raise error(RuntimeError, op, "divisor_override must not be zero")
    window, sliding = _sliding(op, x._shape[2:], kernel_size, stride, padding, 1, ceil_mode)
    counted = tuple(before if count_include_pad else 0 for before, _ in sliding.padding)
    return batched_like(
        apply(AveragePool(window, sliding, counted, whole(op, "divisor_override", divisor or 0)), x), input
    )


def _adaptive_size(op: str, input: Tensor, output_size: OutputSize, rank: int) -> tuple[Ints, Ints]:
    """The spatial extents of the input and of the result."""
    check_floats(op, input)
    space = batched(op, input, rank)._shape[2:]
    if isinstance(output_size, tuple | list):
        if len(output_size) != rank:
            raise error(RuntimeError, op, f"output_size must be one int or {rank}, got {output_size}")
        output_size = [extent if size is None else size for extent, size in zip(space, output_size)]
    return space, per_axis(op, "output_size", output_size, rank, 0)  # type: ignore[arg-type]


def _longest_windows(space: Ints, sizes: Ints) -> list[int]:
    return [-(-extent // max(size, 1)) + (extent % max(size, 1) > 0) for extent, size in zip(space, sizes)]


def _adaptive_windows(input: Tensor, space: Ints, sizes: Ints) -> Tensor:
    """Flat places in `space` as [sizes..., window]. Short windows repeat their last element."""
    grid, rank = [*sizes, *_longest_windows(space, sizes)], len(space)
    places = api.zeros(grid, dtype=dtypes.int64, device=input.device)
    for axis, (extent, size) in enumerate(zip(space, sizes)):
        cell = _along(axis, grid, input)
        place = cell * extent // max(size, 1) + _along(rank + axis, grid, input)
        places = places * extent + place.minimum(((cell + 1) * extent - 1) // max(size, 1))
    return places.flatten(rank)


def _divides(sizes: Ints, space: Ints) -> bool:
    return all(size and extent % size == 0 for extent, size in zip(space, sizes))


@replayable
def adaptive_average_pool(rank: int, input: Tensor, output_size: OutputSize) -> Tensor:
    space, sizes = _adaptive_size(f"adaptive_avg_pool{rank}d", input, output_size, rank)
    if sizes == (1,) * rank:
        return apply(Mean(tuple(range(input.ndim - rank, input.ndim)), True), input)
    if _divides(sizes, space):
        return average_pool(
            rank, input, [extent // size for extent, size in zip(space, sizes)], None, 0, False, True, None
        )
    pairs = zip(sizes, _longest_windows(space, sizes))
    return apply(AdaptiveAverage(), input, sizes=tuple([number for pair in pairs for number in pair]))


def _adaptive_max_pool(rank: int, input: Tensor, output_size: OutputSize, return_indices: bool) -> Any:
    space, sizes = _adaptive_size(f"adaptive_max_pool{rank}d", input, output_size, rank)
    if _divides(sizes, space):
        window = [extent // size for extent, size in zip(space, sizes)]
        return _max_pool(rank, input, window, None, 0, 1, False, return_indices)
    places = _adaptive_windows(input, space, sizes)
    values, taps = input.flatten(-rank)[..., places].max(-1)
    if not return_indices:
        return values
    return values, places.expand(*taps.shape, -1).gather(-1, taps.unsqueeze(-1)).squeeze(-1)


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of [batch, channels, length]. `max_pool2d` explains the arguments."""
    return _max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of `kernel_size` in [batch, channels, height, width], with or without the batch.

    Windows lie `stride` apart, by default their own size, and their taps `dilation` apart. `padding` extends both sides
    with elements that never win. `ceil_mode` keeps a last window that only partly fits. `return_indices` also gives
    each maximum's index in its flattened channel.
    """
    return _max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


@autocasting
def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of [batch, channels, depth, height, width]. `max_pool2d` explains the arguments."""
    return _max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of [batch, channels, length]. `avg_pool2d` explains the arguments."""
    return average_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `kernel_size` in [batch, channels, height, width], with or without the batch.

    Windows lie `stride` apart, by default their own size. `padding` adds zeros on both sides, which count towards the
    mean if `count_include_pad`. `ceil_mode` keeps a last window that only partly fits. `divisor_override` divides each
    sum in the place of the count.
    """
    return average_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


@autocasting
def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of [batch, channels, depth, height, width]. `avg_pool2d` explains the arguments."""
    return average_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Resize the last axis from n to m = `output_size`, by the means of windows.

    Window i runs from `floor(i * n / m)` up to, but without, `ceil((i + 1) * n / m)`.
    """
    return adaptive_average_pool(1, input, output_size)


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows that `adaptive_avg_pool1d` averages. `return_indices` also gives their indices."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Resize the last two axes to `output_size`, each as `adaptive_avg_pool1d` does. None keeps a size."""
    return adaptive_average_pool(2, input, output_size)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows that `adaptive_avg_pool2d` averages. `return_indices` adds their flat indices."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


@autocasting
def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """Resize the last three axes to `output_size`, each as `adaptive_avg_pool1d` does. None keeps a size."""
    return adaptive_average_pool(3, input, output_size)


@autocasting
def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The maxima of the windows that `adaptive_avg_pool3d` averages. `return_indices` adds their flat indices."""
    return _adaptive_max_pool(3, input, output_size, return_indices)
