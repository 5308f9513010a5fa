"""Carries a recurrence through the passes as one loop. Each backend says which it keeps, and how it runs them."""

from collections.abc import Callable, Sequence

from anfold._core.ir.emitter import Term
from anfold._core.ir.graph import Graph, GraphEmitter, Node, rewrite
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.composites.recurrence import Recurrence
from anfold._core.ops.lowered.physical import Looped


def mark_loops(graph: Graph, can_keep: Callable[[Recurrence, Node], bool] = lambda op, node: True) -> Graph:
    """Wrap each recurrence that the backend `can_keep`, so that `expand` does not unroll it."""

    def rule(emit: GraphEmitter, node: Node, inputs: list[Term]) -> Sequence[Term] | None:
        if not (isinstance(node.op, Recurrence) and can_keep(node.op, node)):
            return None
        return emit.add(Looped(node.op), inputs, node.sizes, [value.type for value in node.outputs])

    return rewrite(graph, rule) if any(isinstance(node.op, Recurrence) for node in graph.nodes) else graph


def replace_loops(plan: Plan, repeats: Callable[[Launch, Recurrence], list[Launch]]) -> Plan:
    """Put the launches that `repeats` gives in the place of each loop's."""
    plan.launches = [
        new
        for launch in plan.launches
        for new in (repeats(launch, launch.kernel.loop) if isinstance(launch.kernel, Looped) else [launch])
    ]
    return plan
