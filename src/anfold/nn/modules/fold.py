"""Cutting images into patches, and adding patches up."""

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import Stateless, settings

__all__ = ["Fold", "Unfold"]


@settings
class Unfold(Stateless):
    """Cuts [batch, channels, height, width] into patches, as [batch, channels * patch elements, positions].

    The patches are the windows of a `Conv2d` with this `kernel_size`, `dilation`, `padding` and `stride`.
    """

    _shown = "kernel_size dilation padding stride"
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@settings
class Fold(Stateless):
    """Adds up patches of [batch, channels * patch elements, positions] into [batch, channels, *output_size].

    It is the transpose of the `Unfold` with this `kernel_size`, `dilation`, `padding` and `stride`.
    """

    _shown = "output_size kernel_size dilation padding stride"
    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
