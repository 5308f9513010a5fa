"""Losses on classes and probabilities."""

from anfold._core.functions import api
from anfold._core.functions.pointwise import widen
from anfold._core.ir import dtypes
from anfold._core.ir.extents import broadcast_shapes
from anfold._core.ops.composites import losses
from anfold._core.ops.composites.softmax import CrossEntropy
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.building import reshaped
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import common_dtype, convert
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import check_floats, check_tensors, whole
from anfold.nn.functional._losses import REDUCTIONS, chosen_reduction, compare, reduced

__all__ = ["binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "kl_div", "nll_loss"]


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


@replayable
@autocasting
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of the right class, from `input` of [batch, classes, ...] and int64 `target`.

    `weight` has a factor for each class, and targets equal to `ignore_index` count for nothing. `reduction` is "mean",
    which divides by the total weight of the targets that count, or "sum" or "none".
    """
    op = "nll_loss"
    reduction, weight = chosen_reduction(op, size_average, reduce, reduction), _class_weights(op, input, weight)
    check_tensors(op, target)
    (scores, target), ignore_index = _with_batch(op, input, target), whole(op, "ignore_index", ignore_index)
    each = 0 - apply(losses.PickTargets(op, ignore_index), scores, target)
    weights = _target_weights(op, weight, scores, target, ignore_index)
    return _reduce_counted(each if weights is None else each * weights, weights, target, ignore_index, reduction, input)


@replayable
@autocasting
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
    """The cross-entropy between the softmax of the logits `input`, of [batch, classes, ...], and `target`.

    The target is int64 classes of [batch, ...], or probabilities shaped like the logits. `weight` has a factor for each
    class, targets equal to `ignore_index` count for nothing, and `label_smoothing` is the share of the target that is
    spread evenly over all classes. `reduction` is "mean", "sum" or "none". With classes as the target, the mean divides
    by the total weight of those that count.
    """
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
        target = widen(target) * (1 - smoothing) + smoothing / max(1, input.shape[axis])
    terms = input.log_softmax(axis, dtype=dtypes.widened(dtype)) * target
    return reduced(-(terms if weight is None else terms * weight).sum(axis), reduction).to(dtype)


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


@autocasting
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-weight * (target * log(input) + (1 - target) * log(1 - input))`, for an input of probabilities.

    `reduction` is "mean", "sum" or "none". `binary_cross_entropy_with_logits` is more precise.
    """
    op = "binary_cross_entropy"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_binary(op, input, target, weight=weight)
    check_floats(op, input, target)
    each = apply(losses.BinaryCrossEntropy(), input, target)
    return reduced(each if weight is None else (each * weight).to(input.dtype), reduction)


@autocasting
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, computed so that large logits keep their precision.

    `weight` multiplies each element's loss, and `pos_weight` only its term for a positive target. `reduction` is
    "mean", "sum" or "none".
    """
    op = "binary_cross_entropy_with_logits"
    reduction = chosen_reduction(op, size_average, reduce, reduction)
    _check_binary(op, input, target, weight=weight, pos_weight=pos_weight)
    check_floats(op, target)
    factors = [1 if factor is None else factor for factor in (weight, pos_weight)]
    return compare(op, losses.LogisticLoss(reduction), input, target, *factors)


@autocasting
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, for an input of log-probabilities. With `log_target`, so is the target.

    `reduction` is "batchmean", which gives the Kullback-Leibler divergence per sample; "mean", which also divides by
    the number of classes; "sum" or "none".
    """
    reduction = chosen_reduction("kl_div", size_average, reduce, reduction, (*REDUCTIONS, "batchmean"))
    loss = losses.Divergence(reduction.replace("batchmean", "sum"), bool(log_target))
    if reduction != "batchmean":
        return compare("kl_div", loss, input, target)
    check_tensors("kl_div", input, target)
    total = compare("kl_div", loss, widen(input), widen(target))  # the sum may overflow where the mean does not
    return convert(total / input.shape[0] if input.ndim else total, common_dtype("kl_div", (input, target)))
