"""Fully connected layers."""

from typing import Any

from anfold._core.ir.dtypes import DType
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.modules._settings import add_parameter, describe, fill_uniformly
from anfold.nn.modules.module import Module

__all__ = ["Bilinear", "Identity", "Linear"]


class Identity(Module):
    """Returns its input. It accepts any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Module):
    """`x @ weight.T + bias`, from [..., in_features] to [..., out_features].

    `weight` is [out_features, in_features], and `bias`, if wanted, [out_features]. Both start uniform within
    `1 / sqrt(in_features)` of zero.
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        add_parameter(self, "weight", (out_features, in_features), device, dtype)
        add_parameter(self, "bias", (out_features,), device, dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniformly([self.weight, self.bias], self.in_features)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{describe(self, 'in_features out_features')}, bias={self.bias is not None}"


class Bilinear(Module):
    """`x1 @ weight[k] @ x2 + bias[k]` for each of `out_features` values of k.

    The inputs are [..., in1_features] and [..., in2_features]. `weight` is [out_features, in1_features, in2_features],
    and `bias`, if wanted, [out_features]. Both start uniform within `1 / sqrt(in1_features)` of zero.
    """

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        self.in1_features, self.in2_features, self.out_features = in1_features, in2_features, out_features
        add_parameter(self, "weight", (out_features, in1_features, in2_features), device, dtype)
        add_parameter(self, "bias", (out_features,), device, dtype, bias)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fill_uniformly([self.weight, self.bias], self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"{describe(self, 'in1_features in2_features out_features')}, bias={self.bias is not None}"
