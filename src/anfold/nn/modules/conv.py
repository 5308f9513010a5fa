"""Convolution layers."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.ops.composites.convolution import Sliding
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import Sizes, batched, check_choice, per_axis
from anfold.nn.functional._convolution import padding_pairs, transposed_space
from anfold.nn.modules._settings import add_parameter, describe, fill_uniformly
from anfold.nn.modules.module import Module

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    _rank: ClassVar[int]
    _function: ClassVar[Callable[..., Tensor]]
    transposed: ClassVar[bool] = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        name = self._get_name()
        if groups < 1 or in_channels % groups or out_channels % groups:
            channels = f"in_channels {in_channels} and out_channels {out_channels}"
            raise error(ValueError, name, f"{channels} must be divisible by a positive number of groups, got {groups}")
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        check_choice(name, "padding_mode", padding_mode, modes)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.groups, self.padding_mode = groups, padding_mode
        self.kernel_size, self.stride = self._per_axis("kernel_size", kernel_size), self._per_axis("stride", stride)
        self.dilation, self.output_padding = self._per_axis("dilation", dilation), (0,) * self._rank
        self.padding: Any = padding if isinstance(padding, str) else self._per_axis("padding", padding)
        if isinstance(padding, str):
            check_choice(name, "padding", padding, ("valid", "same"))
            if padding == "same" and max(self.stride) > 1:
                raise error(ValueError, name, "padding='same' is not supported for strided convolutions")
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        add_parameter(self, "weight", (first, second // groups, *self.kernel_size), device, dtype)
        add_parameter(self, "bias", (out_channels,), device, dtype, bias)
        self.reset_parameters()

    def _per_axis(self, name: str, value: Sizes) -> Ints:
        return per_axis(self._get_name(), name, value, self._rank)

    def reset_parameters(self) -> None:
        fill_uniformly([self.weight, self.bias], math.prod(self.weight.shape[1:]))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        window = describe(self, "kernel_size stride", padding=zeros, dilation=ones, output_padding=zeros, groups=1)
        parts = [window, "bias=False" if self.bias is None else "", describe(self, "", padding_mode="zeros")]
        return ", ".join([str(self.in_channels), str(self.out_channels), *filter(None, parts)])


class _Conv(_ConvNd):
    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            pairs = padding_pairs(self._get_name(), padding, self.kernel_size, self.stride, self.dilation)
            input, padding = F.pad(input, [amount for pair in pairs[::-1] for amount in pair], self.padding_mode), 0
        return type(self)._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _ConvTransposeNd(_ConvNd):
    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        padding = self._per_axis("padding", padding)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = self._per_axis("output_padding", output_padding)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> Ints:
        name, rank = self._get_name(), self._rank
        sliding = Sliding(self.stride, tuple(zip(self.padding, self.padding)), self.dilation)
        least = transposed_space(sliding, batched(name, input, rank)._shape[2:], self.kernel_size)
        extra = tuple(size - extent for size, extent in zip(output_size[-rank:], least))
        if len(output_size) not in (rank, input.ndim) or not all(
            0 <= more < step for more, step in zip(extra, self.stride)
        ):
            raise error(
                ValueError, name, f"output_size must be {list(least)} or less than a stride more, got {output_size}"
            )
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        return type(self)._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class Conv1d(_Conv):
    """Convolution of [batch, in_channels, length] with learnt filters. `Conv2d` explains the arguments."""

    _rank, _function = 1, F.conv1d


class Conv2d(_Conv):
    """Slides `out_channels` learnt filters of `kernel_size` over [batch, in_channels, height, width].

    The batch axis is optional, and each size is one int or one per spatial axis. The filters move by `stride`, their
    taps lie `dilation` apart, and the input gains `padding` on both sides ("same" keeps its size, "valid" adds none).
    An axis of n elements gives `(n + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1`.

    `padding_mode` is "zeros", "reflect", "replicate" or "circular". With `groups`, the channels form that many separate
    convolutions. `weight` is [out_channels, in_channels / groups, *kernel_size], and `bias`, if wanted, [out_channels].
    Both start uniform within `1 / sqrt(elements of a filter)` of zero.
    """

    _rank, _function = 2, F.conv2d


class Conv3d(_Conv):
    """Convolution of [batch, in_channels, depth, height, width]. `Conv2d` explains the arguments."""

    _rank, _function = 3, F.conv3d


class ConvTranspose1d(_ConvTransposeNd):
    """Transposed convolution of [batch, in_channels, length]. `ConvTranspose2d` explains the arguments."""

    _rank, _function = 1, F.conv_transpose1d


class ConvTranspose2d(_ConvTransposeNd):
    """The transpose of `Conv2d`: each element of [batch, in_channels, height, width] adds a filter to the result.

    `kernel_size`, `stride`, `padding`, `dilation` and `groups` describe the convolution that is transposed, so an axis
    of n elements gives `(n - 1) * stride - 2 * padding + dilation * (kernel_size - 1) + output_padding + 1`. A strided
    convolution maps several sizes to one; `output_padding`, or a call's `output_size`, picks among them.

    `weight` is [in_channels, out_channels / groups, *kernel_size], and `bias`, if wanted, [out_channels].
    `padding_mode` must be "zeros".
    """

    _rank, _function = 2, F.conv_transpose2d


class ConvTranspose3d(_ConvTransposeNd):
    """Transposed convolution of [batch, in_channels, depth, height, width]. See `ConvTranspose2d` for arguments."""

    _rank, _function = 3, F.conv_transpose3d
