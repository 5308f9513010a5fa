"""Cutting images into patches, and adding patches up."""

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import Stateless, settings

__all__ = ["Fold", "Unfold"]


@settings
class Unfold(Stateless):
    _shown = "kernel_size dilation padding stride"
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


@settings
class Fold(Stateless):
    _shown = "output_size kernel_size dilation padding stride"
    output_size: Sizes
    kernel_size: Sizes
    dilation: Sizes = 1
    padding: Sizes = 0
    stride: Sizes = 1

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)
