"""Moving elements between channels and space."""

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.modules._settings import Stateless, settings

__all__ = ["PixelShuffle", "PixelUnshuffle"]


@settings
class PixelShuffle(Stateless):
    _shown = "upscale_factor"
    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


@settings
class PixelUnshuffle(Stateless):
    _shown = "downscale_factor"
    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)
