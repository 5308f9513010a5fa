"""Packs a program's temporaries into one arena, by lifetime."""

import bisect
import collections
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from anfold._core.ir.layout import Ints
from anfold._core.loops.launches import Allocation, Band, Launch, Plan
from anfold._core.passes.lowering.slabs import keeps_to_its_part
from anfold._core.runtime.memory import ALIGNMENT
from anfold._core.support.settings import settings
from anfold._core.support.sizes import most, pure


@dataclass(eq=False)
class _Stacking:
    """Which allocation lies above which. That keeps them apart whatever their lengths are."""

    pairs: list[tuple[int, int]]  # (lower, upper), from the bottom up; the number after the last stands for the floor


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
        if reuse and len(band.launches) > 1 and plan.typical(band.grain * band.threads - band.units) <= 0:
            _privatize(plan, band, [allocation for allocation in step if bands_using[allocation] == 1])
    private = most((0, *[band.private_bytes * band.threads for band in plan.bands]))
    shared = [[allocation for allocation in step if not allocation.slab] for step in steps]
    sizes = {allocation: allocation.nbytes for step in shared for allocation in step}
    plan.arena_bytes = _pack(plan, shared, sizes, private, reuse)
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


def _privatize(plan: Plan, band: Band, candidates: Iterable[Allocation]) -> None:
    fits = dict.fromkeys(candidates, True)
    for launch in band.launches:
        for operand in launch.operands:
            if operand.allocation is not None and operand.allocation in fits:
                fits[operand.allocation] &= keeps_to_its_part(band, launch, operand)
    sizes = {allocation: allocation.nbytes // band.units * band.grain for allocation, fit in fits.items() if fit}
    steps = [[each for each in _temporaries([launch]) if each in sizes] for launch in band.launches]
    band.private_bytes = _pack(plan, steps, sizes, 0, True)
    for allocation in sizes:
        allocation.slab = allocation.nbytes // band.units


def _pack(
    plan: Plan, steps: Sequence[Sequence[Allocation]], sizes: Mapping[Allocation, int], start: int, reuse: bool
) -> int:
    """Set offsets from `start` so that allocations which are alive at the same step never overlap, and give the end."""
    if not sizes:
        return start
    numbers, guard = {allocation: number for number, allocation in enumerate(sizes)}, ALIGNMENT * settings.guard_bytes
    lengths = tuple([-(-size // ALIGNMENT) * ALIGNMENT + guard for size in sizes.values()])
    numbered = tuple([tuple(map(numbers.__getitem__, step)) for step in steps if step])
    offsets = _stacked(_stacking(numbered, tuple(map(plan.typical, lengths)), reuse), lengths, start)
    for allocation, number in numbers.items():
        allocation.offset = offsets[number]
    return offsets[-1]


@pure
def _stacking(steps: tuple[Ints, ...], lengths: Ints, reuse: bool) -> _Stacking:
    """Put each allocation, which `steps` name by its place in `lengths`, into the smallest gap that fits it."""
    last, floor = {number: step for step, numbers in enumerate(steps) for number in numbers}, len(lengths)
    alive = [(0, 0, floor)]  # the start, end and number of each, in the order of memory
    gaps: list[tuple[int, int]] = []  # (start, end), sorted
    placed: dict[int, tuple[int, int, int]] = {}
    pairs: list[tuple[int, int, int]] = []
    for step, numbers in enumerate(steps):
        for number in sorted([n for n in numbers if n not in placed], key=lengths.__getitem__, reverse=True):
            length = lengths[number] or 1
            fitting = [(high - low, low, high) for low, high in gaps if high - low >= length]
            _, low, high = min(fitting) if fitting else (0, alive[-1][1], 0)
            if fitting:
                at = bisect.bisect_left(gaps, (low, high))
                gaps[at : at + 1] = [(low + length, high)] if low + length < high else []
            placed[number] = low, low + length, number
            at = bisect.bisect_left(alive, placed[number])
            pairs.append((low, alive[at - 1][2], number))
            pairs += [(above, number, upper) for above, _, upper in alive[at : at + 1]]
            alive.insert(at, placed[number])
        for number in numbers:
            if reuse and last[number] == step:
                del alive[at := bisect.bisect_left(alive, placed[number])]
                low, above = alive[at - 1][1], alive[at : at + 1]
                joined = [(low, high) for high, _, _ in above]  # no gap is kept above the last
                end = bisect.bisect_left(gaps, (above[0][0], 0)) if above else len(gaps)
                gaps[bisect.bisect_left(gaps, (low, 0)) : end] = joined
    return _Stacking([(lower, upper) for _, lower, upper in sorted(pairs)])


@pure
def _stacked(stacking: _Stacking, lengths: Ints, start: int) -> list[int]:
    """The lowest offsets from `start` that keep the order of `stacking`, and then the end."""
    offsets, lengths = [start] * (len(lengths) + 1), (*lengths, 0)
    for lower, upper in stacking.pairs:
        if offsets[upper] < (end := offsets[lower] + lengths[lower]):
            offsets[upper] = end
    offsets[-1] = max(map(operator.add, offsets, lengths))
    return offsets
