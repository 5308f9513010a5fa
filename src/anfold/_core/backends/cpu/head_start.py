"""The first bands of a program, which the workers run while Python is still recording the call.

They write only to memory of their own, so nothing is lost if the call turns out to need another program.
"""

from __future__ import annotations

import array
import bisect
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from anfold._core.backends.cpu.arguments import ARENA, FIRST_BUFFER, NEXT_BAND
from anfold._core.backends.cpu.scheduler import TableWord
from anfold._core.backends.cpu.tables import Table
from anfold._core.ir.op import Op
from anfold._core.loops.launches import Plan
from anfold._core.runtime import background
from anfold._core.runtime.arrays import Array
from anfold._core.runtime.memory import Buffer


class Head(NamedTuple):
    """Once `needs[n]` inputs are known, the bands of `table` up to the word `ends[n]` can run."""

    table: Table
    inputs: int  # of the whole program
    needs: Sequence[int]
    ends: Sequence[int]


Memory: TypeAlias = tuple[Buffer | None, list[Buffer]]  # what one call allocates: its arena, and its outputs' buffers


def head_of(plan: Plan, table: Table, least_cost: int) -> Head | None:
    """`table` has the plan's first bands. The head ends before the first that writes an input or leaves the process."""
    inputs, known, cost, ends = len(plan.inputs), 0, 0, {}
    for band, end in zip(plan.bands, table.band_ends()):
        operands = [operand for launch in band.launches for operand in launch.operands]
        given = [(o.allocation.slot, o.writes) for o in operands if o.allocation and o.allocation.slot is not None]
        given = [(slot, writes) for slot, writes in given if slot < inputs]
        if any(writes for _, writes in given) or any(isinstance(launch.kernel, Op) for launch in band.launches):
            break
        known = max([known, *[slot + 1 for slot, _ in given]])
        cost += sum(launch.cost for launch in band.launches) if band.threads > 1 else 0
        if cost >= least_cost:
            ends[known] = end
    return Head(table, inputs, tuple(ends), tuple(ends.values())) if ends else None


class CpuHeadStart:
    """A head in one call. It takes no memory until there is something to run."""

    def __init__(self, head: Head, allocate: Callable[[], Memory], call: Callable[..., list[Array]]) -> None:
        self._head, self._allocate, self._call = head, allocate, call
        self.memory: Memory | None = None
        self.bases = array.array("q")
        self._inputs: Sequence[Array] = ()  # kept alive while the workers read them
        self._stage = self._addresses = 0  # how many of the head's needs are met, and how many inputs are in `bases`

    def advance(self, inputs: Sequence[Array]) -> None:
        table, count, needs, ends = self._head
        stage = bisect.bisect_right(needs, len(inputs))
        if stage == self._stage:
            return
        self._stage = stage
        if self.memory is None:
            background.wait()  # whose arena can then serve again
            arena, buffers = memory = self._allocate()
            self.bases = array.array("q", [0] * (FIRST_BUFFER + count) + [buffer.address for buffer in buffers])
            self.bases[NEXT_BAND], self.bases[ARENA] = TableWord.HEADER, 0 if arena is None else arena.address
            self.memory, self._inputs = memory, inputs
            table.pool.grow(table.threads)

        def begin() -> None:
            for place in range(self._addresses, needs[stage - 1]):
                self.bases[FIRST_BUFFER + place] = inputs[place].buffer.address + inputs[place].offset
            self._addresses = needs[stage - 1]
            table.pool.hand_over(table.address, self.bases, ends[stage - 1])

        background.start(begin, self._pause)

    def _pause(self) -> None:
        """Whoever waits for the workers may go on to move an input's elements, so all addresses are read again."""
        self._head.table.pool.stop(self.bases)
        self._addresses = 0

    def finish(self, inputs: Sequence[Array], leave: bool) -> list[Array]:
        return self._call(inputs, leave, self)
