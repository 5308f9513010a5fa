"""The backend for NVIDIA's GPUs, and its passes in order."""

import functools
from collections.abc import Sequence

from anfold._core.backends.cuda import driver
from anfold._core.backends.cuda.autocast import AUTOCAST
from anfold._core.backends.cuda.driver import gpu
from anfold._core.backends.cuda.memory import ForeignGpuBuffer, pool
from anfold._core.backends.cuda.passes.batch_launches import batch_launches
from anfold._core.backends.cuda.passes.call_libraries import call_libraries
from anfold._core.backends.cuda.passes.hoist_scalars import hoist_scalars
from anfold._core.backends.cuda.passes.loops import keep_loops, plan_loops
from anfold._core.backends.cuda.passes.moments_in_one_pass import moments_in_one_pass
from anfold._core.backends.cuda.passes.order_scatters import order_scatters
from anfold._core.backends.cuda.passes.place_reductions import place_reduction
from anfold._core.backends.cuda.passes.place_routines import RoutinePlacer
from anfold._core.backends.cuda.passes.swap_halves import swap_halves
from anfold._core.backends.cuda.passes.update_in_place import update_in_place
from anfold._core.backends.cuda.passes.use_tensor_cores import use_tensor_cores
from anfold._core.backends.cuda.program import CudaProgram
from anfold._core.ir.graph import Graph
from anfold._core.loops.launches import Plan
from anfold._core.passes import shared
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.layout.lay_out import lay_out
from anfold._core.passes.lowering.lower import lower
from anfold._core.runtime.autocast import AutocastRules
from anfold._core.runtime.backend import Compilation, DrawMask, Pass, optional, required, switched
from anfold._core.runtime.device import CUDA
from anfold._core.runtime.memory import Buffer


def _lay_out(graph: Graph, request: Compilation) -> Graph:
    routines = RoutinePlacer(request.gpu_flags)
    return lay_out(graph, request.layouts, request.donated, lambda *node: place_reduction(*node) or routines(*node))


def _lower(graph: Graph, request: Compilation) -> Plan:
    plan = lower(graph, functools.partial(shared.plan_branch, request))
    plan.typical = request.typical
    return plan


def _order_scatters(plan: Plan, request: Compilation) -> Plan:
    return order_scatters(plan, request.gpu_flags.deterministic)


# There is no `overlap_gradients`. A collective that goes through the host works on copies of its operands, which are
# freed when its step ends, so it cannot be started in one step and finished in a later one.
PASSES = (
    *shared.GRAPH_PASSES,
    required("call_libraries", lambda graph, request: call_libraries(graph, request.gpu_flags)),
    optional(keep_loops),
    optional(moments_in_one_pass),
    optional(use_tensor_cores),
    required("expand", lambda graph, _: expand(graph, keep_standalone=False)),
    optional(swap_halves),
    shared.ORDER_COLLECTIVES,
    required("lay_out", _lay_out),
    *shared.fusion_passes(memory_bound=True),
    required("lower", _lower),
    required("plan_loops", plan_loops),
    optional(hoist_scalars),
    Pass("order_scatters", _order_scatters, lambda plan, _: plan),
    switched("update_in_place", update_in_place),
    switched("batch_launches", lambda plan, _, on: batch_launches(plan, on)),
    shared.PLAN_MEMORY._replace(rebinds=True),
)


class CudaBackend:
    device = CUDA
    passes: Sequence[Pass] = PASSES
    dlpack_type: int | None = 2  # kDLCUDA
    draw_mask: DrawMask | None = None
    autocast: AutocastRules | None = AUTOCAST

    def compile(self, request: Compilation) -> CudaProgram:
        return CudaProgram(request)

    def is_available(self) -> bool:
        return driver.is_available()

    def describe(self) -> str:
        return ", ".join(map(driver.device_name, range(driver.device_count()))) or "not available"

    def take(self, index: int | None) -> None:
        driver.take_device(index)

    def check_usable(self) -> None:
        driver.check_usable()

    def index(self) -> int:
        return driver.device_index()

    def is_lost(self) -> bool:
        return driver.is_inherited()

    def allocate(self, nbytes: int) -> Buffer:
        return pool.buffer(nbytes)

    def borrow(self, owner: object, address: int, nbytes: int) -> Buffer:
        return ForeignGpuBuffer(owner, address, nbytes)

    def live_bytes(self) -> int:
        return pool.live_bytes

    def copy(self, target: int, source: int, nbytes: int) -> None:
        gpu().copy(target, source, nbytes)

    def copy_in(self, target: int, source: int, nbytes: int, shared: bool) -> None:
        gpu().copy(target, source, nbytes, from_gpu=False)
        if shared:  # it may be page-locked, and the driver then reads it only when the copy's turn comes
            gpu().wait()

    def copy_out(self, target: int, source: int, nbytes: int) -> None:
        gpu().copy(target, source, nbytes, to_gpu=False)
        gpu().synchronize()

    def synchronize(self) -> None:
        gpu().synchronize()

    def dlpack_stream(self) -> int:
        return int(gpu().stream)
