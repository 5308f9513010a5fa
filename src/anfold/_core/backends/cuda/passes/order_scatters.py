"""Makes large scatters take their updates in the order of their targets."""

import dataclasses
import math

from anfold._core.backends.cuda.division import ENOUGH_THREADS, adds_atomically
from anfold._core.backends.cuda.ops import Grouping
from anfold._core.ir.dtypes import int32, int64
from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin, Plan
from anfold._core.loops.scalars import Statement
from anfold._core.ops.primitives.reductions import Argsort
from anfold._core.passes.lowering.lower import sort_launch
from anfold._core.support.sizes import exact_dict

# An atomic scatter gains if its rows are wide, many and meet often enough to pay for four more launches.
LEAST_WIDTH, LEAST_ELEMENTS, LEAST_PER_TARGET = 64, 1 << 22, 4
LEAST_SERIAL_STEPS = 128  # one thread takes fewer in less time than sorting them would


def order_scatters(plan: Plan, deterministic: bool) -> Plan:
    """Bring together the updates of each target, once for all scatters by one index.

    out[index[i]] += update(i), for each i   ->   order = grouping(index)
                                                  out[index[i]] += update(i), for each i in order

    A thread then adds up a run of updates in registers, and needs an atomic addition only where the target changes.
    A scatter that must keep its order gets a stable sort instead, and each target its own threads.
    """
    launches = []
    orders: dict[Allocation | None, dict[tuple[Layout, bool], Allocation]] = {}
    for launch in plan.launches:
        if isinstance(nest := launch.kernel, Nest) and (store := _scatter_of(launch, nest)):
            target, keys = (launch.operands[each.detail] for each in (store, nest.body[store.operands[1]]))
            assert target.allocation is not None and target.pitch
            steps, targets = math.prod(launch.shape[nest.outer : -1]), target.allocation.size // target.pitch + 1
            stable = not adds_atomically(nest, deterministic)
            if _is_too_serial(launch, steps) if stable else _meets_often(launch, nest, steps, targets):
                flat = Operand(keys.allocation, Layout((steps,), (1,), keys.layout.offset))
                known = orders.setdefault(keys.allocation, exact_dict())
                if (kind := (flat.layout, stable)) not in known:  # any scatter's count of targets bounds the index
                    known[kind] = Allocation(int64 if stable else int32, steps)
                    launches.append(_ordering(flat, known[kind], targets, Origin("order", (), launch.origin.lines)))
                launch = _following(launch, nest, Operand(known[kind], keys.layout._replace(offset=0)), store)
        for operand in launch.operands:
            if operand.writes:
                orders.pop(operand.allocation, None)
        launches.append(launch)
    plan.launches = launches
    return plan


def _scatter_of(launch: Launch, nest: Nest) -> Statement | None:
    """The store of a scatter whose index lies in memory, with one element for each step of the ordered loops."""
    stores = [each for each in nest.body if each.action == "store" and each.operands[1:]]
    if not stores or nest.schedule is not Schedule.MAP or not nest.inner:
        return None
    index = nest.body[stores[0].operands[1]]
    if index.action != "load" or index.operands or not launch.operands[stores[0].detail].pitch:
        return None
    layout, inner = launch.operands[index.detail].layout, range(nest.outer, len(launch.shape) - 1)
    elsewhere = any(stride for axis, stride in enumerate(layout.strides) if axis not in inner)
    return stores[0] if not elsewhere and layout.permute(inner).is_row_major() else None


def _is_too_serial(launch: Launch, steps: int) -> bool:
    return steps >= LEAST_SERIAL_STEPS and math.prod(launch.shape) < steps * ENOUGH_THREADS


def _meets_often(launch: Launch, nest: Nest, steps: int, targets: int) -> bool:
    alone = sum(each.action in ("store", "check") for each in nest.body) == 1
    wide = alone and launch.shape[-1] >= LEAST_WIDTH and math.prod(launch.shape) >= LEAST_ELEMENTS
    return wide and LEAST_PER_TARGET * targets <= steps < 2**31


def _ordering(keys: Operand, order: Allocation, targets: int, origin: Origin) -> Launch:
    result = Operand(order, Layout.dense((order.size,)), writes=True)
    if order.dtype is int64:
        return sort_launch(Argsort(False), (), [keys, result], origin)
    counts = Operand(Allocation(int32, targets + 1), Layout.dense((targets + 1,)), writes=True)
    return Launch(Grouping((result.type,)), (), [keys, result, counts], origin, 0)


def _following(launch: Launch, nest: Nest, order: Operand, store: Statement) -> Launch:
    assert order.allocation is not None
    accesses = (*nest.accesses, nest.accesses[nest.body[store.operands[1]].detail])
    body = (*nest.body, Statement("load", order.allocation.dtype, detail=len(nest.accesses)))
    ordered = dataclasses.replace(nest, accesses=accesses, body=body, reordered=True)
    return dataclasses.replace(launch, kernel=ordered, operands=[*launch.operands, order])
