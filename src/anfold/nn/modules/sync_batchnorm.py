"""Batch normalisation across processes."""

from typing import Any

from anfold._core.ir import dtypes
from anfold._core.ops.composites import sync_batch_norm
from anfold._core.support.errors import error
from anfold._core.tensor.devices import channels_last_like
from anfold._core.tensor.dispatch import apply_all
from anfold._core.tensor.handle import Tensor
from anfold.distributed._groups import Group, ProcessGroup, joined, world
from anfold.nn.functional._normalization import affine_operands, check_channels, check_running, move_statistics
from anfold.nn.modules.batchnorm import _BatchNorm
from anfold.nn.modules.module import Module

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """Batch norm whose training statistics are those of the batches of all ranks in `process_group` together.

    The input is [batch, channels, ...], and `BatchNorm2d` explains the other arguments. The batches may differ in size,
    or be empty. The gradients of weight and bias are each rank's own share.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Group = None,
        device: Any = None,
        dtype: dtypes.DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias)
        self.process_group = process_group

    def _peers(self) -> ProcessGroup | None:
        """The group to share statistics with in this mode, if there is anyone else."""
        group = joined(self.process_group, "SyncBatchNorm") if self.training and world() else None
        return group if group and group.size() > 1 else None

    def _check_input_dim(self, input: Tensor) -> None:
        super()._check_input_dim(input)
        if input.ndim < 2 or not input._shape[1]:
            raise error(ValueError, "SyncBatchNorm", f"expected [batch, channels, ...], got {list(input.shape)}")

    def _normalize(
        self, input: Tensor, mean: Tensor | None, variance: Tensor | None, training: bool, momentum: float | Tensor
    ) -> Tensor:
        if (group := self._peers()) is None:
            return super()._normalize(input, mean, variance, training, momentum)
        name = "SyncBatchNorm"
        shape = check_channels(name, input, running_mean=mean, running_var=variance, weight=self.weight, bias=self.bias)
        check_running("batch_norm", mean, variance, True, self.eps)
        op = sync_batch_norm.SyncBatchNorm((0, *range(2, input.ndim)), group._communicator)
        affine = affine_operands(input, self.weight, self.bias, self.eps, shape)
        result, batch_mean, batch_variance, count = apply_all(op, input, *affine)
        move_statistics(name, mean, variance, batch_mean, batch_variance, count, momentum)
        return channels_last_like(result, input)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: Group = None) -> Module:
        """Replace every batch norm in `module`, or `module` itself, with one that shares its tensors."""
        converted = module
        if isinstance(module, _BatchNorm):
            settings = (module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
            converted = cls(*settings, process_group).train(module.training)
            for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
                setattr(converted, name, getattr(module, name))
        for name, child in list(module._modules.items()):
            converted.add_module(name, None if child is None else cls.convert_sync_batchnorm(child, process_group))
        return converted
