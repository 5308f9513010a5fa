"""Runs a recurrence by queueing the plan of one step over and over, so that its length costs the passes nothing."""

import dataclasses

from anfold._core.backends.cuda.builder import VECTOR_BYTES
from anfold._core.ir.dtypes import uint8
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, Node, build_graph
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType
from anfold._core.loops.kernels import Repeat
from anfold._core.loops.launches import Allocation, Launch, Operand, Plan, itself
from anfold._core.ops.composites.recurrence import Recurrence
from anfold._core.passes.loops import mark_loops, replace_loops
from anfold._core.passes.shared import plan_branch
from anfold._core.runtime.backend import Compilation


def keep_loops(graph: Graph) -> Graph:
    """Keep recurrences from being unrolled, if each step's slices are aligned, as a plan's buffers must be.

    ys = recurrence(h, xs, w)   ->   ys = looped(h, xs, w)
    """
    return mark_loops(graph, _is_aligned)


def _is_aligned(op: Recurrence, node: Node) -> bool:
    stacks = [*node.inputs[op.states : op.states + op.sequences], *node.outputs]
    return not any(not x.type.size or TensorType(x.dtype, x.shape[1:]).nbytes % VECTOR_BYTES for x in stacks)


def plan_loops(plan: Plan, request: Compilation) -> Plan:
    """Turn each loop into launches that repeat a plan. An operand's first axis says how it moves from step to step.

    ys = looped(h, xs, w)   ->   ys[:1] = repeat(h, xs[:1], w); ys[1:] = repeat(ys[:-1], xs[1:], w)
    """
    return replace_loops(plan, lambda launch, loop: _repeats(launch, loop, request))


def _repeats(launch: Launch, loop: Recurrence, request: Compilation) -> list[Launch]:
    given, results = ([each for each in launch.operands if each.writes is side] for side in (False, True))
    steps, end = results[0].layout.shape[0], loop.states + loop.sequences
    # With plain numbers and no rebinding of its own, since this may be a part of a recording for other sizes.
    sliced = loop.step_types(tuple([operand.type for operand in given]))
    types = tuple([TensorType(dtype, tuple(map(int, known(shape)))) for dtype, shape in sliced])
    graph = build_graph(lambda emit, *terms: emit.apply(loop.step, terms), types)
    step = plan_branch(dataclasses.replace(request, repeated=False, typical=itself), graph)
    arena = Operand(Allocation(uint8, step.arena_bytes), Layout.dense((step.arena_bytes,)), writes=True)

    def fixed(x: Operand, length: int) -> Operand:
        return Operand(x.allocation, x.layout.broadcast((length, *x.layout.shape)), x.writes)

    def walk(x: Operand, start: int, length: int, writes: bool = False) -> Operand:
        first, direction = (steps - 1 - start, -1) if loop.reverse else (start, 1)
        return Operand(x.allocation, x.layout.slice(0, first, length, direction), writes)

    def repeat(start: int, length: int, states: list[Operand]) -> Launch:
        operands = [
            fixed(arena, length),
            *states,
            *[walk(sequence, start, length) for sequence in given[loop.states : end]],
            *[fixed(weight, length) for weight in given[end:]],
            *[walk(result, start, length, writes=True) for result in results],
        ]
        cost = length * sum(each.cost for each in step.launches)
        return Launch(Repeat(), (length,), operands, launch.origin, cost, branches=(step,))

    first = repeat(0, 1, [fixed(state, 1) for state in given[: loop.states]])
    if steps == 1:
        return [first]
    return [first, repeat(1, steps - 1, [walk(result, 0, steps - 1) for result in results[: loop.states]])]
