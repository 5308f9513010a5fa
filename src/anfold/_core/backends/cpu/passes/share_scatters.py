"""Shares a scatter among threads by destination."""

import dataclasses
import math

from anfold._core.backends.cpu.kernels import FILTER_STEPS
from anfold._core.backends.cpu.passes.tasks import COLUMN_STEP, PARALLEL_COST
from anfold._core.ir.dtypes import int64, uint8
from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Access, Nest, Schedule, Varies
from anfold._core.loops.launches import OWNERS, Allocation, Launch, Operand, Origin, Plan
from anfold._core.loops.scalars import LoopBuilder, Scalar, Statement
from anfold._core.passes.layout.placement import packed, reach

OWNER_COST = 2  # cycles to work out who owns a step
TAKE_COST = 3  # and for that share to find it
SKIP_COST = 0.4  # and for any other to pass over it
LEAST_GAIN = 1.3  # the estimates are rough, so sharing must beat a cut across the columns by this factor
WIDE_STRIPE = 128  # columns; threads with narrower parts of the same rows pull lines from each other, at twice the cost
GROUP_BYTES = 128  # rows are dealt out in groups that fill a multiple of this, so that no cache line has two writers
LEAST_GROUPS = 2  # for each share
MOST_SHARES = 256  # an owner is one byte
GOLDEN = 0x9E3779B9  # 2**32 over the golden ratio, whose multiples spread neighbouring numbers evenly


def share_scatters(plan: Plan) -> Plan:
    """Give each scatter that would leave threads idle an outer loop over *shares* of its destinations.

    for e in edges:                 ->   owner = hash(index)
        total[index[e]] += x[e]          for share in shares, in parallel:
                                             for e in edges if owner[e] == share:
                                                 total[index[e]] += x[e]

    Each destination has one owner, which takes its updates in their order, so the bits do not depend on the number of
    shares. A hash serves better than ranges, since the busy destinations of real data tend to be neighbours.
    """
    plan.launches = [each for launch in plan.launches for each in _shared(launch, plan) or [launch]]
    return plan


def _shared(launch: Launch, plan: Plan) -> list[Launch] | None:
    """The launches that take the place of `launch`, if it is a scatter that gains by it."""
    nest, threads = launch.kernel, plan.threads
    if not isinstance(nest, Nest) or not nest.inner:
        return None
    usual = dataclasses.replace(launch, shape=tuple(map(plan.typical, launch.shape)), cost=plan.typical(launch.cost))
    store = next((each for each in nest.body if each.action == "store" and len(each.operands) == 2), None)
    if store is None or usual.rows >= threads or usual.cost < PARALLEL_COST:
        return None
    target, index = launch.operands[store.detail], _statements_for(nest, store.operands[1])
    assert target.allocation is not None and target.pitch is not None
    read = [launch.operands[nest.body[n].detail] for n in index if nest.body[n].action in ("load", "position")]
    axes = [axis for axis in range(len(launch.shape)) if any(each.layout.strides[axis] for each in read)]
    if not axes or not nest.outer <= axes[-1] < nest.outer + nest.inner:  # a vector's lanes must have one owner
        return None
    shares = min(threads // math.gcd(threads, usual.rows), MOST_SHARES)
    group = GROUP_BYTES // math.gcd(GROUP_BYTES, target.pitch * store.dtype.itemsize)
    destinations = plan.typical(target.allocation.size // reach(target.layout))
    if destinations < LEAST_GROUPS * shares * group or not _pays(usual, axes[-1], shares, threads):
        return None
    places = packed(launch.shape, axes)
    owners = Allocation(uint8, reach(places) + FILTER_STEPS)
    dealing = _owners_launch(launch, nest, index, axes, Operand(owners, places, writes=True), (group, shares))
    return [dealing, _with_shares(launch, nest, Operand(owners, places), axes[-1], shares)]


def _pays(launch: Launch, axis: int, shares: int, threads: int) -> bool:
    runs = math.prod(launch.shape[:axis])
    steps, looked_at = runs * launch.shape[axis], runs * max(launch.shape[axis], FILTER_STEPS)
    cost = launch.cost + steps * (OWNER_COST + TAKE_COST) + looked_at * shares * SKIP_COST
    by_columns = min(threads, launch.rows * -(-launch.shape[-1] // COLUMN_STEP))
    narrow = launch.rows < by_columns and launch.rows * launch.shape[-1] < WIDE_STRIPE * by_columns
    return LEAST_GAIN * cost / threads <= launch.cost / by_columns * (2 if narrow else 1)


def _statements_for(nest: Nest, last: int) -> list[int]:
    """The statements that number `last` needs, and that one, in order."""
    needed = {last}
    for number in reversed(range(last + 1)):
        if number in needed:
            needed.update(nest.body[number].operands)
    return sorted(needed)


def _owners_launch(
    launch: Launch, nest: Nest, index: list[int], axes: list[int], owners: Operand, dealing: tuple[int, int]
) -> Launch:
    """Computes the statements `index` over `axes`, with the lanes along the last, and stores each index's owner.

    `dealing` has the number of destinations in a group, and the number of shares.
    """
    builder, operands, constants = LoopBuilder(), list[Operand](), list[int]()

    def access(operand: Operand) -> int:
        shape, strides, offset = operand.layout.permute(axes)
        layout = Layout(shape, strides, offset) if axes[1:] else Layout((1, *shape), (0, *strides), offset)
        operands.append(dataclasses.replace(operand, layout=layout))
        return len(operands) - 1

    def constant(word: int) -> int:
        constants.append(word)
        return len(constants) - 1

    scalars: dict[int, Scalar] = {}
    for number in index:
        action, dtype, sources, function, detail = nest.body[number]
        if action in ("load", "position", "constant"):
            detail = constant(launch.details[detail]) if action == "constant" else access(launch.operands[detail])
        scalars[number] = builder.add(
            Statement(action, dtype, tuple(scalars[n].number for n in sources), function, detail)
        )
    group, shares = dealing
    shift, count = (
        builder.add(Statement("constant", int64, detail=constant(n))) for n in (group.bit_length() - 1, shares)
    )
    spread = builder.apply("mul", builder.apply("shr", scalars[index[-1]], shift), builder.literal(GOLDEN, int64))
    fraction = builder.apply("and", spread, builder.literal(2**32 - 1, int64))
    owner = builder.cast(builder.apply("shr", builder.apply("mul", fraction, count), builder.literal(32, int64)), uint8)
    builder.add(Statement("store", uint8, (owner.number,), "", access(owners)))
    lanes = [operand.layout.strides[-1] for operand in operands]
    accesses = tuple(Access(Varies.OUTER | Varies.LANE * bool(stride), stride == 1) for stride in lanes)
    shape = operands[-1].layout.shape
    kernel = Nest(Schedule.MAP, len(shape) - 1, 0, True, False, accesses, tuple(builder.body))
    origin = Origin(OWNERS, (OWNERS,), launch.origin.lines)
    return Launch(kernel, shape, operands, origin, math.prod(shape) * OWNER_COST, kernel.outer, True, tuple(constants))


def _with_shares(launch: Launch, nest: Nest, owners: Operand, filtered: int, shares: int) -> Launch:
    """The shares become the last outer axis, along which no operand moves."""
    axis, operands = nest.outer, []
    for operand in (*launch.operands, owners):
        layout = operand.layout.replace_axis(axis, [(shares, 0), (launch.shape[axis], operand.layout.strides[axis])])
        operands.append(dataclasses.replace(operand, layout=layout))
    accesses = (*nest.accesses, Access(Varies.OUTER | Varies.INNER, False))
    kernel = dataclasses.replace(nest, outer=axis + 1, accesses=accesses, filtered=filtered - axis)
    return dataclasses.replace(
        launch, kernel=kernel, shape=operands[0].layout.shape, operands=operands, parallel=axis + 1
    )
