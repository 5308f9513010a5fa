"""The GPU: its context, the one stream that all work is queued on, and the failures that kernels have recorded."""

import array
import functools
import os
import threading
from typing import Any

from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source, error
from anfold._core.support.nvidia import UnavailableError, package

LEAST_DRIVER = 13_000  # code from NVRTC 13 loads on any driver for CUDA 13
LEAST_ARCHITECTURE = 75  # the oldest that NVRTC 13 compiles for
BUS_NAME_BYTES = 32
OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
NOT_READY = 600  # CUDA_ERROR_NOT_READY
FAILED_CHECK, FAILED_VALUE, CALL_FAILED, STATUS_WORDS = range(4)  # the prelude's Status

lock = threading.RLock()  # held while queueing work that shares scratch memory or kernel arguments


class OutOfMemoryError(RuntimeError):
    """The GPU's memory is full."""


def checked(module: Any, function: str, *arguments: Any) -> Any:
    """Call the driver or NVRTC, whose bindings return a status followed by any result."""
    status, *results = getattr(module, function)(*arguments)
    if status:
        full = function.startswith("cu") and status == OUT_OF_MEMORY
        raise error(OutOfMemoryError if full else RuntimeError, "cuda", f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def started() -> Any:
    """The driver's bindings, once it has found a GPU."""
    api = package("cuda.bindings.driver")
    try:
        checked(api, "cuInit", 0)
        version = checked(api, "cuDriverGetVersion")
    except RuntimeError as failure:
        message = f"no NVIDIA GPU can be used ({str(failure).splitlines()[0]}). Install NVIDIA's driver, 580 or later"
        raise error(UnavailableError, "cuda", message) from None
    if version < LEAST_DRIVER:
        found = f"{version // 1000}.{version % 1000 // 10}"
        raise error(UnavailableError, "cuda", f"the driver supports CUDA {found}. Install driver 580 or later")
    return api


def is_available() -> bool:
    try:
        started()
    except UnavailableError:
        return False
    return True


def device_count() -> int:
    return int(checked(started(), "cuDeviceGetCount")) if is_available() else 0


def device_at(index: int) -> Any:
    """The driver's handle of a visible GPU. Asking about one does not take it."""
    api = started()
    if not 0 <= index < device_count():
        raise error(RuntimeError, "cuda", f"invalid device ordinal {index}: this process sees {device_count()} GPUs")
    return checked(api, "cuDeviceGet", index)


def capability(device: Any) -> tuple[int, int]:
    api, prefix = started(), "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_"
    major, minor = (
        checked(api, "cuDeviceGetAttribute", getattr(api.CUdevice_attribute, prefix + part), device)
        for part in ("MAJOR", "MINOR")
    )
    return major, minor


_index: int | None = None


def device_index() -> int:
    """The GPU that this process uses, or else the one that it would take."""
    return _index or 0


def take_device(index: int | None = None) -> None:
    """Make a GPU this process's one, for good. Without an index, that is the one it has, or else the first."""
    global _index
    started()
    if _index is None:  # a forked child, which may inherit the lock held, has its parent's index
        with lock:
            if _index is None:
                device_at(index or 0)
                _index = index or 0
    if index is not None and index != _index:
        message = (
            f"cannot use cuda:{index}, since a process has one GPU and this one has taken cuda:{_index}. "
            "Call anfold.cuda.set_device before anything else uses 'cuda'"
        )
        raise error(RuntimeError, "cuda", message)


class Gpu:
    """This process's GPU, in the context that other libraries use too."""

    def __init__(self) -> None:
        take_device()
        self.api = api = started()
        self.device = device_at(device_index())
        major, minor = capability(self.device)
        self.architecture: int = major * 10 + minor
        if self.architecture < LEAST_ARCHITECTURE:
            raise error(UnavailableError, "cuda", f"needs compute capability 7.5 or later, got {major}.{minor}")
        self.context = self.call("cuDevicePrimaryCtxRetain", self.device)
        self.call("cuCtxSetCurrent", self.context)
        # Such a stream keeps its order with the default one, on which other libraries use the memory that we share.
        self.stream = self.call("cuStreamCreate", api.CUstream_flags.CU_STREAM_DEFAULT)
        self.status = int(self.call("cuMemAlloc", 8 * STATUS_WORDS))
        self.clear(self.status, 8 * STATUS_WORDS)
        self.may_have_failed = False
        self.retired: list[object] = []  # owners of other libraries' memory, which queued work may still read
        self._checks: dict[tuple[Check, Source | None], int] = {}

    def call(self, function: str, *arguments: Any) -> Any:
        return checked(self.api, function, *arguments)

    def number_of(self, check: tuple[Check, Source | None]) -> int:
        """What a kernel reports when `check` fails."""
        return self._checks.setdefault(check, len(self._checks) + 1)

    def clear(self, address: int, nbytes: int) -> None:
        self.call("cuMemsetD8Async", address, 0, nbytes, self.stream)

    def copy(self, target: int, source: int, nbytes: int, to_gpu: bool = True, from_gpu: bool = True) -> None:
        """Queue a copy. By its return, pageable host memory has been read, and any host target is filled."""
        if nbytes:
            function = f"cuMemcpy{'D' if from_gpu else 'H'}to{'D' if to_gpu else 'H'}Async"
            with lock:  # or another thread's recording might capture it
                self.call(function, target, source, nbytes, self.stream)
                if not to_gpu:
                    self.wait()

    def bus_id(self) -> bytes:
        return bytes(self.call("cuDeviceGetPCIBusId", BUS_NAME_BYTES, self.device)).partition(b"\0")[0]

    def is_idle(self) -> bool:
        (status,) = self.api.cuStreamQuery(self.stream)
        if status and status != NOT_READY:
            raise error(RuntimeError, "cuda", f"cuStreamQuery failed with {status.name}")
        return not status

    def wait(self) -> None:
        with lock:
            count = len(self.retired)
            self.call("cuStreamSynchronize", self.stream)
            del self.retired[:count]

    def synchronize(self) -> None:
        """Wait for all queued work, and raise the first check that failed since the last time."""
        with lock:
            if not self.may_have_failed:
                self.wait()
                return
            status = array.array("q", [0] * STATUS_WORDS)
            self.copy(status.buffer_info()[0], self.status, 8 * STATUS_WORDS, to_gpu=False)
            self.may_have_failed = False
            if status[FAILED_CHECK]:
                self.clear(self.status, 8 * STATUS_WORDS)
                check, source = list(self._checks)[status[FAILED_CHECK] - 1]
                message = check.message.format(status[FAILED_VALUE]) + " (found on the GPU, in work queued earlier)"
                raise error(check.kind, check.op, message, source)


_only = functools.cache(Gpu)
_inherited = False


def gpu() -> Gpu:
    """The GPU, with its context current on this thread."""
    if is_inherited():
        raise error(RuntimeError, "cuda", "a forked process cannot use its parent's GPU. Start it with 'spawn'")
    with lock:
        found = _only()
    found.call("cuCtxSetCurrent", found.context)
    return found


def is_initialized() -> bool:
    return _only.cache_info().currsize > 0 and not is_inherited()


def is_inherited() -> bool:
    """Whether this process was forked from one that used the GPU, as a data loader's workers are."""
    return _inherited


def _note_fork() -> None:
    global _inherited
    _inherited = _inherited or is_initialized()


os.register_at_fork(after_in_child=_note_fork)
