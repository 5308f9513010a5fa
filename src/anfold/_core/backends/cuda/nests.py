"""Generates the kernel of a loop nest.

Each point of the independent loops goes to a team of threads, which shares out the steps of the reduced loops and
makes one pass over them for each stage of reductions. Work that must be done in order has a team of one.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anfold._core.backends.cuda import elements
from anfold._core.backends.cuda.builder import (
    BLOCK,
    STATUS,
    VECTOR_BYTES,
    WARP,
    Builder,
    Kernel,
    Place,
    memory_type,
    place_of,
    register_type,
)
from anfold._core.ir.dtypes import DType, float32, float64, identity_of, int32, int64
from anfold._core.ir.layout import Ints
from anfold._core.loops.kernels import LONG_ROW, Nest, Schedule, Varies, stages, variation
from anfold._core.loops.launches import Launch, Operand

ATOMIC_TYPES = frozenset({int32, int64, float32, float64})
FEW_STEPS = 16  # a reduction this short is not worth sharing among threads
WARP_STEPS = 1024  # a row longer than this keeps a whole block busy
FEW_POINTS = 4096  # independent points that cannot fill a large GPU with one warp or one vector each
SECTOR = 8  # adjacent threads whose four-byte accesses fill the least that memory delivers
SMALL_BODY = 64  # statements; a larger body takes too long to compile for eight lanes


class Options(NamedTuple):
    bake: bool  # write sizes into the code
    deterministic: bool
    guarded: int = 0  # how many of the first buffers hold state, which is left alone once a check has failed


class Division(NamedTuple):
    """How a launch is shared among threads."""

    free: Ints  # the axes whose points are independent
    along: Ints  # the axes that a team walks
    width: int  # adjacent steps of the last axis that a thread takes at once
    team: int = 1
    spacing: int = 1  # between the threads of a team
    atomic: bool = False


def divide(launch: Launch, nest: Nest, deterministic: bool) -> Division:
    shape, lane = launch.shape, len(launch.shape) - 1
    inner = tuple(range(nest.outer, lane))
    along = (*inner, lane) if nest.schedule is Schedule.ROWS else inner
    # A store that neither combines nor has an index is another output of a scatter's kernel, and cannot collide.
    stores = [each for each in nest.body if each.action == "store" and (each.function or each.operands[1:])]
    sums = bool(stores) and all(store.function == "add" and store.dtype in ATOMIC_TYPES for store in stores)
    atomic = nest.schedule is Schedule.MAP and bool(inner) and sums and not deterministic
    along = () if atomic else along
    free = tuple(axis for axis in range(lane + 1) if axis not in along)
    points, steps = (math.prod([shape[axis] for axis in axes]) for axes in (free, along))
    width = _width(launch, nest) if lane in along or not along or points >= FEW_POINTS else 1
    division = Division(free, along, width, atomic=atomic)
    if steps <= FEW_STEPS or not any(statement.action == "reduce" for statement in nest.body):
        return division
    if nest.schedule is Schedule.ROWS:
        many = steps // width > (WARP_STEPS if points >= FEW_POINTS else WARP)
        return division._replace(team=BLOCK if many else WARP)
    spacing = WARP if points >= FEW_POINTS else SECTOR
    return division._replace(team=BLOCK // spacing, spacing=spacing)


def _width(launch: Launch, nest: Nest) -> int:
    for width in (8, 4) if len(nest.body) <= SMALL_BODY else (4,):
        sizes = [o.allocation.dtype.itemsize for o in launch.operands if o.allocation and _is_packed(o, width)]
        if launch.shape[-1] % width == 0 and any(width == 4 or size * width == VECTOR_BYTES for size in sizes):
            return width
    return 1


def _is_packed(operand: Operand, width: int) -> bool:
    """Whether each group of `width` lanes is adjacent and aligned."""
    *others, lane = operand.layout.strides
    return lane == 1 and not any(step % width for step in (*others, operand.layout.offset, operand.pitch or 0))


def generate_nest(launch: Launch, options: Options, checks: Sequence[int]) -> Kernel:
    """`checks` has the number that each of the launch's checks reports."""
    assert isinstance(launch.kernel, Nest)
    return _Generator(launch, launch.kernel, options, checks).generate()


class _Generator:
    def __init__(self, launch: Launch, nest: Nest, options: Options, checks: Sequence[int]) -> None:
        self.launch, self.body, self.options, self.checks = launch, nest.body, options, checks
        self.varies, self.stages = variation(nest), stages(nest)
        self.division = divide(launch, nest, options.deterministic)
        self.out = Builder(options.bake)
        self.lane_axis = len(launch.shape) - 1
        self.along = Varies.INNER | (Varies.LANE if nest.schedule is Schedule.ROWS else 0)
        self.counter = "u32" if math.prod(launch.shape) < 2**31 else "u64"  # a GPU divides 64 bits slowly
        self.steps = self.count(self.division.along)
        self.is_long = nest.long and (self.division.team == 1 or self.steps // self.division.team > LONG_ROW)
        self.known: set[int] = set()
        self.effects = [number for number, statement in enumerate(nest.body) if statement.action in ("store", "check")]

    def extent(self, axis: int) -> int:
        return self.launch.shape[axis] // (self.division.width if axis == self.lane_axis else 1)

    def count(self, axes: Ints) -> int:
        return math.prod(map(self.extent, axes))

    def generate(self) -> Kernel:
        out, counter, (free, along, width, team, spacing, _) = self.out, self.counter, self.division
        points, slots = self.count(free), BLOCK // team
        out.line(f"constexpr int WIDTH = {width};")
        if self.checks or any(map(self.is_guarded, self.launch.operands)):
            out.define("Status*", "status", out.pointer("Status", Place(STATUS)))
        slot = f"threadIdx.x / {spacing * team} * {spacing} + threadIdx.x % {spacing}"
        out.define(counter, "slot", f"{counter}(block) * {slots} + {slot}")
        out.define("bool", "live", f"slot < {counter}({out.size(points)})")
        out.define(counter, "member", f"threadIdx.x / {spacing} % {team}")
        if team == 1:
            out.line("if (!live) return;")
        self.indices("point", "live ? slot : 0", free)  # a team without a point must still reach each barrier
        inside = [n for n in self.effects if along and (self.varies[n] & self.along or self.body[n].function)]
        for stage in range(max(self.stages) + 1):
            sums = [n for n, each in enumerate(self.body) if each.action == "reduce" and self.stages[n] == stage + 1]
            if sinks := sums + [number for number in inside if self.stages[number] == stage]:
                self.one_pass(sinks)
        if rest := [number for number in self.effects if number not in inside]:
            if inside and team > 1:
                out.line("__syncthreads();")  # the team may still have to read what is about to be overwritten
            with out.block("if (live && member == 0)"):
                self.compute(self.needed(rest))
        return out.finish(-(-points // slots))

    def indices(self, name: str, value: str, axes: Ints) -> None:
        """Define the index along each of `axes` of a point that is counted in row-major order."""
        out, moving = self.out, [axis for axis in axes if self.launch.shape[axis] > 1]
        out.line(f"{self.counter} {name} = {value};")
        for axis in reversed(moving):
            scale = " * WIDTH" if axis == self.lane_axis else ""
            if axis == moving[0]:
                out.define("i64", f"i{axis}", f"i64({name}){scale}")
            else:
                extent = f"{self.counter}({out.size(self.extent(axis))})"
                out.define("i64", f"i{axis}", f"i64({name} % {extent}){scale}")
                out.line(f"{name} /= {extent};")

    def needed(self, sinks: Iterable[int]) -> list[int]:
        """The statements still to be computed for `sinks`, themselves included, in order."""
        wanted = set(sinks)
        for number in reversed(range(len(self.body))):
            if number in wanted and number not in self.known:
                wanted.update(self.body[number].operands)
        return sorted(wanted - self.known)

    def one_pass(self, sinks: list[int]) -> None:
        out, needed, team = self.out, self.needed(sinks), self.division.team
        hoisted = [number for number in needed if not self.varies[number] & self.along and number not in sinks]
        self.compute(hoisted)
        self.known.update(hoisted)
        running = [number for number in needed if self.body[number].action in ("reduce", "scan")]
        for number in running:
            dtype = self.total_dtype(number)
            self.assign(number, elements.literal(identity_of(self.body[number].function, dtype), dtype), "t", dtype)
        steps = f"{self.counter}({out.size(self.steps)})"
        with out.block(f"for ({self.counter} step = member; live && step < {steps}; step += {team})"):
            self.indices("rest", "step", self.division.along)
            self.compute(self.needed(sinks))
        for number in running:
            if number in sinks:
                self.assign(number, self.narrowed(number, self.team_total(number)))
                self.known.add(number)

    def total_dtype(self, number: int) -> DType:
        statement = self.body[number]
        wide = self.is_long and statement.dtype.is_floating_point and statement.function in ("add", "mul")
        return float64 if wide else statement.dtype

    def team_total(self, number: int) -> str:
        total, dtype, division = self.name(number, "t"), self.total_dtype(number), self.division
        if division.team == 1:
            return total
        type, combined = register_type(dtype), elements.compute(self.body[number].function, dtype, "x", "y")
        combine = f"[]({type} x, {type} y) {{ return {combined}; }}"
        return f"across_team<{division.team}, {division.spacing}>({total}, {combine})"

    def narrowed(self, number: int, total: str) -> str:
        return elements.cast(total, self.total_dtype(number), self.body[number].dtype)

    def is_vector(self, number: int) -> bool:
        return self.division.width > 1 and bool(self.varies[number] & Varies.LANE)

    def name(self, number: int, prefix: str = "v") -> str:
        return f"{prefix}{number}[lane]" if self.is_vector(number) else f"{prefix}{number}"

    def each_lane(self, statement: str, vector: bool = True) -> None:
        self.out.line(f"EACH_LANE {statement}" if vector and self.division.width > 1 else statement)

    def assign(self, number: int, value: str, prefix: str = "v", dtype: DType | None = None) -> None:
        type = register_type(dtype or self.body[number].dtype)
        if self.is_vector(number):
            self.out.line(f"{type} {prefix}{number}[WIDTH]; EACH_LANE {prefix}{number}[lane] = {value};")
        else:
            self.out.line(f"{type} {prefix}{number} = {value};")

    def compute(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            action, dtype, sources, function, detail = self.body[number]
            operands = [self.name(source) for source in sources]
            if action == "literal":
                self.assign(number, elements.literal(detail, dtype))
            elif action == "constant":
                word = self.out.number(self.launch.details[detail])
                self.assign(number, f"decode(from_word<{memory_type(dtype)}>({word}))")
            elif action == "position":
                start = self.out.number(self.launch.operands[detail].layout.offset)
                self.assign(number, f"{start} + {self.offset(number, ())}")
            elif action == "apply":
                source = self.body[sources[-1]].dtype
                cast = function == "cast"
                value = (
                    elements.cast(operands[0], source, dtype) if cast else elements.apply(function, source, *operands)
                )
                self.assign(number, value)
            elif action == "check":
                failure = f"fail(status, {self.out.number(self.checks[detail])}, {operands[1]});"
                self.each_lane(f"if (!{operands[0]}) {failure}", self.is_vector(number))
            elif action == "load":
                self.load(number)
            elif action == "store":
                self.store(number)
            else:
                self.accumulate(number, operands[0])

    def accumulate(self, number: int, value: str) -> None:
        action, _, _, function, _ = self.body[number]
        total, dtype = self.name(number, "t"), self.total_dtype(number)
        self.each_lane(f"{total} = {elements.compute(function, dtype, f'{register_type(dtype)}({value})', total)};")
        if action == "scan":
            self.assign(number, self.narrowed(number, total))

    def offset(self, number: int, index: Sequence[int], packed: bool = False) -> str:
        """How many elements an access has moved, for one lane or, if `packed`, for the first."""
        operand, size = self.launch.operands[self.body[number].detail], self.out.size
        terms = [f"{self.name(source)} * {size(operand.pitch or 0)}" for source in index]
        for axis, (extent, stride) in enumerate(zip(self.launch.shape, operand.layout.strides)):
            if extent > 1 and stride:
                is_lane = axis == self.lane_axis
                steps = f"(i{axis} + lane)" if is_lane and self.division.width > 1 and not packed else f"i{axis}"
                terms.append(steps if is_lane and stride == 1 else f"{steps} * {size(stride)}")
        return " + ".join(terms) or "0"

    def address(self, number: int, index: Sequence[int]) -> tuple[str, str | None]:
        """Where a load or store goes, and the type in which it moves all lanes at once, if it can."""
        _, dtype, _, _, detail = self.body[number]
        operand, width, type = self.launch.operands[detail], self.division.width, memory_type(dtype)
        packed = width > 1 and _is_packed(operand, width) and not any(map(self.is_vector, index))
        address = f"({self.out.pointer(type, place_of(operand))} + ({self.offset(number, index, packed)}))"
        return address, f"Pack<{type}, WIDTH>" if packed else None

    def load(self, number: int) -> None:
        address, pack = self.address(number, self.body[number].operands)
        if pack:
            self.out.define(pack, f"m{number}", f"*({pack}*){address}")
        self.assign(number, f"decode(m{number}.at[lane])" if pack else f"decode(*{address})")

    def is_guarded(self, operand: Operand) -> bool:
        slot = operand.allocation.slot if operand.allocation and not operand.allocation.blank else None
        return operand.writes and slot is not None and slot < self.options.guarded

    def store(self, number: int) -> None:
        _, dtype, (source, *index), function, detail = self.body[number]
        out, (address, pack), atomic = self.out, self.address(number, index), self.division.atomic and bool(function)
        value, target = self.name(source), "staged.at[lane]" if pack else f"*{address}"
        merges = bool(function) and not atomic
        value = elements.compute(function, dtype, value, f"decode({target})") if merges else value
        with out.block("if (!status->call_failed)" if self.is_guarded(self.launch.operands[detail]) else ""):
            if pack:
                out.line(f"{pack} staged = *({pack}*){address};" if merges else f"{pack} staged;")
                self.each_lane(f"encode({target}, {value});")
                out.line(f"add_atomically({address}, staged);" if atomic else f"*({pack}*){address} = staged;")
            else:
                statement = f"add_atomically({address}, {value});" if atomic else f"encode({target}, {value});"
                self.each_lane(statement, self.is_vector(number))
