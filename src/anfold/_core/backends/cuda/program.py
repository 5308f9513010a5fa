"""A compiled program on a GPU: gives a plan its buffers, and queues it launch by launch or as one CUDA graph."""

from __future__ import annotations

import array
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anfold._core.backends.cuda.builder import VECTOR_BYTES
from anfold._core.backends.cuda.commands import Commands, record, record_with
from anfold._core.backends.cuda.driver import Gpu, gpu, lent_gpu, lock
from anfold._core.backends.cuda.memory import Scratch, pool
from anfold._core.backends.cuda.nests import Options
from anfold._core.backends.cuda.staging import Moves, Span, Staging
from anfold._core.ir.graph import Graph
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.primitives.indexing import Scatter
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, meta_of, moved
from anfold._core.runtime.backend import Compilation, Lender, Refusal, ResultPlace
from anfold._core.runtime.device import CPU, CUDA
from anfold._core.runtime.memory import Buffer, ForeignBuffer
from anfold._core.support.errors import error, warn
from anfold._core.support.observers import observers

MOST_STAGINGS = 8  # that a program keeps. An eager op has one for each way in which its operands were not aligned
MOST_PACKED_BYTES = 1 << 20  # of an eager op's input; loading weights must not leave much of the host's memory locked


def _scatters_at_given_indices(graph: Graph) -> bool:
    """Whether it scatters into an input, at indices that an earlier program has checked, as an eager `x[i] = y` does.

    That check may still be queued. If it fails it leaves zero for the index, and the write would land there.
    """
    given = set(graph.inputs)
    return any(isinstance(node.op, Scatter) and {node.inputs[0], node.inputs[2]} <= given for node in graph.nodes)


class _Recording(NamedTuple):
    """A CUDA graph, for calls that have these `blocks` of scratch memory and these `addresses` in these `slots`."""

    staging: Staging
    blocks: tuple[int, int]
    slots: NDArray[np.intp]
    addresses: bytes
    replay: Callable[[], None]


class CudaProgram:
    """Takes and gives arrays on either device, and computes on the GPU.

    A call only queues the work. A repeated program writes no state while a failed check is on record, be it its own or
    an earlier program's, and its call raises that failure if the GPU has come as far.
    """

    def __init__(self, request: Compilation) -> None:
        self._request, self._repeated, self._count = request, request.repeated, len(request.metas)
        self._trusts_indices = not request.repeated and _scatters_at_given_indices(request.graph)
        self._homes = {output: place for place, output in request.donated.items()}
        with lock:
            self._build(lent_gpu() if request.lender else gpu())

    def _build(self, device: Gpu) -> None:
        """Also runs again when the user has changed a setting that decides which kernels may be used."""
        request = dataclasses.replace(self._request, refusals=[])
        flags = request.gpu_flags
        plan: Plan = request.run_passes(request)
        self.plan = plan
        self.refusals: Sequence[Refusal] = request.refusals
        self._may_fail = plan.may_fail
        guarded = self._count if self._may_fail or self._repeated else 0
        self._work = Commands(device, plan, Options(flags.deterministic, guarded))
        self._replays = request.repeated and not self._work.waits
        self._spans = _spans_of(plan, request)
        self._resident = [slot for slot, span in self._spans.items() if not span.on_host]
        self._sizes = [allocation.nbytes for allocation in plan.outputs]
        self._last_outputs = [0] * len(plan.outputs)
        self._results = _results_of(plan, request)
        devices = [CUDA if place.input is None else request.metas[slot].device for slot, place in self._results]
        # The results that the work leaves on one device and that are wanted on the other, each with the first.
        self._strays = {n: devices[n] for n, (_, at) in enumerate(self._results) if at.meta.device is not devices[n]}
        self._stagings: dict[tuple[int, ...], Staging] = {}  # by the GPU buffers that they stage
        self._recordings: list[_Recording] = []  # the one that was used last comes first
        if self._replays:
            self._moves = Moves(self._count + len(plan.outputs), self._spans)
        self._flags = flags

    @property
    def result_places(self) -> Sequence[ResultPlace]:
        places = [place for _, place in self._results]
        for number in self._strays:
            meta = places[number].meta
            places[number] = ResultPlace(None, -meta.byte_span()[0], meta)
        return places

    def source_of(self, launch: Launch) -> str:
        return self._work.sources.get(launch, "")

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        if background.unfinished:
            background.wait()
        addresses = array.array("q", [each.buffer.address + each.offset for each in inputs])
        results = self._call(addresses, self._request.lender, inputs)
        if not self._homes:
            return results
        homes, rest = self._homes, iter(results)
        return [inputs[homes[n]] if n in homes else next(rest) for n in range(len(homes) + len(results))]

    def run_at(self, addresses: array.array[int], lender: Lender | None = None) -> list[Array]:
        if background.unfinished:
            background.wait()
        return self._call(addresses, lender or self._request.lender, None)

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        return self(inputs)

    def confirm(self) -> None:
        if (device := gpu()).may_have_failed:
            device.synchronize()

    def _call(self, addresses: array.array[int], lender: Lender | None, inputs: Sequence[Array] | None) -> list[Array]:
        """The outputs that are not donated. Those that are views keep their input alive if `inputs` are given."""
        device = lent_gpu() if lender else gpu()
        with lock:
            if lender is not self._request.lender:
                self._request = dataclasses.replace(self._request, lender=lender)
            if self._flags != self._request.gpu_flags:
                self._build(device)
            if (self._repeated and device.has_failed()) or (self._trusts_indices and device.may_have_failed):
                device.synchronize()
            buffers = self._allocate(device, lender)
            try:
                if self.plan.launches:
                    outputs = array.array("q", self._last_outputs)
                    if lender is None and self._work.lender:
                        self._run_as_guest(device, addresses + outputs, self._work.lender)
                    else:
                        self._run(device, addresses + outputs, pool.enter(device, lender), lender)
                return self._gather(addresses, inputs, buffers)
            finally:
                device.launch_stream = device.stream

    def _allocate(self, device: Gpu, lender: Lender | None) -> Sequence[Buffer]:
        buffers: Sequence[Buffer]
        if lender:
            buffers = [ForeignBuffer(*lender.allocate(nbytes), nbytes) for nbytes in self._sizes]
        else:
            buffers = pool.buffers(device, self._sizes, self._last_outputs if self._replays else ())
        self._last_outputs = [buffer.address for buffer in buffers]
        return buffers

    def _gather(
        self, addresses: Sequence[int], inputs: Sequence[Array] | None, buffers: Sequence[Buffer]
    ) -> list[Array]:
        results = []
        for slot, place in self._results:
            if place.input is None:
                results.append(Array(buffers[slot - self._count], place.offset, place.meta))
            elif inputs is None:
                results.append(place.within(addresses))
            else:
                results.append(Array(inputs[slot].buffer, inputs[slot].offset + place.offset, place.meta))
        for number, device in self._strays.items():
            result = results[number]
            meta = meta_of(result.type.dtype, result.meta.layout, device)
            results[number] = moved(Array(result.buffer, result.offset, meta), result.meta.device)
        return results

    def _run_as_guest(self, device: Gpu, addresses: array.array[int], lender: Lender) -> None:
        """Foreign work on our own tensors. Its stream is in no order with ours, so the host waits on either side."""
        device.wait()
        self._run(device, addresses, pool.enter(device, lender), lender)
        device.wait()

    def _run(self, device: Gpu, addresses: array.array[int], scratch: Scratch, lender: Lender | None) -> None:
        if self._work.has_foreign and not lender:
            raise error(RuntimeError, "cuda", "a program with another library's work needs that library's stream")
        device.may_have_failed |= self._may_fail
        recording = self._recording(device, addresses, scratch, lender) if self._replays else None
        staging = recording.staging if recording else self._staging(device, addresses)
        workspace, block = scratch.reserve(*staging.sizes, lender)
        staging.send(addresses, block, scratch.outbox)
        if recording:
            recording.replay()
        else:
            staging.queue(addresses, workspace, block, bool(observers))
        staging.fetch(addresses, block)

    def _staging(self, device: Gpu, addresses: Sequence[int], restless: Sequence[int] = ()) -> Staging:
        """That of the inputs on the CPU, of the buffers that are not aligned, and of those in `restless`."""
        staged = (*restless, *[slot for slot in self._resident if addresses[slot] % VECTOR_BYTES])
        if staged not in self._stagings:
            chosen = set(staged)
            spans = {slot: span for slot, span in self._spans.items() if span.on_host or slot in chosen}
            if len(self._stagings) >= MOST_STAGINGS:
                self._stagings.clear()
            self._stagings[staged] = Staging(device, self._work, self.plan.arena_bytes, spans)
        return self._stagings[staged]

    def _recording(
        self, device: Gpu, addresses: array.array[int], scratch: Scratch, lender: Lender | None
    ) -> _Recording | None:
        """The one that serves this call. There is none for a first call, in which libraries load their kernels."""
        now: NDArray[Any] = np.frombuffer(addresses, np.int64)
        if self._moves.note(now):
            self._recordings = []
        if self._moves.calls == 1 or observers:
            return None
        for recording in self._recordings:
            fits = now[recording.slots].tobytes() == recording.addresses
            if fits and scratch.reserve(*recording.staging.sizes, lender) == recording.blocks:
                if recording is not self._recordings[0]:
                    self._recordings.reverse()
                return recording
        self._moves.note_recording()
        del self._recordings[1:]
        restless = self._moves.restless
        staging = self._staging(device, addresses, np.flatnonzero(restless).tolist())
        blocks = scratch.reserve(*staging.sizes, lender)
        if (replay := self._record(device, functools.partial(staging.queue, addresses, *blocks), lender)) is None:
            return None
        slots = np.array([s for s in self._resident if not restless[s] and not addresses[s] % VECTOR_BYTES], np.intp)
        self._recordings.insert(0, _Recording(staging, blocks, slots, now[slots].tobytes(), replay))
        return self._recordings[0]

    def _record(self, device: Gpu, queue: Callable[[], None], lender: Lender | None) -> Callable[[], None] | None:
        if not (lender and self._work.has_foreign):
            return record(device, queue)
        try:
            return record_with(lender, device, queue)
        except Exception as failure:  # if the work itself is at fault, it raises again when it is queued plainly
            warn("cuda", f"a program cannot be recorded as a CUDA graph, so it runs launch by launch: {failure}")
            self._replays = False
            return None


def _spans_of(plan: Plan, request: Compilation) -> dict[int, Span]:
    """The buffers that some launch uses, by slot."""
    used = {operand.allocation for launch in plan.launches for operand in launch.operands}
    spans = {}
    for slot, (allocation, meta) in enumerate(zip(plan.inputs, request.metas)):
        if allocation in used:
            read = slot not in request.blank or not meta.dense  # what lies between its elements must come back as it is
            on_host, (low, high) = meta.device is CPU, meta.byte_span()
            packed = on_host and (request.repeated or high - low <= MOST_PACKED_BYTES)
            spans[slot] = Span(low, high, read, slot in request.donated, on_host, packed)
    for slot, allocation in enumerate(plan.outputs, len(plan.inputs)):
        if allocation in used:
            spans[slot] = Span(0, allocation.nbytes, False, True, False)
    return spans


def _results_of(plan: Plan, request: Compilation) -> list[tuple[int, ResultPlace]]:
    """The outputs that are not donated, each with the slot in which the work leaves it."""
    results, donated = [], set(request.donated.values())
    for output, ((allocation, layout), device) in enumerate(zip(plan.results, request.result_devices)):
        if output not in donated:
            slot, offset = allocation.slot, layout.offset * allocation.dtype.itemsize
            assert slot is not None
            viewed = slot if slot < len(plan.inputs) else None
            results.append((slot, ResultPlace(viewed, offset, meta_of(allocation.dtype, layout, device))))
    return results
