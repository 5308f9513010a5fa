"""PyTorch's side of each kind of device. The rest of this package names none."""

from __future__ import annotations

import collections
import contextlib
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from anfold._core.runtime.backend import Lender
from anfold._core.runtime.device import CPU, CUDA, Device
from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import PerformanceWarning
from anfold._core.support.settings import GpuFlags
from anfold._pytorch import private
from anfold._pytorch.refusals import RefusedError

HOST = torch.device("cpu")
LARGE_BYTES = 16 << 20  # emptying PyTorch's cache waits for the GPU, so it is only done for a block of this size

T = TypeVar("T")


class Target:
    """The device that a piece runs on, as both libraries know it. This class is the CPU, and `Gpu` extends it."""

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

    def trying(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a trial call is made."""
        return contextlib.nullcontext()

    def watched(self, function: Callable[[], T]) -> tuple[T, bool]:
        """What `function` gives, and whether it has made the host wait for this device."""
        return function(), False

    def obstacle(self) -> str | None:
        """Why no program can be run just now."""
        return None

    def running(self, starts: Mapping[int, Any]) -> contextlib.AbstractContextManager[None]:
        """The context for a program with draws. `starts` has the generator's state for each *series* of them."""
        raise NotImplementedError

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        """Inside, ops on our own tensors come after PyTorch's work so far and before its later work."""
        yield
        self.ours.backend.synchronize()


class Generators:
    """The present states of PyTorch's default generators, on the CPU and on this device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._states = device, [torch.get_rng_state()]
        if device.type == "cuda":
            self._states.append(torch.cuda.get_rng_state(device))

    def have_moved(self) -> bool:
        return not all(map(torch.equal, self._states, Generators(self._device)._states))

    def restore(self) -> None:
        torch.set_rng_state(self._states[0])
        for state in self._states[1:]:
            torch.cuda.set_rng_state(state, self._device)


class Draw:
    """A call that draws random numbers, at one size. `make` makes it on made-up tensors."""

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make
        self.offset: int | None = None  # how far it moves a GPU's generator, once that is known


class _Stream:
    """What the programs on one stream share. They run one at a time, and leave nothing in their graphs' memory."""

    def __init__(self, device: torch.device) -> None:
        self.side: Any = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self.graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self.generators: dict[int, torch.Generator] = collections.defaultdict(lambda: torch.Generator(device))


class Gpu(Target):
    """An NVIDIA GPU. Its programs use PyTorch's current stream and its allocator."""

    ours, queues = CUDA, True

    def __init__(self, theirs: torch.device) -> None:
        super().__init__(theirs)
        self.lender = self
        self._streams: dict[int, _Stream] = collections.defaultdict(lambda: _Stream(theirs))
        self._lock = threading.RLock()  # held while a program draws
        self._series: dict[int, torch.Generator] = {}  # the generators of that program's series
        self._has_tried_large = False
        self.ours.backend.take(theirs.index)

    def switches(self) -> GpuFlags:
        cudnn = torch.backends.cudnn
        precision = "high" if private.allows_tf32("matmul") else "highest"
        deterministic = torch.are_deterministic_algorithms_enabled()
        return GpuFlags(deterministic, precision, private.allows_tf32("conv"), cudnn.enabled, cudnn.deterministic)

    def obstacle(self) -> str | None:
        if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]  # as in a forked child
            return None
        if torch.cuda.current_device() != self.theirs.index:
            return f"{self.theirs} is not the current device"
        return "a CUDA graph is being captured" if torch.cuda.is_current_stream_capturing() else None

    def zeros(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        self._has_tried_large |= count * dtype.itemsize >= LARGE_BYTES
        return torch.zeros(count, dtype=dtype, device=self.theirs)

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """cuDNN would time all its kernels for a convolution that never runs again, and warn of made-up weights."""
        before = torch.backends.cudnn.benchmark
        try:
            private.set_cudnn_benchmark(False)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "RNN module weights")
                yield
        finally:
            private.set_cudnn_benchmark(before)

    def watched(self, function: Callable[[], T]) -> tuple[T, bool]:
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                torch.cuda.set_sync_debug_mode("warn")
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return result, any("called a synchronizing" in str(each.message) for each in caught)

    @contextlib.contextmanager
    def in_order(self) -> Iterator[None]:
        torch.cuda.current_stream(self.theirs).synchronize()
        with super().in_order():
            yield

    # Draws. A state of the generator is a seed and an offset, and a draw adds an amount to that offset which its
    # sizes decide. So the generator is moved when a draw is put off, and the program draws from others.

    @property
    def _generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self.theirs.index]

    def generator_state(self) -> Any:
        generator = self._generator
        return generator.initial_seed(), generator.get_offset()

    def skip(self, draw: Draw) -> None:
        """Leave the generator where this draw would."""
        generator = self._generator
        start = generator.get_offset()
        if draw.offset is None:
            draw.make()
            draw.offset = generator.get_offset() - start
        generator.set_offset(start + draw.offset)

    @contextlib.contextmanager
    def running(self, starts: Mapping[int, Any]) -> Iterator[None]:
        with self._lock:
            generators = self._streams[self.stream()].generators
            for number, (seed, offset) in starts.items():
                generators[number].manual_seed(seed).set_offset(offset)
            try:
                self._series = {number: generators[number] for number in starts}
                yield
            finally:
                self._series = {}

    @contextlib.contextmanager
    def drawing(self, series: int | None) -> Iterator[None]:
        """Inside, PyTorch's draws continue a series of the running program, or else leave no trace."""
        generator = self._generator
        before = generator.graphsafe_get_state()
        try:
            generator.graphsafe_set_state(generator.clone_state() if series is None else self._series[series])
            yield
        finally:
            generator.graphsafe_set_state(before)

    # What a program borrows

    def stream(self) -> int:
        return int(private.current_stream(self.theirs.index))

    def allocate(self, nbytes: int) -> tuple[object, int]:
        if self._has_tried_large and nbytes >= LARGE_BYTES:  # PyTorch would keep the memory of the trials for good
            self._has_tried_large = False
            torch.cuda.empty_cache()
        block = torch.empty(nbytes, dtype=torch.uint8, device=self.theirs)
        return block, block.data_ptr()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        shared, current = self._streams[self.stream()], torch.cuda.current_stream(self.theirs)
        graph, earlier = torch.cuda.CUDAGraph(), next(iter(shared.graphs), None)
        pool = torch.cuda.graph_pool_handle() if earlier is None else earlier.pool()  # which ends with its last graph
        for generator in self._series.values():
            graph.register_generator_state(generator)
        shared.side.wait_stream(current)  # a capture begins by writing the seeds that queued graphs still have to read
        with torch.cuda.stream(shared.side), collector_paused():
            try:
                graph.capture_begin(pool, capture_error_mode="relaxed")
                try:
                    work()
                finally:
                    graph.capture_end()
            except RuntimeError:
                shared.graphs.clear()  # PyTorch refuses their pool from now on
                private.end_spoiled_capture(self.theirs, pool, self._series.values())
                raise
            finally:
                current.wait_stream(shared.side)
        shared.graphs.add(graph)
        return graph.replay


known: dict[torch.device, Target | str] = {HOST: Target(HOST)}  # or why a device is left to PyTorch


def target_for(theirs: torch.device) -> Target:
    if isinstance(found := known.get(theirs), Target):  # asking a device for its type takes far longer
        return found
    if theirs.type == "cpu":
        theirs = HOST
    elif theirs.type == "cuda" and theirs.index is None:
        theirs = torch.device("cuda", torch.cuda.current_device())
    found = known.get(theirs)
    if found is None and theirs.type == "cuda" and theirs.index != torch.cuda.current_device():
        raise RefusedError(f"{theirs} is not the current device")
    if found is None and theirs.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RefusedError("a CUDA graph is being captured")
    found = found or known.setdefault(theirs, _open(theirs))
    if isinstance(found, str):
        raise RefusedError(found)
    return found


def obstacle() -> str | None:
    """Why all calls have to be left to PyTorch just now."""
    for device in known.values():
        if not isinstance(device, str) and (reason := device.obstacle()):
            return reason
    return None


def _open(theirs: torch.device) -> Target | str:
    if theirs.type != "cuda" or torch.version.hip:
        return f"a tensor on {theirs}"
    try:
        device = Gpu(theirs)
        device.ours.backend.check_usable()
        return device
    except (ImportError, RuntimeError) as cause:
        message = f"anfold.jit leaves the tensors on {theirs} to PyTorch: {cause}"
        warnings.warn(message, PerformanceWarning, stacklevel=2)
        return f"a tensor on {theirs}"
