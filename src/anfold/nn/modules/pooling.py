"""Pooling layers."""

from typing import Any, ClassVar

from anfold._core.frontend.tensor import Tensor
from anfold.nn.functional import _pooling
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import Stateless, settings

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


@settings
class _PoolNd(Stateless):
    _rank: ClassVar[int]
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
        return _pooling.max_pool(self._rank, input, *window, self.ceil_mode, self.return_indices)


@settings
class _AvgPoolNd(_PoolNd):
    _shown = "kernel_size stride padding"
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor_override: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        window = (self.kernel_size, self.stride, self.padding, self.ceil_mode)
        return _pooling.average_pool(self._rank, input, *window, self.count_include_pad, self.divisor_override)


@settings
class _AdaptiveAvgPoolNd(Stateless):
    _rank: ClassVar[int]
    _shown = "output_size"
    output_size: _pooling.OutputSize

    def forward(self, input: Tensor) -> Tensor:
        return _pooling.adaptive_average_pool(self._rank, input, self.output_size)


@settings
class _AdaptiveMaxPoolNd(Stateless):
    _rank: ClassVar[int]
    _shown = "output_size"
    output_size: _pooling.OutputSize
    return_indices: bool = False

    def forward(self, input: Tensor) -> Any:
        return _pooling.adaptive_max_pool(self._rank, input, self.output_size, self.return_indices)


class MaxPool1d(_MaxPoolNd):
    _rank = 1


class MaxPool2d(_MaxPoolNd):
    _rank = 2


class MaxPool3d(_MaxPoolNd):
    _rank = 3


class AvgPool1d(_AvgPoolNd):
    _rank = 1


class AvgPool2d(_AvgPoolNd):
    _rank = 2


class AvgPool3d(_AvgPoolNd):
    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    _rank = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    _rank = 3
