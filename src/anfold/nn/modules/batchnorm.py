"""Batch normalisation layers."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from anfold._core.functions import api
from anfold._core.functions.pointwise import widen
from anfold._core.ir import dtypes
from anfold._core.support.errors import error
from anfold._core.tensor.handle import Tensor
from anfold.nn import functional as F
from anfold.nn import init
from anfold.nn.functional._checks import check_tensors
from anfold.nn.modules._settings import describe
from anfold.nn.modules.normalization import _Affine

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]

_STATISTICS = ("running_mean", "running_var")


class _NormBase(_Affine):
    """Per-channel weights and running statistics."""

    _input_ranks: ClassVar[tuple[int, ...]] = ()  # empty allows any
    _version = 2  # as in PyTorch
    _optional_state = ("num_batches_tracked",)

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: dtypes.DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        for name in _STATISTICS:
            statistic = widen(api.empty(num_features, device=device, dtype=dtype)) if track_running_stats else None
            self.register_buffer(name, statistic)
        self.register_buffer(
            "num_batches_tracked", api.empty((), device=device, dtype=dtypes.int64) if track_running_stats else None
        )
        self._add_affine((num_features,), affine, bias, device, dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Running statistics stay float32 in a half-precision layer, where their small steps would round to nothing."""
        before = {name: self._buffers.get(name) for name in _STATISTICS}
        super()._apply(fn, recurse)
        for name, old in before.items():
            if old is not None and (new := self._buffers[name]) is not None and new.dtype in dtypes.HALVES:
                self._buffers[name] = old.to(new.device, dtypes.float32)
        return self

    def reset_running_stats(self) -> None:
        """Set the running mean to 0, the running variance to 1, and the count of batches to 0."""
        if self.track_running_stats:
            init.zeros_(self.running_mean)
            init.ones_(self.running_var)
            init.zeros_(self.num_batches_tracked)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check_input_dim(self, input: Tensor) -> None:
        check_tensors(self._get_name(), input)
        if self._input_ranks and len(input._shape) not in self._input_ranks:
            expected = " or ".join(f"{rank}D" for rank in self._input_ranks)
            raise error(
                ValueError, self._get_name(), f"expected {expected} input, got {input.ndim}D: {list(input.shape)}"
            )

    def extra_repr(self) -> str:
        first = describe(self, "eps momentum affine")
        return f"{self.num_features}, {first}, bias={self.bias is not None}, {describe(self, 'track_running_stats')}"


class _BatchNorm(_NormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        batches = self.num_batches_tracked if self.training and self.track_running_stats else None
        momentum: float | Tensor = self.momentum or 0.0
        if self.momentum is None and batches is not None:
            momentum = 1 / (batches + 1).to(dtypes.widened(self.running_mean.dtype))
        uses_running = self.track_running_stats or not self.training
        mean, variance = (self.running_mean, self.running_var) if uses_running else (None, None)
        result = self._normalize(input, mean, variance, self.training or mean is None, momentum)
        if batches is not None:  # counted last, so that a refused batch changes nothing
            batches.add_(1)
        return result

    def _normalize(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, training: bool, momentum: float | Tensor
    ) -> Tensor:
        return F.batch_norm(input, mean, variance, self.weight, self.bias, training, momentum, self.eps)


class BatchNorm1d(_BatchNorm):
    """Batch normalisation of [batch, channels] or [batch, channels, length]. `BatchNorm2d` explains the arguments."""

    _input_ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of [batch, channels, height, width].

    In training, the mean and the biased variance are those of the batch, and the running mean and unbiased variance
    move towards the batch's by the fraction `momentum` (None averages all batches equally). Evaluation uses the running
    ones. Without `track_running_stats` there are none, and both modes use the batch's.

    `num_features` is the number of channels. `affine=False` leaves out weight and bias, and `bias=False` the bias.
    """

    _input_ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Batch normalisation of [batch, channels, depth, height, width]. `BatchNorm2d` explains the arguments."""

    _input_ranks = (5,)
