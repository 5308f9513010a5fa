"""Random numbers inside a jitted call. They are PyTorch's own, and are drawn when the function asks for them.

Most draws need only the sizes of their operands. Those are made at once, and the result is an input of the program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional as F

from anfold._core.ops.composites import nonlinearities
from anfold._core.tensor.autocasting import autocasting
from anfold._core.tensor.handle import Tensor, apply
from anfold._core.tensor.promotion import arranged_like
from anfold._pytorch import private
from anfold._pytorch.deferred import PLAIN, Deferred, RefusedError, tensors_in
from anfold._pytorch.devices import device_for
from anfold._pytorch.session import Session, handles
from anfold._pytorch.translation import Number, Own, Translation
from anfold.nn.functional._attention import attention_with_kept
from anfold.nn.functional._checks import number

T: Any = torch.Tensor


def _like(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """An empty tensor with the shape, strides and dtype of one that may be deferred."""
    strides = tensor._slot.strides if type(tensor) is Deferred else tensor.stride()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device or tensor.device)


def _check_usual(*tensors: Any) -> None:
    """Nothing may be drawn for a call that PyTorch then has to make after all."""
    if not private.is_usual():
        private.unusual_modes(Session, None, None)
    for each in tensors:
        if type(each) is not Deferred and (type(each) not in PLAIN or not private.has_storage(each)):
            raise RefusedError(type(each).__name__)


@handles(torch.rand, torch.randn, torch.randint, torch.randperm)
def _draw(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    raise RefusedError


@handles(torch.rand_like, torch.randn_like, torch.randint_like)
def _draw_like(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not args or len([*tensors_in((args, kwargs))]) != 1:
        raise RefusedError
    _check_usual(args[0])
    return func(_like(args[0]), *args[1:], **kwargs)


@handles(T.normal_, T.uniform_, T.bernoulli_, T.exponential_, T.random_, T.geometric_, T.log_normal_, T.cauchy_)
def _fill(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensor = args[0]
    if type(tensor) is not Deferred or 0 in tensor._slot.strides or len([*tensors_in((args, kwargs))]) != 1:
        raise RefusedError
    drawn = func(_like(tensor), *args[1:], **kwargs)
    with session:
        return tensor.copy_(drawn)


@handles(torch.normal)
def _normal(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """PyTorch draws standard numbers for a tensor of means and one spread, and then adds the means."""
    if len(args) != 2 or kwargs or type(args[0]) is not Deferred or isinstance(args[1], torch.Tensor):
        raise RefusedError(harmless="out" not in kwargs)
    with session:
        if args[0].requires_grad or not args[0].is_contiguous():
            raise RefusedError
    noise = _like(args[0]).normal_(0, args[1])
    with session:
        return noise + args[0]


def _drop(translation: Translation, x: Tensor, kept: Tensor, scale: Number) -> Tensor:
    if not x._dtype.is_floating_point or id(x) in translation.complex:
        raise RefusedError
    translation.call.saves = True
    return arranged_like(apply(nonlinearities.dropout(x._dtype), x, kept, number(scale.tensor, x)), [x])


_DROP = Own("dropout", _drop, varying=True)


def _dropout(session: Session, input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if type(p) not in (int, float) or not 0 <= p <= 1:
        raise RefusedError
    if not (training and p):
        return input
    _check_usual(input)
    if p == 1 or not input.numel() or not input.dtype.is_floating_point:
        raise RefusedError
    like = _dense_like(input.shape, input._slot.strides if type(input) is Deferred else input.stride(), input.dtype)
    kept = device_for(input.device).keep_mask(like, p, inplace)
    result = _put_off(session, _DROP, (input, kept, 1 / (1 - p)), lambda: input * kept * (1 / (1 - p)))
    if inplace:
        with session:
            return input.copy_(result)
    return result


@functools.lru_cache(maxsize=1024)
def _dense_like(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))


def _put_off(session: Session, call: Own, args: Sequence[Any], otherwise: Callable[[], Any]) -> Any:
    """The numbers have been drawn, so a call that is refused now must not go to PyTorch as it came."""
    try:
        return session.record(call, args)
    except RefusedError:
        with session:
            return otherwise()


@handles(F.dropout)
def _functional_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return _dropout(session, *args, **kwargs)


@handles(torch.dropout, torch.dropout_)
def _raw_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    options = {"training" if name == "train" else name: each for name, each in kwargs.items()}
    return _dropout(session, *args, **options | {"inplace": func is torch.dropout_})


@handles(torch.feature_dropout, torch.feature_dropout_)
def _channel_dropout(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if kwargs or args[0].ndim < 2 or not args[0].numel() or not (args[2] and 0 < args[1] < 1):
        raise RefusedError
    input, p, _ = args
    _check_usual(input)
    shape = (*input.shape[:2], *[1] * (input.ndim - 2))
    noise = torch.feature_dropout(torch.ones(shape, dtype=input.dtype, device=input.device), p, True)
    with session:
        return input * noise if func is torch.feature_dropout else input.mul_(noise)


# Attention


@autocasting
def scaled_dot_product_attention(*args: Any) -> Tensor:
    """Autocast goes by a function's name."""
    return attention_with_kept(*args)


def _attend(translation: Translation, *args: Any) -> Tensor:
    translation.call.saves = True
    return translation.fresh(scaled_dot_product_attention(*args))


_ATTEND = Own("scaled_dot_product_attention", _attend)


def attention_arguments(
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
def _attention(session: Session, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    query, key, value, mask, p, is_causal, scale, shares = attention_arguments(*args, **kwargs)
    if not p:
        return session.record(func, args, kwargs)
    _check_usual(*tensors_in((query, key, value, mask)))
    place, batch = device_for(query.device), query.shape[:-2]
    if place.queues or not 0 < p < 1 or query.ndim < 2 or (is_causal and mask is not None):
        raise RefusedError("it draws random numbers")
    if any(
        x.ndim != query.ndim or x.shape[: len(batch) - shares] != batch[: len(batch) - shares] for x in (key, value)
    ):
        raise RefusedError("it draws random numbers")
    kept = place.keep_mask(torch.empty((*query.shape[:-1], key.shape[-2]), device="meta"), p, False)
    arguments = (query, key, value, mask, kept, p, is_causal, scale, shares)
    return _put_off(session, _ATTEND, arguments, lambda: _with_mask(*arguments))


def _with_mask(query: Any, key: Any, value: Any, mask: Any, kept: Any, p: float, *options: Any) -> torch.Tensor:
    """Attention to the rows of an identity matrix gives the weights."""
    is_causal, scale, shares = options
    rows = torch.eye(key.shape[-2], dtype=key.dtype, device=key.device).expand(*value.shape[:-1], -1)
    weights = F.scaled_dot_product_attention(query, key, rows, mask, 0.0, is_causal, scale=scale, enable_gqa=shares)
    value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3) if shares else value
    return (weights * kept / (1 - p)) @ value  # type: ignore[no-any-return]
