"""Pooling layers."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes
from anfold.nn.functional._pooling import OutputSize, average_pool
from anfold.nn.modules._settings import Stateless, settings

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d", "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d", "MaxPool1d", "MaxPool2d", "MaxPool3d",
]  # fmt: skip


@settings
class _PoolNd(Stateless):
    _function: ClassVar[Callable[..., Any]]
    kernel_size: Sizes
    stride: Sizes | None = None
    padding: Sizes = 0

    def __post_init__(self) -> None:
        self.stride = self.kernel_size if self.stride is None else self.stride


@settings
class _MaxPoolNd(_PoolNd):
    _shown = "kernel_size stride padding dilation ceil_mode"
    dilation: Sizes = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def forward(self, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return type(self)._function(input, *window, self.ceil_mode, self.return_indices)


@settings
class _AvgPoolNd(_PoolNd):
    _function: ClassVar[Callable[..., Tensor]]
    _shown = "kernel_size stride padding"
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return type(self)._function(input, *window, self.count_include_pad, self.divisor_override)


@settings
class _AdaptiveAvgPoolNd(Stateless):
    _function: ClassVar[Callable[..., Tensor]]
    _shown = "output_size"
    output_size: OutputSize

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.output_size)


@settings
class _AdaptiveMaxPoolNd(Stateless):
    _function: ClassVar[Callable[..., Any]]
    _shown = "output_size"
    output_size: OutputSize
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return type(self)._function(input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPoolNd):
    """The maximum of each window of [batch, channels, length]. `MaxPool2d` explains the arguments."""

    _function = F.max_pool1d


class MaxPool2d(_MaxPoolNd):
    """The maximum of each window of `kernel_size` in [batch, channels, height, width], with or without the batch.

    Windows lie `stride` apart, by default their own size, and their taps `dilation` apart. `padding` extends both sides
    with elements that never win. `ceil_mode` keeps a last window that only partly fits. `return_indices` also gives
    each maximum's index in its flattened channel.
    """

    _function = F.max_pool2d


class MaxPool3d(_MaxPoolNd):
    """The maximum of each window of [batch, channels, depth, height, width]. `MaxPool2d` explains the arguments."""

    _function = F.max_pool3d


class AvgPool1d(_AvgPoolNd):
    """The mean of each window of [batch, channels, length]. `AvgPool2d` explains the arguments."""

    _function = functools.partial(average_pool, 1)  # `F.avg_pool1d` takes no divisor


class AvgPool2d(_AvgPoolNd):
    """The mean of each window of `kernel_size` in [batch, channels, height, width], with or without the batch.

    Windows lie `stride` apart, by default their own size. `padding` adds zeros on both sides, which count towards the
    mean if `count_include_pad`. `ceil_mode` keeps a last window that only partly fits. `divisor_override` divides each
    sum in the place of the count.
    """

    _function = F.avg_pool2d


class AvgPool3d(_AvgPoolNd):
    """The mean of each window of [batch, channels, depth, height, width]. `AvgPool2d` explains the arguments."""

    _function = F.avg_pool3d


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Resizes the last axis to `output_size`, by the means of evenly spread windows."""

    _function = F.adaptive_avg_pool1d


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Resizes the last two axes to `output_size`, by the means of evenly spread windows. None keeps a size."""

    _function = F.adaptive_avg_pool2d


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Resizes the last three axes to `output_size`, by the means of evenly spread windows. None keeps a size."""

    _function = F.adaptive_avg_pool3d


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Resizes the last axis to `output_size` by the maxima of windows. `return_indices` also gives their indices."""

    _function = F.adaptive_max_pool1d


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Resizes the last two axes to `output_size` by the maxima of windows. `return_indices` adds their flat indices."""

    _function = F.adaptive_max_pool2d


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Resizes the last three axes to `output_size` by the maxima of windows. `return_indices` adds flat indices."""

    _function = F.adaptive_max_pool3d
