"""Turns an outlined graph into launches on allocations."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

from anfold._core.ir.dtypes import int64, uint8
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ir.layout import Ints, Layout
from anfold._core.loops.kernels import Branch, Sort
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin, Plan, Result
from anfold._core.ops.lowered.physical import Assemble, Fused, Looped, Opaque, Strided
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.control import Cond, Foreign, Host
from anfold._core.ops.primitives.reductions import Argsort
from anfold._core.passes.lowering.nests import Home, lower_nest
from anfold._core.support.errors import located

SORT_CYCLES = 40  # for each element up to the last wanted rank

PlanBranch = Callable[[Graph], Plan]  # compiles a branch whose inputs are followed by memory for its outputs


def lower(graph: Graph, plan_branch: PlanBranch) -> Plan:
    """For a backend that has no physical ops of its own."""
    return Lowering(graph, plan_branch).plan()


def bind_foreign(launch: Launch) -> Callable[[Sequence[int]], None]:
    """The function of a foreign op's launch, which takes its operands' addresses and raises with its node's source."""
    assert isinstance(launch.kernel, Foreign)
    operands, (source, *_) = launch.operands, launch.origin.lines or (None,)
    work = launch.kernel.bind_at(tuple([o.type for o in operands]), [o.layout._replace(offset=0) for o in operands])

    def run(addresses: Sequence[int]) -> None:
        try:
            work(addresses)
        except Exception as failure:
            located(failure, source)
            raise

    return run


def origin_of(node: Node, name: str) -> Origin:
    return Origin(name, (name,), (node.source,) if node.source else ())


class Lowering:
    """Gives every value an allocation, and every kernel a launch. A scatter's result stays in its operand's."""

    def __init__(self, graph: Graph, plan_branch: PlanBranch) -> None:
        self.graph, self.plan_branch = graph, plan_branch
        self.launches: list[Launch] = []
        self.homes = {
            value: Home(Allocation(value.dtype, value.type.size, slot)) for slot, value in enumerate(graph.inputs)
        }
        self.nests: dict[Hashable, tuple[list[Allocation], Launch]] = {}
        for node in graph.nodes:
            if isinstance(node.op, Assemble):
                whole = self.allocation(node.output)
                self.homes.update({part: Home(whole, place) for part, place in zip(node.inputs, node.op.places)})

    def plan(self) -> Plan:
        results = {}
        for node in self.graph.nodes:
            if isinstance(node.op, Strided):
                results[node.output] = Result(self.allocation(node.inputs[0]), node.op.layout)
            else:
                self.visit(node)
        inputs = [self.allocation(value) for value in self.graph.inputs]
        return Plan(inputs, self.launches, [results[value] for value in self.graph.outputs])

    def visit(self, node: Node) -> None:
        """Add a node's launches. A backend with physical ops of its own extends this."""
        if isinstance(node.op, Fused):
            self.fused(node, node.op)
        elif isinstance(node.op, Opaque):
            self.opaque(node, node.op)

    def home(self, value: Value) -> Home:
        if value not in self.homes:
            self.homes[value] = Home(Allocation(value.dtype, value.type.size))
        return self.homes[value]

    def allocation(self, value: Value) -> Allocation:
        return self.home(value).allocation

    def fused(self, node: Node, op: Fused) -> None:
        if (place := op.overwritten) is not None:
            self.homes[node.outputs[-1]] = self.home(node.inputs[place])
        if 0 not in op.domain:
            inputs, outputs = (
                [self.allocation(value) for value in node.inputs],
                [self.home(value) for value in node.outputs],
            )
            self.launches.append(self.nest(op, inputs, outputs))

    def nest(self, op: Fused, inputs: list[Allocation], outputs: list[Home]) -> Launch:
        """A kernel that is called again differs only in its allocation."""
        allocations, key = [*inputs, *[home.allocation for home in outputs]], (op, *[home.place for home in outputs])
        if key in self.nests:
            first, launch = self.nests[key]
            moved: dict[Allocation | None, Allocation] = dict(zip(first, allocations))
            operands = [Operand(moved.get(o.allocation), o.layout, o.writes, o.pitch) for o in launch.operands]
            return dataclasses.replace(launch, operands=operands)
        launch = lower_nest(op, inputs, outputs)
        if len(set(allocations)) == len(allocations):
            self.nests[key] = allocations, launch
        return launch

    def opaque(self, node: Node, op: Opaque) -> None:
        inner, origin = op.op, origin_of(node, op.op.name)
        if isinstance(inner, Host) and inner.in_place:
            self.homes[node.output] = self.home(node.inputs[0])
        operands = [Operand(self.allocation(value), view) for value, view in zip(node.inputs, op.views)]
        operands += [written_whole(self.allocation(value), type.shape) for value, type in zip(node.outputs, op.results)]  # type: ignore[arg-type]
        if isinstance(inner, Host | Routine | Looped):
            self.launches.append(Launch(inner, (), operands, origin, 0))
        elif isinstance(inner, Cond):
            plans = (self.plan_branch(inner.if_true), self.plan_branch(inner.if_false))
            arena = Allocation(uint8, max(plan.arena_bytes for plan in plans))
            operands.insert(1, written_whole(arena, (arena.size,)))
            self.launches.append(Launch(Branch(), (), operands, origin, 0, branches=plans))
        elif op.results[0].size:
            assert isinstance(inner, Argsort)
            self.launches.append(sort_launch(inner, op.sizes, operands, origin))


def sort_launch(op: Argsort, sizes: Ints, operands: list[Operand], origin: Origin) -> Launch:
    """The operands are the keys and the order."""
    keys, order = operands
    dtype, size, length = keys.type.dtype, keys.layout.size, keys.layout.shape[-1]
    rows, (first, count) = size // length, sizes or (0, length)
    words = 1 if dtype.itemsize <= 4 and length <= 2**32 else 2
    keys.layout = Layout.dense((rows, length))._replace(offset=keys.layout.offset)
    order.layout = Layout.dense((rows, count))
    scratch = written_whole(Allocation(int64, 2 * words * size), (rows, 2 * words * length))
    kernel, cost = Sort(dtype, op.descending, words), size + rows * (first + count) * SORT_CYCLES
    return Launch(kernel, (rows, length), [keys, order, scratch], origin, cost, 1, details=(first, count))


def written_whole(allocation: Allocation, shape: Sequence[int]) -> Operand:
    return Operand(allocation, Layout.dense(tuple(shape)), writes=True)
