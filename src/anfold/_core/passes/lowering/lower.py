"""Turns an outlined graph into launches on allocations."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import DType, int64, uint8
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ir.layout import Ints, Layout, coalesce
from anfold._core.loops.kernels import FAR_STRIDE, Branch, Multiply, Pack, Sort, Transpose
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin, Plan, Result
from anfold._core.ops.lowered.physical import Assemble, Fused, Looped, Opaque, Product, Strided, Transposition
from anfold._core.ops.lowered.routines import Routine
from anfold._core.ops.primitives.control import Cond, Foreign, Host
from anfold._core.ops.primitives.reductions import Argsort
from anfold._core.passes.layout.placement import packed
from anfold._core.passes.lowering.nests import Home, lower_nest
from anfold._core.passes.lowering.tile_products import multiply_tiles, pack_tiles
from anfold._core.support.errors import located
from anfold._core.support.recipes import exact_dict, most

PRODUCTS_PER_CYCLE = 16
LARGE_PACK_BYTES = 1 << 20
RECENT = 64  # launches
SORT_CYCLES = 40  # for each element up to the last wanted rank


class Target(NamedTuple):
    """What lowering needs to know of a backend."""

    panel_columns: Callable[[DType], int]  # how many columns of its right operand a product reads at a time
    plan_branch: Callable[[Graph], Plan]  # compiles a branch whose inputs are followed by memory for its outputs


def lower(graph: Graph, target: Target) -> Plan:
    """Give every value an allocation, and every kernel a launch. A scatter's result stays in its operand's."""
    lowering = _Lowering(graph, target)
    results = {}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Fused):
            lowering.fused(node, op)
        elif isinstance(op, Product):
            lowering.tile_product(node, op) if op.rounds else lowering.product(node, op)
        elif isinstance(op, Transposition):
            lowering.transposition(node, op.view)
        elif isinstance(op, Opaque):
            lowering.opaque(node, op)
        elif isinstance(op, Strided):
            results[node.output] = Result(lowering.allocation(node.inputs[0]), op.layout)
    inputs = [lowering.allocation(value) for value in graph.inputs]
    return Plan(inputs, lowering.launches, [results[value] for value in graph.outputs])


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


def _origin(node: Node, name: str) -> Origin:
    return Origin(name, (name,), (node.source,) if node.source else ())


class _Lowering:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.launches: list[Launch] = []
        self.homes = {
            value: Home(Allocation(value.dtype, value.type.size, slot)) for slot, value in enumerate(graph.inputs)
        }
        self.nests: dict[Hashable, tuple[list[Allocation], Launch]] = {}
        self.panels: dict[tuple[Value, Layout], Allocation] = exact_dict()
        self.tiles: dict[tuple[Value, Layout, int], Allocation] = exact_dict()
        for node in graph.nodes:
            if isinstance(node.op, Assemble):
                whole = self.allocation(node.output)
                self.homes.update({part: Home(whole, place) for part, place in zip(node.inputs, node.op.places)})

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

    def product(self, node: Node, op: Product) -> None:
        dtype, left, right, columns = node.output.dtype, op.left, op.right, op.right.shape[-1]
        source, panel = self.allocation(node.inputs[1]), self.target.panel_columns(dtype)
        pitch = panel
        if right.strides[-1] != 1 or columns % (panel // 2) or abs(right.strides[-2]) * dtype.itemsize >= FAR_STRIDE:
            source, right = self.pack(node, op, panel)
            pitch = right.strides[-2]
        parallel = len(left.shape) - op.depth
        depth_axes = range(parallel, len(left.shape))
        right = Layout(
            (*left.shape[:parallel], *right.shape[op.batch :]),
            (*right.strides[: op.batch], *[0] * (parallel - op.batch), *right.strides[op.batch :]),
            right.offset,
        )
        # Packing may have put neighbouring depth axes next to each other, which makes for longer runs.
        depth, strides = coalesce(left.shape[parallel:], [[x.strides[a] for a in depth_axes] for x in (left, right)])
        left, right = (x.replace_axes(depth_axes, zip(depth, steps)) for x, steps in zip((left, right), strides))
        shape = (*left.shape, columns)
        operands = [
            Operand(self.allocation(node.inputs[0]), left),
            Operand(source, right),
            Operand(self.allocation(node.output), packed(shape, [*range(parallel), len(left.shape)]), writes=True),
        ]
        cost = left.size * most(columns, panel) // PRODUCTS_PER_CYCLE
        details = (op.batch, parallel - op.batch, len(depth), pitch)
        origin = _origin(node, "matmul")
        self.launches.append(Launch(Multiply(dtype), shape, operands, origin, cost, parallel, True, details))

    def pack(self, node: Node, op: Product, panel: int) -> tuple[Allocation, Layout]:
        """The right operand as panels, packed once for all its products, at [batch..., depth..., panel, column]."""
        value, right, rank = node.inputs[1], op.right, len(op.right.shape) - 1
        batch = [axis for axis in range(op.batch) if right.strides[axis]]
        shape = (*right.shape[:-1], -(-right.shape[-1] // panel), panel)
        layout = packed(shape, [*batch, rank, *range(op.batch, rank), rank + 1])
        key = (value, right._replace(shape=(op.batch, *right.shape)))
        if key not in self.panels or self.is_stale(self.panels[key], bool(batch)):
            axes = [*batch, *range(op.batch, rank + 1)]
            written = layout.permute([*axes, rank + 1])
            allocation = self.panels[key] = Allocation(value.dtype, written.size)
            operands = [Operand(self.allocation(value), right.permute(axes)), Operand(allocation, written, writes=True)]
            kernel, source = Pack(value.dtype), operands[0].layout
            launch = Launch(kernel, source.shape, operands, _origin(node, "pack"), written.size // 2, len(batch), True)
            launch.details = (len(batch), op.depth)
            self.launches.append(launch)
        return self.panels[key], layout

    def is_stale(self, packed_copy: Allocation, is_batch: bool) -> bool:
        """Whether to pack a large batch again rather than keep it, as attention's keys from forward to backward."""
        if not is_batch or packed_copy.nbytes < LARGE_PACK_BYTES:
            return False
        return not any(o.allocation is packed_copy for launch in self.launches[-RECENT:] for o in launch.operands)

    def tile_product(self, node: Node, op: Product) -> None:
        left, right, out = map(self.allocation, (*node.inputs, node.output))
        key = (node.inputs[1], op.right, op.batch)
        if key not in self.tiles or self.is_stale(self.tiles[key], any(op.right.strides[: op.batch])):
            self.tiles[key], launch = pack_tiles(op, right, _origin(node, "pack"))
            self.launches.append(launch)
        self.launches.append(multiply_tiles(op, left, self.tiles[key], out, _origin(node, "matmul")))

    def transposition(self, node: Node, view: Layout) -> None:
        operands = [Operand(self.allocation(node.inputs[0]), view), _written(self.allocation(node.output), view.shape)]
        kernel, axis = Transpose(node.output.dtype.itemsize), view.strides.index(1)
        launch = Launch(kernel, view.shape, operands, _origin(node, "copy"), view.size, axis + 1)
        launch.details = (axis, len(view.shape))
        self.launches.append(launch)

    def opaque(self, node: Node, op: Opaque) -> None:
        inner, origin = op.op, _origin(node, op.op.name)
        if isinstance(inner, Host) and inner.in_place:
            self.homes[node.output] = self.home(node.inputs[0])
        operands = [Operand(self.allocation(value), view) for value, view in zip(node.inputs, op.views)]
        operands += [_written(self.allocation(value), type.shape) for value, type in zip(node.outputs, op.results)]  # type: ignore[arg-type]
        if isinstance(inner, Host | Routine | Looped):
            self.launches.append(Launch(inner, (), operands, origin, 0))
        elif isinstance(inner, Cond):
            plans = (self.target.plan_branch(inner.if_true), self.target.plan_branch(inner.if_false))
            arena = Allocation(uint8, max(plan.arena_bytes for plan in plans))
            operands.insert(1, _written(arena, (arena.size,)))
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
    scratch = _written(Allocation(int64, 2 * words * size), (rows, 2 * words * length))
    kernel, cost = Sort(dtype, op.descending, words), size + rows * (first + count) * SORT_CYCLES
    return Launch(kernel, (rows, length), [keys, order, scratch], origin, cost, 1, details=(first, count))


def _written(allocation: Allocation, shape: Sequence[int]) -> Operand:
    return Operand(allocation, Layout.dense(tuple(shape)), writes=True)
