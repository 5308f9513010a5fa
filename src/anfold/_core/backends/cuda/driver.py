"""The GPU: its context, the stream that work runs on, and the failures that kernels have recorded."""

import array
import atexit
import ctypes
import functools
import gc
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from anfold._core.backends.cuda import nvml
from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source, error
from anfold._core.support.nvidia import UnavailableError, package

LEAST_ARCHITECTURE = 75  # the oldest that NVRTC 13 compiles for
BUS_NAME_BYTES = 32
OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY
NOT_READY = 600  # CUDA_ERROR_NOT_READY
FAILED_CHECK, FAILED_VALUE, CALL_FAILED, ALARM, STATUS_WORDS = range(5)  # the words of `Status` in prelude.cuh
KEEP_ALL = 2**64 - 1  # bytes that the memory pool may hold on to across a synchronisation

# How cuBLASLt, cuDNN and the CUDA runtime inside them word it. cuDNN's errors have nothing but their text.
_SAYS_FULL = re.compile("ALLOC(ATION)?_FAILED|OUT_OF_MEMORY|out of memory")

T = TypeVar("T")

lock = threading.RLock()  # held while queueing work, since programs share scratch memory and a graph's capture


class OutOfMemoryError(RuntimeError):
    """The GPU's memory is full."""


def checked(module: Any, function: str, *arguments: Any) -> Any:
    """Call the driver or NVRTC, whose bindings return a status followed by any result."""
    status, *results = getattr(module, function)(*arguments)
    if status:
        full = function.startswith("cu") and status == OUT_OF_MEMORY
        raise error(OutOfMemoryError if full else RuntimeError, "cuda", f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _bindings() -> Any:
    """The driver's bindings, if there is a driver that can run our code. This does not initialise it."""
    api = package("cuda.bindings.driver")
    try:
        version = checked(api, "cuDriverGetVersion")
    except RuntimeError as failure:
        raise _no_gpu(failure) from None
    major = api.CUDA_VERSION // 1000  # machine code from NVRTC loads on any driver of its major version, or a later one
    if version < major * 1000:
        found = f"{version // 1000}.{version % 1000 // 10}"
        message = f"the driver supports CUDA {found}, and the packages are for CUDA {major}. Install a newer driver"
        raise error(UnavailableError, "cuda", message + (", or 'anfold[cuda12]'" if version >= 12_000 else ""))
    return api


def _no_gpu(failure: Exception) -> Exception:
    message = f"no NVIDIA GPU can be used ({str(failure).splitlines()[0]}). Install NVIDIA's driver"
    return error(UnavailableError, "cuda", message)


@functools.cache
def started() -> Any:
    """The driver's bindings, once it has found a GPU. From then on no forked child can use one."""
    api = _bindings()
    try:
        checked(api, "cuInit", 0)
    except RuntimeError as failure:
        raise _no_gpu(failure) from None
    return api


def _has_started() -> bool:
    return started.cache_info().currsize > 0


def is_available() -> bool:
    """Whether this process sees a GPU, and has the driver and packages to put tensors on it."""
    return device_count() > 0


def device_count() -> int:
    """How many GPUs this process sees. If NVML can tell, this leaves them usable by children that are forked later."""
    try:
        if not _has_started() or is_inherited():
            _bindings()
            if (count := nvml.visible_count()) is not None:
                return count
        return 0 if is_inherited() else int(checked(started(), "cuDeviceGetCount"))
    except UnavailableError:
        return 0


def device_at(index: int) -> Any:
    """The driver's handle of a visible GPU. Asking about one does not take it."""
    _check_not_inherited()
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


def device_name(index: int) -> str:
    room = 256  # bytes, which is what CUDA's runtime reserves
    return bytes(checked(started(), "cuDeviceGetName", room, device_at(index))).partition(b"\0")[0].decode()


def take_device(index: int | None = None) -> None:
    """Make a GPU this process's one, for good. Without an index, that is the one it has, or else the first."""
    global _index
    started()
    if _index is None:  # tested before locking, since a forked child may have inherited the lock held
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


class Spares:
    """Freed blocks of the driver's pool that have not been given back to it, by their size."""

    def __init__(self) -> None:
        self.dropped: list[tuple[int, int]] = []  # addresses and sizes. Only this is touched without the lock
        self._blocks: dict[int, dict[int, bool]] = {}
        self.nbytes = 0

    def collect(self) -> None:
        while self.dropped:
            address, nbytes = self.dropped.pop()
            self._blocks.setdefault(nbytes, {})[address] = True
            self.nbytes += nbytes

    def claim(self, nbytes: int, address: int) -> bool:
        """Take this very block, if it is here."""
        found = nbytes in self._blocks and self._blocks[nbytes].pop(address, False)
        self.nbytes -= nbytes * found
        return found

    def take(self, nbytes: int) -> int | None:
        if not (blocks := self._blocks.get(nbytes)):
            return None
        self.nbytes -= nbytes
        return blocks.popitem()[0]

    def take_all(self) -> list[int]:
        self.collect()
        blocks, self._blocks, self.nbytes = self._blocks, {}, 0
        return [address for addresses in blocks.values() for address in addresses]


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
        self.context = checked(api, "cuDevicePrimaryCtxRetain", self.device)
        checked(api, "cuCtxSetCurrent", self.context)
        # A blocking stream keeps its order with the legacy one, on which other libraries use the memory that we share.
        self.stream = checked(api, "cuStreamCreate", api.CUstream_flags.CU_STREAM_DEFAULT)
        # But any use of the legacy stream, by any thread, would spoil a capture on it. So graphs have their own.
        self.capture_stream = checked(api, "cuStreamCreate", api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.launch_stream = self.stream  # where work goes: one of those or a lender's. Only for the lock's holder
        self._lent_streams: set[int] = set()  # that may have work of ours
        self.memory_pool = self._new_pool()
        self.spares = Spares()
        self.status = int(checked(api, "cuMemAlloc", 8 * STATUS_WORDS))
        alarm = checked(api, "cuMemHostAlloc", 8, api.CU_MEMHOSTALLOC_DEVICEMAP)
        self._alarm = ctypes.c_int64.from_address(alarm)  # the first kernel whose check fails sets it
        self._alarm_on_gpu = int(checked(api, "cuMemHostGetDevicePointer", alarm, 0))
        self._reset_status()
        self.may_have_failed = False  # whether a check has been queued since the last synchronisation
        self.retired: list[object] = []  # owners of other libraries' memory, which queued work may still read
        self._checks: dict[tuple[Check, Source | None], int] = {}

    def _new_pool(self) -> Any:
        """The driver's stream-ordered allocator, which splits and merges freed blocks for requests of any size."""
        api = self.api
        supported = api.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED
        if not checked(api, "cuDeviceGetAttribute", supported, self.device):
            raise error(UnavailableError, "cuda", "needs a GPU and driver that support CUDA's memory pools")
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = device_index()
        pool = checked(api, "cuMemPoolCreate", properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        checked(api, "cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(KEEP_ALL))
        return pool

    def call(self, function: str, *arguments: Any) -> Any:
        """Call the driver. Loading a module, instantiating a graph and launching a kernel can all need memory."""
        return self.with_room(checked, self.api, function, *arguments)

    def with_room(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the driver or a library. If it finds the memory full, make room and try once more."""
        try:
            return function(*arguments)
        except Exception as failure:
            if not _SAYS_FULL.search(str(failure)):
                raise
        gc.collect()
        self.trim()
        try:
            return function(*arguments)
        except Exception as failure:
            if not _SAYS_FULL.search(str(failure)):
                raise
            raise OutOfMemoryError(f"CUDA out of memory: {failure}") from None

    def free_spares(self) -> None:
        """Return them to the pool, after the work that is queued so far. The caller holds the lock."""
        for address in self.spares.take_all():
            checked(self.api, "cuMemFreeAsync", address, self.stream)

    def trim(self) -> None:
        """Give the pool's unused memory back to the driver, where other allocators can have it."""
        with lock:
            self.free_spares()
            checked(self.api, "cuStreamSynchronize", self.stream)
            checked(self.api, "cuMemPoolTrimTo", self.memory_pool, 0)

    def number_of(self, check: tuple[Check, Source | None]) -> int:
        """What a kernel reports when `check` fails."""
        return self._checks.setdefault(check, len(self._checks) + 1)

    def _reset_status(self) -> None:
        status = array.array("q", [0] * STATUS_WORDS)
        status[ALARM], self._alarm.value = self._alarm_on_gpu, 0
        self.copy(self.status, status.buffer_info()[0], 8 * STATUS_WORDS, from_gpu=False)

    def use_lent_stream(self, stream: int) -> None:
        """Send work there until `launch_stream` is set back, and count that stream in when waiting."""
        self.launch_stream = stream
        self._lent_streams.add(stream)

    def copy(self, target: int, source: int, nbytes: int, to_gpu: bool = True, from_gpu: bool = True) -> None:
        """Queue a copy. By its return, pageable host memory has been read, and any host target is filled."""
        if nbytes:
            function = f"cuMemcpy{'D' if from_gpu else 'H'}to{'D' if to_gpu else 'H'}Async"
            with lock:
                if not to_gpu and self._lent_streams:
                    self.wait()
                self.call(function, target, source, nbytes, self.launch_stream)
                if not to_gpu:
                    self.wait()

    def bus_id(self) -> bytes:
        return bytes(self.call("cuDeviceGetPCIBusId", BUS_NAME_BYTES, self.device)).partition(b"\0")[0]

    def is_idle(self) -> bool:
        return self._is_ready("cuStreamQuery", self.stream)

    def has_passed(self, event: Any) -> bool:
        return self._is_ready("cuEventQuery", event)

    def _is_ready(self, query: str, handle: Any) -> bool:
        (status,) = getattr(self.api, query)(handle)
        if status and status != NOT_READY:
            raise error(RuntimeError, "cuda", f"{query} failed with {status.name}")
        return not status

    def wait(self) -> None:
        with lock:
            count = len(self.retired)
            for stream in (self.stream, *self._lent_streams):
                self.call("cuStreamSynchronize", stream)
            self._lent_streams &= {int(self.launch_stream)}
            del self.retired[:count]

    def has_failed(self) -> bool:
        """Whether a check has failed in the work that the GPU has done so far. This does not call the driver."""
        return bool(self._alarm.value)

    def synchronize(self) -> None:
        """Wait for all queued work, and raise the first check that failed since the last time."""
        with lock:
            self.wait()
            self.may_have_failed = False
            if self.has_failed():
                status = array.array("q", [0] * STATUS_WORDS)
                self.copy(status.buffer_info()[0], self.status, 8 * STATUS_WORDS, to_gpu=False)
                self._reset_status()
                self.wait()  # the next work may go to another stream
                check, source = list(self._checks)[status[FAILED_CHECK] - 1]
                message = check.message.format(status[FAILED_VALUE]) + " (found on the GPU, in work queued earlier)"
                raise error(check.kind, check.op, message, source)


_only = functools.cache(Gpu)
_inherited = False


def gpu() -> Gpu:
    """The GPU, with its context current on this thread."""
    _check_not_inherited()
    with lock:
        found = _only()
    found.call("cuCtxSetCurrent", found.context)
    return found


def lent_gpu() -> Gpu:
    """The GPU for work with another library, which has made its own device current and must find it so afterwards."""
    _check_not_inherited()
    api = started()
    current = int(checked(api, "cuCtxGetCurrent"))
    if not (current and is_initialized() and current == int(_only().context)):
        take_device(int(checked(api, "cuCtxGetDevice")) if current else None)
        gpu()
    _report_at_exit()
    return _only()


def check_usable() -> None:
    """Raise now what would stop a program for another library. PyTorch installs only some of the packages."""
    for name in ("nvmath", "cudnn"):
        if not (sys.modules.get(name) or importlib.util.find_spec(name)):
            package(name)
    lent_gpu()


@functools.cache
def _report_at_exit() -> None:
    """Another library reads its tensors without asking us, so the last calls' failure would go unnoticed."""

    @atexit.register
    def report() -> None:
        if is_initialized() and _only().may_have_failed:
            gpu().synchronize()


def _check_not_inherited() -> None:
    if is_inherited():
        raise error(RuntimeError, "cuda", "a forked process cannot use its parent's GPU. Start it with 'spawn'")


def is_initialized() -> bool:
    """Whether this process has begun to use its GPU."""
    return _only.cache_info().currsize > 0 and not is_inherited()


def is_inherited() -> bool:
    """Whether this process was forked from one that had initialised the driver, as a data loader's workers are."""
    return _inherited


def _note_fork() -> None:
    global _inherited
    _inherited = _inherited or is_initialized() or _has_started()


os.register_at_fork(after_in_child=_note_fork)
