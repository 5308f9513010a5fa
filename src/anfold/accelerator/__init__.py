"""The accelerator, whatever its kind. The one kind that Anfold has is an NVIDIA GPU, so these ask `anfold.cuda`."""

from __future__ import annotations

from anfold import cuda
from anfold._core.tensor.devices import DeviceLike, device

__all__ = [
    "current_accelerator", "current_device_index", "device_count", "empty_cache", "is_available",
    "max_memory_allocated", "memory_allocated", "memory_reserved", "reset_peak_memory_stats", "set_device_index",
    "synchronize",
]  # fmt: skip


def is_available() -> bool:
    """Whether this process can put tensors on an accelerator."""
    return cuda.is_available()


def device_count() -> int:
    """How many accelerators this process sees."""
    return cuda.device_count()


def current_accelerator(check_available: bool = False) -> device | None:
    """The accelerator's kind, as a device without an index, or None if there is none.

    PyTorch answers by how it was built unless `check_available`. Anfold has one build, so it always checks.
    """
    return device("cuda") if is_available() else None


def current_device_index() -> int:
    """The index of the accelerator that this process uses, or would take."""
    return cuda.current_device()


def set_device_index(device: DeviceLike, /) -> None:
    """Choose this process's accelerator, before anything else uses one. A negative index does nothing."""
    cuda.set_device(device)


def synchronize(device: DeviceLike | None = None, /) -> None:
    """Wait for all the work that is queued on the accelerator."""
    cuda.synchronize(device)


def empty_cache() -> None:
    """Give the accelerator's unused memory back to its driver."""
    cuda.empty_cache()


def memory_allocated(device_index: DeviceLike | None = None, /) -> int:
    """The bytes that tensors and tapes hold on the accelerator."""
    return cuda.memory_allocated(device_index)


def max_memory_allocated(device_index: DeviceLike | None = None, /) -> int:
    """The peak of `memory_allocated` since the process started, or since `reset_peak_memory_stats`."""
    return cuda.max_memory_allocated(device_index)


def memory_reserved(device_index: DeviceLike | None = None, /) -> int:
    """The bytes taken from the accelerator's driver, whether they are in use or kept for reuse."""
    return cuda.memory_reserved(device_index)


def reset_peak_memory_stats(device_index: DeviceLike | None = None, /) -> None:
    """Start `max_memory_allocated` again from what is allocated now."""
    cuda.reset_peak_memory_stats(device_index)
