"""Writes new state into the memory of the old."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping

from anfold._core.ir.dtypes import DType
from anfold._core.ir.graph import GraphEmitter
from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import PAUSE_COST, Allocation, Launch, Operand, Plan, Result
from anfold._core.ops.lowered.physical import Fused, Loop, flat
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.passes.layout.placement import over_domain
from anfold._core.passes.lowering.nests import Home, lower_nest

SMALL_STATE = 1 << 14  # elements, whose copying costs next to nothing in a long program

Uses = list[tuple[int, Operand]]  # the operands that touch one allocation, each with the place of its launch


def donate(plan: Plan, homes: Mapping[int, Result], in_place: bool = True) -> Plan:
    """Make each output in `homes` end up in the elements of an input.

    new = update(old, ...); ...; old[:] = new   ->   old = update(old, ...)

    The kernel that computes it writes there directly if nothing reads the old value later and no check is still to
    come, so that a call that fails changes nothing. Otherwise it is copied there at the very end. So is small state
    that a long program computes early, such as running statistics: Ctrl-C can stop a call only until its first write.
    A blank input holds nothing worth keeping, and is written at any time.
    """
    uses: dict[Allocation | None, Uses] = {}
    for place, launch in enumerate(plan.launches):
        for operand in launch.operands:
            uses.setdefault(operand.allocation, []).append((place, operand))
    last_check = max((place for place, launch in enumerate(plan.launches) if launch.may_fail), default=-1)
    to_come = itertools.accumulate(plan.typical(launch.cost) for launch in reversed(plan.launches))
    last_pause = max(last_check, sum(cost > PAUSE_COST for cost in to_come) - 2)
    for output, home in homes.items():
        new, plan.results[output] = plan.results[output], home
        if not home.layout.size or (new.allocation is home.allocation and new.layout.same_places(home.layout)):
            continue
        fits = new.allocation.slot is None and new.allocation.size == home.layout.size and home.layout.is_dense()
        if in_place and fits and new.layout.same_places(home.layout):
            first, writer = uses[new.allocation][0]
            is_small = plan.typical(new.allocation.size) <= SMALL_STATE
            late = home.allocation.blank or first > (last_pause if is_small else last_check)
            if late and _read_in_time(uses.get(home.allocation, []), first, writer, plan.launches[first]):
                for _, operand in uses[new.allocation]:
                    operand.allocation = home.allocation
                continue
        plan.launches.append(_copy(new, home))
    return plan


def _read_in_time(reads: Uses, place: int, writer: Operand, launch: Launch) -> bool:
    """Whether each old element is read before `launch` writes it: earlier, or by the same step of the same loop."""
    one_pass = isinstance(launch.kernel, Nest) and launch.kernel.schedule is not Schedule.ROWS
    if one_pass and isinstance(launch.kernel, Nest) and launch.kernel.inner:
        one_pass = not any(writer.layout.strides[launch.parallel : -1])  # written after the last pass over its row
    return all(
        when < place or (when == place and one_pass and read.pitch is None and read.layout == writer.layout)
        for when, read in reads
    )


def _copy(source: Result, target: Result) -> Launch:
    launch = _copy_between(target.allocation.dtype, source.allocation.size, source.layout, target.layout)
    read, written = (operand.layout for operand in launch.operands)
    operands = [Operand(source.allocation, read), Operand(target.allocation, written, writes=True)]
    return dataclasses.replace(launch, operands=operands)


@functools.lru_cache(maxsize=256)  # a model has hundreds of biases and gains, in a few shapes
def _copy_between(dtype: DType, size: int, source: Layout, target: Layout) -> Launch:
    view, place = over_domain([source, target], target.order())
    emit, stand_in = GraphEmitter(), Allocation(dtype, size)
    body = emit.finish([emit(Loop(Copy(), dtype, (view,)), emit.input(flat(dtype, size)))])
    return lower_nest(Fused("copy", body, view.shape, ()), [stand_in], [Home(stand_in, place)])
