"""PyTorch's side of each kind of device. The rest of this package names none."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
import torch

from anfold._core.runtime.backend import Lender
from anfold._core.runtime.device import CPU, CUDA, Device
from anfold._core.support.errors import PerformanceWarning
from anfold._core.support.settings import GpuFlags
from anfold._pytorch import private
from anfold._pytorch.deferred import RefusedError
from anfold._pytorch.masks import keep_mask

HOST = torch.device("cpu")


class TorchDevice:
    """The CPU, and what every device has to offer."""

    ours: Device = CPU
    lender: Lender | None = None
    queues = False  # whether its work runs later, so that the host must not look at values

    def __init__(self, theirs: torch.device) -> None:
        self.theirs = theirs

    def switches(self) -> Hashable:
        """The settings of PyTorch that a program for this device depends on."""
        return None

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Memory for a trial call. The system provides a page of it only once that page is written."""
        if not count:
            return torch.empty(0, dtype=dtype, device=HOST)
        return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype)

    def keep_mask(self, like: torch.Tensor, drop: float, in_place: bool) -> torch.Tensor:
        """Draw the elements that dropout keeps of a tensor with the shape, strides and dtype of the empty `like`."""
        return keep_mask(like.shape, like.stride(), 1 - drop)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """For ops on our own tensors, which come after PyTorch's work so far and before its later work."""
        yield
        self.ours.backend.synchronize()


class Gpu(TorchDevice):
    """An NVIDIA GPU. Its programs use PyTorch's current stream and its allocator."""

    ours, queues = CUDA, True

    def __init__(self, theirs: torch.device) -> None:
        super().__init__(theirs)
        self.lender = self
        self.ours.backend.take(theirs.index)

    def switches(self) -> GpuFlags:
        cudnn = torch.backends.cudnn
        precision = "high" if private.allows_tf32("matmul") else "highest"
        deterministic = torch.are_deterministic_algorithms_enabled()
        return GpuFlags(deterministic, precision, private.allows_tf32("conv"), cudnn.enabled, cudnn.deterministic)

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(count, dtype=dtype, device=self.theirs)

    def keep_mask(self, like: torch.Tensor, drop: float, in_place: bool) -> torch.Tensor:
        like = torch.empty_like(like, device=self.theirs)
        return like.bernoulli_(1 - drop).bool() if in_place else torch.native_dropout(like, drop, True)[1]

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        torch.cuda.current_stream(self.theirs).synchronize()
        with super().in_order():
            yield

    def stream(self) -> int:
        return int(private.current_stream(self.theirs.index))

    def allocate(self, nbytes: int) -> tuple[object, int]:
        block = torch.empty(nbytes, dtype=torch.uint8, device=self.theirs)
        return block, block.data_ptr()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._side_stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph.replay

    @functools.cached_property
    def _side_stream(self) -> Any:
        return torch.cuda.Stream(self.theirs)  # type: ignore[no-untyped-call]

    @functools.cached_property
    def _pool(self) -> Any:
        """All graphs share their temporary memory, since one runs at a time and leaves nothing there."""
        self._memory = torch.cuda.MemPool()
        return self._memory.id


known: dict[torch.device, TorchDevice | str] = {HOST: TorchDevice(HOST)}  # or why a device is left to PyTorch


def device_for(theirs: torch.device) -> TorchDevice:
    if theirs.type == "cpu":
        theirs = HOST
    elif theirs.type == "cuda" and theirs.index is None:
        theirs = torch.device("cuda", torch.cuda.current_device())
    found = known.get(theirs) or known.setdefault(theirs, _open(theirs))
    if isinstance(found, str):
        raise RefusedError(found)
    return found


def _open(theirs: torch.device) -> TorchDevice | str:
    if theirs.type != "cuda" or torch.version.hip:
        return f"a tensor on {theirs}"
    try:
        return Gpu(theirs)
    except (ImportError, RuntimeError) as cause:
        message = f"anfold.jit leaves the tensors on {theirs} to PyTorch: {cause}"
        warnings.warn(message, PerformanceWarning, stacklevel=2)
        return f"a tensor on {theirs}"
