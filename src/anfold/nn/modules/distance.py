"""Distances between vectors."""

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.modules._settings import settings
from anfold.nn.modules.module import Module

__all__ = ["CosineSimilarity", "PairwiseDistance"]


@settings
class CosineSimilarity(Module):
    """The cosine of the angle between the vectors along `dim` of two inputs. A norm counts as at least `eps`."""

    dim: int = 1
    eps: float = 1e-8

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)


class PairwiseDistance(Module):
    """The `p`-norm of `x1 - x2 + eps` along the last axis, which `keepdim` keeps with size 1."""

    def __init__(self, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> None:
        self.norm, self.eps, self.keepdim = p, eps, keepdim

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.pairwise_distance(x1, x2, self.norm, self.eps, self.keepdim)
