"""The entries that more than one backend has in its list of passes."""

import dataclasses

from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, build_graph, inline
from anfold._core.ir.layout import Layout
from anfold._core.loops.launches import Plan, Result
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.fusion.cluster import cluster
from anfold._core.passes.fusion.outline import outline
from anfold._core.passes.fusion.protect import protect
from anfold._core.passes.graph.collectives import bucket_gradients, order_collectives
from anfold._core.passes.graph.keep_totals import keep_totals
from anfold._core.passes.graph.merge_products import merge_products
from anfold._core.passes.graph.merge_sums import merge_sums
from anfold._core.passes.graph.simplify import simplify
from anfold._core.passes.graph.split_batch_norm import split_batch_norm
from anfold._core.passes.layout.pull_views import pull_views
from anfold._core.passes.lowering.plan_memory import plan_memory
from anfold._core.runtime.arrays import meta_of
from anfold._core.runtime.backend import Compilation, Pass, optional, required, switched
from anfold._core.support.errors import error

# On the graph as it was recorded, with its composites whole.
GRAPH_PASSES = (
    optional(simplify),
    optional(keep_totals),
    optional(merge_products),
    optional(merge_sums),
    optional(split_batch_norm),
    optional(bucket_gradients),
)

ORDER_COLLECTIVES = required("order_collectives", lambda graph, _: order_collectives(graph))

PLAN_MEMORY = switched("plan_memory", lambda plan, _, on: plan_memory(plan, on))


def fusion_passes(memory_bound: bool) -> tuple[Pass, ...]:
    """Those between `lay_out` and `lower`. `cluster` says what `memory_bound` changes."""
    return (
        optional(pull_views),
        switched("fuse", lambda graph, request, on: outline(graph, cluster(graph, request.refusals, on, memory_bound))),
        switched("scatter_in_place", lambda graph, request, on: protect(graph, request.donated, on)),
    )


def donated_homes(plan: Plan, request: Compilation) -> dict[int, Result]:
    """For each output that is written into an input, the elements of that input. This marks the blank ones."""
    for place in request.blank:
        plan.inputs[place].blank = True
    layouts = request.layouts
    return {output: Result(plan.inputs[place], layouts[place]) for place, output in request.donated.items()}


def plan_branch(request: Compilation, branch: Graph) -> Plan:
    """A side of a conditional, which writes its outputs into row-major memory that follows its inputs."""
    types, count = tuple(value.type for value in branch.inputs + branch.outputs), len(branch.inputs)
    side = dataclasses.replace(
        request,
        graph=build_graph(lambda emit, *inputs: inline(branch, emit, inputs[:count]), types),
        metas=[meta_of(type.dtype, Layout.dense(known(type.shape))) for type in types],
        donated={count + output: output for output in range(len(branch.outputs))},
        refusals=[],
        invariant=(),
        blank=frozenset(),
    )
    plan: Plan = request.run_passes(side)
    for launch in plan.launches:
        if isinstance(launch.kernel, Host):
            raise error(NotImplementedError, "cond", f"{launch.kernel.name} cannot run inside a compiled branch")
    return plan
