"""What losses share, and those for regression and with margins.

`size_average` and `reduce` are PyTorch's old way to say `reduction`, and keep their places among the arguments.
"""

import math
from collections.abc import Callable

from anfold._core.functions import api
from anfold._core.functions.pointwise import widen
from anfold._core.ir.dtypes import widened
from anfold._core.ir.extents import broadcast_shapes
from anfold._core.ir.op import Op
from anfold._core.ops.composites import losses
from anfold._core.ops.primitives.logic import Require
from anfold._core.support.errors import error, warn
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.dispatch import apply
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import common_dtype, convert, result_dtype
from anfold.nn.functional._checks import check_choice, check_floats, check_tensors, composed, number
from anfold.nn.functional._dense import pairwise_distance

__all__ = [
    "cosine_embedding_loss", "gaussian_nll_loss", "hinge_embedding_loss", "huber_loss", "l1_loss",
    "margin_ranking_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss", "soft_margin_loss", "triplet_margin_loss",
]  # fmt: skip

REDUCTIONS = ("none", "mean", "sum")


def chosen_reduction(
    op: str, size_average: bool | None, reduce: bool | None, reduction: str, choices: tuple[str, ...] = REDUCTIONS
) -> str:
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce == 0 else "sum" if size_average == 0 else "mean"
        warn(op, f"size_average and reduce are deprecated. Use reduction={reduction!r}")
    check_choice(op, "reduction", reduction, choices)
    return reduction


def reduced(each: Tensor, reduction: str) -> Tensor:
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


# Regression


def compare(op: str, loss: Op, input: Tensor, target: Tensor, *numbers: float | Tensor) -> Tensor:
    check_tensors(op, input, target)
    if input._shape != target._shape:
        shapes = f"an input of {list(input.shape)} and a target of {list(target.shape)}"
        if broadcast_shapes(input._shape, target._shape) is None:
            raise error(RuntimeError, op, f"{shapes} do not broadcast")
        if op != "kl_div":
            warn(op, f"{shapes} differ in size. Broadcasting them is likely a mistake")
    dtype = input._dtype if input._dtype is target._dtype else common_dtype(op, (input, target))
    input, target = convert(input, dtype), convert(target, dtype)
    check_floats(op, input)
    return apply(loss, input, target, *[number(value, input) for value in numbers])


def _weighted(
    op: str, loss: Callable[[str], Op], reduction: str, weight: Tensor | None, input: Tensor, target: Tensor
) -> Tensor:
    """With a weight for each element, the mean is over the sum of the weights."""
    if weight is None:
        return compare(op, loss(reduction), input, target)
    check_tensors(op, input, target)
    each = compare(op, loss("none"), widen(input), widen(target)) * widen(_element_weights(op, weight, input))
    total = each.sum() / widen(weight).sum() if reduction == "mean" else reduced(each, reduction)
    return convert(total, result_dtype((input, target, weight)))


def _element_weights(op: str, weight: Tensor, input: Tensor) -> Tensor:
    check_tensors(op, weight, input)
    if weight.shape != input.shape:
        raise error(ValueError, op, f"the weight's size {list(weight.shape)} must be the input's, {list(input.shape)}")
    return weight


@autocasting
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`(input - target) ** 2`, times each element's `weight` if given.

    `reduction` is "mean", which divides by the sum of the weights, or "sum" or "none".
    """
    reduction = chosen_reduction("mse_loss", size_average, reduce, reduction)
    return _weighted("mse_loss", losses.SquaredError, reduction, weight, input, target)


@autocasting
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """`|input - target|`, times each element's `weight` if given.

    `reduction` is "mean", which divides by the sum of the weights, or "sum" or "none".
    """
    reduction = chosen_reduction("l1_loss", size_average, reduce, reduction)
    return _weighted("l1_loss", losses.AbsoluteError, reduction, weight, input, target)


@autocasting
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """With d = |input - target|: `d ** 2 / (2 * beta)` where d < `beta`, and `d - beta / 2` elsewhere.

    `reduction` is "mean", "sum" or "none".
    """
    op = "smooth_l1_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    if beta < 0:
        raise error(RuntimeError, op, f"beta must not be negative, got {beta}")
    if beta == 0:
        return compare(op, losses.AbsoluteError(reduction), input, target)
    return compare(op, losses.Huber(reduction), input, target, beta, 1 / beta)


@autocasting
def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    """With d = |input - target|: `d ** 2 / 2` where d < `delta`, and `delta * (d - delta / 2)` elsewhere.

    `weight` multiplies each element's loss. `reduction` is "mean", "sum" or "none".
    """
    op = "huber_loss"
    check_choice(op, "reduction", reduction, REDUCTIONS)
    if delta <= 0:
        raise error(RuntimeError, op, f"delta must be positive, got {delta}")
    return compare(
        op, losses.Huber(reduction), input, target, delta, 1 if weight is None else _element_weights(op, weight, input)
    )


@composed
def poisson_nll_loss(
    input: Tensor,
    target: Tensor,
    log_input: bool = True,
    full: bool = False,
    size_average: bool | None = None,
    eps: float = 1e-8,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts `target` under Poisson distributions.

    It is `exp(input) - target * input` if `log_input`, and else `input - target * log(input + eps)`. `full` adds
    Stirling's approximation of log(target!). `reduction` is "mean", "sum" or "none".
    """
    reduction = chosen_reduction("poisson_nll_loss", size_average, reduce, reduction)
    dtype, input, target = result_dtype((input, target), floats=True), widen(input), widen(target)
    each = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = target.clamp(min=1)
        each = each + api.where(target > 1, count * count.log() - count + 0.5 * (2 * math.pi * count).log(), 0)
    return convert(reduced(each, reduction), dtype)


@composed
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """`(log(var) + (input - target) ** 2 / var) / 2`: the negative log-likelihood under normal distributions.

    `var` may lack the input's last axis. It is clamped to at least `eps`, and its gradient passes through the clamp.
    `full` adds the constant `log(2 * pi) / 2`. `reduction` is "mean", "sum" or "none".
    """
    op = "gaussian_nll_loss"
    check_choice(op, "reduction", reduction, REDUCTIONS)
    dtype, input, target = result_dtype((input, target, var), floats=True), widen(input), widen(target)
    var = widen(var) if isinstance(var, Tensor) else api.full_like(input, var)
    var = var.unsqueeze(-1) if var.ndim == input.ndim - 1 else var
    if var.ndim != input.ndim or broadcast_shapes(input._shape, var._shape) != input._shape:
        raise error(ValueError, op, f"a var of {list(var.shape)} does not fit an input of {list(input.shape)}")
    var = apply(Require(ValueError, op, "var has negative entries"), var, ~(var < 0))
    var = var + (var.clamp(min=eps) - var).detach()
    each = 0.5 * (var.log() + (input - target).square() / var)
    return convert(reduced(each + 0.5 * math.log(2 * math.pi) if full else each, reduction), dtype)


# Margins


@autocasting
def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    """`log(1 + exp(-target * input))` for targets of 1 and -1. `reduction` is "mean", "sum" or "none"."""
    reduction = chosen_reduction("soft_margin_loss", size_average, reduce, reduction)
    return compare("soft_margin_loss", losses.SoftMargin(reduction), input, target)


def _by_sign(target: Tensor, similar: Tensor, dissimilar: Tensor) -> Tensor:
    return api.where(target != -1, similar, 0) + api.where(target != 1, dissimilar, 0)


@composed
def hinge_embedding_loss(
    input: Tensor,
    target: Tensor,
    margin: float = 1.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """For distances `input`: the distance where `target` is 1, and `max(margin - input, 0)` where it is -1.

    `reduction` is "mean", "sum" or "none".
    """
    reduction = chosen_reduction("hinge_embedding_loss", size_average, reduce, reduction)
    return reduced(_by_sign(target, input, (margin - input).clamp(min=0)), reduction)


def _check_same_rank(op: str, *tensors: Tensor) -> None:
    check_tensors(op, *tensors)
    if len({tensor.ndim for tensor in tensors}) > 1:
        shapes = ", ".join(str(list(tensor.shape)) for tensor in tensors)
        raise error(RuntimeError, op, f"expected tensors with the same number of dimensions, got {shapes}")


@composed
def cosine_embedding_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """With c the cosine of two vectors: `1 - c` where `target` is 1, and `max(c - margin, 0)` where it is -1.

    The inputs are [batch, features] and the target [batch]. `reduction` is "mean", "sum" or "none".
    """
    op = "cosine_embedding_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_same_rank(op, input1, input2)
    if target.ndim > 1 or input1.ndim != target.ndim + 1:
        shapes = f"inputs of {list(input1.shape)} and a target of {list(target.shape)}"
        raise error(RuntimeError, op, f"expected one target for each vector, got {shapes}")
    dtype = result_dtype((input1, input2), floats=True)
    x, y = (convert(each, widened(dtype)) for each in (input1, input2))
    first, second = ((each.square().sum(-1) + 1e-12).sqrt() for each in (x, y))  # PyTorch's guard against length zero
    cosine = convert((x * y).sum(-1) / (first * second), dtype)
    return reduced(
        api.where(target.abs() == 1, _by_sign(target, 1 - cosine, (cosine - margin).clamp(min=0)), 0), reduction
    )


@composed
def margin_ranking_loss(
    input1: Tensor,
    input2: Tensor,
    target: Tensor,
    margin: float = 0,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(margin - target * (input1 - input2), 0)`, where a target of 1 ranks `input1` higher and -1 `input2`.

    `reduction` is "mean", "sum" or "none".
    """
    reduction = chosen_reduction("margin_ranking_loss", size_average, reduce, reduction)
    _check_same_rank("margin_ranking_loss", input1, input2, target)
    return reduced((margin - target * (input1 - input2)).clamp(min=0), reduction)


@composed
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`max(d(anchor, positive) - d(anchor, negative) + margin, 0)`, with `pairwise_distance` of `p` and `eps` as d.

    With `swap`, the negative's distance is to the nearer of the other two. `reduction` is "mean", "sum" or "none".
    """
    op = "triplet_margin_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_same_rank(op, anchor, positive, negative)
    if margin <= 0:
        raise error(ValueError, op, f"margin must be positive, got {margin}")
    dtype = result_dtype((anchor, positive, negative), floats=True)
    anchor, positive, negative = widen(anchor), widen(positive), widen(negative)
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return convert(reduced((margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0), reduction), dtype)
