"""A compiled program on a GPU: gives a plan its buffers, and queues it launch by launch or as one CUDA graph."""

from __future__ import annotations

import array
import collections
import dataclasses
from collections.abc import Sequence

from anfold._core.backends.cuda.builder import FIRST_BUFFER, VECTOR_BYTES
from anfold._core.backends.cuda.driver import CALL_FAILED, gpu, lock
from anfold._core.backends.cuda.memory import GpuBuffer, pool
from anfold._core.backends.cuda.nests import Options
from anfold._core.backends.cuda.steps import Recording, Steps
from anfold._core.ir.graph import Graph
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.primitives.indexing import Scatter
from anfold._core.passes.fusion.cluster import Refusal
from anfold._core.runtime.arrays import Array, meta_of, moved
from anfold._core.runtime.backend import Compilation, Lender, ResultPlace
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.support.observers import observers
from anfold._core.support.settings import settings

ALIGNMENT = 256  # of the parts of the scratch memory; the libraries ask this of their workspace
MOST_MOVES = 1  # an input whose address changes more often is copied, rather than the graph recorded again


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _scatters_at_given_indices(graph: Graph) -> bool:
    """Whether it scatters into an input, at indices that an earlier program has checked, as an eager `x[i] = y` does.

    That check may still be queued. If it fails it leaves zero for the index, and the write would land there.
    """
    given = set(graph.inputs)
    return any(isinstance(node.op, Scatter) and {node.inputs[0], node.inputs[2]} <= given for node in graph.nodes)


class CudaProgram:
    """Takes and gives arrays on either device, and computes on the GPU.

    Kernels need GPU memory whose first element is aligned, and a graph needs addresses that stay the same. A buffer
    that falls short is staged: copied to the scratch memory before the work, and back after it if it is written.
    """

    def __init__(self, request: Compilation) -> None:
        self._request, self._metas, self._donated = request, request.metas, request.donated
        self._trusts_indices = _scatters_at_given_indices(request.graph)
        with lock:
            self._build()

    def _build(self) -> None:
        """Also runs again when the user has changed a setting that decides which kernels may be used."""
        flags, count = settings.gpu, len(self._metas)
        request = dataclasses.replace(self._request, refusals=[])
        plan: Plan = request.run_passes(request)
        self.plan = plan
        self.refusals: Sequence[Refusal] = request.refusals
        self._may_fail = plan.may_fail
        options = Options(request.repeated, flags.deterministic, count if self._may_fail else 0)
        self._work = Steps(gpu(), plan, options)
        self._replays = request.repeated and not self._work.waits and bool(plan.launches)
        allocations = [operand.allocation for launch in plan.launches for operand in launch.operands]
        self._used = sorted(
            {allocation.slot for allocation in allocations if allocation and allocation.slot is not None}
        )
        self._spans = [meta.byte_span() for meta in self._metas] + [
            (0, allocation.nbytes) for allocation in plan.outputs
        ]
        self._on_host = {slot for slot, meta in enumerate(self._metas) if meta.device is CPU}
        self._always_staged = self._on_host.union(range(count, len(self._spans)) if self._replays else ())
        self._results = [
            (allocation.slot, layout.offset * allocation.dtype.itemsize, meta_of(allocation.dtype, layout, device))
            for allocation, layout in plan.results
            for device in [CPU if allocation.slot in self._on_host else CUDA]
        ]
        self._moves: collections.Counter[int] = collections.Counter()
        self._last_addresses: list[int] | None = None
        self._recorded: tuple[list[int], Recording] | None = None
        self._flags = flags

    def source_of(self, launch: Launch) -> str:
        return self._work.sources.get(launch, "")

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        with lock:
            if self._flags != settings.gpu:
                self._build()
            if self._trusts_indices and gpu().may_have_failed:
                gpu().synchronize()
            buffers = [GpuBuffer(allocation.nbytes) for allocation in self.plan.outputs]
            if self._used or self._may_fail:
                self._run([array.address for array in inputs] + [buffer.address for buffer in buffers])
                if any(inputs[slot].buffer.pins for slot in self._on_host):
                    gpu().wait()  # another library's memory may be page-locked, and is then read only later
            starts = [(array.buffer, array.offset) for array in inputs] + [(buffer, 0) for buffer in buffers]
            results = [Array(starts[slot][0], starts[slot][1] + at, meta) for slot, at, meta in self._results]  # type: ignore[index]
        kept = {output: inputs[place] for place, output in self._donated.items()}
        return [kept.get(n) or moved(array, self._request.result_devices[n]) for n, array in enumerate(results)]

    @property
    def result_places(self) -> Sequence[ResultPlace]:
        raise NotImplementedError

    def run_at(self, addresses: array.array[int], lender: Lender | None = None) -> list[Array]:
        raise NotImplementedError

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        return self(inputs)

    def head_start(self) -> None:
        return None

    def confirm(self) -> None:
        """Raise now if the last call failed. For a caller who is about to write its results into existing tensors."""
        if self._may_fail:
            gpu().synchronize()

    def _run(self, addresses: list[int]) -> None:
        device, count, last = gpu(), len(self._metas), self._last_addresses
        if self._replays:
            self._moves.update([slot for slot in self._used if last and addresses[slot] != last[slot]])
            self._last_addresses = addresses
        staged, end = self._stage(addresses)
        workspace = pool.scratch(device, end)
        bases = [device.status, workspace + _aligned(self._work.workspace_bytes)] + [0] * len(addresses)
        for slot in self._used:
            bases[FIRST_BUFFER + slot] = workspace + staged[slot] if slot in staged else addresses[slot]
        for slot in staged:
            if slot < count:
                low, high = self._spans[slot]
                source, resident = addresses[slot] + low, slot not in self._on_host
                device.copy(bases[FIRST_BUFFER + slot] + low, source, high - low, from_gpu=resident)
        if self._may_fail:
            device.may_have_failed = True
            if self._donated:
                device.clear(device.status + 8 * CALL_FAILED, 8)
        if observers:
            self._work.observe(bases, workspace)
        elif last is None:  # a first call is not recorded, since libraries load their kernels then
            self._work(bases, workspace)
        else:
            if self._recorded is None or self._recorded[0] != bases:
                self._recorded = bases, Recording(device, lambda: self._work(bases, workspace))
            self._recorded[1].launch()
        for slot in staged:
            if slot >= count or slot in self._donated:
                low, high = self._spans[slot]
                target, resident = addresses[slot] + low, slot not in self._on_host
                device.copy(target, bases[FIRST_BUFFER + slot] + low, high - low, to_gpu=resident)
        if not self._on_host.isdisjoint(self._donated):
            device.synchronize()  # raise now, since reading a tensor on the CPU never asks the GPU

    def _stage(self, addresses: Sequence[int]) -> tuple[dict[int, int], int]:
        """Where in the scratch memory the first element of each staged buffer goes, and where that memory ends."""
        staged, end = {}, _aligned(self._work.workspace_bytes) + _aligned(self.plan.arena_bytes)
        for slot in self._used:
            if slot in self._always_staged or addresses[slot] % VECTOR_BYTES or self._moves.get(slot, 0) > MOST_MOVES:
                low, high = self._spans[slot]
                staged[slot] = end + _aligned(-low)
                end = staged[slot] + _aligned(high)
        return staged, end
