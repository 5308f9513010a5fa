"""Runs a recurrence as a native loop over the plan of one step."""

import collections
import dataclasses
from collections.abc import Collection, Sequence

from anfold._core.ir.dtypes import uint8
from anfold._core.ir.extents import known, largest_divisor
from anfold._core.ir.graph import Graph, build_graph
from anfold._core.ir.layout import Layout
from anfold._core.ir.types import TensorType, Types
from anfold._core.loops.kernels import Repeat
from anfold._core.loops.launches import Allocation, Launch, Operand, Plan, itself
from anfold._core.ops.composites.recurrence import Recurrence
from anfold._core.passes.loops import mark_loops, replace_loops
from anfold._core.runtime.arrays import meta_of
from anfold._core.runtime.backend import Compilation
from anfold._core.support.lru import LruCache
from anfold._core.support.settings import settings

# Threads that take blocks of rows through all steps never wait for each other, but each reads all of the weights at
# every step. With weights that a core's cache cannot hold, they share the work of each step instead.
CACHED_WEIGHT_BYTES = 512 << 10
LEAST_BLOCK_ROWS = 8  # with fewer, a product waits for its weights
MOST_BLOCKS = 32

_steps: LruCache[Plan] = LruCache(256)  # the plan of a step serves every length


def keep_loops(graph: Graph) -> Graph:
    """Keep recurrences from being unrolled by `expand`.

    ys = recurrence(h, xs, w)   ->   ys = looped(h, xs, w)
    """
    return mark_loops(graph)


def hoist_invariants(plan: Plan, invariant: Collection[int]) -> Plan:
    """In the plan of a step, move the launches that read only the `invariant` inputs to the prologue.

    p = pack(w); y = matmul(h, p)   ->   prologue: p = pack(w)
                                         y = matmul(h, p), with p as one more input
    """
    if not invariant:
        return plan
    ready: set[Allocation | None] = {None, *[plan.inputs[place] for place in invariant]}
    writers = collections.Counter(o.allocation for launch in plan.launches for o in launch.operands if o.writes)
    writers.update(result.allocation for result in plan.results)
    for launch in plan.launches:
        if all(writers[o.allocation] == 1 if o.writes else o.allocation in ready for o in launch.operands):
            plan.prologue.append(launch)
            for allocation in [o.allocation for o in launch.operands if o.allocation and o.writes]:
                allocation.slot = len(plan.inputs)
                plan.inputs.append(allocation)
                ready.add(allocation)
    plan.launches = [launch for launch in plan.launches if launch not in plan.prologue]
    return plan


def plan_loops(plan: Plan, request: Compilation) -> Plan:
    """Turn each loop into launches of the kernel that repeats a plan.

    ys = looped(h, xs, w)   ->   p = pack(w); ys[:1] = repeat(h, xs[:1], p); ys[1:] = repeat(ys[:-1], xs[1:], p)

    The rows are cut into blocks by their number alone, since the size of a block can change how a product is summed.
    """
    return replace_loops(plan, lambda launch, loop: _repeats(launch, loop, request))


def _repeats(launch: Launch, loop: Recurrence, request: Compilation) -> list[Launch]:
    operands, end = launch.operands, loop.states + loop.sequences
    count = sum(not operand.writes for operand in operands)
    weights, results = range(end, count), operands[count:]
    steps, rows = results[0].layout.shape[:2]
    if not rows:
        return []
    cached = sum(operands[place].type.nbytes for place in weights) <= CACHED_WEIGHT_BYTES
    blocks = largest_divisor(rows, min(rows // LEAST_BLOCK_ROWS, MOST_BLOCKS)) if cached else 1
    shapes = [o.layout.shape if n in weights else (rows // blocks, o.layout.shape[-1]) for n, o in enumerate(operands)]
    # With plain numbers, since the step's plan outlives any recording for other sizes.
    types = tuple([TensorType(o.type.dtype, tuple(map(int, shape))) for o, shape in zip(operands, shapes)])
    step = _plan_step(loop, types, weights, settings.threads if blocks == 1 else 1, request)
    prepared = [Allocation(allocation.dtype, allocation.size) for allocation in step.inputs[len(operands) :]]
    shared = [*operands, *[Operand(allocation, Layout.dense((allocation.size,))) for allocation in prepared]]
    launches = [_moved(each, shared, launch) for each in step.prologue]
    arena, direction = Allocation(uint8, step.arena_bytes * blocks), -1 if loop.reverse else 1

    def walk(operand: Operand, start: int, length: int, writes: bool = False) -> Operand:
        """Each block's rows in `length` slices, from the one that step number `start` works on."""
        size = rows * operand.layout.shape[-1]
        first = (steps - 1 - start if loop.reverse else start) * size if len(operand.layout.shape) == 3 else 0
        strides = (size // blocks, size * direction, 1)
        layout = Layout((blocks, length, size // blocks), strides, operand.layout.offset + first)
        return Operand(operand.allocation, layout, writes)

    def whole(operand: Operand, length: int) -> Operand:
        layout = Layout((blocks, length, operand.layout.size), (0, 0, 1), operand.layout.offset)
        return Operand(operand.allocation, layout)

    for start, length, states in [(0, 1, operands), (1, steps - 1, results)][: 1 + (steps > 1)]:
        moving = [
            Operand(arena, Layout((blocks, length, step.arena_bytes), (step.arena_bytes, 0, 1)), writes=True),
            *[walk(state, 0, length) for state in states[: loop.states]],
            *[walk(sequence, start, length) for sequence in operands[loop.states : end]],
            *[whole(operands[place], length) for place in weights],
            *[walk(result, start, length, writes=True) for result in results],
            *[whole(operand, length) for operand in shared[len(operands) :]],
        ]
        cost = blocks * length * sum(each.cost for each in step.launches)
        itemsizes = tuple([operand.type.dtype.itemsize for operand in moving])
        launches.append(
            Launch(Repeat(), (blocks, length), moving, launch.origin, cost, 1, details=itemsizes, branches=(step,))
        )
    return launches


def _plan_step(loop: Recurrence, types: Types, weights: range, threads: int, request: Compilation) -> Plan:
    """The plan that computes one step, into row-major memory that follows its inputs."""
    key, count = (loop.step, types, weights, threads, settings.snapshot()), weights.stop
    return _steps.get(key) or _steps.put(
        key,
        request.run_passes(
            dataclasses.replace(
                request,
                graph=build_graph(lambda emit, *terms: emit.apply(loop.step, terms[:count]), types),
                metas=[meta_of(type.dtype, Layout.dense(known(type.shape))) for type in types],
                donated={place: place - count for place in range(count, len(types))},
                refusals=[],
                invariant=weights,
                threads=threads,
                blank=frozenset(),
                typical=itself,
            )
        ),
    )


def _moved(launch: Launch, inputs: Sequence[Operand], loop: Launch) -> Launch:
    """A launch of a step's prologue, on the memory that `inputs` give the step."""
    operands = []
    for operand in launch.operands:
        if operand.allocation is not None and operand.allocation.slot is not None:
            given = inputs[operand.allocation.slot]
            layout = operand.layout._replace(offset=operand.layout.offset + given.layout.offset)
            operand = Operand(given.allocation, layout, operand.writes, operand.pitch)
        operands.append(operand)
    return dataclasses.replace(launch, operands=operands, origin=launch.origin._replace(lines=loop.origin.lines))
