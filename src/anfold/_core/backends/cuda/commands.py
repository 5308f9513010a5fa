"""Turns a plan's launches into commands, each of which queues work on the GPU."""

from __future__ import annotations

import array
import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anfold._core.backends.cuda.blas import LibraryCall
from anfold._core.backends.cuda.builder import STATUS, Kernel, Place, joined, place_of
from anfold._core.backends.cuda.driver import Gpu
from anfold._core.backends.cuda.machine_code import load_kernels
from anfold._core.backends.cuda.nests import Options, generate_nest
from anfold._core.backends.cuda.ops import Grouping, MatrixProduct
from anfold._core.backends.cuda.routines import generate_grouping, generate_product, generate_sort
from anfold._core.communication import nccl
from anfold._core.loops.kernels import Branch, Nest, Repeat, Sort
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.collectives import Collective
from anfold._core.ops.primitives.control import Foreign, Host
from anfold._core.passes.lowering.lower import bind_foreign
from anfold._core.runtime.backend import Lender
from anfold._core.support.errors import error
from anfold._core.support.observers import observers

Command: TypeAlias = Callable[[Sequence[int], int], None]  # takes a call's bases and the libraries' workspace


class Commands:
    """The work of a plan. It holds no memory, and must be made and run under the driver's lock."""

    def __init__(self, device: Gpu, plan: Plan, options: Options) -> None:
        self.device, self._plan, self._options = device, plan, options
        self.workspace_bytes = 0
        self.waits = False  # whether the host decides something on the way
        self.has_foreign = False
        self.lender: Lender | None = None  # of that work
        self.sources: dict[Launch, str] = {}
        bands = [self._parts(band.launches) for band in plan.bands]
        functions = load_kernels(part.text for parts in bands for part in parts if isinstance(part, Kernel))
        self._bands = [
            [kernel_command(device, x, functions[x.text]) if isinstance(x, Kernel) else x for x in parts]
            for parts in bands
        ]

    def __call__(self, bases: Sequence[int], workspace: int) -> None:
        for commands in self._bands:
            for command in commands:
                command(bases, workspace)

    def observe(self, bases: Sequence[int], workspace: int) -> None:
        """Run with an event between each two bands, wait, and tell the observers what the GPU's clock measured."""
        device, start = self.device, float(time.perf_counter_ns())
        with contextlib.ExitStack() as cleanup:

            def mark() -> Any:
                event = device.call("cuEventCreate", device.api.CUevent_flags.CU_EVENT_DEFAULT)
                cleanup.callback(device.call, "cuEventDestroy", event)
                device.call("cuEventRecord", event, device.launch_stream)
                return event

            events = [mark()]
            for commands in self._bands:
                for command in commands:
                    command(bases, workspace)
                events.append(mark())
            device.wait()
            for band, pair in zip(self._plan.bands, itertools.pairwise(events)):
                elapsed = device.call("cuEventElapsedTime", *pair) * 1e6  # from milliseconds
                costs = {launch: max(launch.cost, 1) for launch in band.launches}
                shares = {launch: elapsed * cost / sum(costs.values()) for launch, cost in costs.items()}
                for observer in observers:
                    observer.ran(self._plan, int(start), shares)
                start += elapsed

    def _parts(self, launches: Sequence[Launch]) -> Sequence[Kernel | Command]:
        launch, kernel = launches[0], launches[0].kernel
        if isinstance(kernel, Nest):
            return self._nests(launches)
        if isinstance(kernel, Branch):
            return [self._branch(launch)]
        if isinstance(kernel, Repeat):
            return [self._repeat(launch)]
        if isinstance(kernel, Foreign):
            return [self._foreign(launch, kernel)]
        if isinstance(kernel, Host):
            return [self._on_host(launch, kernel)]
        if isinstance(kernel, Routine) and kernel.call:
            return [self._library(launch, kernel.call)]
        if isinstance(kernel, MatrixProduct):
            return self._noted(launches, [generate_product(launch)])
        if isinstance(kernel, Grouping):
            return self._noted(launches, generate_grouping(launch))
        if isinstance(kernel, Sort):
            return self._noted(launches, generate_sort(launch, kernel))
        raise error(NotImplementedError, launch.origin.name, "cannot run in a program that uses a GPU")

    def _nests(self, launches: Sequence[Launch]) -> list[Kernel]:
        """The kernels of a band. Members with the same code share a launch."""
        alike: dict[str, dict[Launch, Kernel]] = {}
        for launch in launches:
            kernel = generate_nest(launch, self._options, list(map(self.device.number_of, launch.checks)))
            alike.setdefault(kernel.body, {})[launch] = kernel
        return [kernel for group in alike.values() for kernel in self._noted(list(group), joined(list(group.values())))]

    def _noted(self, launches: Sequence[Launch], kernels: list[Kernel]) -> list[Kernel]:
        self.sources.update(dict.fromkeys(launches, kernels[0].text))
        return kernels

    def _library(self, launch: Launch, call: LibraryCall) -> Command:
        places = list(map(place_of, launch.operands))
        self.workspace_bytes = max(self.workspace_bytes, call.workspace_bytes)
        return lambda bases, workspace: call.run(_addresses(places, bases), workspace, int(self.device.launch_stream))

    def _foreign(self, launch: Launch, op: Foreign) -> Command:
        run, places = bind_foreign(launch), list(map(place_of, launch.operands))
        self.has_foreign, self.lender = True, op.lender
        self.waits |= op.waits
        return lambda bases, workspace: run(_addresses(places, bases))

    def _on_host(self, launch: Launch, op: Host) -> Command:
        """Runs `op` by NCCL or on copies in host memory, unless a check has failed: its operands might be anything."""
        device, operands, places = self.device, launch.operands, list(map(place_of, launch.operands))
        types = [operand.type for operand in operands]
        result = sum(not operand.writes for operand in operands)  # the place of the first
        run = op.bind(tuple(types[:result]))
        self.waits = True

        def command(bases: Sequence[int], workspace: int) -> None:
            device.synchronize()
            device.may_have_failed = True  # the rest of the program may hold more checks
            addresses = _addresses(places, bases)
            if isinstance(op, Collective) and nccl.exchange(device, op, types[0], addresses[0], addresses[result]):
                return
            parts = list(zip(operands, [np.empty(type.nbytes, np.uint8) for type in types], addresses))
            inputs, outputs = ([(x, at) for o, x, at in parts if o.writes is side] for side in (False, True))
            for x, address in inputs:
                device.copy(x.ctypes.data, address, x.nbytes, to_gpu=False)
            run([x.data for x, _ in inputs], [x.data for x, _ in outputs])
            for x, address in outputs:
                device.copy(address, x.ctypes.data, x.nbytes, from_gpu=False)

        return command

    def _repeat(self, launch: Launch) -> Command:
        """The operands are the arena and the buffers of the step, and each moves by its first stride."""
        body = Commands(self.device, launch.branches[0], self._options._replace(guarded=0))
        places = list(map(place_of, launch.operands))
        moves = [operand.layout.strides[0] * operand.type.dtype.itemsize for operand in launch.operands]
        self.workspace_bytes, self.waits = max(self.workspace_bytes, body.workspace_bytes), self.waits or body.waits

        def command(bases: Sequence[int], workspace: int) -> None:
            starts = _addresses(places, bases)
            for turn in range(launch.shape[0]):
                body([bases[STATUS], *[start + turn * move for start, move in zip(starts, moves)]], workspace)

        return command

    def _branch(self, launch: Launch) -> Command:
        """The host reads the condition. The other operands are the arena and the buffers of either side."""
        device, options, places = self.device, self._options._replace(guarded=0), list(map(place_of, launch.operands))
        sides = [Commands(device, plan, options) for plan in launch.branches]
        self.workspace_bytes = max(self.workspace_bytes, *[side.workspace_bytes for side in sides])
        self.waits = True

        def command(bases: Sequence[int], workspace: int) -> None:
            (condition, *operands), holds = _addresses(places, bases), array.array("b", [0])
            device.copy(holds.buffer_info()[0], condition, 1, to_gpu=False)
            sides[0 if holds[0] else 1]([bases[STATUS], *operands], workspace)

        return command


def _addresses(places: Sequence[Place], bases: Sequence[int]) -> list[int]:
    return [bases[base] + offset for base, offset in places]


def kernel_command(device: Gpu, kernel: Kernel, function: Any) -> Command:
    # The driver takes the address of a list of addresses of arguments, and copies the one argument at once.
    words = array.array("q", [0] * (1 + len(kernel.places)) + list(kernel.numbers))
    start, grid = words.buffer_info()[0], (kernel.blocks, 1, 1, kernel.threads, 1, 1)
    words[0] = start + words.itemsize

    def command(bases: Sequence[int], workspace: int) -> None:
        for word, (base, offset) in enumerate(kernel.places, 1):
            words[word] = bases[base] + offset
        device.call("cuLaunchKernel", function, *grid, 0, device.launch_stream, start, 0)

    return command


def record(device: Gpu, queue: Callable[[], None]) -> Callable[[], None]:
    """Record what `queue` queues as a CUDA graph, and give the function that launches it."""
    # In the relaxed mode, other threads and the garbage collector may go on calling the driver meanwhile.
    mode, stream = device.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED, device.launch_stream
    device.call("cuStreamBeginCapture", device.capture_stream, mode)
    try:
        device.launch_stream = device.capture_stream
        queue()
    finally:
        device.launch_stream = stream
        graph = device.call("cuStreamEndCapture", device.capture_stream)
    try:
        executable = device.call("cuGraphInstantiate", graph, 0)
    finally:
        device.call("cuGraphDestroy", graph)

    def launch() -> None:
        device.call("cuGraphLaunch", executable, device.launch_stream)

    weakref.finalize(launch, device.call, "cuGraphExecDestroy", executable).atexit = False
    return launch


def record_with(lender: Lender, device: Gpu, queue: Callable[[], None]) -> Callable[[], None]:
    """The same in a graph of the lender's, which also looks after the memory and the draws of its own work."""
    stream = device.launch_stream

    def work() -> None:
        device.launch_stream = lender.stream()
        queue()

    try:
        return lender.capture(work)
    finally:
        device.launch_stream = stream
