"""The raw functions that PyTorch's own layers call, and that have none of ours at the same path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

import anfold
from anfold._core.tensor.handle import Tensor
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


def _embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, by_count: bool = False, sparse: bool = False
) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, by_count, sparse)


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
