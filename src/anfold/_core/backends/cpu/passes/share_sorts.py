"""Shares the sorting of one long row among threads."""

from anfold._core.backends.cpu.kernels import SHARED_BUCKETS, SharedSort, SortStage
from anfold._core.ir.dtypes import int64
from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Sort
from anfold._core.loops.launches import Allocation, Launch, Operand, Plan

LEAST_LENGTH = 1 << 15
SHARES_PER_THREAD = 2
MOST_SHARES = 32  # since each reads the counts of all


def share_sorts(plan: Plan) -> Plan:
    """Deal a row that is sorted whole into buckets by its keys, and sort those side by side.

    sort(row)   ->   for part in row, in parallel: count its keys for each bucket
                     for part in row, in parallel: deal it into the buckets, after the parts before it
                     for bucket in buckets, in parallel: sort(bucket)
    """
    plan.launches = [each for launch in plan.launches for each in _stages(launch, plan.threads) or [launch]]
    return plan


def _stages(launch: Launch, threads: int) -> list[Launch] | None:
    sort = launch.kernel
    if not isinstance(sort, Sort) or threads == 1:
        return None
    rows, length = launch.shape
    if rows > 1 or length < LEAST_LENGTH or launch.details != (0, length):
        return None
    shares = min(SHARES_PER_THREAD * threads, MOST_SHARES)
    counts = Allocation(int64, shares * SHARED_BUCKETS)
    keys, order, records = launch.operands
    operands = keys, Operand(counts, Layout.dense((1, counts.size))), records, order

    def stage(which: SortStage, share_of_cost: int) -> Launch:
        """Any share may touch any part of an operand."""
        used = [
            Operand(each.allocation, each.layout.replace_axis(0, [(shares, 0)]), place > min(which, 1))
            for place, each in enumerate(operands[: which + 2])
        ]
        return Launch(SharedSort(sort, which), (shares, length), used, launch.origin, launch.cost // share_of_cost, 1)

    return [stage(SortStage.COUNT, 8), stage(SortStage.DEAL, 4), stage(SortStage.ORDER, 2)]
