"""Lowers a fused node to a loop nest and its launch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from anfold._core.ir.dtypes import int64
from anfold._core.ir.extents import known
from anfold._core.ir.graph import Node, Value
from anfold._core.ir.layout import Ints, Layout
from anfold._core.loops.kernels import LEAST_LANES, LONG_ROW, Access, Nest, Schedule, Varies
from anfold._core.loops.launches import Allocation, Launch, Operand, Origin
from anfold._core.loops.scalars import LoopBuilder, Scalar, Statement
from anfold._core.ops.lowered.physical import Fused, Loop, PartialReduction
from anfold._core.ops.primitives.elementwise import Elementwise
from anfold._core.ops.primitives.indexing import Gather, Scatter, Update
from anfold._core.ops.primitives.reductions import Reduction, Scan
from anfold._core.ops.primitives.sources import Constant, Iota
from anfold._core.support.errors import Source
from anfold._core.support.sizes import exact_dict, pure

FEW_LANES = 4  # an innermost axis this short wastes most of a vector, so the lanes go along a longer one
SHARED_ROW = 128  # elements; threads that split a scatter's shorter rows would fight over cache lines
COSTLY_WEIGHT = 12  # cycles for a vector of a transcendental function, where a plain op counts one
MEMORY_WEIGHT = 3  # and for a load or store


class Home(NamedTuple):
    """Where a value is stored: all of an allocation, or a place in it."""

    allocation: Allocation
    place: Layout | None = None


class Loops(NamedTuple):
    """The axes of a domain, by the loop that each becomes."""

    schedule: Schedule
    outer: Ints
    inner: Ints
    lane: int | None


def choose_loops(domain: Ints, axes: Ints, reduces: bool, scans: bool) -> Loops:
    free = [axis for axis in range(len(domain)) if axis not in axes]
    lane: int | None = len(domain) - 1
    if not domain or (lane in axes and not reduces):
        lane = None
    elif domain[-1] <= FEW_LANES and (longer := [axis for axis in free[-2:] if domain[axis] >= 2 * LEAST_LANES]):
        if not axes:  # the short axis goes inside, so that each cache line is visited once, and by one thread
            return Loops(
                Schedule.COLUMNS, tuple(a for a in free[:-1] if a != longer[-1]), (len(domain) - 1,), longer[-1]
            )
        lane = longer[-1]
    if axes and not (reduces or scans) and math.prod(domain[axes[-1] + 1 :]) < SHARED_ROW:
        axes += tuple(range(axes[-1] + 1, len(domain) - 1))
        free = [axis for axis in free if axis not in axes]
        lane = None if len(domain) - 1 in axes else len(domain) - 1
    schedule = Schedule.ROWS if lane in axes else Schedule.COLUMNS if reduces or scans else Schedule.MAP
    return Loops(schedule, tuple(a for a in free if a != lane), tuple(a for a in axes if a != lane), lane)


def lower_nest(op: Fused, inputs: Sequence[Allocation], outputs: Sequence[Home]) -> Launch:
    lowering = _Lowering(op, inputs)
    lowering.allocations.update({value: home.allocation for value, home in zip(op.body.outputs, outputs)})
    for node in op.body.nodes:
        if isinstance(node.op, Loop):
            lowering.compute(node, node.op)
    for value, home in zip(op.body.outputs, outputs):
        if value in lowering.scalars:
            lowering.store(lowering.scalars[value], home.allocation, home.place or Layout.dense((value.type.size,)))
    return lowering.launch()


@pure
def _word(bits: bytes) -> int:
    return int.from_bytes(bits, "little", signed=True)


class _Lowering:
    def __init__(self, op: Fused, inputs: Sequence[Allocation]) -> None:
        self.op = op
        self.members = [node.op for node in op.body.nodes if isinstance(node.op, Loop)]
        self.reduces = any(isinstance(loop.op, Reduction) for loop in self.members)
        self.loops = choose_loops(op.domain, op.axes, self.reduces, isinstance(self.members[-1].op, Scan))
        if any(loop.columns for loop in self.members):  # its lanes must lie across the columns, however few
            rank = len(op.domain)
            schedule, rows = (Schedule.ROWS, op.axes[0]) if op.axes else (Schedule.MAP, rank - 1)
            self.loops = Loops(schedule, tuple(range(rows)), op.axes[:-1], rank - 1)
        self.size = math.prod(op.domain)
        self.row_shape = tuple([1 if axis in op.axes else extent for axis, extent in enumerate(op.domain)])
        self.allocations = dict(zip(op.body.inputs, inputs))
        self.builder = LoopBuilder()
        self.scalars: dict[Value, Scalar] = {}
        self.loaded: dict[object, Scalar] = exact_dict()
        self.operands: list[Operand] = []
        self.accesses: list[Access] = []
        self.constants: list[int] = []
        self.check_lines: list[Source | None] = []
        self.weight = 0

    def arranged(self, view: Layout) -> Layout:
        """A loop's view over the kernel's loops: at least one outer loop, the inner ones, and the lanes."""
        partial = self.row_shape if view.size > 1 else (1,) * len(self.row_shape)
        shape = self.op.domain if view.size == self.size else partial
        fine = view.reshape(shape)
        assert fine is not None, "the domain has every boundary that its loops need"
        order = [*(self.loops.outer or [None]), *self.loops.inner, self.loops.lane]
        extents = tuple([1 if axis is None else self.op.domain[axis] for axis in order])
        return Layout(
            extents, tuple([0 if a is None or shape[a] == 1 else fine.strides[a] for a in order]), view.offset
        )

    def access(
        self, allocation: Allocation | None, view: Layout, writes: bool = False, pitch: int | None = None
    ) -> int:
        layout = self.arranged(view)
        *_, lane = strides = layout.strides
        inner = strides[len(strides) - 1 - len(self.loops.inner) : -1]
        varies = (Varies.OUTER if any(strides) or writes else 0) | Varies.INNER * any(inner) | Varies.LANE * bool(lane)
        if writes and pitch is not None and self.loops.inner:  # a scatter of equal updates to one place adds each
            varies |= Varies.INNER
        self.operands.append(Operand(allocation, layout, writes, pitch))
        self.accesses.append(Access(int(varies), lane == 1))
        self.weight += MEMORY_WEIGHT * (bool(lane) or any(inner)) * (1 if lane in (0, 1) else LEAST_LANES // 2)
        return len(self.operands) - 1

    def read(self, value: Value, view: Layout) -> Scalar:
        if value in self.scalars:
            return self.scalars[value]
        source = value.node.op if value.node else None
        if isinstance(source, Constant):
            # Constants are not shared between uses: two that happen to be equal would make another kernel.
            self.constants.append(_word(source.bits))
            return self.builder.add(Statement("constant", value.dtype, detail=len(self.constants) - 1))
        key = (value, view.size, view.coalesced())
        if key not in self.loaded:
            if isinstance(source, Iota):
                statement = Statement("position", int64, detail=self.access(None, view))
            else:
                statement = Statement("load", value.dtype, detail=self.access(self.allocations[value], view))
            self.loaded[key] = self.builder.add(statement)
        return self.loaded[key]

    def compute(self, node: Node, loop: Loop) -> None:
        op, builder = loop.op, self.builder
        first = loop.stored_operands
        operands = [self.read(value, view) for value, view in zip(node.inputs[first:], loop.views[first:])]
        numbers = tuple([operand.number for operand in operands])
        self.weight += COSTLY_WEIGHT if isinstance(op, Elementwise) and op.costly else 1
        if isinstance(op, Elementwise):
            self.scalars[node.output] = op.lower(builder, operands, known(node.sizes))
            self.check_lines += [node.source] * (len(builder.checks) - len(self.check_lines))
        elif isinstance(op, Reduction | Scan):
            action = "reduce" if isinstance(op, Reduction) else "scan"
            self.scalars[node.output] = builder.add(Statement(action, loop.dtype, numbers, op.function))
        elif isinstance(op, PartialReduction):
            place = Layout((self.size // loop.columns, loop.columns), (0, 1))
            target = self.access(self.allocations[node.output], place, True, loop.columns)
            builder.add(Statement("partial", loop.dtype, numbers, op.function, target))
        elif isinstance(op, Gather):
            table = self.access(self.allocations[node.inputs[0]], loop.views[0], pitch=loop.pitch)
            self.scalars[node.output] = builder.add(Statement("load", loop.dtype, numbers, detail=table))
        else:
            assert isinstance(op, Scatter | Update)
            pitch = loop.pitch if isinstance(op, Scatter) else None
            target = self.access(self.allocations[node.inputs[0]], loop.views[0], True, pitch)
            builder.add(Statement("store", loop.dtype, numbers, op.combine, target))

    def store(self, scalar: Scalar, allocation: Allocation, place: Layout) -> None:
        self.builder.add(Statement("store", scalar.dtype, (scalar.number,), "", self.access(allocation, place, True)))

    def launch(self) -> Launch:
        schedule, outer, inner, lane = self.loops
        shape = self.arranged(Layout.dense(self.op.domain)).shape
        steps = math.prod(shape[max(len(outer), 1) : -1]) * (
            -(-shape[-1] // LEAST_LANES) if schedule is Schedule.ROWS else 1
        )
        long = schedule is not Schedule.MAP and (not self.reduces or steps > LONG_ROW)
        nest = Nest(
            schedule,
            max(len(outer), 1),
            len(inner),
            lane is not None,
            long,
            tuple(self.accesses),
            tuple(self.builder.body),
        )
        lines = tuple({node.source: None for node in self.op.body.nodes if node.source})
        return Launch(
            nest,
            shape,
            self.operands,
            Origin(self.op.label, tuple([loop.label for loop in self.members]), lines),
            cost=self.size // shape[-1] * -(-shape[-1] // LEAST_LANES) * max(self.weight, 1) // 2,
            parallel=nest.outer,
            splits_columns=schedule is not Schedule.ROWS,
            details=tuple(self.constants),
            checks=tuple(zip(self.builder.checks, self.check_lines)),
        )
