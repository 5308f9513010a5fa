"""The passes, in order."""

import functools
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from anfold._core.backends.cpu.passes.bands import form_bands
from anfold._core.backends.cpu.program import Program
from anfold._core.backends.cpu.target import host
from anfold._core.backends.cuda.passes.batch_launches import batch_launches
from anfold._core.backends.cuda.passes.call_libraries import RoutinePlacer, call_libraries
from anfold._core.backends.cuda.passes.hoist_scalars import hoist_scalars
from anfold._core.backends.cuda.program import CudaProgram
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, build_graph, inline
from anfold._core.ir.layout import Layout
from anfold._core.ir.printer import format_graph
from anfold._core.ir.verifier import verify_graph
from anfold._core.loops.launches import Plan, Result
from anfold._core.loops.printer import format_plan
from anfold._core.loops.verifier import verify_plan
from anfold._core.ops.lowered.transfer import devices_of_values
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.fusion.cluster import Refusal, cluster
from anfold._core.passes.fusion.outline import outline
from anfold._core.passes.fusion.protect import protect
from anfold._core.passes.fusion.standalone import StandalonePlacer
from anfold._core.passes.graph.collectives import bucket_gradients, order_collectives, overlap_gradients
from anfold._core.passes.graph.expand import expand
from anfold._core.passes.graph.merge_products import merge_products
from anfold._core.passes.graph.merge_sums import merge_sums
from anfold._core.passes.graph.simplify import simplify
from anfold._core.passes.graph.split_batch_norm import split_batch_norm
from anfold._core.passes.layout.lay_out import lay_out
from anfold._core.passes.layout.pull_views import pull_views
from anfold._core.passes.lowering.donate import donate, donate_unstoppable
from anfold._core.passes.lowering.lower import Target, lower
from anfold._core.passes.lowering.plan_memory import plan_memory
from anfold._core.runtime.arrays import ArrayMeta
from anfold._core.runtime.device import CPU
from anfold._core.support.collector import collector_paused
from anfold._core.support.errors import error
from anfold._core.support.observers import observers
from anfold._core.support.settings import GpuFlags, settings

PASSES = (
    "input", "simplify", "merge_products", "merge_sums", "split_batch_norm", "bucket_gradients", "call_libraries",
    "expand", "overlap_gradients", "order_collectives", "lay_out", "pull_views", "fuse", "scatter_in_place", "lower",
    "hoist_scalars", "update_in_place", "bands", "batch_launches", "plan_memory",
)  # fmt: skip
REQUIRED = frozenset({"input", "call_libraries", "expand", "order_collectives", "lay_out", "lower"})

Ir = TypeVar("Ir", Graph, Plan)


@collector_paused()
def compile_graph(
    graph: Graph, metas: Sequence[ArrayMeta], donated: Mapping[int, int] | None = None, repeated: bool = False
) -> Program:
    """The program that computes `graph` from arrays of these metas.

    `donated` maps inputs to outputs of the same type, by position. Each such output is written into its input's
    elements, after every check has passed, and is returned as that very array. The caller must make sure that no
    two elements of a donated array share a place, and that no other input and no other holder can read them.
    Any other output may be a view of an input that is not donated, or share a buffer with another output.

    The program runs on the GPU if any value is there. One that is `repeated` is worth specialising and recording.
    """
    refusals: list[Refusal] = []
    start, donated = time.perf_counter_ns(), donated or {}
    layouts, devices = [meta.layout for meta in metas], devices_of_values(graph, [meta.device for meta in metas])
    if devices:
        planner = functools.partial(make_gpu_plan, graph, layouts, donated)
        program: Program = CudaProgram(planner, metas, donated, [devices.get(v, CPU) for v in graph.outputs], repeated)
    else:
        program = Program(make_plan(graph, layouts, donated, refusals), donated, refusals)
    for observer in observers:
        observer.compiled(start, time.perf_counter_ns())
    return program


def make_plan(graph: Graph, layouts: Sequence[Layout], donated: Mapping[int, int], refusals: list[Refusal]) -> Plan:
    plan = _lowered(graph, layouts, donated, refusals, None)
    plan.threads = settings.threads
    homes = {output: Result(plan.inputs[place], layouts[place]) for place, output in donated.items()}
    _after("update_in_place", donate(plan, homes, _on("update_in_place")))
    _after("bands", form_bands(plan, _on("bands")))
    return _after("plan_memory", plan_memory(plan, _on("plan_memory")))


def make_gpu_plan(
    graph: Graph, layouts: Sequence[Layout], donated: Mapping[int, int], gpu: GpuFlags, refusals: list[Refusal]
) -> Plan:
    plan = _lowered(graph, layouts, donated, refusals, gpu)
    if _on("hoist_scalars"):
        _after("hoist_scalars", hoist_scalars(plan))
    homes = {output: Result(plan.inputs[place], layouts[place]) for place, output in donated.items()}
    _after("update_in_place", donate_unstoppable(plan, homes, _on("update_in_place")))
    _after("batch_launches", batch_launches(plan, _on("batch_launches")))
    return _after("plan_memory", plan_memory(plan, _on("plan_memory")))


def _lowered(
    graph: Graph, layouts: Sequence[Layout], donated: Mapping[int, int], refusals: list[Refusal], gpu: GpuFlags | None
) -> Plan:
    if settings.disabled_passes or settings.print_after:
        _check_names()
    _after("input", graph)
    for rewrite in (simplify, merge_products, merge_sums, split_batch_norm, bucket_gradients):
        if _on(rewrite.__name__):
            graph = _after(rewrite.__name__, rewrite(graph))
    if gpu:
        graph = _after("call_libraries", call_libraries(graph, gpu))
    graph = _after("expand", expand(graph, keep_standalone=not gpu and _on("fuse")))
    overlap = () if gpu else (overlap_gradients,)  # a GPU's collectives work on copies, which last for one op
    for rewrite in (*overlap, order_collectives):
        if _on(rewrite.__name__):
            graph = _after(rewrite.__name__, rewrite(graph))
    graph = _after("lay_out", lay_out(graph, layouts, donated, RoutinePlacer(gpu) if gpu else StandalonePlacer()))
    if _on("pull_views"):
        graph = _after("pull_views", pull_views(graph))
    graph = _after("fuse", outline(graph, cluster(graph, refusals, _on("fuse"))))
    graph = _after("scatter_in_place", protect(graph, donated, _on("scatter_in_place")))
    return _after("lower", lower(graph, Target(host.panel_columns, functools.partial(_plan_branch, gpu))))


def _plan_branch(gpu: GpuFlags | None, branch: Graph) -> Plan:
    """A side of a conditional, which writes its outputs into row-major memory that follows its inputs."""
    types, count = tuple(value.type for value in branch.inputs + branch.outputs), len(branch.inputs)
    graph = build_graph(lambda emit, *inputs: inline(branch, emit, inputs[:count]), types)
    layouts = [Layout.dense(known(type.shape)) for type in types]
    donated = {count + output: output for output in range(len(branch.outputs))}
    plan = make_gpu_plan(graph, layouts, donated, gpu, []) if gpu else make_plan(graph, layouts, donated, [])
    for launch in plan.launches:
        if isinstance(launch.kernel, Host):
            raise error(NotImplementedError, "cond", f"{launch.kernel.name} cannot run inside a compiled branch")
    return plan


def _on(name: str) -> bool:
    return name not in settings.disabled_passes


def _after(name: str, ir: Ir) -> Ir:
    if name in settings.print_after:
        print(f"# after {name}\n{format_graph(ir) if isinstance(ir, Graph) else format_plan(ir)}", file=sys.stderr)
    if settings.verify:
        verify_graph(ir) if isinstance(ir, Graph) else verify_plan(ir)
    return ir


def _check_names() -> None:
    optional = [name for name in PASSES if name not in REQUIRED]
    for variable, given, allowed in (
        ("ANFOLD_DISABLE_PASSES", settings.disabled_passes, optional),
        ("ANFOLD_PRINT_AFTER", settings.print_after, list(PASSES)),
    ):
        if unknown := given.difference(allowed):
            raise ValueError(f"{variable} has {', '.join(sorted(unknown))}, and takes only {', '.join(allowed)}")
