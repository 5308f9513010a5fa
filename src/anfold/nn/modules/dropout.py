"""Dropout layers. They do nothing in evaluation mode."""

from collections.abc import Callable
from typing import ClassVar

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import check_probability
from anfold.nn.modules._settings import describe, settings
from anfold.nn.modules.module import Module

__all__ = ["AlphaDropout", "Dropout", "Dropout1d", "Dropout2d", "Dropout3d"]


@settings
class _DropoutNd(Module):
    _function: ClassVar[Callable[[Tensor, float, bool, bool], Tensor]]
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability(self._get_name(), self.p)

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return describe(self, "p inplace")


class Dropout(_DropoutNd):
    """In training, zeroes each element with probability `p` and divides the others by `1 - p`.

    With `inplace`, the result overwrites the input. In evaluation mode the input passes unchanged.
    """

    _function = F.dropout


class Dropout1d(_DropoutNd):
    """Like `Dropout`, but zeroes whole channels of [batch, channels, length], each with probability `p`."""

    _function = F.dropout1d


class Dropout2d(_DropoutNd):
    """Like `Dropout`, but zeroes whole channels of [batch, channels, height, width], each with probability `p`."""

    _function = F.dropout2d


class Dropout3d(_DropoutNd):
    """Like `Dropout`, but zeroes whole channels of [batch, channels, depth, height, width], with probability `p`."""

    _function = F.dropout3d


class AlphaDropout(_DropoutNd):
    """Dropout with probability `p` for SELU networks: it keeps mean 0 and variance 1. `inplace` has no effect."""

    def forward(self, input: Tensor) -> Tensor:
        return F.alpha_dropout(input, self.p, self.training)  # as in PyTorch, never in place
