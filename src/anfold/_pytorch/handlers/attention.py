"""Attention inside a jitted call. On a GPU it is the kernel that PyTorch would choose, and otherwise our own op."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional as F

from anfold._core.ir.layout import dense_strides
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.handle import Tensor
from anfold._pytorch.arguments import tensors_in
from anfold._pytorch.devices import Gpu, target_for
from anfold._pytorch.handlers.attention_kernels import Options, choose
from anfold._pytorch.handlers.checkpoints import drawing
from anfold._pytorch.handlers.draws import check_usual, kept_of, put_off, record_draw, strides_of
from anfold._pytorch.handlers.patterns import CAUSAL, finder_for, finders_for_factors
from anfold._pytorch.matching.session import Session, handles
from anfold._pytorch.pending.deferred import Deferred
from anfold._pytorch.pending.paths import Fixed
from anfold._pytorch.refusals import DRAWS, RefusedError
from anfold._pytorch.translating.computing import call_ours
from anfold._pytorch.translating.translation import SyntheticCall, Translation
from anfold.nn.functional._attention import attention_with_kept

# Multiplications for the scores. With fewer, a causal mask saves less than it costs to recognise one at a new length.
LEAST_CAUSAL_WORK = 1 << 28


def _arguments(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Any, ...]:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


@handles(F.scaled_dot_product_attention)
@drawing
def _attention(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    query, key, value, mask, p, is_causal, scale, shares = arguments = _arguments(*args, **kwargs)
    if (
        isinstance(target := target_for(query.device), Gpu)
        and (result := _with_kernel(session, target, arguments)) is not None
    ):
        return result
    skips = is_causal is False and not target.queues and _hides_later_keys(session, query, key, mask)
    if not p:
        if skips:
            with contextlib.suppress(RefusedError):
                return session.record(_CAUSAL_TOO, (query, key, value, mask), {"scale": scale, "enable_gqa": shares})
        return session.record(func, args, kwargs)
    check_usual(*tensors_in((query, key, value, mask)))
    batch = query.shape[:-2]
    if not 0 < p < 1 or query.ndim < 2 or (is_causal and mask is not None):
        raise RefusedError(DRAWS)
    if any(
        x.ndim != query.ndim or x.shape[: len(batch) - shares] != batch[: len(batch) - shares] for x in (key, value)
    ):
        raise RefusedError(DRAWS)
    shape, dtype = (*query.shape[:-1], key.shape[-2]), torch.promote_types(query.dtype, torch.float32)
    kept = kept_of(session, query, shape, dense_strides(shape), dtype, p, False)
    operands = query, key, value, mask, kept, p
    otherwise = functools.partial(_with_mask, *operands, is_causal, scale, shares)
    return put_off(session, _COMPOSED, (*operands, is_causal or skips, scale, shares), otherwise)


def _hides_later_keys(session: Session, query: Any, key: Any, mask: Any) -> bool:
    """Whether a mask is known to hide all that a causal one does, so that our op can leave those tiles out."""
    if (
        type(mask) not in (torch.Tensor, Deferred)
        or query.ndim < 2
        or query.numel() * query.shape[-2] < LEAST_CAUSAL_WORK
    ):
        return False
    if mask.shape[-2:] != (query.shape[-2],) * 2 or key.shape[-2:] != query.shape[-2:]:
        return False
    if type(mask) is Deferred:
        finders = session.record(_FIND_FACTORS, (mask,))
        return any(each.pattern_for(session.piece.numbers) == CAUSAL for each in finders)
    if mask.layout is not torch.strided or mask.requires_grad or session.piece.concerns([mask], True):
        return False
    return not (mask if mask.dtype is torch.bool else mask != -math.inf).triu(1).any()


def _causal_too(translation: Translation, *args: Any, **kwargs: Any) -> Any:
    """Translate attention with a mask and the causal flag. PyTorch refuses the two together, so it sees no flag."""
    return call_ours(translation, F.scaled_dot_product_attention, args, kwargs, is_causal=True)


_CAUSAL_TOO = SyntheticCall("scaled_dot_product_attention", _causal_too)
_FIND_FACTORS = SyntheticCall("scaled_dot_product_attention", lambda *args: Fixed(finders_for_factors(*args)))


# PyTorch's kernels


def _with_kernel(session: Session, target: Gpu, arguments: Sequence[Any]) -> Any:
    """Put off a call of PyTorch's own kernel. Gives None if PyTorch would compose this attention of other ops."""
    operands, options = arguments[:4], Options(*arguments[4:])
    followed, finder = session.record(_EXAMINE, operands)
    forms = [x if x is None else (x.dtype, x.shape, strides_of(x), flag) for x, flag in zip(operands, followed)]
    pattern = finder.pattern_for(session.piece.numbers) if finder and not options.is_causal else None
    try:
        choice = session.in_pytorch(choose, target, forms, options) if options.rate or not pattern else None
        if pattern:  # kernels draw differently, so dropout must stay with the one that it was given to
            instead = options._replace(is_causal=pattern == CAUSAL)
            plainer = session.in_pytorch(choose, target, [*forms[:3], None], instead)
            if not options.rate or (choice and plainer and choice.op is plainer.op):
                choice, operands = plainer, (*operands[:3], None)
    except RefusedError:
        if options.rate:
            raise
        return None
    if choice is None:
        return None
    if choice.draw is None:
        return session.record(choice.call, (operands, choice.sizes, None))
    return record_draw(session, target, choice.call, (operands, choice.sizes), choice.draw)


def _examine(translation: Translation, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Fixed:
    """Which operands require grad, and what finds the pattern of the mask."""
    followed = tuple([x is not None and x.requires_grad for x in (query, key, value, mask)])
    return Fixed((followed, None if mask is None else finder_for(translation, query, key, mask)))


_EXAMINE = SyntheticCall("scaled_dot_product_attention", _examine)

# Our own op, with PyTorch's mask for dropout


@autocasting
def scaled_dot_product_attention(*args: Any) -> Tensor:
    """Our attention under PyTorch's name, since autocast picks its rule by that name."""
    return attention_with_kept(*args)


def _compose(translation: Translation, query: Tensor, key: Tensor, value: Tensor, *args: Any) -> Tensor:
    """Translate attention with a mask for dropout. PyTorch saves only the values for it, unless it has to copy them."""
    result = translation.fresh(scaled_dot_product_attention(query, key, value, *args))
    translation.call.saves = True
    if result.requires_grad and (query.requires_grad or key.requires_grad) and result._dtype.itemsize > 2:
        is_copied = not value.is_contiguous() or value._shape[:-2] != query._shape[:-2]
        translation.call.saved = [] if is_copied else [value._storage]
    return result


_COMPOSED = SyntheticCall("scaled_dot_product_attention", _compose)


def _with_mask(query: Any, key: Any, value: Any, mask: Any, kept: Any, p: float, *options: Any) -> torch.Tensor:
    """Attention with a mask for dropout, from PyTorch's ops. Attending to an identity matrix gives the weights."""
    is_causal, scale, shares = options
    rows = torch.eye(key.shape[-2], dtype=key.dtype, device=key.device).expand(*value.shape[:-1], -1)
    weights = F.scaled_dot_product_attention(query, key, rows, mask, 0.0, is_causal, scale=scale, enable_gqa=shares)
    value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3) if shares else value
    return (weights * kept / (1 - p)) @ value  # type: ignore[no-any-return]
