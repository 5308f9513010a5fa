"""Moving elements between channels and space."""

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.modules._settings import Stateless, settings

__all__ = ["PixelShuffle", "PixelUnshuffle"]


@settings
class PixelShuffle(Stateless):
    """Rearranges [..., c * r * r, height, width] into [..., c, height * r, width * r], with r = `upscale_factor`."""

    _shown = "upscale_factor"
    upscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


@settings
class PixelUnshuffle(Stateless):
    """Rearranges [..., c, height * r, width * r] into [..., c * r * r, height, width], with r = `downscale_factor`."""

    _shown = "downscale_factor"
    downscale_factor: int

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)
