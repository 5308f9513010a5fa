"""Simulates the CUDA driver: runs generated source on the CPU, and refuses what the driver's manual forbids."""

import bisect
import collections
import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np
from cuda.bindings import driver as real

from simulator.signatures import check_call, documented_results

HERE = Path(__file__).parent
CONTEXT, POOL, MARGIN, POISON = 0xC0, 0x90, 256, 0x7B
BLOCKING, NON_BLOCKING = 0x57, 0x58  # the stream that each flag gives
OVERHEAD = 1 << 16  # the free bytes that a module, a graph or a library needs
DEVICES = 4
FAULTS = [None, "a misaligned access", "threads of a block that do not all reach a barrier"]


class DriverError(Exception):
    """Makes the call return the status of this name."""


class Nvml:
    """The functions of `libnvidia-ml.so` that Anfold calls. They leave the driver uninitialised."""

    def nvmlInit_v2(self):
        return 0

    def nvmlDeviceGetCount_v2(self, count):
        count.contents.value = DEVICES
        return 0

    nvmlShutdown = nvmlInit_v2


class Driver:
    """Has the functions of `cuda.bindings.driver` that Anfold calls. Work runs at once, unless captured or held."""

    def __init__(self):
        self.capacity = 1 << 30
        self.calls = collections.Counter()
        self._blocks, self._starts = {}, []
        self._captured, self._capturing, self._capture_is_spoiled = None, None, False
        self._initialised_in = None  # the process
        self._pooled, self.reserved, self._threshold = {}, 0, 0  # the pool's blocks, and the bytes that it holds
        self._objects = [None]  # what each handle stands for
        self.device = None
        self.in_flight = None  # says whether work that other processes take part in has ended, and ends it if it can
        self.lender = None  # whose streams take work too, and whose tensors may be any memory that is not ours
        self.streams = collections.Counter()  # how much work each has been given
        self._locked = {}  # the blocks of page-locked host memory
        self._backlog = None  # the work that is held back
        self._current = threading.local()
        self._folder = tempfile.TemporaryDirectory(prefix="anfold-simulator-")
        self._threads = self._build((HERE / "threads.cpp").read_text(), ["-O1", f"-I{HERE}"], ctypes.RTLD_GLOBAL)

    def __getattr__(self, name):
        if not re.match("cu[A-Z]", name):
            return getattr(real, name)
        function = getattr(real, name)

        def call(*arguments):
            self.calls[name] += 1
            check_call(function, arguments, real.cuDriverGetVersion)
            anywhere = name.startswith(("cuInit", "cuDriver", "cuDevice", "cuCtx", "cuGraphExecDestroy"))
            assert anywhere or getattr(self._current, "context", None) == CONTEXT, f"{name} without a context"
            try:
                if name != "cuDriverGetVersion":
                    self._check_initialised(name == "cuInit")
                result = getattr(self, "_" + name)(*arguments)
            except DriverError as failure:
                return getattr(real.CUresult, f"CUDA_ERROR_{failure}"), None
            except MemoryError:
                return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
            except BlockingIOError:
                return (real.CUresult.CUDA_ERROR_NOT_READY,)
            results = () if result is None else result if type(result) is tuple else (result,)
            assert len(results) == documented_results(function)
            return real.CUresult.CUDA_SUCCESS, *results

        return call

    def _build(self, source, flags, mode=ctypes.RTLD_LOCAL):
        path = tempfile.mkdtemp(dir=self._folder.name) + "/kernels.so"
        command = ["g++", "-std=c++17", "-w", "-fPIC", "-shared", "-ffp-contract=off", "-fno-strict-aliasing"]
        subprocess.run([*command, "-xc++", "-", *flags, "-o", path], input=source, text=True, check=True)
        return ctypes.CDLL(path, mode)

    def _check_initialised(self, now):
        """A child cannot use, or initialise again, a driver that its parent had initialised."""
        if now and self._initialised_in is None:
            self._initialised_in = os.getpid()
        if self._initialised_in != os.getpid():
            raise DriverError("NOT_INITIALIZED")

    def queue(self, stream, work):
        if int(stream) == self._capturing:
            self._captured.append(work)
        else:
            ordered = int(stream) == BLOCKING or (self.lender and int(stream) == self.lender.stream())
            assert ordered and self.in_flight is None, "this work is in no order with the rest"
            assert self._capturing is None, "this work would run now, and be missing from the graph"
            self.streams[int(stream)] += 1
            self.in_turn(work)

    def in_turn(self, work):
        work() if self._backlog is None else self._backlog.append(work)

    @contextlib.contextmanager
    def held_back(self):
        """Run work only when the host waits for it, as on a GPU that is far behind."""
        self._backlog = collections.deque()
        try:
            yield
        finally:
            self.catch_up()
            self._backlog = None

    def catch_up(self):
        while self._backlog:
            self._backlog.popleft()()

    def capture(self, stream, work):
        """As another library does it, whose calls of the driver are not counted. Gives what `work` has queued."""
        self._cuStreamBeginCapture(stream, None)
        try:
            work()
        finally:
            graph = self._cuStreamEndCapture(stream)
        return self._objects[int(graph)]

    def use_legacy_stream(self):
        """As another library may at any time. It waits for all blocking streams, which one in a capture cannot do."""
        self._capture_is_spoiled |= self._capturing == BLOCKING

    def has_room(self):
        """For what allocates outside the pool."""
        return self._cuMemGetInfo()[0] >= OVERHEAD

    def _handle(self, kind, value):
        self._objects.append(value)
        return kind(len(self._objects) - 1)

    def holds(self, address, nbytes=0):
        """Whether this is GPU memory, all in one block. A lender's memory is not checked."""
        return self._owns(address, nbytes) or bool(self.lender and address and not self._owns(address))

    def _owns(self, address, nbytes=0):
        start = self._starts[bisect.bisect_right(self._starts, address) - 1] if self._starts else address + 1
        return start <= address and address + nbytes <= start + self._blocks[start][1]

    def check_margins(self, starts=None):
        for start in starts or list(self._blocks):
            size = self._blocks[start][1]
            margins = ctypes.string_at(start - MARGIN, MARGIN) + ctypes.string_at(start + size, MARGIN)
            assert set(margins) == {POISON}, "something wrote outside a block"

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDriverGetVersion(self):
        return real.CUDA_VERSION

    def _cuDeviceGetCount(self):
        return DEVICES

    def _cuDeviceGet(self, ordinal):
        assert 0 <= ordinal < DEVICES
        return real.CUdevice(ordinal)

    def _cuDeviceGetName(self, length, device):
        return b"Simulator".ljust(length, b"\0")

    def _cuDeviceGetPCIBusId(self, length, device):
        return f"0000:{int(device):02x}:00.0".encode().ljust(length, b"\0")

    def _cuDeviceGetAttribute(self, attribute, device):
        values = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MEMORY_POOLS_SUPPORTED": 1}
        return values[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    def _cuDevicePrimaryCtxRetain(self, device):
        self.device = int(device)
        return real.CUcontext(CONTEXT)

    def _cuCtxSetCurrent(self, context):
        self._current.context = int(context)

    def _cuCtxGetCurrent(self):
        return real.CUcontext(getattr(self._current, "context", 0))

    def _cuCtxGetDevice(self):
        return real.CUdevice(self.device)

    def _cuStreamCreate(self, flags):
        return real.CUstream(NON_BLOCKING if flags == real.CUstream_flags.CU_STREAM_NON_BLOCKING else BLOCKING)

    def _cuStreamSynchronize(self, stream):
        assert int(stream) != self._capturing and self.in_flight is None, "this wait could last for ever"
        self.catch_up()
        self._cuMemPoolTrimTo(POOL, self._threshold)

    def _cuStreamQuery(self, stream):
        if self.in_flight and not self.in_flight():
            raise BlockingIOError
        self.in_flight = None

    def _cuEventCreate(self, flags):
        return self._handle(real.CUevent, None)

    def _cuEventRecord(self, event, stream):
        """The clock counts a millisecond for each kernel."""
        assert self._captured is None
        now, self._objects[int(event)] = self.calls["cuLaunchKernel"], None
        self.in_turn(lambda: self._objects.__setitem__(int(event), now))

    def _cuEventQuery(self, event):
        if self._objects[int(event)] is None:
            raise BlockingIOError

    def _cuEventSynchronize(self, event):
        self.catch_up()

    def _cuEventElapsedTime(self, start, end):
        return float(self._objects[int(end)] - self._objects[int(start)])

    def _cuEventDestroy(self, event):
        self._objects[int(event)] = None

    def _cuMemGetInfo(self):
        outside = sum(size for start, (_, size) in self._blocks.items() if start not in self._pooled)
        return self.capacity - self.reserved - outside, self.capacity

    def _new_block(self, size):
        assert size > 0 and self._captured is None
        block = np.full(size + 3 * MARGIN, POISON, np.uint8)
        start = (block.ctypes.data // MARGIN + 2) * MARGIN
        self._blocks[start] = block, size
        bisect.insort(self._starts, start)
        return start

    def _cuMemAlloc(self, size):
        if size > self._cuMemGetInfo()[0]:
            raise MemoryError
        return real.CUdeviceptr(self._new_block(size))

    def _cuMemHostAlloc(self, size, flags):
        block = np.full(size, POISON, np.uint8)
        self._locked[block.ctypes.data] = block
        return block.ctypes.data

    def _cuMemHostGetDevicePointer(self, address, flags):
        assert address in self._locked
        return real.CUdeviceptr(address)

    def _cuMemFreeHost(self, address):
        self.catch_up()
        del self._locked[address]

    def _cuMemPoolCreate(self, properties):
        assert properties.allocType == real.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        assert properties.location.type == real.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        assert properties.location.id == self.device
        return real.CUmemoryPool(POOL)

    def _cuMemPoolSetAttribute(self, pool, attribute, value):
        assert attribute.name == "CU_MEMPOOL_ATTR_RELEASE_THRESHOLD"
        self._threshold = int(value)

    def _cuMemPoolGetAttribute(self, pool, attribute):
        assert attribute.name == "CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT"
        return real.cuuint64_t(self.reserved)

    def _cuMemPoolTrimTo(self, pool, least):
        self.reserved = max(min(self.reserved, least), sum(self._pooled.values()))

    def _cuMemAllocFromPoolAsync(self, size, pool, stream):
        """The pool grows only by what its free bytes lack. Each block is new, so that a stale address shows."""
        assert (int(pool), int(stream)) == (POOL, BLOCKING)
        growth = max(sum(self._pooled.values()) + size - self.reserved, 0)
        if growth > max(self._cuMemGetInfo()[0], 0):
            raise MemoryError
        start = self._new_block(size)
        self.reserved, self._pooled[start] = self.reserved + growth, size
        return real.CUdeviceptr(start)

    def _cuMemFreeAsync(self, start, stream):
        assert int(stream) == BLOCKING != self._capturing
        del self._pooled[start]

        def free():
            self.check_margins([start])
            del self._blocks[start]
            self._starts.remove(start)

        self.in_turn(free)

    def _copy(self, sides, target, source, nbytes, stream):
        """Host memory is read at once, unless it is page-locked."""
        for on_gpu, address in zip(sides, (source, target)):
            assert self.holds(address, nbytes) if on_gpu else not self._owns(address)
        assert self._captured is None
        if not sides[0] and not any(0 <= source - start < len(block) for start, block in self._locked.items()):
            source = ctypes.string_at(source, nbytes)
        self.queue(stream, lambda: ctypes.memmove(target, source, nbytes))

    def _cuMemcpyHtoDAsync(self, *arguments):
        self._copy((False, True), *arguments)

    def _cuMemcpyDtoHAsync(self, *arguments):
        self._copy((True, False), *arguments)

    def _cuMemcpyDtoDAsync(self, *arguments):
        self._copy((True, True), *arguments)

    def _cuModuleLoadData(self, image):
        """The image is source here. See `install`."""
        assert self._captured is None
        if not self.has_room():
            raise MemoryError
        flags = ["-include", str(HERE / "device.h"), "-fsanitize=alignment", "-fno-exceptions", "-nostdlib", "-pipe"]
        source = image.decode()
        entries = "".join(f"ENTRY({name})" for name in re.findall(r"\) (kernel\d+)\(", source))
        return self._handle(real.CUmodule, (self._build(source + entries, [*flags, "-lm", "-lgcc"]), source))

    def _cuModuleGetFunction(self, module, name):
        library, source = self._objects[int(module)]
        text = source.partition(f") {name.decode()}(")[2].partition("\nKERNEL")[0]
        places, numbers = map(int, re.search(r"Arguments<(\d+), (\d+)>", text).groups())
        meets = any(word in text for word in ("across_team", "multiply<", "__syncthreads"))
        code = getattr(library, "enter_" + name.decode())
        return self._handle(real.CUfunction, (code, places, places + numbers, meets))

    def _cuLaunchKernel(self, function, blocks, *rest):
        *sizes, shared, stream, parameters, extra = rest
        (code, places, count, meets), threads = self._objects[int(function)], sizes[2]
        assert 0 < blocks < 2**31 and sizes == [1, 1, threads, 1, 1] and 8 * count <= 32_764 and shared == extra == 0
        words = ctypes.string_at(ctypes.c_int64.from_address(parameters).value, 8 * count)

        def work():
            assert all(map(self.holds, np.frombuffer(words, np.int64, places).tolist())), "not GPU memory"
            fault = self._threads.launch(code, words, blocks, threads, meets)
            assert not fault, FAULTS[fault]

        self.queue(stream, work)

    def _cuStreamBeginCapture(self, stream, mode):
        assert self._captured is None
        self._captured, self._capturing, self._capture_is_spoiled = [], int(stream), False

    def _cuStreamEndCapture(self, stream):
        assert int(stream) == self._capturing
        graph, self._captured, self._capturing = self._captured, None, None
        if self._capture_is_spoiled:
            raise DriverError("STREAM_CAPTURE_INVALIDATED")
        return self._handle(real.CUgraph, graph)

    def _cuGraphInstantiate(self, graph, flags):
        if not self.has_room():
            raise MemoryError
        return self._handle(real.CUgraphExec, self._objects[int(graph)])

    def _cuGraphLaunch(self, executable, stream):
        for work in self._objects[int(executable)]:
            self.queue(stream, work)

    def _cuGraphDestroy(self, graph):
        self._objects[int(graph)] = None

    _cuGraphExecDestroy = _cuGraphDestroy
