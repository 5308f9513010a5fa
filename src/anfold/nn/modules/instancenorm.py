"""Instance normalisation layers."""

from typing import Any

from anfold._core.ir.dtypes import DType
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn.functional._checks import batched, batched_like
from anfold.nn.modules.batchnorm import _NormBase

__all__ = ["InstanceNorm1d", "InstanceNorm2d", "InstanceNorm3d"]


class _InstanceNorm(_NormBase):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        x = batched(self._get_name(), input, self._input_ranks[0] - 1)
        state = (self.running_mean, self.running_var, self.weight, self.bias)
        own = self.training or not self.track_running_stats
        return batched_like(F.instance_norm(x, *state, own, self.momentum or 0.0, self.eps), input)


class InstanceNorm1d(_InstanceNorm):
    """Instance normalisation of [batch, channels, length]. `InstanceNorm2d` explains the arguments."""

    _input_ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """`(x - mean) / sqrt(variance + eps)` over each channel of each sample of [batch, channels, height, width].

    The batch axis is optional, and `num_features` is the number of channels. `affine` adds a learnt weight per channel
    and, if `bias`, a bias. With `track_running_stats`, training moves running statistics by the fraction `momentum`,
    and evaluation uses those.
    """

    _input_ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Instance normalisation of [batch, channels, depth, height, width]. `InstanceNorm2d` explains the arguments."""

    _input_ranks = (4, 5)
