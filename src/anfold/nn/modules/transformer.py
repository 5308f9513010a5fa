"""The encoder and decoder of "Attention is all you need"."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from anfold._core.differentiation.mode import mode
from anfold._core.functions import api
from anfold._core.ir.dtypes import DType
from anfold._core.runtime.device import CUDA
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.functional._checks import check_choice
from anfold.nn.modules._attention import MultiheadAttention
from anfold.nn.modules.activation import GELU, ReLU
from anfold.nn.modules.container import ModuleList
from anfold.nn.modules.dropout import Dropout
from anfold.nn.modules.linear import Linear
from anfold.nn.modules.module import Module
from anfold.nn.modules.normalization import LayerNorm

__all__ = [
    "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder", "TransformerEncoderLayer",
]  # fmt: skip

TensorFunction: TypeAlias = Callable[[Tensor], Tensor]
Mask: TypeAlias = Tensor | None


class _Layer(Module):
    """Residual blocks, one for each attention and one feed-forward, each with a numbered norm and dropout."""

    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | TensorFunction = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        if isinstance(activation, str):
            check_choice(self._get_name(), "activation", activation, ("relu", "gelu"), RuntimeError)
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, batch_first=batch_first, **common))
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        blocks = range(1, len(self._attentions) + 2)
        for block in blocks:
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, **common))
        for block in blocks:
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation

    def _residuals(self, x: Tensor, *blocks: TensorFunction) -> Tensor:
        for number, block in enumerate(blocks, 1):
            norm = getattr(self, f"norm{number}")
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x

    # The blocks have PyTorch's names, since subclasses override them.

    def _sa_block(self, x: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False) -> Any:
        return self.dropout1(_attend(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal))

    def _ff_block(self, x: Tensor) -> Any:
        last_dropout = getattr(self, f"dropout{len(self._attentions) + 1}")
        return last_dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _attend(attention: Module, x: Tensor, source: Tensor, mask: Mask, padding: Mask, causal: bool) -> Any:
    return attention(x, source, source, attn_mask=mask, key_padding_mask=padding, need_weights=False, is_causal=causal)[
        0
    ]


class TransformerEncoderLayer(_Layer):
    """Self-attention and then a feed-forward network, each with dropout, a residual connection and a layer norm.

    Tokens have `d_model` features, and attention has `nhead` heads. The network has `dim_feedforward` hidden features
    and an `activation`: "relu", "gelu" or a function. `dropout` is the rate of every dropout, `layer_norm_eps` the eps
    of every norm, and `bias=False` leaves out every bias. A block is `norm(x + f(x))`, or `x + f(norm(x))` if
    `norm_first`. Tensors are [tokens, batch, d_model], or [batch, tokens, d_model] if `batch_first`.
    """

    _attentions = ("self_attn",)

    def forward(
        self, src: Tensor, src_mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool = False
    ) -> Tensor:
        """Encode `src`. The masks and `is_causal` go to `MultiheadAttention.forward`, which explains them."""
        return self._residuals(
            src, lambda x: self._sa_block(x, src_mask, src_key_padding_mask, is_causal=is_causal), self._ff_block
        )


class TransformerDecoderLayer(_Layer):
    """Self-attention, attention to an encoder's output, and a feed-forward network, as three residual blocks.

    `TransformerEncoderLayer` explains the arguments.
    """

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Decode `tgt`. The `tgt_` arguments mask its attention to itself, and the `memory_` ones that to `memory`."""
        return self._residuals(
            tgt,
            lambda x: self._sa_block(x, tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            lambda x: self._mha_block(x, memory, memory_mask, memory_key_padding_mask, memory_is_causal),
            self._ff_block,
        )

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Mask, key_padding_mask: Mask, is_causal: bool = False
    ) -> Any:
        return self.dropout2(_attend(self.multihead_attn, x, mem, attn_mask, key_padding_mask, is_causal))


class _Stack(Module):
    """Copies of one layer, which therefore start with the same weights, and perhaps a norm after them."""

    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, which start with equal weights, and then `norm` if there is one.

    `enable_nested_tensor` only affects the results at padded tokens: in inference they are zero before `norm`, in the
    cases where PyTorch skips such tokens. With `mask_check`, that happens only if all padding follows the real tokens.
    """

    use_nested_tensor = False

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _has_shortcut(encoder_layer)

    def forward(
        self, src: Tensor, mask: Mask = None, src_key_padding_mask: Mask = None, is_causal: bool | None = None
    ) -> Tensor:
        x, padding = src, src_key_padding_mask
        for layer in self.layers:
            x = layer(x, src_mask=mask, src_key_padding_mask=padding, is_causal=bool(is_causal))
        if padding is not None and mask is None and self._skips_padding(src):
            padded = padding.bool()
            if self.mask_check:  # PyTorch skips padded tokens only if no real token follows one
                padded = padded & (padded[:, :-1] <= padded[:, 1:]).all()
            x = x.masked_fill(padded[..., None], 0)
        return x if self.norm is None else self.norm(x)

    def _skips_padding(self, src: Tensor) -> bool:
        if not self.use_nested_tensor or src.ndim != 3 or not self.layers or self.layers[0].training:
            return False
        if mode.autocast is not None and mode.autocast.dtype_on(CUDA):  # PyTorch skips nothing under CUDA autocast
            return False
        return not (mode.grad and any(x.requires_grad for x in (src, *self.layers[0].parameters())))


def _has_shortcut(layer: Module) -> bool:
    """Whether PyTorch's inference would skip padded tokens in a stack of this layer, and leave zeros there."""
    if not isinstance(layer, TransformerEncoderLayer) or not isinstance(layer.self_attn, MultiheadAttention):
        return False
    attention, activation = layer.self_attn, layer.activation
    return bool(
        not layer.norm_first
        and attention.batch_first
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and (activation in (F.relu, F.gelu) or isinstance(activation, ReLU | GELU))
    )


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, which start with equal weights, and then `norm` if there is one."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = tgt
        for layer in self.layers:
            x = layer(
                x,
                memory,
                tgt_mask=tgt_mask,
                memory_mask=memory_mask,
                tgt_key_padding_mask=tgt_key_padding_mask,
                memory_key_padding_mask=memory_key_padding_mask,
                tgt_is_causal=bool(tgt_is_causal),
                memory_is_causal=memory_is_causal,
            )
        return x if self.norm is None else self.norm(x)


class Transformer(Module):
    """An encoder of `num_encoder_layers` and a decoder of `num_decoder_layers`, each ending in a layer norm.

    `custom_encoder` and `custom_decoder` take their places, and `TransformerEncoderLayer` explains the other arguments.
    Every weight matrix starts Xavier-uniform. Embeddings and positions are left to the caller.
    """

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | TensorFunction = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        sizes = (d_model, nhead, dim_feedforward)
        layer = (*sizes, dropout, activation, layer_norm_eps, batch_first, norm_first, bias, device, dtype)
        norm = functools.partial(LayerNorm, d_model, layer_norm_eps, True, bias, device, dtype)
        self.encoder = custom_encoder or TransformerEncoder(TransformerEncoderLayer(*layer), num_encoder_layers, norm())
        self.decoder = custom_decoder or TransformerDecoder(TransformerDecoderLayer(*layer), num_decoder_layers, norm())
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        """Encode `src`, and decode `tgt` against that memory. The result is shaped like `tgt`.

        The `src_` arguments mask the encoder's self-attention, the `tgt_` ones the decoder's, and the `memory_` ones
        the decoder's attention to the memory. `MultiheadAttention.forward` explains them.
        """
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        result: Tensor = self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        return result

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Any = None, dtype: DType | None = None) -> Tensor:
        """The causal mask: minus infinity above the diagonal, and zero elsewhere."""
        return api.full((sz, sz), -math.inf, dtype=dtype, device=device).triu(1)
