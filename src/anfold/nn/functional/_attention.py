"""Scaled dot-product attention."""

import math

from anfold._core.functions import api
from anfold._core.functions.generators import draw
from anfold._core.functions.products import wide_matmul
from anfold._core.ir import dtypes
from anfold._core.ir.extents import broadcast_shapes, known
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.attention import Attention
from anfold._core.ops.primitives.random import Reservation
from anfold._core.support.errors import error
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.tensor.promotion import literal
from anfold._core.tensor.public import replayable
from anfold.nn.functional._checks import check_floats, check_probability, check_tensors, number
from anfold.nn.functional._dropout import kept_mask

__all__ = ["scaled_dot_product_attention"]

OP = "scaled_dot_product_attention"
MOST_KEYS_OF_A_MASK = 512  # up to here dropout's mask is about as large as the operands, and spares a second draw


def _batch_shape(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Ints:
    """The axes of the result before its last two."""
    shapes = [x._shape for x in (query, key, value)]
    batch = shapes[0][:-2]
    fits = min(map(len, shapes)) >= 2 + grouped and shapes[0][-1] == shapes[1][-1] and shapes[1][-2] == shapes[2][-2]
    for shape in shapes[1:] if fits else ():
        shares = grouped and shape[-3] and shapes[0][-3] % shape[-3] == 0
        joined = broadcast_shapes(batch, (*shape[:-3], 1) if shares else shape[:-2])
        fits, batch = fits and joined is not None, known(joined or ())
    if not fits:
        expected = "[..., queries, features], [..., keys, features] and [..., keys, values] whose batch axes broadcast"
        raise error(RuntimeError, OP, f"expected {expected}, got {', '.join(str(list(shape)) for shape in shapes)}")
    return batch


def _check_mask(mask: Tensor, dtype: dtypes.DType, scores: Ints) -> None:
    check_tensors(OP, mask)
    if mask.dtype not in (dtypes.bool_, dtypes.float32, dtype):
        raise error(RuntimeError, OP, f"attn_mask must be bool, float32 or {dtype.name}, got {mask.dtype.name}")
    if broadcast_shapes(scores, mask._shape) != scores:
        raise error(RuntimeError, OP, f"an attn_mask of {list(mask.shape)} does not fit scores of {list(scores)}")


@replayable
@autocasting
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, where `scale` defaults to `1 / sqrt(features)`.

    The operands are [..., queries, features], [..., keys, features] and [..., keys, values]. `attn_mask` broadcasts to
    [..., queries, keys]; a bool mask is True where a key may be seen. With `is_causal`, query i sees keys 0 to i. With
    `enable_gqa`, consecutive query heads (axis -3) share a head of keys and values.

    `dropout_p` is the rate at which weights are dropped, in any mode. The whole matrix of scores is never stored.
    """
    return _checked_attention(query, key, value, attn_mask, None, dropout_p, is_causal, scale, enable_gqa)


@replayable
def attention_with_kept(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    kept: Tensor,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`scaled_dot_product_attention` with dropout by a given mask, and not under autocast.

    `kept` is a bool tensor of [..., queries, keys] that is true for the weights that stay.
    """
    return _checked_attention(query, key, value, attn_mask, kept, dropout_p, is_causal, scale, enable_gqa)


def _checked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    kept: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    check_floats(OP, query, key, value)
    check_probability(OP, dropout_p)
    batch = _batch_shape(query, key, value, enable_gqa)
    operands, scores = [query, key, value], (*batch, query._shape[-2], key._shape[-2])
    if kept is not None and (kept._dtype is not dtypes.bool_ or kept._shape != scores):
        raise error(RuntimeError, OP, f"expected a dropout mask of {list(scores)} bools, got {kept._type}")
    if attn_mask is not None:
        _check_mask(attn_mask, query.dtype, scores)
        operands.append(
            attn_mask.double() if query.dtype is dtypes.float64 and attn_mask.is_floating_point() else attn_mask
        )
    scale = _usual_scale(query) if scale is None else scale
    if enable_gqa and not key._shape[-3] == value._shape[-3] == batch[-1]:
        groups = math.lcm(key._shape[-3], value._shape[-3])
        operands = [_by_group(x, groups) for x in operands]
        grouped = (*batch[:-1], groups, batch[-1] // groups)
        kept = None if kept is None else _by_group(kept, groups)
        return _attend(grouped, operands, kept, dropout_p, is_causal, scale).flatten(-4, -3)
    return _attend(batch, operands, kept, dropout_p, is_causal, scale)


def _usual_scale(query: Tensor) -> float:
    return 1 / math.sqrt(max(1, query._shape[-1]))


def _by_group(x: Tensor, groups: int) -> Tensor:
    """The axis of heads as two that broadcast to [groups, heads of a group]."""
    if x.ndim < 3:
        return x
    heads = x.shape[-3]
    if 1 < heads < groups:
        return x.repeat_interleave(groups // heads, -3).unsqueeze(-3)
    return x.unflatten(-3, (min(heads, groups), heads // min(heads, groups)))


def _attend(
    batch: Ints, operands: list[Tensor], kept: Tensor | None, dropout_p: float, causal: bool, scale: float
) -> Tensor:
    query, key, value = (x if x._shape[:-2] == batch else x.expand(*batch, *x._shape[-2:]) for x in operands[:3])
    # A GPU's fused kernel needs the number when it is planned, and the usual one changes only with the shapes.
    is_usual = type(scale) is float and scale == _usual_scale(query)
    factor = literal(scale, dtypes.widened(query.dtype)) if is_usual else number(scale, query)
    operands = [query, key, value, factor, *operands[3:]]
    if dropout_p:
        operands += [_dropout_source(query, key, dropout_p) if kept is None else kept, number(dropout_p, query)]
    return apply_all(Attention(bool(causal), bool(dropout_p)), *operands)[0]


def _dropout_source(query: Tensor, key: Tensor, rate: float) -> Tensor:
    """The mask that `dropout` would draw for the weights, or for many keys only the generator's state before it."""
    shape = (*query._shape[:-1], key._shape[-2])
    if shape[-1] <= MOST_KEYS_OF_A_MASK:
        return kept_mask(query, shape, rate)
    return draw(Reservation(dtypes.int64), shape, None, query._device)


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """The softmax of the masked scores, as [..., queries, keys]. A query whose keys are all masked gets zeros."""
    scores = wide_matmul(query, key.transpose(-2, -1)) * scale
    if causal:
        queries, keys = (api.arange(count, device=query.device) for count in scores.shape[-2:])
        scores = api.where(keys <= queries[:, None], scores, -math.inf)
    if mask is None:
        return scores.softmax(-1).to(query.dtype)
    scores = api.where(mask, scores, -math.inf) if mask.dtype is dtypes.bool_ else scores + mask
    blind = (scores == -math.inf).all(-1, keepdim=True)
    return api.where(blind, 0, api.where(blind, 0, scores).softmax(-1)).to(query.dtype)
