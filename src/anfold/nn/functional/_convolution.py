"""Convolutions and their transposes."""

from anfold._core.ir.extents import known
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.convolution import Convolution, ConvolutionInput, Sliding
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import Sizes, batched, batched_like, check_choice, check_floats, per_axis, whole

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


def padding_pairs(
    op: str, padding: Sizes | str, window: Ints, stride: Ints, dilation: Ints
) -> tuple[tuple[int, int], ...]:
    """The padding before and after each spatial axis."""
    if not isinstance(padding, str):
        return tuple([(amount, amount) for amount in per_axis(op, "padding", padding, len(window), 0)])
    check_choice(op, "padding", padding, ("valid", "same"), RuntimeError)
    if padding == "same" and max(stride) > 1:
        raise error(RuntimeError, op, f"padding='same' is not supported for strided convolutions, got stride {stride}")
    totals = [(length - 1) * step if padding == "same" else 0 for length, step in zip(window, dilation)]
    return tuple([(total // 2, total - total // 2) for total in totals])


def check_fit(op: str, sliding: Sliding, space: Ints, window: Ints) -> Ints:
    """The number of positions along each axis, if the window has any."""
    positions = known(sliding.positions(space, window))
    if min(positions) < 1:
        padded = [extent + sum(amounts) for extent, amounts in zip(space, sliding.padding)]
        kernel = f"a kernel of {list(window)} with dilation {list(sliding.dilation)}"
        raise error(RuntimeError, op, f"{kernel} does not fit into the padded input of {padded}")
    return positions


def _check_weight(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool) -> None:
    check_floats(op, x, weight, bias)
    shape = weight._shape
    if len(shape) != len(x._shape) or groups < 1 or shape[0] % groups or 0 in shape:
        expected = f"a {len(x._shape)}D weight, not empty, whose first size is a multiple of groups={groups}"
        raise error(RuntimeError, op, f"expected {expected}, got {list(shape)}")
    inputs, outputs = (shape[0], shape[1] * groups) if transposed else (shape[1] * groups, shape[0])
    if x._shape[1] != inputs:
        needs = f"a weight of {list(shape)} with groups={groups} needs {inputs} input channels"
        raise error(RuntimeError, op, f"{needs}, got {x._shape[1]} in an input of {list(x._shape)}")
    if bias is not None and bias._shape != (outputs,):
        raise error(RuntimeError, op, f"expected a bias of [{outputs}], got {list(bias._shape)}")


@replayable
def _convolve(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Tensor:
    op = f"conv{rank}d"
    x, groups = batched(op, input, rank), whole(op, "groups", groups)
    _check_weight(op, x, weight, bias, groups, False)
    stride, dilation = per_axis(op, "stride", stride, rank, 1), per_axis(op, "dilation", dilation, rank, 1)
    sliding = Sliding(stride, padding_pairs(op, padding, weight._shape[2:], stride, dilation), dilation)
    check_fit(op, sliding, x._shape[2:], weight._shape[2:])
    operands = (x, weight) if bias is None else (x, weight, bias)
    return batched_like(apply(Convolution(sliding, groups), *operands), input)


@replayable
def _convolve_transposed(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Tensor:
    op = f"conv_transpose{rank}d"
    x, groups = batched(op, input, rank), whole(op, "groups", groups)
    _check_weight(op, x, weight, bias, groups, True)
    stride, dilation = per_axis(op, "stride", stride, rank, 1), per_axis(op, "dilation", dilation, rank, 1)
    padding, extra = per_axis(op, "padding", padding, rank, 0), per_axis(op, "output_padding", output_padding, rank, 0)
    if any(amount >= max(steps) for amount, *steps in zip(extra, stride, dilation)):
        raise error(
            RuntimeError, op, f"output_padding {extra} must be smaller than stride {stride} or dilation {dilation}"
        )
    sliding = Sliding(stride, tuple((amount, amount - more) for amount, more in zip(padding, extra)), dilation)
    space = transposed_space(sliding, x._shape[2:], weight._shape[2:])
    if min(space) < 1:
        raise error(RuntimeError, op, f"an input of {list(input.shape)} gives the impossible output size {list(space)}")
    result = apply(ConvolutionInput(sliding, groups), x, weight, sizes=space)
    return batched_like(result if bias is None else result + reshaped(bias, (*bias._shape, *[1] * rank)), input)


def transposed_space(sliding: Sliding, positions: Ints, window: Ints) -> Ints:
    """The least spatial sizes of an input over which `window` slides to this many `positions`."""
    return tuple(
        (count - 1) * stride + (length - 1) * dilation + 1 - sum(padding)
        for count, length, stride, padding, dilation in zip(positions, window, *sliding)
    )


@autocasting
def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, in, length] with a `weight` of [out, in / groups, taps]. `conv2d` explains the arguments."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@autocasting
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slide filters `weight` of [out, in / groups, rows, columns] over `input` of [batch, in, height, width].

    The filters are not flipped, and `bias` is [out]. The batch axis is optional, and each size is one int or one per
    spatial axis. The filters move by `stride`, their taps lie `dilation` apart, and the input gains `padding` zeros on
    both sides ("same" keeps its size, "valid" adds none). With `groups`, the channels form that many separate
    convolutions. An axis of n elements gives `(n + 2 * padding - dilation * (taps - 1) - 1) // stride + 1`.
    """
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@autocasting
def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve [batch, in, depth, height, width] with a `weight` of [out, in / groups, *kernel]. See `conv2d`."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


@autocasting
def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv1d`, with a `weight` of [in, out / groups, taps]. See `conv_transpose2d`."""
    return _convolve_transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@autocasting
def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv2d`, with a `weight` of [in, out / groups, rows, columns] and a `bias` of [out].

    `stride`, `padding`, `groups` and `dilation` describe the convolution that is transposed, and `output_padding`
    lengthens the result at its end. An axis of n elements gives `(n - 1) * stride - 2 * padding + dilation * (taps - 1)
    + output_padding + 1`.
    """
    return _convolve_transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@autocasting
def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    """The transpose of `conv3d`, with a `weight` of [in, out / groups, *kernel]. See `conv_transpose2d`."""
    return _convolve_transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)
