"""Gathers small, independent launches of one kernel, so that a GPU can start them as one."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass, field

from anfold._core.loops.kernels import Nest
from anfold._core.loops.launches import Allocation, Band, Launch, Plan

# A launch with more points dwarfs the cost of starting it, and holding it back would keep much memory alive.
SMALL_POINTS = 1 << 20
# Unless it updates state, which comes last anyway, or only converts a weight, whose copy lives until backward anyway.
WEIGHT_POINTS = 1 << 23


@dataclass(eq=False, slots=True)
class _Batch:
    launches: list[Launch] = field(default_factory=list)
    needs: dict[_Batch, None] = field(default_factory=dict)  # those that must run before it
    place: int | None = None  # in the order of bands, once something has needed it


def batch_launches(plan: Plan, gather: bool = True) -> Plan:
    """Put the launches into bands, whose members have one kernel and do not depend on each other.

    a = update(a, da); db = matmul(...); b = update(b, db)   ->   db = matmul(...)
                                                                  a = update(a, da) | b = update(b, db)

    A small launch joins a band that has its place already if all that it needs comes before, and else is held back
    until another needs it done. No check moves and no write to state moves forward, so these keep their order.
    """
    state = set(plan.inputs)
    small = {launch for launch in plan.launches if gather and _can_wait(plan, launch, state)}
    uses = collections.Counter(launch.kernel for launch in small)
    filling: dict[object, _Batch] = {}
    writers: dict[Allocation | None, _Batch] = {}
    readers: dict[Allocation | None, list[_Batch]] = collections.defaultdict(list)
    batches, order = [], list[_Batch]()
    for launch in plan.launches:
        operands = [operand for operand in launch.operands if operand.allocation]
        needs = [writers[operand.allocation] for operand in operands if operand.allocation in writers]
        needs += [reader for operand in operands if operand.writes for reader in readers.pop(operand.allocation, ())]
        waits = launch in small and uses[launch.kernel] > 1
        batch = filling.get(launch.kernel) if waits else None
        if batch is None or not _can_join(batch, launch, needs, state):
            batches.append(batch := _Batch())
        batch.launches.append(launch)
        batch.needs.update(dict.fromkeys(needs))
        for operand in operands:
            if operand.writes:
                writers[operand.allocation] = batch
            else:
                readers[operand.allocation].append(batch)
        if waits:
            filling[launch.kernel] = batch
        else:
            _place([batch], order)
    _place(batches, order)
    plan.bands = [Band(batch.launches) for batch in order]
    plan.launches = [launch for batch in order for launch in batch.launches]
    return plan


def _can_wait(plan: Plan, launch: Launch, state: set[Allocation]) -> bool:
    if not isinstance(launch.kernel, Nest) or launch.checks:
        return False
    if (points := plan.typical(math.prod(launch.shape))) <= SMALL_POINTS:
        return True
    read = {operand.allocation for operand in launch.operands if not operand.writes}
    if any(operand.writes and operand.allocation in read & state for operand in launch.operands):
        return True
    return points <= WEIGHT_POINTS and len(read) == 1 and read <= state and launch.is_flat


def _can_join(batch: _Batch, launch: Launch, needs: list[_Batch], state: set[Allocation]) -> bool:
    if batch.place is None:
        return batch not in _unplaced(needs)
    ready = all(need.place is not None and need.place < batch.place for need in needs)
    return ready and not any(operand.writes and operand.allocation in state for operand in launch.operands)


def _unplaced(wanted: list[_Batch]) -> dict[_Batch, None]:
    """These and all that they need, as far as not yet placed, each after what it needs."""
    found: dict[_Batch, None] = {}
    stack = [(batch, False) for batch in reversed(wanted)]
    while stack:
        batch, ready = stack.pop()
        if ready:
            found[batch] = None
        elif batch.place is None and batch not in found:
            stack += [(batch, True), *[(need, False) for need in batch.needs]]
    return found


def _place(wanted: list[_Batch], order: list[_Batch]) -> None:
    for batch in _unplaced(wanted):
        batch.place = len(order)
        order.append(batch)
