"""A compiled program: gives a plan its buffers and runs it."""

from __future__ import annotations

import array
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from anfold._core.backends.cpu.arguments import FAILED_CHECK, FAILED_VALUE
from anfold._core.backends.cpu.host_calls import HostCall, shortcut
from anfold._core.backends.cpu.machine_code import generate, load_kernels
from anfold._core.backends.cpu.pool import scratch
from anfold._core.backends.cpu.tables import Detour, Table
from anfold._core.ir.op import Op
from anfold._core.loops.launches import PAUSE_COST, Allocation, Band, Launch, Plan
from anfold._core.passes.fusion.cluster import Refusal
from anfold._core.passes.lowering.plan_memory import unused_ranges
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.runtime.memory import GuardedBuffer, allocate
from anfold._core.support import interrupts
from anfold._core.support.errors import error
from anfold._core.support.observers import observers


class _Output(NamedTuple):
    slot: int
    offset: int  # in bytes
    meta: ArrayMeta | None  # None for a donated input, which comes back as it is


class CpuProgram:
    """Runs a plan on the thread pool. It holds no memory between calls, so several threads may run it at once."""

    def __init__(self, plan: Plan, donated: Mapping[int, int], refusals: Sequence[Refusal]) -> None:
        self.plan = plan
        self.refusals = refusals
        self._arena_bytes = plan.arena_bytes
        self._buffer_bytes = [allocation.nbytes for allocation in plan.outputs]
        self._outputs = []
        in_place = set(donated.values())
        for number, (allocation, layout) in enumerate(plan.results):
            assert allocation.slot is not None
            meta = None if number in in_place else meta_of(allocation.dtype, layout)
            self._outputs.append(_Output(allocation.slot, layout.offset * allocation.dtype.itemsize, meta))
        # One request for the kernels of all tables, so that those which are new compile in parallel.
        load_kernels(each.kernel for each in plan.launches if not isinstance(each.kernel, Op))
        self._steps = list(_steps(plan, {plan.inputs[place] for place in donated}))
        self._timed_steps: list[Table | HostCall] = []  # one for each band, made when a profiler first asks

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        buffers = [allocate(nbytes) for nbytes in self._buffer_bytes]
        if self._steps:
            arena = allocate(self._arena_bytes) if self._arena_bytes else None
            if type(arena) is GuardedBuffer:
                arena.gaps = unused_ranges(self.plan)
            addresses = [0, 0, arena.address if arena else 0]
            addresses += [each.buffer.address + each.offset for each in inputs]
            addresses += [buffer.address for buffer in buffers]
            bases = array.array("q", addresses)
            for step in self._observed_steps() if observers else self._steps:
                if isinstance(step, Table):
                    pool = step.pool
                    if pool.threads < step.threads:
                        pool.grow(step.threads)
                    pool.run(step.address, bases.buffer_info()[0], scratch.address)
                    while bases[FAILED_CHECK]:
                        failed, bases[FAILED_CHECK] = step.checks[bases[FAILED_CHECK] - 1], 0
                        if not isinstance(failed, Detour):
                            check, source = failed
                            raise error(check.kind, check.op, check.message.format(bases[FAILED_VALUE]), source)
                        failed.call(addresses, (arena, buffers, inputs))
                        pool.run(step.address + failed.offset, bases.buffer_info()[0], scratch.address)
                elif step is None:
                    interrupts.deliver()
                else:
                    step(addresses, (arena, buffers, inputs))
        results = []
        for slot, offset, meta in self._outputs:
            if slot >= len(inputs):
                results.append(Array(buffers[slot - len(inputs)], offset, meta))  # type: ignore[arg-type]
            else:
                given = inputs[slot]
                results.append(Array(given.buffer, given.offset + offset, meta) if meta else given)
        return results

    def confirm(self) -> None:
        """Nothing is queued: a call has raised its failure by the time it returns."""

    def source_of(self, launch: Launch) -> str:
        return "" if isinstance(launch.kernel, Op) else str(generate(launch.kernel))

    def _observed_steps(self) -> Iterator[Table | HostCall]:
        """The steps band by band, each timed while the caller runs it."""
        bands = self.plan.bands
        if not self._timed_steps:
            self._timed_steps = [HostCall(b.launches[0]) if _is_on_host(b) else Table([b], True) for b in bands]
        for band, step in zip(bands, self._timed_steps):
            start = time.perf_counter_ns()
            yield step
            elapsed, times = time.perf_counter_ns() - start, step.take_times() if isinstance(step, Table) else [1]
            shares = {launch: elapsed * own / (sum(times) or 1) for launch, own in zip(band.launches, times)}
            for observer in observers:
                observer.ran(self.plan, start, shares)


def _steps(plan: Plan, state: set[Allocation]) -> Iterator[Table | HostCall | None]:
    """The plan as a sequence of native calls and of ops that need Python.

    A None between two of them is a pause in which Ctrl-C is delivered. There are pauses only until the first write to
    `state`, the donated inputs, so that an interrupted call has changed nothing.
    """
    cost, untouched = 0, True
    for on_host, group in itertools.groupby(plan.bands, _is_on_host):
        bands: list[Band] = []
        for band in group:
            if untouched and cost > PAUSE_COST:
                yield from [Table(bands), None] if bands else [None]
                bands, cost = [], 0
            cost += sum(launch.cost for launch in band.launches)
            untouched = untouched and state.isdisjoint(
                o.allocation for x in band.launches for o in x.operands if o.writes
            )
            if on_host:
                yield HostCall(band.launches[0])
            else:
                bands.append(band)
        if bands:
            yield Table(bands)


def _is_on_host(band: Band) -> bool:
    return isinstance(band.launches[0].kernel, Op) and shortcut(band.launches[0]) is None
