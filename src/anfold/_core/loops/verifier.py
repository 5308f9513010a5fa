"""Checks that kernels and plans are well formed."""

from anfold._core.ir.dtypes import bool_, int64
from anfold._core.ir.verifier import MalformedError
from anfold._core.loops.kernels import Nest, Schedule
from anfold._core.loops.launches import Launch, Plan
from anfold._core.loops.scalars import COMPARISONS, FUNCTIONS


def verify_nest(nest: Nest) -> None:
    """Every statement reads earlier ones, of the types that it needs."""
    for number, (action, dtype, operands, function, detail) in enumerate(nest.body):
        if any(operand >= number or nest.body[operand].action in ("store", "check", "partial") for operand in operands):
            raise MalformedError(f"statement {number} reads something that is not a value before it")
        types = [nest.body[operand].dtype for operand in operands]
        if action in ("load", "store", "position", "partial") and detail >= len(nest.accesses):
            raise MalformedError(f"statement {number} has no access")
        if action in ("reduce", "scan") and nest.schedule is Schedule.MAP:
            raise MalformedError(f"statement {number} reduces in a nest without reduced loops")
        if action == "apply" and function != "cast":
            common = types[-1] if function in COMPARISONS else dtype
            expected = [bool_, common, common] if function == "select" else [common] * FUNCTIONS.get(function, -1)
        else:
            fullest = {"load": [int64], "store": [dtype, int64], "check": [bool_, int64]}.get(action, types)
            expected = fullest[: len(types)]
        if types != expected:
            raise MalformedError(f"statement {number} ({function or action}) has operands of the wrong types")


def verify_plan(plan: Plan) -> None:
    """Every launch stays inside its memory, and reads nothing that no launch before it wrote."""
    written = set(plan.inputs)
    for launch in [each for band in plan.bands for each in band.launches] or plan.launches:
        if isinstance(launch.kernel, Nest):
            verify_nest(launch.kernel)
        _verify_bounds(launch, plan)
        if any(
            o.allocation and o.layout.size and not o.writes and o.allocation not in written for o in launch.operands
        ):
            raise MalformedError(f"{launch.origin.name} reads memory that was never written")
        written.update(operand.allocation for operand in launch.operands if operand.allocation and operand.writes)


def _verify_bounds(launch: Launch, plan: Plan) -> None:
    for operand in launch.operands:
        allocation, (low, high) = operand.allocation, operand.layout.span()
        if allocation is not None and operand.layout.size:
            # The first element of an input need not lie lowest.
            given = allocation.slot is not None and allocation.slot < len(plan.inputs)
            if (high - low if given else high) > allocation.size or (low < 0 and not given):
                raise MalformedError(f"{launch.origin.name} leaves its memory: {operand.layout} in {allocation.size}")
