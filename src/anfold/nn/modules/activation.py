"""Activation functions as layers. As in PyTorch, attention is found here too."""

from collections.abc import Callable
from typing import Any, ClassVar

from anfold._core.ir.dtypes import DType
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.modules._attention import MultiheadAttention
from anfold.nn.modules._settings import Stateless, add_parameter, describe, settings
from anfold.nn.modules.module import Module

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "MultiheadAttention", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax",
    "Softmin", "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip


class _Plain(Stateless):
    _function: ClassVar[Callable[[Tensor], Tensor]]

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input)


class Sigmoid(_Plain):
    """`1 / (1 + exp(-x))` of each element."""

    _function = F.sigmoid


class LogSigmoid(_Plain):
    """`log(sigmoid(x))` of each element, without overflow for large negative x."""

    _function = F.logsigmoid


class Tanh(_Plain):
    """The hyperbolic tangent of each element."""

    _function = F.tanh


class Tanhshrink(_Plain):
    """`x - tanh(x)` of each element."""

    _function = F.tanhshrink


class Softsign(_Plain):
    """`x / (1 + |x|)` of each element."""

    _function = F.softsign


@settings
class _MaybeInPlace(Stateless):
    _function: ClassVar[Callable[[Tensor, bool], Tensor]]
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.inplace)


class ReLU(_MaybeInPlace):
    """`max(x, 0)` of each element. With `inplace`, the result overwrites the input."""

    _function = F.relu


class SELU(_MaybeInPlace):
    """`1.0507 * elu(x, alpha=1.6733)`, which keeps mean 0 and variance 1. `inplace` overwrites the input."""

    _function = F.selu


class SiLU(_MaybeInPlace):
    """`x * sigmoid(x)` of each element, also called swish. With `inplace`, the result overwrites the input."""

    _function = F.silu


class Mish(_MaybeInPlace):
    """`x * tanh(softplus(x))` of each element. With `inplace`, the result overwrites the input."""

    _function = F.mish


class Hardsigmoid(_MaybeInPlace):
    """`x / 6 + 1 / 2`, clamped to [0, 1]. With `inplace`, the result overwrites the input."""

    _function = F.hardsigmoid


class Hardswish(_MaybeInPlace):
    """`x * hardsigmoid(x)` of each element. With `inplace`, the result overwrites the input."""

    _function = F.hardswish


@settings
class LeakyReLU(Stateless):
    """x where it is positive, and `negative_slope * x` elsewhere. `inplace` overwrites the input."""

    _shown = "negative_slope"
    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


@settings
class _Exponential(Stateless):
    _shown = "alpha"
    alpha: float = 1.0
    inplace: bool = False


class ELU(_Exponential):
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere. `inplace` overwrites the input."""

    def forward(self, input: Tensor) -> Tensor:
        return F.elu(input, self.alpha, self.inplace)


class CELU(_Exponential):
    """x where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere. `inplace` overwrites the input."""

    def forward(self, input: Tensor) -> Tensor:
        return F.celu(input, self.alpha, self.inplace)


@settings
class GELU(Stateless):
    """x times the standard normal distribution function at x. `approximate="tanh"` uses the tanh form of it."""

    approximate: str = "none"

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


@settings
class GLU(Stateless):
    """Halves the input along `dim`, and multiplies the first half by the sigmoid of the second."""

    _shown = "dim"
    dim: int = -1

    def forward(self, input: Tensor) -> Tensor:
        return F.glu(input, self.dim)


@settings
class Hardtanh(Stateless):
    """Clamps each element to [`min_val`, `max_val`]. With `inplace`, the result overwrites the input."""

    _shown = "min_val max_val"
    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val, self.inplace)


class ReLU6(Hardtanh):
    """Clamps each element to [0, 6]. With `inplace`, the result overwrites the input."""

    _shown = ""
    min_val, max_val = 0.0, 6.0

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace


@settings
class Threshold(Stateless):
    """x where it exceeds `threshold`, and `value` elsewhere. With `inplace`, the result overwrites the input."""

    _shown = "threshold value"
    threshold: float
    value: float
    inplace: bool = False

    def forward(self, input: Tensor) -> Tensor:
        return F.threshold(input, self.threshold, self.value, self.inplace)


@settings
class Softplus(Stateless):
    """`log(1 + exp(beta * x)) / beta`, a smooth ReLU. It is x itself where `beta * x` exceeds `threshold`."""

    _shown = "beta threshold"
    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: Tensor) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@settings
class _Shrink(Stateless):
    lambd: float = 0.5

    def extra_repr(self) -> str:
        return str(self.lambd)


class Hardshrink(_Shrink):
    """x where |x| exceeds `lambd`, and 0 elsewhere."""

    def forward(self, input: Tensor) -> Tensor:
        return F.hardshrink(input, self.lambd)


class Softshrink(_Shrink):
    """Moves each element towards 0 by `lambd`, and stops at 0."""

    def forward(self, input: Tensor) -> Tensor:
        return F.softshrink(input, self.lambd)


@settings
class _OverClasses(Stateless):
    _function: ClassVar[Callable[..., Tensor]]
    _shown = "dim"
    dim: int | None = None

    def forward(self, input: Tensor) -> Tensor:
        return type(self)._function(input, self.dim, _stacklevel=5)


class Softmax(_OverClasses):
    """`exp(x) / sum(exp(x))`, with the sum along `dim`: scores become probabilities."""

    _function = F.softmax


class Softmin(_OverClasses):
    """`softmax(-x)` along `dim`: the least score gets the greatest probability."""

    _function = F.softmin


class LogSoftmax(_OverClasses):
    """`x - log(sum(exp(x)))`, with the sum along `dim`: scores become log-probabilities."""

    _function = F.log_softmax


class PReLU(Module):
    """A leaky ReLU that learns its slope, which starts at `init`.

    `num_parameters` is 1 for one slope, or the size of axis 1 of the input for a slope per channel.
    """

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Any = None, dtype: DType | None = None
    ) -> None:
        self.num_parameters, self.init = num_parameters, init
        add_parameter(self, "weight", (num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        init.constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return describe(self, "num_parameters")
