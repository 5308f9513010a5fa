"""A compiled program: gives a plan its buffers and runs it."""

from __future__ import annotations

import array
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from anfold._core.backends.cpu.arguments import END_OF_BANDS, FAILED_CHECK, FAILED_VALUE, NEXT_BAND
from anfold._core.backends.cpu.host_calls import HostCall, shortcut
from anfold._core.backends.cpu.machine_code import generate, load_kernels
from anfold._core.backends.cpu.pool import scratch
from anfold._core.backends.cpu.scheduler import TableWord
from anfold._core.backends.cpu.tables import Table, write_table
from anfold._core.ir.op import Op
from anfold._core.loops.kernels import Kernel
from anfold._core.loops.launches import PAUSE_COST, Allocation, Band, Launch, Plan
from anfold._core.passes.lowering.plan_memory import unused_ranges
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array, ArrayMeta, meta_of
from anfold._core.runtime.backend import Lender, Refusal, ResultPlace
from anfold._core.runtime.background import unfinished
from anfold._core.runtime.memory import Buffer, GuardedBuffer, allocate
from anfold._core.support import interrupts
from anfold._core.support.errors import error
from anfold._core.support.observers import observers
from anfold._core.support.sizes import pure

LEAST_BACKGROUND_COST = 200_000  # cycles, which are many times what it costs to hand them over

_FIRST_BAND = int(TableWord.HEADER)
_meta_of = pure(meta_of)


class _Output(NamedTuple):
    slot: int
    offset: int  # in bytes
    meta: ArrayMeta | None  # None for a donated input, which comes back as it is


class Code(NamedTuple):
    """All that a call needs of a plan."""

    arena_bytes: int
    buffer_bytes: tuple[int, ...]
    outputs: tuple[_Output, ...]
    steps: tuple[Table | HostCall | None, ...]
    tail: int | None  # the word of the last step's table from which it cannot fail, and is worth leaving to the workers
    inputs: int


def write_code(plan: Plan, donated: Mapping[int, int], repeated: bool = False) -> Code:
    load_kernels(_kernels_of(plan))  # one request for those of all tables, so that the new ones compile in parallel
    outputs, in_place = [], set(donated.values())
    for number, (allocation, layout) in enumerate(plan.results):
        assert allocation.slot is not None
        meta = None if number in in_place else _meta_of(allocation.dtype, layout)
        outputs.append(_Output(allocation.slot, layout.offset * allocation.dtype.itemsize, meta))
    steps = tuple(_steps(plan, {plan.inputs[place] for place in donated if not plan.inputs[place].blank}))
    last = steps[-1] if repeated and steps else None
    tail = _start_of_tail(plan, last) if isinstance(last, Table) else None
    sizes = tuple([allocation.nbytes for allocation in plan.outputs])
    return Code(plan.arena_bytes, sizes, tuple(outputs), steps, tail, len(plan.inputs))


def _kernels_of(plan: Plan) -> Iterator[Kernel]:
    for launch in plan.launches:
        for inner in launch.branches:
            yield from _kernels_of(inner)
        if not isinstance(launch.kernel, Op):
            yield launch.kernel


def _start_of_tail(plan: Plan, table: Table) -> int | None:
    """The table has the last bands. Where those begin that neither can fail nor need Python, if they are worth it."""
    tail = list(itertools.takewhile(lambda band: not any(map(_needs_caller, band.launches)), reversed(plan.bands)))
    cost = sum(plan.typical(launch.cost) for band in tail if plan.typical(band.threads) > 1 for launch in band.launches)
    if cost < LEAST_BACKGROUND_COST:
        return None
    before = len(table.band_ends) - len(tail)  # negative if a pause has cut the tail
    return table.band_ends[before - 1] if before > 0 else _FIRST_BAND


def _needs_caller(launch: Launch) -> bool:
    inner = (each for plan in launch.branches for each in plan.launches)
    return launch.may_fail or isinstance(launch.kernel, Op) or any(map(_needs_caller, inner))


class Planned(NamedTuple):
    plan: Plan
    refusals: Sequence[Refusal]


class CpuProgram:
    """Runs code on the thread pool. It holds no memory between calls, so several threads may run it at once.

    The plan is many times the size of the code and only reports need it, so `planner` may make it anew when asked.
    """

    def __init__(self, code: Code, donated: Mapping[int, int], planner: Callable[[], Planned]) -> None:
        self._code, self._donated, self._planner = code, donated, planner

    @property
    def plan(self) -> Plan:
        return self._planned.plan

    @property
    def refusals(self) -> Sequence[Refusal]:
        return self._planned.refusals

    @property
    def result_places(self) -> Sequence[ResultPlace]:
        return [place for _, place in self._returned]

    @functools.cached_property
    def _returned(self) -> list[tuple[int, ResultPlace]]:
        """The outputs that are not donated, each with its slot."""
        count, outputs = self._code.inputs, self._code.outputs
        return [(slot, ResultPlace(slot if slot < count else None, at, meta)) for slot, at, meta in outputs if meta]

    @functools.cached_property
    def _planned(self) -> Planned:
        return self._planner()

    @functools.cached_property
    def _timed(self) -> tuple[Code, Plan]:
        """Code with a step for each band. It is planned by a call, and so under the settings that hold for calls."""
        plan = self._planner().plan
        steps = [HostCall(b.launches[0]) if _is_on_host(b) else write_table([b], True) for b in plan.bands]
        return write_code(plan, self._donated)._replace(steps=tuple(steps)), plan

    def start(self, inputs: Sequence[Array]) -> list[Array]:
        return self(inputs, True)

    def _allocate(self, code: Code) -> tuple[Buffer | None, list[Buffer]]:
        arena_bytes, buffer_bytes = code[:2]
        buffers = [*map(allocate, buffer_bytes)]
        arena = allocate(arena_bytes) if arena_bytes else None
        if type(arena) is GuardedBuffer:
            arena.gaps = unused_ranges(self.plan)
        return arena, buffers

    def __call__(self, inputs: Sequence[Array], leave: bool = False) -> list[Array]:
        if unfinished:
            background.wait()
        code = self._timed[0] if observers else self._code
        arena, buffers = self._allocate(code)
        if code.steps:
            addresses = [_FIRST_BAND, 0, 0, 0, 0 if arena is None else arena.address]
            for each in inputs:
                addresses.append(each.buffer.address + each.offset)
            for buffer in buffers:
                addresses.append(buffer.address)
            writes = functools.partial(self._writes, buffers, inputs) if leave else None
            self._run(code, array.array("q", addresses), (arena, buffers, inputs), writes)
        results, count = [], len(inputs)
        for slot, offset, meta in code.outputs:
            if meta is None:
                results.append(inputs[slot])
            elif slot >= count:
                results.append(Array(buffers[slot - count], offset, meta))
            else:
                results.append(Array(inputs[slot].buffer, inputs[slot].offset + offset, meta))
        return results

    def run_at(self, addresses: array.array[int], lender: Lender | None = None) -> list[Array]:
        if unfinished:
            background.wait()
        code = self._timed[0] if observers else self._code
        arena, buffers = self._allocate(code)
        bases = array.array("q", (_FIRST_BAND, 0, 0, 0, 0 if arena is None else arena.address)) + addresses
        bases.extend([buffer.address for buffer in buffers])
        self._run(code, bases, (arena, buffers), None)
        return [
            Array(buffers[slot - code.inputs], place.offset, place.meta)
            if place.input is None
            else place.within(addresses)
            for slot, place in self._returned
        ]

    def _writes(self, outputs: list[Buffer], inputs: Sequence[Array], buffer: object) -> bool:
        return buffer in outputs or buffer in [inputs[place].buffer for place in self._donated]

    def _run(self, code: Code, bases: array.array[int], kept: object, writes: Callable[[object], bool] | None) -> None:
        """Run the steps on the memory at `bases`, which `kept` keeps alive.

        Given `writes`, which says whether the call writes to a buffer, the tail is left to the workers.
        """
        steps, tail = code.steps, code.tail
        for step in steps if code is self._code else self._observed_steps():
            if isinstance(step, Table):
                pool = step.pool
                if pool.threads < step.threads:
                    pool.grow(step.threads)
                end = bases[END_OF_BANDS] = tail if writes and tail and step is steps[-1] else len(step.words)
                pool.resume(step.address, bases.buffer_info()[0], scratch.address)
                while bases[FAILED_CHECK]:
                    failed, bases[FAILED_CHECK] = step.checks[bases[FAILED_CHECK] - 1], 0
                    if not isinstance(failed, HostCall):
                        check, source = failed
                        raise error(check.kind, check.op, check.message.format(bases[FAILED_VALUE]), source)
                    failed(bases, kept)
                    pool.resume(step.address, bases.buffer_info()[0], scratch.address)
                if writes and end < len(step.words):
                    _leave(step, bases, kept, writes)
                    return
                bases[NEXT_BAND] = _FIRST_BAND
            elif step is None:
                interrupts.deliver()
            else:
                step(bases, kept)

    def confirm(self) -> None:
        """A call has raised its failure by the time it returns."""

    def source_of(self, launch: Launch) -> str:
        return "" if isinstance(launch.kernel, Op) else str(generate(launch.kernel))

    def _observed_steps(self) -> Iterator[Table | HostCall | None]:
        """The steps band by band, each timed while the caller runs it."""
        code, plan = self._timed
        for band, step in zip(plan.bands, code.steps):
            start = time.perf_counter_ns()
            yield step
            elapsed, times = time.perf_counter_ns() - start, step.take_times() if isinstance(step, Table) else [1]
            shares = {launch: elapsed * own / (sum(times) or 1) for launch, own in zip(band.launches, times)}
            for observer in observers:
                observer.ran(plan, start, shares)


def _leave(table: Table, bases: array.array[int], kept: object, writes: Callable[[object], bool]) -> None:
    """The rest of the table. `kept` stays alive until the work is done."""

    def finish(kept: object = (bases, kept)) -> None:
        table.pool.finish()

    begin = functools.partial(table.pool.hand_over, table.address, bases, len(table.words))
    background.start(begin, background.Work(finish, writes))


def _steps(plan: Plan, state: set[Allocation]) -> Iterator[Table | HostCall | None]:
    """The plan as a sequence of native calls and of ops that need Python.

    A None between two of them is a pause in which Ctrl-C is delivered. There are pauses only until the first write to
    `state`, the donated inputs that are not blank, so that an interrupted call has changed nothing.
    """
    cost, untouched = 0, True
    for on_host, group in itertools.groupby(plan.bands, _is_on_host):
        bands: list[Band] = []
        for band in group:
            if untouched and cost > PAUSE_COST:
                yield from [write_table(bands), None] if bands else [None]
                bands, cost = [], 0
            cost += sum(plan.typical(launch.cost) for launch in band.launches)
            if untouched and state:
                untouched = state.isdisjoint([o.allocation for x in band.launches for o in x.operands if o.writes])
            if on_host:
                yield HostCall(band.launches[0])
            else:
                bands.append(band)
        if bands:
            yield write_table(bands)


def _is_on_host(band: Band) -> bool:
    return isinstance(band.launches[0].kernel, Op) and shortcut(band.launches[0]) is None
