"""Computes costly scalars once for a launch on a GPU, where otherwise each of its threads would."""

import dataclasses
import math

from anfold._core.ir.dtypes import float64
from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Access, Nest, Schedule, Varies, variation
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin, Plan
from anfold._core.loops.scalars import Statement

COSTLY = frozenset({"pow", "div", "sqrt", "exp", "log"})  # in float64, for which most GPUs have very few units
LEAST_POINTS = 1 << 14  # with fewer, the threads all run at once, and are done as soon as another launch would be


def hoist_scalars(plan: Plan) -> Plan:
    """Move costly arithmetic that is the same at every point of a large launch into a launch of one point.

    p = update(p, ..., 1 - pow(beta, step))   ->   weight = scalars(1 - pow(beta, step))
                                                   p = update(p, ..., weight)
    """
    plan.launches = [part for launch in plan.launches for part in _split(launch)]
    return plan


def _split(launch: Launch) -> list[Launch]:
    nest = launch.kernel
    if not isinstance(nest, Nest):
        return [launch]
    uniform, costly, crossing = set[int](), set[int](), set[int]()
    for number, ((action, dtype, operands, function, _), varies) in enumerate(zip(nest.body, variation(nest))):
        pure = action in ("literal", "constant", "apply") or (action == "load" and not operands)
        if varies or not pure or not uniform.issuperset(operands):
            crossing.update(costly.intersection(operands))
            continue
        uniform.add(number)
        if (dtype is float64 and function in COSTLY) or not costly.isdisjoint(operands):
            costly.add(number)
    if not crossing or math.prod(launch.shape) < LEAST_POINTS:
        return [launch]
    homes = {number: Allocation(nest.body[number].dtype, 1) for number in sorted(crossing)}
    body, operands_now = list(nest.body), list(launch.operands)
    for number, home in homes.items():  # what only these read is left in the body, and is never generated
        body[number] = Statement("load", home.dtype, detail=len(operands_now))
        operands_now.append(Operand(home, Layout(launch.shape, (0,) * len(launch.shape))))
    rest = dataclasses.replace(nest, accesses=nest.accesses + (Access(0, False),) * len(homes), body=tuple(body))
    return [_scalars(launch, nest, uniform, homes), dataclasses.replace(launch, kernel=rest, operands=operands_now)]


def _scalars(launch: Launch, nest: Nest, uniform: set[int], homes: dict[int, Allocation]) -> Launch:
    """The launch that stores each statement of `homes` there."""
    places = {number: place for place, number in enumerate(sorted(uniform))}
    body, operands, point = [], list[Operand](), Layout((1, 1), (0, 0))
    for number in places:
        statement = nest.body[number]
        if statement.action == "load":
            source, statement = launch.operands[statement.detail], statement._replace(detail=len(operands))
            operands.append(Operand(source.allocation, point._replace(offset=source.layout.offset)))
        body.append(statement._replace(operands=tuple(places[operand] for operand in statement.operands)))
    for number, home in homes.items():
        body.append(Statement("store", home.dtype, (places[number],), "", len(operands)))
        operands.append(Operand(home, point, writes=True))
    accesses = tuple(Access(Varies.OUTER * operand.writes, False) for operand in operands)
    scalars = Nest(Schedule.MAP, 1, 0, False, False, accesses, tuple(body))
    return Launch(scalars, point.shape, operands, Origin("scalars", (), launch.origin.lines), 1, details=launch.details)
