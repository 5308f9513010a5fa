"""Runs neighbouring launches together, a few rows at a time.

A band gives a matrix product or convolution its prologue and epilogue, and keeps attention's scores to one head at a
time: what one launch writes is still in the core's cache when the next reads it, and no thread waits in between.
"""

import collections
import math
from collections.abc import Callable

from anfold._core.backends.cpu.kernels import Multiply, Pack
from anfold._core.backends.cpu.passes.tasks import CACHE_BYTES, PARALLEL_COST, cut_into_tasks, right_bytes
from anfold._core.backends.cpu.target import host
from anfold._core.ir.op import Op
from anfold._core.loops.launches import Allocation, Band, Launch, Operand, Plan
from anfold._core.passes.lowering.slabs import bytes_cut, slab_of
from anfold._core.support.sizes import gcd, insist, total

FINE_UNITS = 8  # for each thread; a band with fewer units cannot be cut to suit the cache
MOST_LAUNCHES = 96  # in a band, since everything that they share stays alive until it ends
MINOR_SHARE = 16  # a launch this many times cheaper than its neighbour does not end a band
LARGE_PRODUCT = 1_000_000  # cycles
PRODUCT_ROWS = 64  # for each thread, to outweigh its fetching the right operand
MOST_PUT_OFF = 32  # small launches that may wait for a band to end
MAJOR_WEIGHT = 4  # a large one counts as this many, since its operands stay alive meanwhile
DRIFT = 3  # the bands that were formed for some sizes serve for others whose work differs by up to this factor

_Typical = Callable[[int], int]
_Use = tuple[Launch, Operand]


class _Hazards:
    """What some launches read and write."""

    def __init__(self) -> None:
        self.uses: dict[Allocation | None, list[_Use]] = {}
        self.may_fail = False

    def add(self, launch: Launch) -> None:
        self.may_fail |= launch.may_fail
        for operand in launch.operands:
            if operand.allocation is not None:
                self.uses.setdefault(operand.allocation, []).append((launch, operand))

    def conflicts(self, launch: Launch) -> list[tuple[_Use, Operand]]:
        """The pairs of an earlier use and an operand of `launch` that must keep their order."""
        uses = self.uses
        return [
            (use, new)
            for new in launch.operands
            if new.allocation in uses
            for use in uses[new.allocation]
            if (new.writes or use[1].writes) and _overlap(use[1], new)
        ]

    def guards(self, launch: Launch) -> bool:
        """Whether `launch` must wait for a check here: it writes state, or has a check that is to be reported later."""
        return self.may_fail and (
            launch.may_fail or any(o.writes and o.allocation and o.allocation.is_state for o in launch.operands)
        )


def _overlap(first: Operand, second: Operand) -> bool:
    if first.pitch is not None or second.pitch is not None or first.layout.offset == second.layout.offset:
        return True
    (low, high), (other_low, other_high) = first.layout.span(), second.layout.span()
    return low < other_high and other_low < high


def form_bands(plan: Plan, join: bool = True) -> Plan:
    """Group the launches into bands, and cut each band into tasks.

    matmul(all rows); bias_relu(all rows)   ->   for some rows, in parallel: matmul(these); bias_relu(these)

    A launch joins the band before it if each unit needs only the same unit of the others. One that cannot join goes
    before the band if it does not depend on it, and else waits until the band has ended.
    """
    waiting, cost = collections.deque(plan.launches), total(tuple([launch.cost for launch in plan.launches]))
    insist(plan.typical(cost) // DRIFT <= cost <= plan.typical(cost) * DRIFT)
    while waiting:
        band = Band([waiting.popleft()])
        band.units = band.launches[0].units
        ahead = _grow(band, waiting, plan) if join and waiting and plan.typical(band.units) > 1 else []
        plan.bands += [*(Band([launch], launch.units) for launch in ahead), band]
    for band in plan.bands:
        cut_into_tasks(band, plan.threads)
    return plan


def _grow(band: Band, waiting: collections.deque[Launch], plan: Plan) -> list[Launch]:
    members, put_off, typical = _Hazards(), _Hazards(), plan.typical
    members.add(band.launches[0])
    ahead: list[Launch] = []
    later: list[Launch] = []
    patience = MOST_PUT_OFF
    while waiting and len(band.launches) < MOST_LAUNCHES and patience > 0:
        launch = waiting[0]
        if isinstance(launch.kernel, Op) or launch.branches:
            break
        waiting.popleft()
        blocked = members.guards(launch) or put_off.guards(launch) or put_off.conflicts(launch)
        conflicts = [] if blocked else members.conflicts(launch)
        related = not blocked and (
            conflicts
            or _shares(launch, members, typical)
            or (_fits(launch, band, typical) and _is_light(band, typical))
        )
        if related and (units := _units_with(band, launch, conflicts, plan)):
            band.launches.append(launch)
            band.units = units
            members.add(launch)
        elif not blocked and not conflicts and _is_minor(launch, band, typical):
            ahead.append(launch)
        else:
            later.append(launch)
            put_off.add(launch)
            patience -= 1 if typical(launch.cost) < PARALLEL_COST else MAJOR_WEIGHT
    ahead = _without_early_packs(ahead, members, later)
    waiting.extendleft(reversed(later))
    return ahead


def _without_early_packs(ahead: list[Launch], members: _Hazards, later: list[Launch]) -> list[Launch]:
    """A pack that the band does not need moves to its product in `later`, so that its copy lives briefly."""
    kept: list[Launch] = []
    for launch in reversed(ahead):
        if isinstance(launch.kernel, Pack) and not members.conflicts(launch):
            own = _Hazards()
            own.add(launch)
            later.insert(next((at for at, other in enumerate(later) if own.conflicts(other)), len(later)), launch)
        else:
            members.add(launch)
            kept.append(launch)
    return kept[::-1]


def _is_minor(launch: Launch, band: Band, typical: _Typical) -> bool:
    """Whether `launch` loses little by running alone before this band, instead of starting one of its own."""
    limit = min(PARALLEL_COST, typical(band.launches[-1].cost) // MINOR_SHARE)
    return typical(launch.units) == 1 or typical(launch.cost) < limit


def _is_light(band: Band, typical: _Typical) -> bool:
    """A wait at the end of a band is nothing beside a large product, whose tasks an unrelated launch may shrink.

    That does not harm a product whose units are whole matrices of a batch, such as attention's heads.
    """
    products = [launch for launch in band.launches if isinstance(launch.kernel, Multiply)]
    return all(typical(launch.cost) < LARGE_PRODUCT or _fits(launch, band, typical) for launch in products)


def _fits(launch: Launch, band: Band, typical: _Typical) -> bool:
    """Whether `launch` falls into the band's units as it is, and no product has its rows cut more finely by that."""
    whole = math.prod(launch.shape[: launch.details[0]]) if isinstance(launch.kernel, Multiply) else launch.units
    return typical(whole) % typical(band.units) == 0


def _shares(launch: Launch, members: _Hazards, typical: _Typical) -> bool:
    """Whether each unit of `launch` reads something that the same unit of the band has at hand."""
    for operand in launch.operands:
        if operand.allocation in members.uses and (slab := slab_of(launch, operand)):
            others = (slab_of(*use) for use in members.uses[operand.allocation])
            start = typical(slab.pitch), typical(slab.low)
            if any(other and (typical(other.pitch), typical(other.low)) == start for other in others):
                return True
    return False


def _lacks_rows(launch: Launch, plan: Plan) -> bool:
    """Whether a large product has too few rows for all threads. On its own it can be cut across its columns too."""
    if not isinstance(launch.kernel, Multiply) or plan.typical(launch.rows) >= PRODUCT_ROWS * plan.threads:
        return False
    return plan.threads > 1 and plan.typical(right_bytes(launch)) > host.cache_bytes


def _units_with(band: Band, launch: Launch, conflicts: list[tuple[_Use, Operand]], plan: Plan) -> int | None:
    """The units of `band` once `launch` has joined it, unless that is unsafe or would leave the work too coarse."""
    typical, threads, units = plan.typical, plan.threads, gcd(band.units, launch.units)
    if _lacks_rows(launch, plan) or _lacks_rows(band.launches[0], plan):
        return None
    for old, new in conflicts:
        first, second = slab_of(*old), slab_of(launch, new)
        if (
            not first
            or not second
            or first.pitch != second.pitch
            or max(first.top, second.top) > min(first.low, second.low)
        ):
            return None
        units = gcd(units, gcd(first.parts, second.parts))
    usual = typical(units)
    if usual == 1:
        return None
    # A launch that makes the band coarser, however cheap it is, slows all of the band down.
    at_stake = [launch, *(band.launches if usual < typical(band.units) else band.launches[:1])]
    if usual < FINE_UNITS * threads and sum([typical(each.cost) for each in at_stake]) >= PARALLEL_COST:
        uneven = -(-usual // threads) * threads > usual * 1.15
        coarser = [typical(bytes_cut(each)) for each in (*band.launches, launch) if typical(each.units) > usual]
        shrinks = usual < max(typical(band.units), typical(launch.units))
        if uneven or (shrinks and max(coarser, default=0) > CACHE_BYTES * usual):
            return None
    insist(units > max(1, min(usual // 2, threads - 1)))  # a common divisor may be one by chance
    return units
