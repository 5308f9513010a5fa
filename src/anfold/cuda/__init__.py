"""The GPU: whether there is one, its memory and its random numbers. A process uses one GPU."""

from __future__ import annotations

from anfold._core.backends.cuda import driver
from anfold._core.backends.cuda.driver import OutOfMemoryError, device_count, is_available, is_initialized
from anfold._core.backends.cuda.memory import pool
from anfold._core.functions.generators import default_generators
from anfold._core.runtime.device import CUDA
from anfold._core.support.errors import error
from anfold._core.tensor import devices
from anfold._core.tensor.devices import DeviceLike
from anfold._core.tensor.handle import Tensor
from anfold.cuda import amp
from anfold.cuda._events import Event

__all__ = [
    "Event", "OutOfMemoryError", "amp", "current_device", "device_count", "empty_cache", "get_device_capability",
    "get_device_name", "get_rng_state", "initial_seed", "is_available", "is_bf16_supported", "is_initialized",
    "manual_seed", "manual_seed_all", "max_memory_allocated", "mem_get_info", "memory_allocated", "memory_reserved",
    "reset_peak_memory_stats", "set_device", "set_rng_state", "synchronize",
]  # fmt: skip

_FIRST_WITH_BFLOAT16 = (8, 0)


def _index(device: DeviceLike | None) -> int:
    named = devices.device("cuda" if device is None else device)
    if named.type != "cuda":
        raise error(ValueError, "cuda", f"expected a cuda device, got {device}")
    return driver.device_index() if named.index is None else named.index


def _is_own(device: DeviceLike | None) -> bool:
    """Whether a visible GPU is the one that this process uses or would take. It has nothing on the others."""
    if device is not None:
        driver.device_at(_index(device))
    return _index(device) == driver.device_index()


def _check(device: DeviceLike) -> None:
    if not _is_own(device):
        driver.take_device(_index(device))


def _gpu(device: DeviceLike | None) -> driver.Gpu:
    driver.take_device(_index(device))
    return driver.gpu()


def current_device() -> int:
    """The index of the GPU that this process uses, or would take."""
    driver.started()
    return driver.device_index()


def set_device(device: DeviceLike) -> None:
    """Choose this process's GPU, before anything else uses one. As in PyTorch, a negative index does nothing."""
    if not isinstance(device, int) or device >= 0:
        _gpu(device)


def get_device_name(device: DeviceLike | None = None) -> str:
    """The product name of the GPU `device`, by default this process's."""
    return driver.device_name(_index(device))


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """The compute capability of the GPU `device`, by default this process's, as (major, minor)."""
    return driver.capability(driver.device_at(_index(device)))


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether there is a GPU that can compute in bfloat16; without `including_emulation`, in hardware."""
    return is_available() and (including_emulation or get_device_capability() >= _FIRST_WITH_BFLOAT16)


def synchronize(device: DeviceLike | None = None) -> None:
    """Wait for all queued work. Raises the error of any check that failed in it, such as that of an index."""
    if _is_own(device):
        _gpu(device).synchronize()


def memory_allocated(device: DeviceLike | None = None) -> int:
    """The bytes that tensors and tapes hold."""
    return pool.live_bytes * _is_own(device)


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The peak of `memory_allocated` since the process started, or since `reset_peak_memory_stats`."""
    return pool.peak_bytes * _is_own(device)


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Start `max_memory_allocated` again from what is allocated now."""
    if _is_own(device):
        pool.peak_bytes = pool.live_bytes


def memory_reserved(device: DeviceLike | None = None) -> int:
    """The bytes taken from the driver: for tensors, for the scratch memory of programs, and kept for reuse."""
    return pool.held_bytes() if _is_own(device) and is_initialized() else 0


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The free and the total bytes of the GPU."""
    free, total = _gpu(device).call("cuMemGetInfo")
    return free, total


def empty_cache() -> None:
    """Give unused memory back to the driver. Nothing happens if the GPU has not been used."""
    if is_initialized():
        pool.release()


def manual_seed(seed: int) -> None:
    """Seed the GPU's default generator. As in PyTorch, this needs no GPU."""
    default_generators[CUDA].manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """The same as `manual_seed`, since a process uses one GPU."""
    manual_seed(seed)


def initial_seed() -> int:
    """The seed that the GPU's default generator last started from."""
    return default_generators[CUDA].initial_seed()


def get_rng_state(device: DeviceLike = "cuda") -> Tensor:
    """The state of the GPU's default generator, as a uint8 tensor for `set_rng_state`."""
    _check(device)
    return default_generators[CUDA].get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "cuda") -> None:
    """Put the GPU's default generator back into `new_state`, which `get_rng_state` gave."""
    _check(device)
    default_generators[CUDA].set_state(new_state)
