"""The raw functions that PyTorch's own layers and optimisers call, and that have none of ours at the same path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import anfold
from anfold._core.ir.dtypes import float64
from anfold._core.ops.composites.updates import AdamUpdate, AdamwUpdate, AdvanceAt
from anfold._core.tensor.handle import Tensor, apply_in_place
from anfold._core.tensor.promotion import convert
from anfold._pytorch import private
from anfold.nn import functional as F


def _cell(layers: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
    """A cell is one layer over a sequence of one step."""

    def cell(input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
        biases = [] if b_ih is None and b_hh is None else [b_ih, b_hh]
        first = hx[None] if isinstance(hx, Tensor) else [each[None] for each in hx]
        _, *states = layers(input[None], first, [w_ih, w_hh, *biases], bool(biases), 1, 0.0, False, False, False)
        return states[0][0] if isinstance(hx, Tensor) else tuple([each[0] for each in states])

    return cell


def _norm_except_dim(v: Tensor, pow: int = 2, dim: int = 0) -> Tensor:
    if dim == -1:
        return v.norm(pow)
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    return v.norm(pow, others, True) if others else v.abs()


def _batch_norm(
    input: Tensor, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float, _: bool
) -> Tensor:
    return F.batch_norm(input, mean, var, weight, bias, training, momentum, eps)


def _embedding(weight: Tensor, indices: Tensor, padding_idx: int = -1) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx)


def _with_indices(pool: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`count` arguments come before `return_indices`."""
    return lambda *args, **kwargs: pool(*args[:count], **kwargs | {"return_indices": True})


RAW: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _cell(anfold.lstm),
    torch.gru_cell: _cell(anfold.gru),
    torch.rnn_tanh_cell: _cell(anfold.rnn_tanh),
    torch.rnn_relu_cell: _cell(anfold.rnn_relu),
    torch.norm_except_dim: _norm_except_dim,
    private.WEIGHT_NORM: lambda v, g, dim=0: v * (g / _norm_except_dim(v, 2, dim)),
    torch.batch_norm: _batch_norm,
    torch.embedding: _embedding,
    torch.dropout: lambda input, p, train: F.dropout(input, p, train),
    torch.layer_norm: lambda *args: F.layer_norm(*args[:5]),
    torch.group_norm: lambda *args: F.group_norm(*args[:5]),
    torch.rms_norm: F.rms_norm,
    **{
        getattr(torch.nn.functional, f"{name}{rank}d_with_indices"): _with_indices(getattr(F, f"{name}{rank}d"), count)
        for name, count in (("max_pool", 6), ("adaptive_max_pool", 2))
        for rank in (1, 2, 3)
    },
    private.PAD: F.pad,
    torch.threshold: F.threshold,
    torch.real: lambda input: input,
    torch.vdot: anfold.dot,
    **dict.fromkeys((torch.is_same_size, torch.Tensor.is_same_size), lambda input, other: input.shape == other.shape),
    torch.Tensor.resolve_conj: lambda input: input,
    torch.Tensor.resolve_neg: lambda input: input,
}


def _adam(
    kind: type[AdamUpdate],
    *lists: Sequence[Tensor],
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if grad_scale is not None or found_inf is not None:
        raise NotImplementedError("grad_scale")
    parameters, gradients, means, squares, maxima, steps = lists
    update = AdvanceAt(kind(maximize, weight_decay != 0, amsgrad))
    settings = [convert(number, float64) for number in (weight_decay, lr, beta1, beta2, eps)]
    counts = {step: convert(step, float64) for step in set(steps)}
    for gradient, step, *state in zip(gradients, steps, parameters, means, squares, *[maxima] * amsgrad):
        apply_in_place(update, "step", len(state), *state, gradient, *settings, counts[step])


def _sgd(
    parameters: Sequence[Tensor],
    gradients: Sequence[Tensor],
    velocities: Sequence[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if grad_scale is not None or found_inf is not None:
        raise NotImplementedError("grad_scale")
    for place, (parameter, gradient) in enumerate(zip(parameters, gradients)):
        push = -gradient if maximize else gradient
        push = push + parameter * weight_decay if weight_decay else push
        if momentum:
            velocity = velocities[place]
            velocity.copy_(push if is_first_step else velocity * momentum + push * (1 - dampening))
            push = push + velocity * momentum if nesterov else velocity
        parameter.sub_(push * lr)


FUSED: dict[Any, Callable[..., None]] = {
    private.FUSED_ADAM: functools.partial(_adam, AdamUpdate),
    private.FUSED_ADAMW: functools.partial(_adam, AdamwUpdate),
    private.FUSED_SGD: _sgd,
}
