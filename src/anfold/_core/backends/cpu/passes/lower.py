"""Lowers the ops that only a CPU has: products, with the packing of their right operands, and transpositions."""

import math

from anfold._core.backends.cpu.kernels import FAR_STRIDE, Multiply, Pack, Transpose
from anfold._core.backends.cpu.ops import Product, Transposition
from anfold._core.backends.cpu.passes.lower_tiles import multiply_tiles, pack_tiles
from anfold._core.backends.cpu.target import host
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ir.layout import Layout, coalesce
from anfold._core.loops.launches import Allocation, Launch, Operand, Plan
from anfold._core.passes.layout.placement import packed
from anfold._core.passes.lowering.lower import Lowering, PlanBranch, origin_of, written_whole
from anfold._core.support.sizes import exact_dict, most

PRODUCTS_PER_CYCLE = 16
LARGE_PACK_BYTES = 1 << 20
RECENT = 64  # launches
FEW_ROWS = 256  # of a product, beside which packing its right operand takes a twentieth of the time or more


def lower(graph: Graph, plan_branch: PlanBranch) -> Plan:
    return _CpuLowering(graph, plan_branch).plan()


def _is_worth_packing(op: Product, right: Allocation) -> bool:
    """Steps that lie far apart are slow to read, but not by much while a core's own cache holds all of them."""
    if abs(op.right.strides[-2]) * right.dtype.itemsize < FAR_STRIDE:
        return False
    return right.nbytes > host.cache_bytes or math.prod(op.left.shape[: -op.depth]) > FEW_ROWS


class _CpuLowering(Lowering):
    def __init__(self, graph: Graph, plan_branch: PlanBranch) -> None:
        super().__init__(graph, plan_branch)
        self.panels: dict[tuple[Value, Layout], Allocation] = exact_dict()
        self.tiles: dict[tuple[Value, Layout, int], Allocation] = exact_dict()

    def visit(self, node: Node) -> None:
        op = node.op
        if isinstance(op, Product):
            self.tile_product(node, op) if op.rounds else self.product(node, op)
        elif isinstance(op, Transposition):
            self.transposition(node, op.view)
        else:
            super().visit(node)

    def product(self, node: Node, op: Product) -> None:
        dtype, left, right, columns = node.output.dtype, op.left, op.right, op.right.shape[-1]
        source, panel = self.allocation(node.inputs[1]), host.panel_columns(dtype)
        pitch = panel
        if right.strides[-1] != 1 or columns % (panel // 2) or _is_worth_packing(op, source):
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
        origin = origin_of(node, "matmul")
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
            origin = origin_of(node, "pack")
            launch = Launch(kernel, source.shape, operands, origin, written.size // 2, len(batch), True)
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
            self.tiles[key], launch = pack_tiles(op, right, origin_of(node, "pack"))
            self.launches.append(launch)
        self.launches.append(multiply_tiles(op, left, self.tiles[key], out, origin_of(node, "matmul")))

    def transposition(self, node: Node, view: Layout) -> None:
        source, target = self.allocation(node.inputs[0]), self.allocation(node.output)
        operands = [Operand(source, view), written_whole(target, view.shape)]
        kernel, axis = Transpose(node.output.dtype.itemsize), view.strides.index(1)
        launch = Launch(kernel, view.shape, operands, origin_of(node, "copy"), view.size, axis + 1)
        launch.details = (axis, len(view.shape))
        self.launches.append(launch)
