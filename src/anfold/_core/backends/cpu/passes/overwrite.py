"""Lets an elementwise kernel write a large result over an operand that nothing reads afterwards."""

from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import Allocation, Band, Launch, Operand, Plan
from anfold._core.passes.lowering.slabs import keeps_to_its_part

LEAST_BYTES = 4 << 20

_Use = tuple[Band, Launch, Operand]


def overwrite_operands(plan: Plan) -> Plan:
    """Give such a result the allocation of that operand.

    g = softmax_gradient(scores, ...)   ->   scores = softmax_gradient(scores, ...)

    Cross-entropy over a large vocabulary so holds its scores once. A temporary that never leaves its band is left
    alone, since it is not stored whole in any case.
    """
    uses: dict[Allocation, list[_Use]] = {}
    results = {result.allocation for result in plan.results}
    for band in plan.bands:
        for launch in band.launches:
            for operand in launch.operands:
                if (each := operand.allocation) and each.slot is None and each not in results:
                    uses.setdefault(each, []).append((band, launch, operand))
    stored = {
        each: found
        for each, found in uses.items()
        if found[0][0] is not found[-1][0] and plan.typical(each.nbytes) >= LEAST_BYTES
    }
    for new in list(stored):
        band, launch, written = stored[new][0]
        operands = [operand.allocation for operand in launch.operands if operand.allocation in stored]
        old = next((each for each in operands if _may_overwrite(stored[each], band, launch, written)), None)
        if old is not None and all(keeps_to_its_part(*use) for use in stored[new] if use[0] is band):
            for _, _, operand in stored[new]:
                operand.allocation = old
            stored[old] += stored.pop(new)
    return plan


def _may_overwrite(uses: list[_Use], band: Band, launch: Launch, written: Operand) -> bool:
    """Whether an allocation with these `uses` ends at `launch`, which reads each element as it writes that one."""
    kernel, (_, last, read) = launch.kernel, uses[-1]
    if last is not launch or not isinstance(kernel, Nest) or kernel.schedule is not Schedule.MAP or kernel.inner:
        return False
    old, new = read.allocation, written.allocation
    assert old is not None and new is not None
    if old is new or old.dtype is not new.dtype or not old.size == new.size == written.layout.size:
        return False
    own = [operand for _, user, operand in uses if user is launch]
    in_step = all(not each.writes and each.pitch is None and each.layout == written.layout for each in own)
    return in_step and all(keeps_to_its_part(*use) for use in uses if use[0] is band)
