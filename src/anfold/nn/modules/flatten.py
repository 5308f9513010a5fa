"""Joining and splitting axes."""

from collections.abc import Sequence

from anfold._core.tensor.handle import Tensor
from anfold.nn.modules._settings import Stateless, settings

__all__ = ["Flatten", "Unflatten"]


@settings
class Flatten(Stateless):
    """Joins the axes from `start_dim` to `end_dim`, both included, into one. By default the batch axis stays."""

    _shown = "start_dim end_dim"
    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


@settings
class Unflatten(Stateless):
    """Splits the axis `dim` into axes of `unflattened_size`, in which one size may be -1."""

    _shown = "dim unflattened_size"
    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)
