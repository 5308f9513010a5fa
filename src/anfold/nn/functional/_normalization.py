"""Batch, instance, group, layer and RMS normalisation."""

import math

from anfold._core.differentiation.mode import without_grad
from anfold._core.functions.pointwise import widen
from anfold._core.ir import dtypes
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.normalization import (
    BatchNorm,
    GroupNorm,
    InstanceNorm,
    LayerNorm,
    RmsNorm,
    Standardize,
)
from anfold._core.ops.composites.running_statistics import MoveStatistics
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.devices import channels_last_like
from anfold._core.tensor.dispatch import apply, apply_all, apply_in_place
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import constant
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import Sizes, check_floats, check_tensors, number, whole
from anfold.nn.functional._resampling import pad

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm"]

MOVE_STATISTICS = MoveStatistics()


def _check_operands(op: str, input: Tensor, shape: Ints, **operands: Tensor | None) -> None:
    """Check that each operand that is not None has `shape`, and the input's dtype or, for half precision, float32."""
    dtype = input._dtype
    for name, operand in operands.items():
        if operand is not None:
            check_tensors(op, operand)
            if operand._type.shape != shape or operand._type.dtype not in (dtype, dtypes.widened(dtype)):
                expected = f"{name} to be {dtype.name}{list(shape)} for an input of {input._type}"
                raise error(RuntimeError, op, f"expected {expected}, got {operand._type}")


def check_channels(op: str, input: Tensor, **operands: Tensor | None) -> Ints:
    """Check an input of [batch, channels, ...] and its per-channel operands. Gives their shape for broadcasting."""
    check_floats(op, input)
    shape = input._shape
    if len(shape) < 2:
        raise error(RuntimeError, op, f"expected an input of [batch, channels, ...], got {list(shape)}")
    _check_operands(op, input, shape[1:2], **operands)
    return (shape[1], *[1] * (len(shape) - 2))


def affine_operands(input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, shape: Ints) -> list[Tensor]:
    """Weight, bias and eps as the normalising ops take them."""
    given = [
        constant(neutral, input._dtype) if x is None else reshaped(x, shape) for x, neutral in ((weight, 1), (bias, 0))
    ]
    return [*given, number(eps, input)]


def check_running(op: str, running_mean: Tensor | None, running_var: Tensor | None, training: bool, eps: float) -> None:
    if eps < 0 or (training and eps == 0 and op == "batch_norm"):
        raise error(ValueError, op, f"eps must be positive, or zero in evaluation mode, got {eps}")
    if not training and (running_mean is None or running_var is None):
        raise error(RuntimeError, op, "running_mean and running_var must be given in evaluation mode")
    if (running_mean is None) != (running_var is None):
        raise error(ValueError, op, "running_mean and running_var must both be given, or neither")


def move_statistics(
    op: str,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    count: int | Tensor,
    momentum: float | Tensor,
) -> None:
    """Move the running statistics, if there are any, towards a mean and a biased variance of `count` values."""
    if running_mean is not None and running_var is not None:
        moments = (mean, variance, number(count, mean), number(momentum, mean))
        without_grad(apply_in_place, MOVE_STATISTICS, op, 2, running_mean, running_var, *moments)


def _standardize(
    input: Tensor, affine: list[Tensor], mean: Tensor | None, variance: Tensor | None, shape: Ints
) -> Tensor:
    assert mean is not None and variance is not None
    return apply(Standardize(), input, *affine, reshaped(mean, shape), reshaped(variance, shape))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of [batch, channels, ...].

    If `training`, the mean and biased variance are the batch's, and `running_mean` and `running_var`, if given, move in
    place by the fraction `momentum` towards its mean and unbiased variance. Otherwise those two are used. All four
    per-channel operands are [channels].
    """
    result, *moments = _batch_normalized(input, running_mean, running_var, weight, bias, training, eps)
    if moments:
        count = math.prod(input._shape) // input._shape[1]
        move_statistics("batch_norm", running_mean, running_var, moments[0], moments[1], count, momentum)
    return result


@replayable
def _batch_normalized(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
) -> tuple[Tensor, ...]:
    """The result, and the batch's mean and variance if it has used those."""
    op = "batch_norm"
    check_tensors(op, input)
    if input._shape == (0,):  # how PyTorch spells an empty batch of unknown width
        return (input.clone(),)
    shape = check_channels(op, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_running(op, running_mean, running_var, training, eps)
    affine = affine_operands(input, weight, bias, eps, shape)
    if not training:
        return (channels_last_like(_standardize(input, affine, running_mean, running_var, shape), input),)
    count = input._shape[0] * math.prod(input._shape[2:])
    if count == 1:
        raise error(ValueError, op, f"expected more than 1 value per channel when training, got {list(input.shape)}")
    if count == 0:
        return (_scale_nothing(input, affine),)
    result, mean, variance = apply_all(BatchNorm((0, *range(2, len(shape) + 1))), input, *affine)
    return channels_last_like(result, input), mean, variance


def _scale_nothing(input: Tensor, affine: list[Tensor]) -> Tensor:
    """An empty input has no moments; weight and bias get gradients of zero."""
    return (input * affine[0] + affine[1]).to(input.dtype)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of each sample of [batch, channels, ...].

    If `use_input_stats`, the mean and variance are over the spatial axes, and `running_mean` and `running_var`, if
    given, move in place by the fraction `momentum` towards their averages over the batch. Otherwise those two are used.
    All four per-channel operands are [channels].
    """
    op = "instance_norm"
    shape = check_channels(op, input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    check_running(op, running_mean, running_var, use_input_stats, eps)
    affine = affine_operands(input, weight, bias, eps, shape)
    if not use_input_stats:
        return _standardize(input, affine, running_mean, running_var, shape)
    count = math.prod(input._shape[2:])
    if count == 1:
        raise error(ValueError, op, f"expected more than 1 spatial element when training, got {list(input.shape)}")
    if not input.numel():
        return _scale_nothing(input, affine)
    result, mean, variance = apply_all(InstanceNorm(tuple(range(2, input.ndim))), input, *affine)
    if running_mean is not None:
        move_statistics(
            op, running_mean, running_var, mean.detach().mean(0), variance.detach().mean(0), count, momentum
        )
    return result


@replayable
@autocasting
def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for an input of [batch, channels, ...].

    The channels form `num_groups` consecutive groups, and each group of each sample has its own mean and variance.
    `weight` and `bias` are [channels].
    """
    channels, *ones = check_channels("group_norm", input, weight=weight, bias=bias)
    if whole("group_norm", "num_groups", num_groups) < 1 or channels % num_groups:
        raise error(
            RuntimeError, "group_norm", f"cannot split the channels of {list(input.shape)} into {num_groups} groups"
        )
    if not input.numel():
        return _scale_nothing(input, affine_operands(input, weight, bias, eps, (channels, *ones)))
    groups = (num_groups, channels // num_groups)
    x = reshaped(input, (input._shape[0], *groups, *input._shape[2:]))
    op = GroupNorm(tuple(range(2, x.ndim)))
    return reshaped(apply_all(op, x, *affine_operands(input, weight, bias, eps, (*groups, *ones)))[0], input._shape)


def _check_trailing(op: str, input: Tensor, normalized_shape: Sizes, **operands: Tensor | None) -> Ints:
    check_floats(op, input)
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input._shape[-len(shape) :] != shape:
        raise error(
            RuntimeError, op, f"expected an input that ends in normalized_shape {list(shape)}, got {list(input.shape)}"
        )
    _check_operands(op, input, shape, **operands)
    return shape


@replayable
@autocasting
def layer_norm(
    input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with the mean and biased variance of the last axes.

    `normalized_shape` gives the sizes of those axes, and is the shape of `weight` and `bias`.
    """
    shape, rank = _check_trailing("layer_norm", input, normalized_shape, weight=weight, bias=bias), len(input._shape)
    op = LayerNorm(tuple(range(rank - len(shape), rank)))
    return apply_all(op, input, *affine_operands(input, weight, bias, eps, shape))[0]


@replayable
@autocasting
def rms_norm(input: Tensor, normalized_shape: Sizes, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over the last axes, of sizes `normalized_shape`.

    `eps` defaults to the precision of float32, or of float64 for such input.
    """
    shape = _check_trailing("rms_norm", input, normalized_shape, weight=weight)
    if eps is None:
        eps = 2.0**-52 if input.dtype is dtypes.float64 else 2.0**-23
    return apply(RmsNorm(len(shape)), input, number(1, input) if weight is None else weight, number(eps, input))


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x / (k + alpha * m) ** beta`, where m is the mean square over `size` neighbouring channels (axis 1)."""
    check_floats("local_response_norm", input)
    if input.ndim < 3 or size < 1:
        given = f"{list(input.shape)} and {size}"
        raise error(
            ValueError, "local_response_norm", f"expected at least 3 dimensions and a positive size, got {given}"
        )
    x = widen(input)
    squares = pad(x.square(), (0, 0) * (input.ndim - 2) + (size // 2, (size - 1) // 2))
    return (x / (squares.unfold(1, size, 1).mean(-1) * alpha + k) ** beta).to(input._dtype)
