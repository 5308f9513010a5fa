"""Generates vector code for a loop nest.

Each statement is computed in the outermost loop along which it changes, as a scalar unless it changes along the lanes.
A nest with reductions makes one pass over a row for each stage of them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field, replace

from anfold._core.backends.cpu import elements, lanes, vector_math
from anfold._core.backends.cpu.arguments import FAILED_CHECK, FAILED_VALUE, OFFSET, PITCH, SCRATCH_BYTES, Arguments
from anfold._core.backends.cpu.builder import F64, I8, I32, I64, Module, Register, Type, Variable
from anfold._core.backends.cpu.filters import filtered_loop
from anfold._core.backends.cpu.lanes import Lanes, Place
from anfold._core.backends.cpu.target import CACHE_LINE, Processor
from anfold._core.ir.dtypes import float64, identity_of
from anfold._core.loops.kernels import LEAST_LANES, LONG_ROW, Nest, Schedule, Varies, stages, variation

PREFETCH_DISTANCE = 12  # steps of a scatter, which together take about as long as a read from memory
# A loop of so few statements waits on its accumulator or on a long chain of arithmetic, so it takes two vectors a step.
SMALL_BODY = 48
LONG_CHAINS = frozenset({*vector_math.FUNCTIONS, "sigmoid"})
KEEP_WORK = 6  # a value that took this much work is kept for later passes rather than computed again
WORK = dict.fromkeys(("add", "sub", "mul", "neg", "abs", "max", "min", "select", "cast", "eq", "ne", "lt", "le"), 1)


@dataclass
class _Scope:
    """What is known at one depth of the loops."""

    varies: int  # the loops that have been entered
    offsets: list[Register]  # of each access, in elements, before the lanes
    values: dict[int, Register] = field(default_factory=dict)
    lanes: Lanes | None = None

    def inside(self, loop: int, offsets: list[Register] | None = None, lanes: Lanes | None = None) -> _Scope:
        return replace(
            self,
            varies=self.varies | loop,
            offsets=offsets or self.offsets,
            values=dict(self.values),
            lanes=lanes or self.lanes,
        )


def generate_nest(module: Module, nest: Nest, processor: Processor) -> None:
    _Generator(module, nest, processor).generate()


class _Generator:
    def __init__(self, module: Module, nest: Nest, processor: Processor) -> None:
        self.nest, self.body = nest, nest.body
        self.varies, self.stages = variation(nest), stages(nest)
        self.arguments = Arguments(module, len(nest.accesses), sum(s.action == "constant" for s in nest.body))
        self.function = self.arguments.function
        waits = nest.schedule is not Schedule.MAP or any(each.function in LONG_CHAINS for each in nest.body)
        small = waits and len(nest.body) <= SMALL_BODY
        self.width = max(processor.vector_bytes // 4, LEAST_LANES) * (2 if small else 1) if nest.vector else 1
        self.along_row = int(Varies.INNER | (Varies.LANE if nest.schedule is not Schedule.COLUMNS else 0))
        self.effects = [number for number, statement in enumerate(nest.body) if statement.action in ("store", "check")]
        positions = {statement.detail for statement in nest.body if statement.action == "position"}
        accesses, rank = range(len(nest.accesses)), nest.outer + nest.inner + 1
        self.starts = [
            self.arguments.field(a, OFFSET) if a in positions else self.arguments.address(a) for a in accesses
        ]
        self.strides = [[self.arguments.stride(axis, access) for access in accesses] for axis in range(rank)]
        self.extents = [self.arguments.extent(axis) for axis in range(rank - 1)]
        self.pitches = [self.arguments.field(access, PITCH) for access in accesses]
        self.row_index = self.function.word(0)  # along the last outer loop
        self.accumulators: dict[int, Variable] = {}
        self.kept: dict[int, Register] = {}  # the row buffers of values from earlier passes
        self.row_bytes = LONG_ROW * self.width * 8 + CACHE_LINE  # of each; the extra line spreads them over a cache
        self.step = Variable(self.function.word(0))  # counts the vectors of a row, to address those buffers

    def generate(self) -> None:
        scope = _Scope(0, [self.function.word(0)] * len(self.nest.accesses))
        self.hoist(scope, self.effects, 0)
        with self.outer_loops(scope) as row:
            if self.nest.schedule is Schedule.COLUMNS:
                self.hoist(row, self.effects, 0)
                self.lane_loop(row, self.passes)
            else:
                self.passes(row)

    def moved(self, offsets: list[Register], axis: int, index: Register, loop: int) -> list[Register]:
        steps = zip(offsets, self.strides[axis], self.nest.accesses)
        return [offset + index * stride if access.varies & loop else offset for offset, stride, access in steps]

    @contextlib.contextmanager
    def outer_loops(self, scope: _Scope) -> Iterator[_Scope]:
        """The task's rows, in runs along the last outer axis so that the others are worked out once for each run."""
        first, end, last = self.arguments.row, self.arguments.row_end, self.nest.outer - 1
        offsets, extent = scope.offsets, self.extents[last]
        with contextlib.ExitStack() as stack:
            if last:
                run = stack.enter_context(
                    self.function.loop(first // extent, (end - 1) // extent + 1, at_least_once=True)
                )
                first, end = (first - run * extent).at_least(0), (end - run * extent).at_most(extent)
                for axis in reversed(range(last)):
                    offsets = self.moved(offsets, axis, run % self.extents[axis] if axis else run, Varies.OUTER)
                    run = run // self.extents[axis]
            index = self.row_index = stack.enter_context(self.function.loop(first, end, at_least_once=True))
            yield scope.inside(Varies.OUTER, self.moved(offsets, last, index, Varies.OUTER))

    @contextlib.contextmanager
    def inner_loops(self, scope: _Scope) -> Iterator[_Scope]:
        offsets, first, filtered = scope.offsets, self.nest.outer, self.nest.filtered
        leading = first + (filtered or 0)  # the axis along which to prefetch
        with contextlib.ExitStack() as stack:
            ahead = None
            for axis in range(first, first + self.nest.inner):
                if filtered is not None and axis == leading:
                    owners, scratch = self.starts[-1].at(I8, offsets[-1]), self.arguments.scratch
                    steps = filtered_loop(owners, self.row_index, self.extents[axis], scratch, PREFETCH_DISTANCE)
                    index, ahead = stack.enter_context(steps)
                else:
                    index = stack.enter_context(self.function.loop(0, self.extents[axis], at_least_once=True))
                    if self.nest.schedule is Schedule.MAP and axis == leading:
                        ahead = (self.extents[axis] - 1 - index).at_most(PREFETCH_DISTANCE)
                offsets = self.moved(offsets, axis, index, Varies.INNER)
            if ahead:
                self.prefetch_rows(scope.inside(Varies.INNER, self.moved(offsets, leading, ahead, Varies.INNER)))
            yield scope.inside(Varies.INNER, offsets)

    def prefetch_rows(self, later: _Scope) -> None:
        """Ask for the rows that a later step will reach by an index or past a filter, which no processor foresees."""
        first, end = self.arguments.column, self.arguments.column_end
        for number, (_, dtype, operands, _, access) in enumerate(self.body):
            if self.is_row_by_index(number) or self.is_filtered_row(number):
                element, offset = elements.memory_type(dtype), later.offsets[access]
                if self.is_row_by_index(number):
                    offset += self.value(later, operands[-1]) * self.pitches[access]
                row = self.starts[access].at(element, offset)
                with self.function.loop(first, end, CACHE_LINE // dtype.itemsize, at_least_once=True) as column:
                    row.at(element, column).prefetch()

    def is_row_by_index(self, number: int) -> bool:
        action, _, operands, _, access = self.body[number]
        if len(operands) != {"load": 1, "store": 2}.get(action) or not self.nest.accesses[access].contiguous:
            return False
        index = self.body[operands[-1]]
        return index.action == "load" and not index.operands and not self.varies[operands[-1]] & Varies.LANE

    def is_filtered_row(self, number: int) -> bool:
        action, _, operands, _, access = self.body[number]
        if self.nest.filtered is None or len(operands) != {"load": 0, "store": 1}.get(action):
            return False
        return self.nest.accesses[access].contiguous and bool(self.varies[number] & Varies.INNER)

    def lane_loop(self, scope: _Scope, body: Callable[[_Scope], None]) -> None:
        first, end, width = self.arguments.column, self.arguments.column_end, self.width
        if width == 1:
            body(scope.inside(Varies.LANE, lanes=Lanes(self.function.word(0), 1)))
            return
        left = (end - first) & (width - 1)
        whole = end - left
        with self.function.loop(first, whole, width) as column:
            body(scope.inside(Varies.LANE, lanes=Lanes(column, width)))
        with self.function.when(left.ne(0)):
            body(scope.inside(Varies.LANE, lanes=Lanes(whole, width, left, self.function.first_lanes(left, width))))

    def passes(self, row: _Scope) -> None:
        reductions = [number for number, statement in enumerate(self.body) if statement.action == "reduce"]
        along = [number for number in self.effects if self.varies[number] & self.along_row]
        work = [
            [n for n in reductions if self.stages[n] == stage + 1] + [n for n in along if self.stages[n] == stage]
            for stage in range(max(self.stages) + 1)
        ]
        keep = self.choose_kept(work)
        self.kept = {}
        for stage, sinks in enumerate(work):
            if sinks:
                self.hoist(row, sinks, stage)
                self.one_pass(row, sinks, stage, keep[stage])
        self.perform(row, [number for number in self.effects if number not in along])

    def perform(self, scope: _Scope, effects: list[int]) -> None:
        """All loads come before the first store, since new state may be going into the memory of the old."""
        for number in effects:
            for operand in self.body[number].operands:
                self.value(scope, operand)
        for number in effects:
            self.value(scope, number)

    def one_pass(self, row: _Scope, sinks: list[int], stage: int, keep: list[int]) -> None:
        running = [n for n in self.needed(sinks, row.values) if self.body[n].action in ("reduce", "scan")]
        for number in running:
            statement = self.body[number]
            type = F64 if self.is_wide(number) else elements.register_type(statement.dtype)
            start = identity_of(statement.function, statement.dtype)
            self.accumulators[number] = Variable(self.function.constant(type.times(self.width), start))
        buffers = {n: self.arguments.scratch.at(I8, i * self.row_bytes) for i, n in enumerate(keep, len(self.kept))}
        self.step.set(self.function.word(0))

        def at_point(scope: _Scope) -> None:
            for number, buffer in buffers.items():
                value = self.value(scope, number)
                buffer.at(value.type, self.step.get() * self.width).store(value)
            for number in sinks:
                if number in running:
                    self.accumulate(scope, number)
            self.perform(scope, [number for number in sinks if number not in running])
            self.step.set(self.step.get() + 1)

        with self.inner_loops(row) as inner:
            if self.nest.schedule is Schedule.COLUMNS:
                at_point(inner)
            else:
                self.hoist(inner, sinks, stage)
                self.lane_loop(inner, at_point)
        self.kept.update(buffers)
        row.values.update({number: self.total(number) for number in running if number in sinks})

    def choose_kept(self, work: list[list[int]]) -> list[list[int]]:
        """For each pass, the vectors that it stores for later ones."""
        effort: list[int] = []
        for number, (action, _, operands, function, _) in enumerate(self.body):
            own = WORK.get(function, KEEP_WORK) if action == "apply" else 1
            inside = self.varies[number] & self.along_row
            effort.append(min(own + sum(effort[operand] for operand in operands), KEEP_WORK) if inside else 0)
        keep: list[list[int]] = [[] for _ in work]
        computed: dict[int, int] = {}  # by the pass that first had them
        for stage, sinks in enumerate([] if self.nest.long else work):
            done = {n for n in range(len(self.body)) if self.body[n].action == "reduce" and self.stages[n] <= stage}
            needed = self.needed(sinks, done, computed)
            for number in sorted({o for n in needed for o in self.body[n].operands} & computed.keys()):
                keep[computed[number]] += [number] * (number not in keep[computed[number]])
            for number in needed:
                is_vector = (
                    self.varies[number] & Varies.LANE and elements.register_type(self.body[number].dtype).bits > 1
                )
                if effort[number] >= KEEP_WORK and is_vector and number not in self.effects:
                    computed[number] = stage
        return keep if sum(map(len, keep)) * self.row_bytes <= SCRATCH_BYTES else [[] for _ in work]

    def needed(self, sinks: Iterable[int], *known: Container[int]) -> list[int]:
        """The statements that `sinks` depend on, themselves included, in order, up to those in any of `known`."""
        wanted, pending = set(), list(sinks)
        while pending:
            number = pending.pop()
            if number not in wanted and not any(number in each for each in known):
                wanted.add(number)
                pending += self.body[number].operands
        return sorted(wanted)

    def hoist(self, scope: _Scope, sinks: Iterable[int], stage: int) -> None:
        for number in self.needed(sinks, scope.values, self.kept):
            if not self.varies[number] & ~scope.varies and self.stages[number] <= stage and number not in self.effects:
                self.value(scope, number)

    def value(self, scope: _Scope, target: int) -> Register:
        for number in self.needed([target], scope.values, self.kept):
            operands = [self.known(scope, operand) for operand in self.body[number].operands]
            scope.values[number] = self.compute(scope, number, operands)
        return self.known(scope, target)

    def known(self, scope: _Scope, number: int) -> Register:
        if number not in scope.values:
            type = elements.register_type(self.body[number].dtype).times(self.width)
            scope.values[number] = self.kept[number].at(type, self.step.get() * self.width).load(type)
        return scope.values[number]

    def compute(self, scope: _Scope, number: int, operands: list[Register]) -> Register:
        action, dtype, sources, function, detail = self.body[number]
        if action == "literal":
            return self.function.constant(elements.register_type(dtype), detail)
        if action == "constant":
            return elements.from_word(self.arguments.detail(detail), dtype)
        if action == "position":
            return self.position(scope, detail)
        if action == "apply":
            source = self.body[sources[-1]].dtype
            return (
                elements.cast(operands[0], source, dtype)
                if function == "cast"
                else elements.apply(function, source, *operands)
            )
        if action == "scan":
            self.accumulate(scope, number)
            return self.narrowed(number, self.accumulators[number].get())
        if action == "check":
            self.check(scope, detail, *operands)
        elif action == "load":
            return elements.decode(lanes.load(*self.place(scope, number, operands)), dtype)
        else:
            place, span = self.place(scope, number, operands[1:])
            value = operands[0]
            if function:
                value = elements.compute(function, dtype, value, elements.decode(lanes.load(place, span), dtype))
            lanes.store(place, span, elements.encode(value, dtype))
        return operands[0]

    def position(self, scope: _Scope, access: int) -> Register:
        offset = self.starts[access] + scope.offsets[access]
        if not self.nest.accesses[access].varies & Varies.LANE:
            return offset
        assert scope.lanes is not None
        steps, stride = self.function.lane_numbers(I64, self.width), self.strides[-1][access]
        return steps * stride + (offset + scope.lanes.first * stride)

    def place(self, scope: _Scope, number: int, index: list[Register]) -> tuple[Place, Lanes]:
        _, dtype, _, _, detail = self.body[number]
        element, access, stride = elements.memory_type(dtype), self.nest.accesses[detail], self.strides[-1][detail]
        address = self.starts[detail].at(element, scope.offsets[detail])
        jump = index[0] * self.pitches[detail] if index else None
        if jump is not None and jump.type.lanes == 1:
            address, jump = address.at(element, jump), None
        if jump is None and not access.varies & Varies.LANE:
            return Place(address, element), Lanes(self.function.word(0), 1)
        assert scope.lanes is not None
        if access.contiguous:
            return Place(address.at(element, scope.lanes.first), element, None, jump), scope.lanes
        return Place(address.at(element, scope.lanes.first * stride), element, stride, jump), scope.lanes

    def check(self, scope: _Scope, number: int, condition: Register, value: Register) -> None:
        failed, lane = ~condition, self.function.word(0)
        if failed.type.lanes > 1:
            assert scope.lanes is not None
            failed = failed & scope.lanes.mask if scope.lanes.mask else failed
            bits = self.function.emit(Type(f"i{self.width}"), f"bitcast {failed} to i{self.width}").convert("zext", I32)
            failed, lane = bits.ne(0), self.function.call("llvm.cttz.i32", I32, bits, bits.ne(0).like(0))
        with self.function.when(failed):
            bases = self.arguments.bases
            with self.function.when(
                bases.at(I64, FAILED_CHECK).replace_atomic(0, self.arguments.first_check() + number)
            ):
                bases[FAILED_VALUE] = value.lane(lane)

    def is_wide(self, number: int) -> bool:
        statement = self.body[number]
        return self.nest.long and statement.dtype.is_floating_point and statement.function in ("add", "mul")

    def accumulate(self, scope: _Scope, number: int) -> None:
        _, dtype, (operand,), function, _ = self.body[number]
        accumulator, value = self.accumulators[number], self.value(scope, operand)
        old = accumulator.get()
        new = elements.compute(function, dtype, value.convert("fpext", old.type), old)
        mask = scope.lanes.mask if scope.lanes and self.nest.schedule is Schedule.ROWS else None
        accumulator.set(mask.select(new, old) if mask else new)

    def total(self, number: int) -> Register:
        statement, value = self.body[number], self.accumulators[number].get()
        while self.nest.schedule is Schedule.ROWS and (half := value.type.lanes // 2):
            low, high = value.shuffle(value, range(half)), value.shuffle(value, range(half, 2 * half))
            value = elements.compute(statement.function, statement.dtype, high, low)
        return self.narrowed(number, value)

    def narrowed(self, number: int, value: Register) -> Register:
        dtype = self.body[number].dtype
        return elements.cast(value, float64, dtype) if dtype.is_floating_point else value
