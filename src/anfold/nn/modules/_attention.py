"""Multi-head attention."""

import math
from typing import Any

from anfold._core.functions import api
from anfold._core.ir import dtypes
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.functional._attention import attention_weights
from anfold.nn.functional._checks import check_tensors
from anfold.nn.modules._settings import add_parameter
from anfold.nn.modules.linear import Linear
from anfold.nn.modules.module import Module

OP = "MultiheadAttention"


class MultiheadAttention(Module):
    """Projects queries, keys and values, attends with each head, and projects the joined results.

    Queries and results have `embed_dim` features, which `num_heads` heads share equally. Keys have `kdim` features and
    values `vdim`, both `embed_dim` by default. Tensors are [tokens, batch, features], or [batch, tokens, features] if
    `batch_first`, or have no batch axis.

    `dropout` is the rate at which attention weights are dropped in training, and `bias` gives the projections a bias.
    `add_bias_kv` appends a learnt key and value to each sequence, and `add_zero_attn` a key and value of zeros.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: dtypes.DType | None = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1:
            raise error(ValueError, OP, f"embed_dim and num_heads must be positive, got {embed_dim} and {num_heads}")
        if embed_dim % num_heads:
            raise error(AssertionError, OP, f"embed_dim {embed_dim} must be divisible by num_heads {num_heads}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self.kdim == self.vdim == embed_dim
        add_parameter(self, "in_proj_weight", (3 * embed_dim, embed_dim), device, dtype, packed)
        for letter, width in zip("qkv", (embed_dim, self.kdim, self.vdim)):
            add_parameter(self, f"{letter}_proj_weight", (embed_dim, width), device, dtype, not packed)
        add_parameter(self, "in_proj_bias", (3 * embed_dim,), device, dtype, bias)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        for name in ("bias_k", "bias_v"):
            add_parameter(self, name, (1, 1, embed_dim), device, dtype, add_bias_kv)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, parameters in (
            (init.xavier_uniform_, (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)),
            (init.zeros_, (self.in_proj_bias, self.out_proj.bias)),
            (init.xavier_normal_, (self.bias_k, self.bias_v)),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Each as [batch, tokens, features]."""
        check_tensors(OP, query, key, value)
        inputs, widths, axis = (query, key, value), (self.embed_dim, self.kdim, self.vdim), 0 if self.batch_first else 1
        fits = query.ndim in (2, 3) and all(x.ndim == query.ndim and x.shape[-1] == n for x, n in zip(inputs, widths))
        if not fits or key.shape[:-1] != value.shape[:-1] or (query.ndim == 3 and query.size(axis) != key.size(axis)):
            expected = f"query, key and value of one batch size with {widths} features, and a value for each key"
            raise error(RuntimeError, OP, f"expected {expected}, got {', '.join(str(list(x.shape)) for x in inputs)}")
        if query is key is value and self.in_proj_weight is not None:
            parts = list(F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1))
        else:
            separate = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
            weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
            parts = list(
                map(F.linear, inputs, weights, [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3))
            )
        return [x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1) for x in parts]

    def _mask(
        self, attn_mask: Tensor | None, padding: Tensor | None, query: Tensor, keys: int, batched: bool
    ) -> Tensor | None:
        """What both masks add to scores of [batch, heads, queries, keys]."""
        (batch, queries, _), heads, parts = query.shape, self.num_heads, []
        if attn_mask is not None:
            mask = _additive("attn_mask", attn_mask, query.dtype, [(queries, keys), (batch * heads, queries, keys)])
            parts.append(mask if mask.ndim == 2 else mask.unflatten(0, (batch, heads)))
        if padding is not None:
            mask = _additive("key_padding_mask", padding, query.dtype, [(batch, keys) if batched else (keys,)])
            parts.append(mask.reshape(batch, 1, 1, keys))
        return sum(parts[1:], parts[0]) if parts else None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, shaped like `query`, and the attention weights, or None unless `need_weights`.

        `key_padding_mask` is [batch, keys], and `attn_mask` [queries, keys] or [batch * heads, queries, keys]. A float
        mask is added to the scores. A bool mask is True where a key may *not* be seen, unlike that of
        `scaled_dot_product_attention`. `is_causal` promises that `attn_mask` is the causal mask.

        The weights are [batch, queries, keys], with an axis of heads after the batch unless `average_attn_weights`.
        Leaving them out is faster.
        """
        if is_causal and attn_mask is None:
            raise error(RuntimeError, OP, "is_causal is a hint about attn_mask, so it needs an attn_mask")
        queries, keys, values = self._project(query, key, value)
        mask = self._mask(attn_mask, key_padding_mask, queries, keys.shape[1], query.ndim == 3)
        extras = [] if self.bias_k is None else [(self.bias_k, self.bias_v)]
        extras += [(keys.new_zeros(1, 1, self.embed_dim),) * 2] if self.add_zero_attn else []
        for pair in extras:
            keys, values = (api.cat([x, extra.expand(len(x), 1, -1)], 1) for x, extra in zip((keys, values), pair))
            mask = None if mask is None else F.pad(mask, (0, 1))
        queries, keys, values = (
            x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (queries, keys, values)
        )
        rate, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = F.dropout(attention_weights(queries, keys, mask, False, self.head_dim**-0.5), rate)
            mixed, weights = weights @ values, weights.mean(1) if average_attn_weights else weights
        else:
            causal = bool(is_causal) and key_padding_mask is None
            mixed = F.scaled_dot_product_attention(queries, keys, values, None if causal else mask, rate, causal)
        mixed = mixed.transpose(1, 2).flatten(2)
        if query.ndim == 2:
            return self.out_proj(mixed[0]), None if weights is None else weights[0]
        return self.out_proj(mixed if self.batch_first else mixed.transpose(0, 1)), weights


def _additive(name: str, mask: Tensor, dtype: dtypes.DType, shapes: list[tuple[int, ...]]) -> Tensor:
    check_tensors(OP, mask)
    if mask._shape not in shapes:
        raise error(
            RuntimeError,
            OP,
            f"expected {name} of {' or '.join(str(list(shape)) for shape in shapes)}, got {list(mask.shape)}",
        )
    if mask.dtype is dtypes.bool_:
        return api.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise error(AssertionError, OP, f"{name} must be bool or floating-point, got {mask.dtype.name}")
    return mask.to(dtype)
