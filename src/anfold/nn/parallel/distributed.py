"""Data-parallel training: each rank has a copy of the model and a part of the batch."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from anfold._core.differentiation.mode import grad_mode
from anfold._core.functions import api
from anfold._core.functions.exchange import values_of
from anfold._core.ops.primitives.collectives import (
    AllGather,
    AverageGradients,
    BroadcastFrom,
    BroadcastTogether,
)
from anfold._core.support.errors import error
from anfold._core.support.foreign import type_name
from anfold._core.tensor.backward import backward_observers
from anfold._core.tensor.devices import DeviceLike
from anfold._core.tensor.dispatch import apply, apply_all
from anfold._core.tensor.handle import Tensor
from anfold._core.transforms.trees import flatten, unflatten
from anfold.cuda import current_device
from anfold.distributed._groups import Group, joined, take_gpu
from anfold.nn.modules.module import Module
from anfold.nn.modules.sync_batchnorm import SyncBatchNorm

__all__ = ["DistributedDataParallel"]

NAME = "DistributedDataParallel"
BUCKET_CAP_MB = 25

Usage = tuple[bool, ...]  # for each trained parameter: does it have a gradient?


class DistributedDataParallel(Module):
    """Starts every rank's `module` from the first rank's state, and averages its gradients after each `backward`.

    With `broadcast_buffers`, the ranks then also take the first rank's buffers. `gradient_as_bucket_view` is a hint,
    and `static_graph` allows unused parameters as `find_unused_parameters` does. With `device_ids`, which names the
    module's GPU, the arguments of `forward` are moved there.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        dim: int = 0,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        process_group: Group = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
    ) -> None:
        for name, value in dict(dim=dim, check_reduction=check_reduction).items():
            if value:
                raise error(NotImplementedError, NAME, f"{name}={value!r} is not supported")
        if not isinstance(module, Module):
            raise error(TypeError, NAME, f"expected a module, got {type_name(module)}")
        if not any(parameter.requires_grad for parameter in module.parameters()):
            raise error(RuntimeError, NAME, "is not needed, since no parameter of the module requires a gradient")
        if bucket_cap_mb is not None and not bucket_cap_mb >= 0:
            raise error(ValueError, NAME, f"bucket_cap_mb must not be negative, got {bucket_cap_mb}")
        _check_devices(module, device_ids or (), output_device)
        self.device_ids = [current_device()] if device_ids else None
        self.module, self.process_group = module, joined(process_group, NAME)
        self.broadcast_buffers, self.find_unused_parameters = broadcast_buffers, find_unused_parameters or static_graph
        self.bucket_bytes_cap = int((BUCKET_CAP_MB if bucket_cap_mb is None else bucket_cap_mb) * 2**20)
        self.require_backward_grad_sync = True
        self.process_group._for_gradients()
        if init_sync and self.process_group.size() > 1:
            self._start_alike()
        backward_observers[self] = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        backward_observers[self] = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.device_ids:
            leaves: list[Any] = []
            structure = flatten((args, kwargs), leaves)
            if any(isinstance(leaf, Tensor) and not leaf.is_cuda for leaf in leaves):
                args, kwargs = unflatten(structure, (x.cuda() if isinstance(x, Tensor) else x for x in leaves))
        return self.module(*args, **kwargs)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside, `backward` only accumulates this rank's gradients. The next one outside averages the totals."""
        before, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = before

    def _start_alike(self) -> None:
        peers, buffers = self.process_group._communicator, self.module.named_buffers() if self.broadcast_buffers else ()
        tensors = dict([*self.module.named_parameters(), *buffers])
        with grad_mode(False):
            for name, tensor in tensors.items():
                label = f"{NAME}(first broadcast of {name}, one of {len(tensors)} tensors)"
                tensor._assign(apply(BroadcastFrom(peers, label, 0), tensor), NAME)

    def _after_backward(self, reached: Collection[int]) -> None:
        trained = {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}
        if not any(id(parameter) in reached for parameter in trained.values()):
            return
        if not self.require_backward_grad_sync:
            return
        unused = [name for name, parameter in trained.items() if parameter.grad is None]
        if unused and not self.find_unused_parameters:
            message = f"no gradient reached {', '.join(unused)}. Pass find_unused_parameters=True if that is intended"
            raise error(RuntimeError, NAME, message)
        if self.process_group.size() > 1:
            with grad_mode(False):
                self._average(list(reversed(trained.values())), zlib.crc32(" ".join(trained).encode()))
                self._share_buffers()

    def _average(self, parameters: Sequence[Tensor], names: int) -> None:
        """`parameters` come last layer first, as their gradients do. `names` is a checksum of their names."""
        own = [parameter.grad for parameter in parameters]
        used = tuple(gradient is not None for gradient in own)
        if self.find_unused_parameters:
            used = self._usage_of_all(used)
        op = AverageGradients(self.process_group._for_gradients(), f"{NAME}#{names:08x}", self.bucket_bytes_cap)
        sent = [api.zeros_like(x) if gradient is None else gradient for x, gradient in zip(parameters, own)]
        for parameter, gradient, mean, wanted in zip(parameters, own, apply_all(op, *sent), used):
            if gradient is not None:
                gradient._assign(mean, NAME)
            elif wanted:
                parameter.grad = mean

    def _usage_of_all(self, own: Usage) -> Usage:
        """The parameters that any rank used."""
        gather = AllGather(self.process_group._communicator, f"{NAME}(used parameters)")
        return tuple(map(any, zip(*values_of(apply(gather, api.tensor(own)), "find_unused_parameters").tolist())))

    def _share_buffers(self) -> None:
        """Those of batch norms that are synchronised over the same ranks are equal already."""
        peers, buffers = self.process_group._communicator, {}
        for module in self.module.modules() if self.broadcast_buffers else ():
            group = module._peers() if isinstance(module, SyncBatchNorm) else None
            if group is None or group._communicator.ranks != peers.ranks:
                buffers.update({id(buffer): buffer for buffer in module.buffers(recurse=False)})
        if buffers:
            shared = apply_all(BroadcastTogether(peers, f"{NAME}(buffers)"), *buffers.values())
            for buffer, value in zip(buffers.values(), shared):
                buffer._assign(value, NAME)


def _check_devices(module: Module, device_ids: Sequence[DeviceLike], output_device: DeviceLike | None) -> None:
    named = [*device_ids, *([] if output_device is None else [output_device])]
    if len(device_ids) > 1:
        raise error(ValueError, NAME, f"device_ids can name only this process's GPU, got {list(device_ids)}")
    if named and not all(parameter.is_cuda for parameter in module.parameters()):
        raise error(ValueError, NAME, "device_ids and output_device are only for a module that is on the GPU")
    for device in named:
        take_gpu(device, "each of device_ids and output_device")
