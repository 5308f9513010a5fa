"""Turns movement into strides, and gives every computed value its order in memory."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import cast

from anfold._core.ir.dtypes import DType, identity_of, widened
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Graph, Node, Value
from anfold._core.ir.layout import Ints, Layout, inverse_order
from anfold._core.ops.lowered.physical import Assemble, Loop, Opaque, Strided, flat
from anfold._core.ops.primitives.arithmetic import Copy
from anfold._core.ops.primitives.contraction import Contract
from anfold._core.ops.primitives.control import Foreign
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Gather, Scatter, Update
from anfold._core.ops.primitives.movement import Concat, Movement
from anfold._core.ops.primitives.reductions import Reduction, Scan
from anfold._core.ops.primitives.sources import Generated
from anfold._core.passes.layout.placement import Placer, View, over_domain, packed, reach
from anfold._core.support.errors import error
from anfold._core.support.settings import MAX_ELEMENTS
from anfold._core.support.sizes import exact_dict

Pieces = list[tuple[View, Ints]]  # the parts of a concatenation, each with the index at which it starts
Special = Callable[[Placer, Node, list[View]], list[View] | None]  # places the nodes that a backend has its own way for


def lay_out(
    graph: Graph,
    layouts: Sequence[Layout],
    donated: Mapping[int, int],
    special: Special | None = None,
    placer: Placer | None = None,
) -> Graph:
    """Rewrite a graph of primitives, whose inputs lie at `layouts`, as physical ops on flat values.

    t = permute(x, (1, 0)); y = exp(t)   ->   e = loop(exp, x, in the order in which x lies)
                                              y = strided(e, transposed)

    No element moves for a transpose, slice, broadcast or window, and a result lies as its largest operand does.
    """
    state = _Layouts(graph, layouts, special, placer or Placer())
    for node in graph.nodes:
        state.placer.source = node.source
        state.visit(node)
    return state.finish(graph, layouts, donated)


def _order_of_largest(layouts: Sequence[Layout]) -> Ints:
    """Where all agree, no sizes are compared, so that one recipe serves whichever is the largest."""
    first, *others = {layout.order() for layout in layouts}
    return max(layouts, key=reach).order() if others else first


class _Layouts:
    def __init__(self, graph: Graph, layouts: Sequence[Layout], special: Special | None, placer: Placer) -> None:
        self.placer, self.special = placer, special
        self.views: dict[Value, View] = {}
        self.pieces: dict[Value, Pieces] = {}
        self.moved: dict[Value, View] = {}  # values that now lie inside a padded one, which later readers use instead
        self.assembled: dict[Hashable, Value] = exact_dict()  # joins of other shapes may still fill memory alike
        joins = any(isinstance(node.op, Concat) for node in graph.nodes)
        self.users, self.outputs = graph.users() if joins else {}, set(graph.outputs)
        for value, layout in zip(graph.inputs, layouts):
            low, high = layout.span()
            self.views[value] = View(self.placer.input(flat(value.dtype, high - low if layout.size else 0)), layout)

    def view(self, value: Value) -> View:
        x = self.views[value]
        if x.source in self.moved and x.is_whole:
            home, order = self.moved[x.source], x.layout.order()
            if layout := home.layout.reshape(x.layout.permute(order).shape):
                return View(home.source, layout.permute(inverse_order(order)))
        return x

    def visit(self, node: Node) -> None:
        op, placer, output = node.op, self.placer, node.outputs[0]
        dtype, shape, sizes = cast("tuple[DType, Ints, Ints]", (*output.type, node.sizes))
        if math.prod(shape) > MAX_ELEMENTS:
            message = f"a tensor can have at most {MAX_ELEMENTS:,} elements, got the shape {list(shape)}"
            raise error(RuntimeError, op.name, message, node.source)
        if isinstance(op, Concat) and 0 not in shape:
            self.concatenate(node, op, shape)
            return
        operands = [] if isinstance(op, Concat) else list(map(self.view, node.inputs))
        if self.special and (placed := self.special(placer, node, operands)):
            self.views.update(zip(node.outputs, placed))
            return
        if not isinstance(op, _HANDLED):
            self.views.update(zip(node.outputs, self.opaque(node, operands)))
            return
        if 0 in shape:
            result = placer.filled(dtype, shape, 0)
        elif isinstance(op, Elementwise):
            result = placer.pointwise(op, dtype, shape, operands, sizes)
        elif isinstance(op, Movement):
            result = self.move(op, operands[0], sizes)
        elif isinstance(op, Generated):
            result = View(placer.copy(node, ())[0], Layout.dense(shape))
        elif isinstance(op, Reduction):
            result = self.reduce(op, operands[0], shape)
        elif isinstance(op, Contract):
            result = placer.contracted(op, dtype, shape, *operands)
        elif isinstance(op, Gather):
            result = self.gather(op, *operands)
        elif isinstance(op, Scan):
            result = self.scan(op, operands[0])
        else:
            assert isinstance(op, Scatter | Update)
            result = self.write(op, operands, sizes)
        self.views[output] = result

    def move(self, op: Movement, x: View, sizes: Ints) -> View:
        layout = op.view(x.layout, sizes)
        if layout is None:
            x = self.placer.stored(x)
            layout = op.view(Layout.dense(x.layout.shape), sizes)
        assert layout is not None
        return View(x.source, layout)

    def reduce(self, op: Reduction, x: View, shape: Ints) -> View:
        if x.layout.size == 0:
            return self.placer.filled(x.dtype, shape, identity_of(op.function, x.dtype))
        source, layout = self.placer.reduced(op, x, op.axes, widened(x.dtype))
        return View(
            source, layout if op.keep else layout.permute([a for a in range(len(layout.shape)) if a not in op.axes])
        )

    def scan(self, op: Scan, x: View) -> View:
        if x.layout.shape[op.axis] == 1:
            return x
        order = x.layout.order()
        (view,), axes = _with_axes([x.layout], order, (op.axis,))
        return View(self.placer.physical(Loop(op, x.dtype, (view,), axes), [x.source]), packed(x.layout.shape, order))

    def gather(self, op: Gather, table: View, index: View) -> View:
        if table.is_generated:
            table = self.placer.stored(table)
        pitch = table.layout.strides[op.axis]
        picked, places = op.align(table.layout, index.layout)
        order = Layout(picked.shape, tuple(a or (b and pitch) for a, b in zip(picked.strides, places.strides))).order()
        loop = Loop(op, table.dtype, over_domain([picked, places], order), (), pitch)
        return View(self.placer.physical(loop, [table.source, index.source]), packed(picked.shape, order))

    def write(self, op: Scatter | Update, operands: list[View], sizes: Ints) -> View:
        base, updates, *index = operands
        if updates.layout.size == 0:
            return base
        if not base.is_whole:
            alike = base.is_generated and len(base.layout.shape) == len(updates.layout.shape)
            base = self.placer.stored(base, (updates if alike else base).layout.order())
        if isinstance(op, Scatter):
            target, places = op.align(base.layout, index[0].layout)
            layouts, pitch = [target, updates.layout, places], base.layout.strides[op.axis]
            serial = tuple(range(op.axis, op.axis + (1 if op.along else len(index[0].layout.shape))))
        else:
            layouts, pitch = [self.move(op.view, base, sizes).layout, updates.layout], 0
            serial = op.view.overlapping_axes(len(updates.layout.shape), sizes)
        lead = updates.layout if reach(updates.layout) == updates.layout.size else layouts[0]
        in_order = iter(sorted(serial))
        views, axes = _with_axes(layouts, [next(in_order) if a in serial else a for a in lead.order()], serial)
        loop = Loop(op, base.dtype, views, axes, pitch)
        return View(self.placer.physical(loop, [x.source for x in (base, updates, *index)]), base.layout)

    def concatenate(self, node: Node, op: Concat, shape: Ints) -> None:
        pieces: Pieces = []
        start = 0
        for part in node.inputs:
            for piece, corner in self.pieces.pop(part, None) or [(self.view(part), (0,) * len(shape))]:
                if piece.layout.size:
                    pieces.append((piece, (*corner[: op.axis], corner[op.axis] + start, *corner[op.axis + 1 :])))
            start += known(part.shape)[op.axis]
        users = self.users[node.output]
        if len(users) == 1 and isinstance(users[0].op, Concat) and node.output not in self.outputs:
            self.pieces[node.output] = pieces  # they go straight into the larger one
            return
        pieces.sort(key=lambda piece: piece[0].is_generated)
        order = range(len(shape)) if op.dense else _order_of_largest([x.layout for x, _ in pieces])
        whole, reads, places = packed(shape, order), [], []
        for piece, corner in pieces:
            place = Layout(
                piece.layout.shape, whole.strides, sum(i * stride for i, stride in zip(corner, whole.strides))
            )
            view, spot = over_domain([piece.layout, place], order)
            reads.append(View(piece.source, view))
            places.append(spot)
        if (key := (*reads, *places)) not in self.assembled:
            parts = [self.placer.physical(Loop(Copy(), x.dtype, (x.layout,)), [x.source]) for x in reads]
            self.assembled[key] = self.placer.physical(Assemble(tuple(places)), parts)
        result = self.views[node.output] = View(self.assembled[key], whole)
        first = pieces[0][0]
        if op.dense and first.is_whole and first.source.node and first.layout.is_row_major():
            self.moved[first.source] = View(result.source, places[0])

    def opaque(self, node: Node, operands: list[View]) -> list[View]:
        strided = isinstance(node.op, Foreign)
        operands = [x if strided and _runs_forwards(x) else self.placer.row_major(x) for x in operands]
        types = tuple(value.type for value in node.outputs)
        op = Opaque(node.op, tuple(x.layout for x in operands), types, known(node.sizes))
        results = self.placer.emit(op, [x.source for x in operands])
        return [View(result, Layout.dense(known(type.shape))) for result, type in zip(results, types)]  # type: ignore[arg-type]

    def finish(self, graph: Graph, layouts: Sequence[Layout], donated: Mapping[int, int]) -> Graph:
        """Give each output memory that stays its own: never that of a donated input, unless it was donated to it."""
        placer, results = self.placer, {}
        taken = {placer.inputs[place] for place in donated}
        for place, output in donated.items():
            home = layouts[place]
            x = self.views[graph.outputs[output]] if home.size else View(placer.inputs[place], home)
            unchanged = x == (placer.inputs[place], home)
            reordered = x.source.node and home.is_dense() and not (x.is_whole and x.layout.same_places(home))
            if not unchanged and (x.source in taken or x.is_generated or reordered):
                x = placer.stored(x, home.order())
            taken.update([x.source] if x.source.node else [])
            results[output] = x
        for output, value in enumerate(graph.outputs):
            if output not in results:
                x = self.view(value)
                results[output] = placer.stored(x, x.layout.order()) if x.source in taken or x.is_generated else x
        ordered = [results[output] for output in range(len(graph.outputs))]
        return placer.finish([placer.physical(Strided(x.layout), [x.source]) for x in ordered])


_HANDLED = (Elementwise, Movement, Generated, Reduction, Contract, Gather, Scan, Scatter, Update, Concat)


def _runs_forwards(x: View) -> bool:
    """Whether it is in memory, with no negative stride."""
    return not x.is_generated and all(stride >= 0 for stride in x.layout.strides)


def _with_axes(layouts: Sequence[Layout], order: Sequence[int], axes: Ints) -> tuple[tuple[Layout, ...], Ints]:
    """`over_domain`, never joining one of `axes` with another axis, and what became of `axes`."""
    marker = packed(layouts[0].shape, [axis for axis in order if axis not in axes])
    *views, marks = over_domain([*layouts, marker], order)
    return tuple(views), tuple(axis for axis, stride in enumerate(marks.strides) if not stride)
