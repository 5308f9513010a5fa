"""Writes new state into the memory of the old, on a device that cannot stop at a failed check."""

from anfold._core.ir.layout import Layout
from anfold._core.loops.kernels import Nest
from anfold._core.loops.launches import Allocation, Plan, Result
from anfold._core.passes.lowering.donate import donate
from anfold._core.passes.shared import donated_homes
from anfold._core.runtime.backend import Compilation
from anfold._core.runtime.device import CPU


def update_in_place(plan: Plan, request: Compilation, in_place: bool) -> Plan:
    """`donate`, but for the outputs that a failed check could spoil: those are copied home at the end.

    A GPU runs all that is queued. After a failure, generated nests skip their stores into state, but a library's
    kernel would not, so it may not write state itself. Integers are not written in place either: a skipped store
    would leave old values where a later kernel expects indices that have been checked. For a repeated program, the
    failure may also be that of an earlier call.
    """
    homes = donated_homes(plan, request)
    others = {
        o.allocation for each in plan.launches if not isinstance(each.kernel, Nest) for o in each.operands if o.writes
    }
    risky = {
        output: home
        for output, home in (homes.items() if plan.may_fail or request.repeated else ())
        if not home.allocation.blank
        and (plan.results[output].allocation in others or not home.allocation.dtype.is_floating_point)
    }
    donate(plan, {output: home for output, home in homes.items() if output not in risky}, in_place)
    return donate(plan, risky | (_uploads(plan, request) if request.repeated or request.lender else {}), False)


def _uploads(plan: Plan, request: Compilation) -> dict[int, Result]:
    """Memory for the results that are wanted on the GPU, and are only views of inputs on the CPU.

    Without it, each would be copied on its own after the work.
    """
    hosted = {allocation for allocation, meta in zip(plan.inputs, request.metas) if meta.device is CPU}
    donated = set(request.donated.values())
    return {
        output: Result(Allocation(allocation.dtype, layout.size), Layout.dense(layout.shape))
        for output, ((allocation, layout), device) in enumerate(zip(plan.results, request.result_devices))
        if allocation in hosted and device is not CPU and output not in donated
    }
