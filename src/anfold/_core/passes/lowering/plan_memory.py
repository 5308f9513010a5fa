"""Packs a program's temporaries into one arena, by lifetime."""

import bisect
import collections
from collections.abc import Iterable, Mapping, Sequence

from anfold._core.ir.layout import Ints
from anfold._core.loops.launches import Allocation, Band, Launch, Plan
from anfold._core.passes.lowering.slabs import keeps_to_its_part
from anfold._core.runtime.memory import ALIGNMENT
from anfold._core.support.recipes import most, one_step
from anfold._core.support.settings import settings


def plan_memory(plan: Plan, reuse: bool = True) -> Plan:
    """Give each result a buffer of its own, and every other allocation an offset in the arena.

    A temporary that never leaves its band is not stored whole. Each thread keeps only the part for its current task,
    at the start of the arena.
    """
    for allocation in dict.fromkeys(result.allocation for result in plan.results):
        if allocation.slot is None:
            allocation.slot = len(plan.inputs) + len(plan.outputs)
            plan.outputs.append(allocation)
    steps = [_temporaries(band.launches) for band in plan.bands]
    bands_using = collections.Counter(allocation for step in steps for allocation in step)
    for band, step in zip(plan.bands, steps):
        if reuse and len(band.launches) > 1 and band.grain * band.threads <= band.units:
            _privatize(band, [allocation for allocation in step if bands_using[allocation] == 1])
    private = most((0, *[band.private_bytes * band.threads for band in plan.bands]))
    shared = [[allocation for allocation in step if not allocation.slab] for step in steps]
    plan.arena_bytes = _pack(
        shared, {allocation: allocation.nbytes for step in shared for allocation in step}, private, reuse
    )
    return plan


def unused_ranges(plan: Plan) -> list[tuple[int, int]]:
    """The bytes of the arena that belong to no allocation at any time. With guard bytes on, some follow each."""
    used = []
    for band in plan.bands:
        for allocation in _temporaries(band.launches):
            for thread in range(band.threads if allocation.slab else 1):
                start = allocation.offset + thread * band.private_bytes
                used.append((start, start + (allocation.slab * band.grain or allocation.nbytes)))
    ranges, end = [], 0
    for low, high in [*sorted(used), (plan.arena_bytes, plan.arena_bytes)]:
        ranges += [(end, low)] if end < low else []
        end = max(end, high)
    return ranges


def _temporaries(launches: Iterable[Launch]) -> list[Allocation]:
    return list(
        {
            o.allocation: None
            for launch in launches
            for o in launch.operands
            if o.allocation and o.allocation.slot is None
        }
    )


def _privatize(band: Band, candidates: Iterable[Allocation]) -> None:
    fits = dict.fromkeys(candidates, True)
    for launch in band.launches:
        for operand in launch.operands:
            if operand.allocation is not None and operand.allocation in fits:
                fits[operand.allocation] &= keeps_to_its_part(band, launch, operand)
    sizes = {allocation: allocation.nbytes // band.units * band.grain for allocation, fit in fits.items() if fit}
    band.private_bytes = _pack(
        [[s for s in _temporaries([launch]) if s in sizes] for launch in band.launches], sizes, 0, True
    )
    for allocation in sizes:
        allocation.slab = allocation.nbytes // band.units


def _pack(steps: Sequence[Sequence[Allocation]], sizes: Mapping[Allocation, int], start: int, reuse: bool) -> int:
    """Set offsets from `start` so that allocations which are alive at the same step never overlap, and give the end."""
    if not sizes:
        return start
    numbers, guard = {allocation: number for number, allocation in enumerate(sizes)}, ALIGNMENT * settings.guard_bytes
    lengths = tuple([-(-size // ALIGNMENT) * ALIGNMENT + guard for size in sizes.values()])
    offsets = _offsets(tuple([tuple(map(numbers.__getitem__, step)) for step in steps if step]), lengths, start, reuse)
    for allocation, number in numbers.items():
        allocation.offset = offsets[number]
    return offsets[-1]


@one_step
def _offsets(steps: tuple[Ints, ...], lengths: Ints, start: int, reuse: bool) -> list[int]:
    """An offset for each of `lengths`, which `steps` name by their place, and then the end."""
    last = {number: step for step, numbers in enumerate(steps) for number in numbers}
    gaps: list[tuple[int, int]] = []  # (start, end), sorted and never touching
    offsets, end = [-1] * len(lengths), start
    for step, numbers in enumerate(steps):
        for number in sorted([n for n in numbers if offsets[n] < 0], key=lengths.__getitem__, reverse=True):
            length = lengths[number]
            fitting = [(high - low, low, high) for low, high in gaps if high - low >= length]
            gap = min(fitting)[1:] if fitting else gaps[-1] if gaps and gaps[-1][1] == end else None
            offsets[number] = gap[0] if gap else end
            end = max(end, offsets[number] + length)
            if gap:
                place = bisect.bisect_left(gaps, gap)
                gaps[place : place + 1] = [(gap[0] + length, gap[1])] if gap[0] + length < gap[1] else []
        for number in numbers:
            if reuse and last[number] == step and lengths[number]:
                _free(gaps, offsets[number], offsets[number] + lengths[number])
    return [*offsets, end]


def _free(gaps: list[tuple[int, int]], low: int, high: int) -> None:
    first = last = bisect.bisect_left(gaps, (low, high))
    if first and gaps[first - 1][1] == low:
        first -= 1
        low = gaps[first][0]
    if last < len(gaps) and gaps[last][0] == high:
        high = gaps[last][1]
        last += 1
    gaps[first:last] = [(low, high)]
