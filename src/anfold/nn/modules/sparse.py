"""Tables of vectors."""

from typing import Any, Self

from anfold._core.ir.dtypes import DType
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.modules._settings import add_parameter, describe
from anfold.nn.modules.module import Module
from anfold.nn.parameter import Parameter

__all__ = ["Embedding"]


class Embedding(Module):
    """A table of `num_embeddings` learnt vectors, which maps indices of [...] to [..., embedding_dim].

    The vectors start standard normal, but the one at `padding_idx` starts as zeros and is not trained. With `max_norm`,
    a vector that is looked up is first scaled, in place, to at most that `norm_type`-norm. `scale_grad_by_freq` divides
    a vector's gradient by the number of its uses in the call. `sparse=True` is not supported.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        shape = (num_embeddings, embedding_dim)
        if sparse:
            raise error(NotImplementedError, "Embedding", "sparse=True is not supported: gradients are always dense")
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise error(
                AssertionError, "Embedding", f"padding_idx {padding_idx} is not within {num_embeddings} embeddings"
            )
        if _weight is not None and _weight.shape != shape:
            raise error(AssertionError, "Embedding", f"expected a weight of {list(shape)}, got {list(_weight.shape)}")
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        if _weight is None:
            add_parameter(self, "weight", shape, device, dtype)
            self.requires_grad_(not _freeze).reset_parameters()
        else:
            self.weight = Parameter(_weight, not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:
        """A layer whose table is `embeddings`, of [count, width]. It is not trained if `freeze`."""
        if embeddings.ndim != 2:
            raise error(AssertionError, "Embedding", f"expected 2-D embeddings, got {list(embeddings.shape)}")
        count, width = embeddings.shape
        return cls(count, width, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, embeddings, freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(
            input, self.weight, self.padding_idx, self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        )

    def extra_repr(self) -> str:
        changed = describe(self, "", padding_idx=None, max_norm=None, norm_type=2, scale_grad_by_freq=False)
        return ", ".join(filter(None, [str(self.num_embeddings), str(self.embedding_dim), changed]))
