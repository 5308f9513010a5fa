"""Loss functions.

`size_average` and `reduce` are PyTorch's old way to say `reduction`, and keep their places among the arguments.
"""

import math
import warnings
from collections.abc import Callable

from anfold._core.frontend import api
from anfold._core.frontend.building import reshaped
from anfold._core.frontend.promotion import common_dtype, convert
from anfold._core.frontend.tensor import Tensor, apply, apply_all
from anfold._core.ir import dtypes
from anfold._core.ir.extents import broadcast_shapes
from anfold._core.ir.op import Op
from anfold._core.ops import losses
from anfold._core.ops.logic import Require
from anfold._core.ops.softmax import CrossEntropy
from anfold._core.support.errors import error
from anfold.nn.functional._checks import check_choice, check_floats, check_tensors, composed, number, whole
from anfold.nn.functional._dense import cosine_similarity, pairwise_distance

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_embedding_loss",
    "cross_entropy",
    "gaussian_nll_loss",
    "hinge_embedding_loss",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "margin_ranking_loss",
    "mse_loss",
    "nll_loss",
    "poisson_nll_loss",
    "smooth_l1_loss",
    "soft_margin_loss",
    "triplet_margin_loss",
]

REDUCTIONS = ("none", "mean", "sum")


def chosen_reduction(
    op: str, size_average: bool | None, reduce: bool | None, reduction: str, choices: tuple[str, ...] = REDUCTIONS
) -> str:
    if size_average is not None or reduce is not None:
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        warnings.warn(f"{op}: size_average and reduce are deprecated. Use reduction={reduction!r}", stacklevel=3)
    check_choice(op, "reduction", reduction, choices)
    return reduction


def _reduce(each: Tensor, reduction: str) -> Tensor:
    return each if reduction == "none" else each.mean() if reduction == "mean" else each.sum()


# Classification


def _class_weights(op: str, input: Tensor, weight: Tensor | None) -> Tensor | None:
    """Check scores of [classes] or [batch, classes, ...], and shape the weights of the classes to broadcast."""
    check_floats(op, input)
    if not input._shape:
        raise error(ValueError, op, "expected an input of [classes] or [batch, classes, ...], got one with no axes")
    if weight is None:
        return None
    check_tensors(op, weight)
    classes = input.shape[min(1, input.ndim - 1)]
    if weight._shape != (classes,) or weight.dtype not in (input.dtype, dtypes.widened(input.dtype)):
        raise error(RuntimeError, op, f"expected a weight of {input.dtype.name}[{classes}], got {weight._type}")
    return reshaped(weight, (classes, *[1] * (input.ndim - 2)))


def _with_batch(op: str, input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Check class indices against their scores, and give both a batch axis if they have none."""
    shape = input._shape
    if target._dtype not in (dtypes.int64, dtypes.uint8):
        raise error(
            RuntimeError,
            op,
            f"expected int64 class indices as the target, got {target._type} for an input of {input._type}",
        )
    if len(shape) == 1 and target._shape in ((), (1,)):
        return reshaped(input, (1, *shape)), reshaped(target, (1,))
    if len(shape) == 1 or target._shape != shape[:1] + shape[2:]:
        kind = ValueError if target._shape[:1] != shape[:1] or len(shape) == 1 else RuntimeError
        expected = list(shape[:1] + shape[2:]) if len(shape) > 1 else []
        raise error(
            kind, op, f"expected a target of {expected} for an input of {list(shape)}, got {list(target.shape)}"
        )
    return input, target


def _reduce_counted(
    each: Tensor, weights: Tensor | None, target: Tensor, ignored: int, reduction: str, input: Tensor
) -> Tensor:
    """The mean is over the targets that are not ignored, each counting as much as its entry of `weights`."""
    if reduction == "mean" and weights is None:
        return apply(losses.MeanOverCounted(ignored, input._dtype), each, target)
    if reduction == "none":
        return convert(each if input.ndim > 1 else reshaped(each, ()), input.dtype)
    return convert(each.sum() if weights is None or reduction == "sum" else each.sum() / weights.sum(), input.dtype)


def _target_weights(op: str, weight: Tensor | None, scores: Tensor, target: Tensor, ignored: int) -> Tensor | None:
    if weight is None:
        return None
    return apply(losses.PickTargets(op, ignored), weight.to(dtypes.widened(scores.dtype)).expand(scores.shape), target)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-probability of each target's class."""
    op = "nll_loss"
    reduction, weight = chosen_reduction(op, size_average, reduce, reduction), _class_weights(op, input, weight)
    check_tensors(op, target)
    (scores, target), ignore_index = _with_batch(op, input, target), whole(op, "ignore_index", ignore_index)
    each = 0 - apply(losses.PickTargets(op, ignore_index), scores, target)
    weights = _target_weights(op, weight, scores, target, ignore_index)
    return _reduce_counted(each if weights is None else each * weights, weights, target, ignore_index, reduction, input)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, whose classes lie along axis one, with class indices or with probabilities."""
    op = "cross_entropy"
    reduction, weight = chosen_reduction(op, size_average, reduce, reduction), _class_weights(op, input, weight)
    check_tensors(op, target)
    if not 0 <= label_smoothing <= 1:
        raise error(RuntimeError, op, f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if target._shape == input._shape and target._dtype.is_floating_point:
        if ignore_index >= 0:
            raise error(RuntimeError, op, "ignore_index cannot be used with probabilities as the target")
        return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)
    (logits, target), ignore_index = _with_batch(op, input, target), whole(op, "ignore_index", ignore_index)
    each, top, excess = apply_all(CrossEntropy(ignore_index), logits, target)
    weights = _target_weights(op, weight, logits, target, ignore_index)
    if weights is not None:
        each = each * weights
    if label_smoothing:
        surprise = excess - (logits - top.detach())
        uniform = api.where(
            target.long() != ignore_index, (surprise if weight is None else surprise * weight).mean(1), 0
        )
        each = each * (1 - label_smoothing) + uniform * label_smoothing
    return _reduce_counted(each, weights, target, ignore_index, reduction, input)


def _soft_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, smoothing: float
) -> Tensor:
    axis, dtype = min(1, input.ndim - 1), common_dtype("cross_entropy", (input, target))
    if smoothing:
        target = target * (1 - smoothing) + smoothing / max(1, input.shape[axis])
    terms = input.log_softmax(axis, dtype=dtypes.widened(dtype)) * target
    return _reduce(-(terms if weight is None else terms * weight).sum(axis), reduction).to(dtype)


def _check_binary(op: str, input: Tensor, target: Tensor, **weights: Tensor | None) -> None:
    check_floats(op, input)
    check_tensors(op, target, *[weight for weight in weights.values() if weight is not None])
    if input._shape != target._shape:
        raise error(ValueError, op, f"the target's size {list(target.shape)} must be the input's, {list(input.shape)}")
    for name, weight in weights.items():
        if weight is not None and broadcast_shapes(input._shape, weight._shape) != input._shape:
            raise error(
                RuntimeError, op, f"a {name} of {list(weight.shape)} does not fit an input of {list(input.shape)}"
            )


def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """From probabilities. `binary_cross_entropy_with_logits` is more precise."""
    op = "binary_cross_entropy"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_binary(op, input, target, weight=weight)
    check_floats(op, input, target)
    each = apply(losses.BinaryCrossEntropy(), input, target)
    return _reduce(each if weight is None else (each * weight).to(input.dtype), reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    op = "binary_cross_entropy_with_logits"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_binary(op, input, target, weight=weight, pos_weight=pos_weight)
    check_floats(op, target)
    factors = [1 if factor is None else factor for factor in (weight, pos_weight)]
    return _compare(op, losses.LogisticLoss(reduction), input, target, *factors)


def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """From log-probabilities. The divergence proper is `reduction="batchmean"`; "mean" also divides by the classes."""
    reduction = chosen_reduction("kl_div", size_average, reduce, reduction, (*REDUCTIONS, "batchmean"))
    loss = _compare("kl_div", losses.Divergence(reduction.replace("batchmean", "sum"), bool(log_target)), input, target)
    return loss / input.shape[0] if reduction == "batchmean" and input.ndim else loss


# Regression


def _compare(op: str, loss: Op, input: Tensor, target: Tensor, *numbers: float | Tensor) -> Tensor:
    check_tensors(op, input, target)
    if input._shape != target._shape:
        shapes = f"an input of {list(input.shape)} and a target of {list(target.shape)}"
        if broadcast_shapes(input._shape, target._shape) is None:
            raise error(RuntimeError, op, f"{shapes} do not broadcast")
        if op != "kl_div":
            warnings.warn(f"{op}: {shapes} differ in size. Broadcasting them is likely a mistake", stacklevel=3)
    dtype = input._dtype if input._dtype is target._dtype else common_dtype(op, (input, target))
    input, target = convert(input, dtype), convert(target, dtype)
    check_floats(op, input)
    return apply(loss, input, target, *[number(value, input) for value in numbers])


def _weighted(
    op: str, loss: Callable[[str], Op], reduction: str, weight: Tensor | None, input: Tensor, target: Tensor
) -> Tensor:
    """With a weight for each element, the mean is over the sum of the weights."""
    if weight is None:
        return _compare(op, loss(reduction), input, target)
    each = _compare(op, loss("none"), input, target) * _element_weights(op, weight, input)
    return each.sum() / weight.sum() if reduction == "mean" else _reduce(each, reduction)


def _element_weights(op: str, weight: Tensor, input: Tensor) -> Tensor:
    check_tensors(op, weight, input)
    if weight.shape != input.shape:
        raise error(ValueError, op, f"the weight's size {list(weight.shape)} must be the input's, {list(input.shape)}")
    return weight


def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    reduction = chosen_reduction("mse_loss", size_average, reduce, reduction)
    return _weighted("mse_loss", losses.SquaredError, reduction, weight, input, target)


def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    reduction = chosen_reduction("l1_loss", size_average, reduce, reduction)
    return _weighted("l1_loss", losses.AbsoluteError, reduction, weight, input, target)


def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    op = "smooth_l1_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    if beta < 0:
        raise error(RuntimeError, op, f"beta must not be negative, got {beta}")
    if beta == 0:
        return _compare(op, losses.AbsoluteError(reduction), input, target)
    return _compare(op, losses.Huber(reduction), input, target, beta, 1 / beta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Tensor:
    op = "huber_loss"
    check_choice(op, "reduction", reduction, REDUCTIONS)
    if delta <= 0:
        raise error(RuntimeError, op, f"delta must be positive, got {delta}")
    return _compare(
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
    """`full` adds Stirling's approximation of log(target!)."""
    reduction = chosen_reduction("poisson_nll_loss", size_average, reduce, reduction)
    each = input.exp() - target * input if log_input else input - target * (input + eps).log()
    if full:
        count = target.clamp(min=1)
        each = each + api.where(target > 1, count * count.log() - count + 0.5 * (2 * math.pi * count).log(), 0)
    return _reduce(each, reduction)


@composed
def gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Tensor | float, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """`var` may lack the input's last axis. It counts as at least `eps`, which its gradient does not notice."""
    op = "gaussian_nll_loss"
    check_choice(op, "reduction", reduction, REDUCTIONS)
    var = var if isinstance(var, Tensor) else api.full_like(input, var)
    var = var.unsqueeze(-1) if var.ndim == input.ndim - 1 else var
    if var.ndim != input.ndim or broadcast_shapes(input._shape, var._shape) != input._shape:
        raise error(ValueError, op, f"a var of {list(var.shape)} does not fit an input of {list(input.shape)}")
    var = apply(Require(ValueError, op, "var has negative entries"), var, ~(var < 0))
    var = var + (var.clamp(min=eps) - var).detach()
    each = 0.5 * (var.log() + (input - target).square() / var)
    return _reduce(each + 0.5 * math.log(2 * math.pi) if full else each, reduction)


# Margins


def soft_margin_loss(
    input: Tensor, target: Tensor, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
) -> Tensor:
    reduction = chosen_reduction("soft_margin_loss", size_average, reduce, reduction)
    return _compare("soft_margin_loss", losses.SoftMargin(reduction), input, target)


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
    reduction = chosen_reduction("hinge_embedding_loss", size_average, reduce, reduction)
    return _reduce(_by_sign(target, input, (margin - input).clamp(min=0)), reduction)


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
    op = "cosine_embedding_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_same_rank(op, input1, input2)
    if target.ndim > 1 or input1.ndim != target.ndim + 1:
        shapes = f"inputs of {list(input1.shape)} and a target of {list(target.shape)}"
        raise error(RuntimeError, op, f"expected one target for each vector, got {shapes}")
    cosine = cosine_similarity(input1, input2, -1, eps=1e-6)
    return _reduce(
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
    reduction = chosen_reduction("margin_ranking_loss", size_average, reduce, reduction)
    _check_same_rank("margin_ranking_loss", input1, input2, target)
    return _reduce((margin - target * (input1 - input2)).clamp(min=0), reduction)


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
    op = "triplet_margin_loss"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_same_rank(op, anchor, positive, negative)
    if margin <= 0:
        raise error(ValueError, op, f"margin must be positive, got {margin}")
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = far.minimum(pairwise_distance(positive, negative, p, eps))
    return _reduce((margin + pairwise_distance(anchor, positive, p, eps) - far).clamp(min=0), reduction)
