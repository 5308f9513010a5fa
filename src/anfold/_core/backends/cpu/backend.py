"""The CPU's backend, and its passes in order."""

import functools
from collections.abc import Callable, Sequence

from anfold._core.backends.cpu import twister
from anfold._core.backends.cpu.autocast import AUTOCAST
from anfold._core.backends.cpu.passes.bands import form_bands
from anfold._core.backends.cpu.passes.fetch_ahead import fetch_ahead
from anfold._core.backends.cpu.passes.loops import hoist_invariants, keep_loops, plan_loops
from anfold._core.backends.cpu.passes.lower import lower
from anfold._core.backends.cpu.passes.overwrite import overwrite_operands
from anfold._core.backends.cpu.passes.place_products import ProductPlacer
from anfold._core.backends.cpu.passes.share_scatters import share_scatters
from anfold._core.backends.cpu.passes.share_sorts import share_sorts
from anfold._core.backends.cpu.passes.transpose import TransposingPlacer
from anfold._core.backends.cpu.passes.use_matrix_unit import use_matrix_unit
from anfold._core.backends.cpu.program import Code, CpuProgram, Planned, write_code
from anfold._core.backends.cpu.target import host
from anfold._core.ir.graph import Graph
from anfold._core.loops.launches import Plan
from anfold._core.passes import shared
from anfold._core.passes.fusion.standalone import StandalonePlacer
from anfold._core.passes.graph.collectives import overlap_gradients
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.graph.recompute import recompute
from anfold._core.passes.layout.lay_out import lay_out
from anfold._core.passes.lowering.donate import donate
from anfold._core.passes.rebinding import rebound
from anfold._core.runtime.autocast import AutocastRules
from anfold._core.runtime.backend import Compilation, DrawMask, HostMemory, Pass, optional, required, switched
from anfold._core.runtime.device import CPU
from anfold._core.support.recipes import is_recording
from anfold._core.support.settings import settings

FEW_LAUNCHES = 2  # leave so little to choose that an eager op is planned exactly for its sizes


class _Placer(ProductPlacer, TransposingPlacer):
    """Places both of the CPU's own physical ops."""


def _lay_out(graph: Graph, request: Compilation) -> Graph:
    return lay_out(graph, request.layouts, request.donated, StandalonePlacer(), _Placer())


def _lower(graph: Graph, request: Compilation) -> Plan:
    plan = lower(graph, functools.partial(shared.plan_branch, request))
    plan.threads = request.threads or settings.threads
    if request.repeated or len(plan.launches) > FEW_LAUNCHES:
        plan.typical = request.typical
    return plan


PASSES = (
    *shared.GRAPH_PASSES,
    optional(keep_loops),
    optional(use_matrix_unit),
    required("expand", lambda graph, _: expand(graph, keep_standalone="fuse" not in settings.disabled_passes)),
    optional(recompute),
    optional(overlap_gradients),
    shared.ORDER_COLLECTIVES,
    required("lay_out", _lay_out),
    *shared.fusion_passes(memory_bound=False),
    required("lower", _lower),
    required("plan_loops", plan_loops),
    switched("hoist_invariants", lambda plan, request, on: hoist_invariants(plan, request.invariant if on else ())),
    switched("update_in_place", lambda plan, request, on: donate(plan, shared.donated_homes(plan, request), on)),
    optional(share_scatters),
    optional(share_sorts),
    switched("bands", lambda plan, _, on: form_bands(plan, on)),
    optional(overwrite_operands),
    shared.PLAN_MEMORY,
    switched("fetch_ahead", lambda plan, request, on: fetch_ahead(plan) if on and request.repeated else plan),
)


class CpuBackend(HostMemory):
    device = CPU
    passes: Sequence[Pass] = PASSES
    dlpack_type: int | None = 1  # kDLCPU
    draw_mask: DrawMask | None = staticmethod(twister.draw_mask)
    autocast: AutocastRules | None = AUTOCAST

    def describe(self) -> str:
        return f"{host.cpu}, {8 * host.vector_bytes}-bit vectors"

    def compile(self, request: Compilation) -> CpuProgram:
        """A program keeps its plan only if the passes have run for it. One from a recipe makes it again when asked."""
        made: list[Planned] = []

        def code_for(given: Compilation) -> Code:
            plan: Plan = given.run_passes(given)
            if given is request or not is_recording():
                made.append(Planned(plan, given.refusals))
            return write_code(plan, given.donated, given.repeated)

        code, remake = rebound(request, code_for)
        if made or remake is None:
            return CpuProgram(code, request.donated, functools.partial(Planned, *made[0]))
        return CpuProgram(code, request.donated, functools.partial(_planned, remake))


def _planned(remake: Callable[[], Compilation]) -> Planned:
    request = remake()
    return Planned(request.run_passes(request), request.refusals)
