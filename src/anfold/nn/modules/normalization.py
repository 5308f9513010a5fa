"""Normalisation layers that keep no statistics."""

from typing import Any

from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.functional._checks import Sizes
from anfold.nn.modules._settings import add_parameter, describe, settings
from anfold.nn.modules.module import Module

__all__ = ["GroupNorm", "LayerNorm", "LocalResponseNorm", "RMSNorm"]


class _Affine(Module):
    """A layer with an optional weight, which starts at 1, and an optional bias, which starts at 0."""

    def _add_affine(self, shape: Ints, affine: bool, bias: bool, device: Any, dtype: DType | None) -> None:
        add_parameter(self, "weight", shape, device, dtype, affine)
        add_parameter(self, "bias", shape, device, dtype, affine and bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


def _as_shape(sizes: Any) -> Ints:
    return tuple(sizes) if hasattr(sizes, "__iter__") else (sizes,)


class LayerNorm(_Affine):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with the mean and biased variance of the last axes.

    `normalized_shape` gives the sizes of those axes, and is the shape of weight and bias. `elementwise_affine=False`
    leaves out both, and `bias=False` the bias.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _as_shape(normalized_shape), eps, elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {describe(self, 'eps elementwise_affine')}, bias={self.bias is not None}"


class RMSNorm(_Affine):
    """`x / sqrt(mean(x ** 2) + eps) * weight`, with the mean over the last axes, of sizes `normalized_shape`.

    `eps` defaults to the precision of float32, or of float64 for such input. `elementwise_affine=False` leaves out the
    weight.
    """

    def __init__(
        self,
        normalized_shape: Sizes,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = _as_shape(normalized_shape), eps, elementwise_affine
        self._add_affine(self.normalized_shape, elementwise_affine, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, {describe(self, 'eps elementwise_affine')}"


class GroupNorm(_Affine):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for an input of [batch, num_channels, ...].

    The channels form `num_groups` consecutive groups, and each group of each sample has its own mean and variance.
    Weight and bias have an element per channel. `affine=False` leaves out both, and `bias=False` the bias.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise error(
                ValueError, "GroupNorm", f"num_channels {num_channels} must be divisible by num_groups {num_groups}"
            )
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self._add_affine((num_channels,), affine, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, {describe(self, 'eps affine')}, bias={self.bias is not None}"


@settings
class LocalResponseNorm(Module):
    """`x / (k + alpha * m) ** beta`, where m is the mean square over `size` neighbouring channels (axis 1)."""

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, {describe(self, 'alpha beta k')}"
