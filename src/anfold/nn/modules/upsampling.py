"""Resizing layers."""

from collections.abc import Sequence

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import Stateless, describe, settings

__all__ = ["Upsample", "UpsamplingBilinear2d", "UpsamplingNearest2d"]


@settings
class Upsample(Stateless):
    """Resizes the spatial axes of [batch, channels, ...] to `size`, or by `scale_factor`.

    `functional.interpolate` explains `mode`, `align_corners` and `recompute_scale_factor`.
    """

    size: Sizes | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def __post_init__(self) -> None:
        if (factor := self.scale_factor) is not None:
            self.scale_factor = tuple(map(float, factor)) if isinstance(factor, Sequence) else float(factor)

    def forward(self, input: Tensor) -> Tensor:
        return F.interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )

    def extra_repr(self) -> str:
        return f"{describe(self, 'size' if self.scale_factor is None else 'scale_factor')}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    """Resizes [batch, channels, height, width] to `size`, or by `scale_factor`, by repeating pixels."""

    def __init__(self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """Resizes [batch, channels, height, width] to `size`, or by `scale_factor`, bilinearly with aligned corners."""

    def __init__(self, size: Sizes | None = None, scale_factor: float | Sequence[float] | None = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)
