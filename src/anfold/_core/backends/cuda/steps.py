"""Turns a plan's launches into steps, each of which queues work on the GPU."""

from __future__ import annotations

import array
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anfold._core.backends.cuda.blas import LibraryCall, plan_product
from anfold._core.backends.cuda.builder import BLOCK, STATUS, Kernel, Place, place_of
from anfold._core.backends.cuda.driver import Gpu
from anfold._core.backends.cuda.machine_code import load_kernels
from anfold._core.backends.cuda.nests import Options, generate_nest
from anfold._core.backends.cuda.routines import generate_product, generate_sort
from anfold._core.loops.kernels import Branch, Nest, Sort
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.control import Host
from anfold._core.ops.routines import MatrixProduct, Planned
from anfold._core.support.errors import error

Step: TypeAlias = Callable[[Sequence[int], int], None]  # takes a call's bases and the libraries' workspace


class Steps:
    """The work of a plan. It holds no memory, and must be made and run under the driver's lock."""

    def __init__(self, device: Gpu, plan: Plan, options: Options, tf32: bool) -> None:
        self.device, self._options, self._tf32 = device, options, tf32
        self.workspace_bytes = 0
        self.waits = False  # whether the host decides something on the way
        self.sources: dict[Launch, str] = {}
        parts = [part for launch in plan.launches for part in self._parts(launch)]
        functions = load_kernels(part.text for part in parts if isinstance(part, Kernel))
        self._steps = [self._kernel(part, functions[part.text]) if isinstance(part, Kernel) else part for part in parts]

    def __call__(self, bases: Sequence[int], workspace: int) -> None:
        for step in self._steps:
            step(bases, workspace)

    def _parts(self, launch: Launch) -> Sequence[Kernel | Step]:
        kernel = launch.kernel
        if isinstance(kernel, Branch):
            return [self._branch(launch)]
        if isinstance(kernel, Host):
            return [self._on_host(launch, kernel)]
        if isinstance(kernel, Planned):
            return [self._library(launch, kernel.call)]
        if isinstance(kernel, MatrixProduct):
            left, right, _ = (operand.layout for operand in launch.operands)
            if call := plan_product(kernel.results[0].dtype, left, right, self._tf32):
                return [self._library(launch, call)]
            kernels = [generate_product(launch, kernel.results[0].dtype)]
        elif isinstance(kernel, Nest):
            kernels = [generate_nest(launch, self._options, list(map(self.device.number_of, launch.checks)))]
        elif isinstance(kernel, Sort):
            kernels = generate_sort(launch, kernel)
        else:
            raise error(NotImplementedError, launch.origin.name, "cannot run in a program that uses a GPU")
        self.sources[launch] = f"KERNEL {launch.origin.name}{kernels[0].text}"
        return kernels

    def _kernel(self, kernel: Kernel, function: Any) -> Step:
        # The driver takes the address of a list of addresses of arguments, and copies the one argument at once.
        words = array.array("q", [0] * (1 + len(kernel.places)) + list(kernel.numbers))
        start = words.buffer_info()[0]
        words[0] = start + words.itemsize
        call, arguments = (
            self.device.call,
            (function, kernel.blocks, 1, 1, BLOCK, 1, 1, 0, self.device.stream, start, 0),
        )

        def step(bases: Sequence[int], workspace: int) -> None:
            for word, (base, offset) in enumerate(kernel.places, 1):
                words[word] = bases[base] + offset
            call("cuLaunchKernel", *arguments)

        return step

    def _library(self, launch: Launch, call: LibraryCall) -> Step:
        places = list(map(place_of, launch.operands))
        self.workspace_bytes = max(self.workspace_bytes, call.workspace_bytes)
        return lambda bases, workspace: call.run(_addresses(places, bases), workspace)

    def _on_host(self, launch: Launch, op: Host) -> Step:
        """Runs `op` on copies in host memory, unless a check has failed: its operands might then be anything."""
        device, operands, places = self.device, launch.operands, list(map(place_of, launch.operands))
        self.waits = True

        def step(bases: Sequence[int], workspace: int) -> None:
            device.synchronize()
            device.may_have_failed = True  # the rest of the program may hold more checks
            copies = [np.empty(o.layout.shape, o.storage.dtype.numpy) for o in operands if o.storage]
            parts = list(zip(operands, copies, _addresses(places, bases)))
            inputs, outputs = ([(x, at) for o, x, at in parts if o.writes is side] for side in (False, True))
            for x, address in inputs:
                device.copy(x.ctypes.data, address, x.nbytes, to_gpu=False)
            op.run([x for x, _ in inputs], [x for x, _ in outputs])
            for x, address in outputs:
                device.copy(address, x.ctypes.data, x.nbytes, from_gpu=False)

        return step

    def _branch(self, launch: Launch) -> Step:
        """The host reads the condition. The other operands are the arena and the buffers of either side."""
        device, options, places = self.device, self._options._replace(guarded=0), list(map(place_of, launch.operands))
        sides = [Steps(device, plan, options, self._tf32) for plan in launch.branches]
        self.workspace_bytes = max(self.workspace_bytes, *[side.workspace_bytes for side in sides])
        self.waits = True

        def step(bases: Sequence[int], workspace: int) -> None:
            (condition, *operands), holds = _addresses(places, bases), array.array("b", [0])
            device.copy(holds.buffer_info()[0], condition, 1, to_gpu=False)
            sides[0 if holds[0] else 1]([bases[STATUS], *operands], workspace)

        return step


def _addresses(places: Sequence[Place], bases: Sequence[int]) -> list[int]:
    return [bases[base] + offset for base, offset in places]


class Recording:
    """What `queue` queues, as a CUDA graph."""

    def __init__(self, device: Gpu, queue: Callable[[], None]) -> None:
        self._device = device
        # In the relaxed mode, what other threads or the garbage collector do meanwhile cannot spoil the capture.
        device.call(
            "cuStreamBeginCapture", device.stream, device.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        )
        try:
            queue()
        finally:
            graph = device.call("cuStreamEndCapture", device.stream)
        try:
            self._executable = device.call("cuGraphInstantiate", graph, 0)
        finally:
            device.call("cuGraphDestroy", graph)
        weakref.finalize(self, device.call, "cuGraphExecDestroy", self._executable).atexit = False

    def launch(self) -> None:
        self._device.call("cuGraphLaunch", self._executable, self._device.stream)
