"""Packs a program's temporaries into one arena, by lifetime."""

import bisect
import collections
from collections.abc import Iterable, Mapping, Sequence

from anfold._core.backends.memory import ALIGNMENT
from anfold._core.loops.launches import Band, Launch, Plan, Storage
from anfold._core.passes.slabs import slab_of
from anfold._core.support.settings import settings


def plan_memory(plan: Plan, reuse: bool = True) -> Plan:
    """Give each result a buffer of its own, and every other storage an offset in the arena.

    A temporary that never leaves its band is not stored whole. Each thread keeps only the part for its current task,
    at the start of the arena.
    """
    for storage in dict.fromkeys(result.storage for result in plan.results):
        if storage.slot is None:
            storage.slot = len(plan.inputs) + len(plan.outputs)
            plan.outputs.append(storage)
    steps = [_temporaries(band.launches) for band in plan.bands]
    bands_using = collections.Counter(storage for step in steps for storage in step)
    for band, step in zip(plan.bands, steps):
        if reuse and len(band.launches) > 1 and band.grain * band.threads <= band.units:
            _privatize(band, [storage for storage in step if bands_using[storage] == 1])
    private = max((band.private_bytes * band.threads for band in plan.bands), default=0)
    shared = [[storage for storage in step if not storage.slab] for step in steps]
    plan.arena_bytes = _pack(shared, {storage: storage.nbytes for step in shared for storage in step}, private, reuse)
    return plan


def unused_ranges(plan: Plan) -> list[tuple[int, int]]:
    """The bytes of the arena that belong to no storage at any time. With guard bytes on, some follow each storage."""
    used = []
    for band in plan.bands:
        for storage in _temporaries(band.launches):
            for thread in range(band.threads if storage.slab else 1):
                start = storage.offset + thread * band.private_bytes
                used.append((start, start + (storage.slab * band.grain or storage.nbytes)))
    ranges, end = [], 0
    for low, high in [*sorted(used), (plan.arena_bytes, plan.arena_bytes)]:
        ranges += [(end, low)] if end < low else []
        end = max(end, high)
    return ranges


def _temporaries(launches: Iterable[Launch]) -> list[Storage]:
    return list(
        {o.storage: None for launch in launches for o in launch.operands if o.storage and o.storage.slot is None}
    )


def _privatize(band: Band, candidates: Iterable[Storage]) -> None:
    fits = dict.fromkeys(candidates, True)
    for launch in band.launches:
        for operand in launch.operands:
            if operand.storage is not None and operand.storage in fits:
                slab = slab_of(launch, operand)
                whole = slab is not None and slab.pitch == operand.storage.size and slab.parts % band.units == 0
                fits[operand.storage] &= whole and slab is not None and slab.low >= 0 >= slab.top
    sizes = {storage: storage.nbytes // band.units * band.grain for storage, fit in fits.items() if fit}
    band.private_bytes = _pack(
        [[s for s in _temporaries([launch]) if s in sizes] for launch in band.launches], sizes, 0, True
    )
    for storage in sizes:
        storage.slab = storage.nbytes // band.units


def _pack(steps: Sequence[Sequence[Storage]], sizes: Mapping[Storage, int], start: int, reuse: bool) -> int:
    """Set offsets from `start` so that storages which are alive at the same step never overlap, and give the end."""
    last = {storage: step for step, storages in enumerate(steps) for storage in storages}
    gaps: list[tuple[int, int]] = []  # (start, end), sorted and never touching
    placed: set[Storage] = set()
    end, guard = start, ALIGNMENT * settings.guard_bytes
    for step, storages in enumerate(steps):
        lengths = {storage: -(-sizes[storage] // ALIGNMENT) * ALIGNMENT + guard for storage in storages}
        for storage in sorted((s for s in storages if s not in placed), key=lambda s: -lengths[s]):
            length = lengths[storage]
            gap = min((gap for gap in gaps if gap[1] - gap[0] >= length), key=lambda gap: gap[1] - gap[0], default=None)
            gap = gap or (gaps[-1] if gaps and gaps[-1][1] == end else None)
            storage.offset = gap[0] if gap else end
            end = max(end, storage.offset + length)
            if gap:
                place = bisect.bisect_left(gaps, gap)
                gaps[place : place + 1] = [(gap[0] + length, gap[1])] if gap[0] + length < gap[1] else []
            placed.add(storage)
        for storage in storages:
            if reuse and last[storage] == step and lengths[storage]:
                _free(gaps, storage.offset, storage.offset + lengths[storage])
    return end


def _free(gaps: list[tuple[int, int]], low: int, high: int) -> None:
    first = last = bisect.bisect_left(gaps, (low, high))
    if first and gaps[first - 1][1] == low:
        first -= 1
        low = gaps[first][0]
    if last < len(gaps) and gaps[last][0] == high:
        high = gaps[last][1]
        last += 1
    gaps[first:last] = [(low, high)]
