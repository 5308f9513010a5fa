"""Writes the statements of a loop nest as CUDA C++, for the point and the lanes that a thread has reached."""

import math
from collections.abc import Iterable, Sequence

from anfold._core.backends.cuda import elements
from anfold._core.backends.cuda.builder import Builder, memory_type, register_type
from anfold._core.backends.cuda.division import Division, is_packed
from anfold._core.ir.dtypes import DType, float64, identity_of
from anfold._core.ir.layout import Ints
from anfold._core.loops.kernels import Nest, Varies, variation
from anfold._core.loops.launches import Launch


class Statements:
    """Statement 7 is the variable `v7`, an array if it differs between the lanes, and its running total is `t7`.

    The index along axis 2 is `i2`. The kernel's places are those of the operands and then the status. Its numbers
    begin with the launch's constants and checks. `guarded` has the operands that are state, which is left alone once
    a check has failed.
    """

    def __init__(self, out: Builder, launch: Launch, nest: Nest, division: Division, guarded: Ints) -> None:
        self.out, self.launch, self.body, self.guarded = out, launch, nest.body, guarded
        self.width, self.atomic, self.varies = division.width, division.atomic, variation(nest)
        self.lane_axis = len(launch.shape) - 1
        ends = [abs(end - o.layout.offset) for o in launch.operands for end in o.layout.span()]
        self.index_type = "i32" if max(math.prod(launch.shape), *ends) < 2**31 else "i64"  # 64 bits take twice the work
        self.is_long = False  # whether a thread adds up so many terms that it needs float64 for them
        self._strides: dict[tuple[Ints, int], str] = {}
        stored = [number for number, operand in enumerate(launch.operands) if operand.allocation]
        self._places = {number: f"given.places[{place}]" for place, number in enumerate(stored)}
        if launch.checks or guarded:
            out.define("Status*", "status", f"(Status*)given.places[{len(stored)}]")
        # Asked once, the question does not make each store wait. But the kernel's own checks can change the answer.
        self._intact = "!status->call_failed"
        if guarded and not launch.checks:
            self._intact = out.define("bool", "intact", self._intact)

    def is_vector(self, number: int) -> bool:
        return self.width > 1 and bool(self.varies[number] & Varies.LANE)

    def name(self, number: int, prefix: str = "v") -> str:
        return f"{prefix}{number}[lane]" if self.is_vector(number) else f"{prefix}{number}"

    def each_lane(self, statement: str, vector: bool = True) -> None:
        self.out.line(f"EACH_LANE {statement}" if vector and self.width > 1 else statement)

    def assign(self, number: int, value: str, prefix: str = "v", dtype: DType | None = None) -> None:
        type = register_type(dtype or self.body[number].dtype)
        if self.is_vector(number):
            self.out.line(f"{type} {prefix}{number}[WIDTH]; EACH_LANE {prefix}{number}[lane] = {value};")
        else:
            self.out.line(f"{type} {prefix}{number} = {value};")

    def compute(self, numbers: Iterable[int]) -> None:
        """Loads come first, so that a thread waits for all of them at once."""
        numbers = sorted(numbers, key=lambda n: self.body[n].action != "load" or bool(self.body[n].operands))
        for number in numbers:
            action, dtype, sources, function, detail = self.body[number]
            operands = [self.name(source) for source in sources]
            if action == "literal":
                self.assign(number, elements.literal(detail, dtype))
            elif action == "constant":
                self.assign(number, f"decode(from_word<{memory_type(dtype)}>(given.numbers[{detail}]))")
            elif action == "position":
                start = self.out.number(self.launch.operands[detail].layout.offset)
                self.assign(number, f"{start} + ({self.offset(number, ())})")
            elif action == "apply" and function == "cast":
                self.assign(number, elements.cast(operands[0], self.body[sources[0]].dtype, dtype))
            elif action == "apply":
                self.assign(number, elements.apply(function, self.body[sources[-1]].dtype, *operands))
            elif action == "check":
                failure = f"fail(status, given.numbers[{len(self.launch.details) + detail}], {operands[1]});"
                self.each_lane(f"if (!{operands[0]}) {failure}", self.is_vector(number))
            elif action == "load":
                self.load(number)
            elif action == "store":
                self.store(number, operands[0], sources[1:], function)
            else:
                self.accumulate(number, operands[0])

    def total_dtype(self, number: int) -> DType:
        statement = self.body[number]
        wide = self.is_long and statement.dtype.is_floating_point and statement.function in ("add", "mul")
        return float64 if wide else statement.dtype

    def start_total(self, number: int) -> None:
        dtype = self.total_dtype(number)
        self.assign(number, elements.literal(identity_of(self.body[number].function, dtype), dtype), "t", dtype)

    def accumulate(self, number: int, value: str) -> None:
        action, _, _, function, _ = self.body[number]
        total, dtype = self.name(number, "t"), self.total_dtype(number)
        value = f"{register_type(dtype)}({value})"
        if function == "max" and action != "scan":
            self.each_lane(f"{total} = greatest_so_far({value}, {total});")
        else:
            self.each_lane(f"{total} = {elements.compute(function, dtype, value, total)};")
        if action == "scan":
            self.finish_total(number)

    def finish_total(self, number: int, team: int = 1, spacing: int = 1, for_all: bool = True) -> None:
        """Combine the totals of `team` threads. Unless it is `for_all`, only the first of them has the result."""
        total, dtype = self.name(number, "t"), self.total_dtype(number)
        if team > 1:
            type, combined = register_type(dtype), elements.compute(self.body[number].function, dtype, "x", "y")
            combine = f"[]({type} x, {type} y) {{ return {combined}; }}"
            total = f"across_team<{team}, {spacing}, THREADS, {int(for_all)}>({total}, {combine})"
        self.assign(number, elements.cast(total, dtype, self.body[number].dtype))

    def offset(self, number: int, index: Sequence[int], packed: bool = False) -> str:
        """How many elements an access has moved, for one lane or, if `packed`, for the first."""
        operand = self.launch.operands[self.body[number].detail]
        strides, terms = operand.layout.strides, []
        for axis, (extent, stride) in enumerate(zip(self.launch.shape, strides)):
            if extent > 1 and stride:
                is_lane = axis == self.lane_axis
                steps = f"(i{axis} + lane)" if is_lane and self.width > 1 and not packed else f"i{axis}"
                terms.append(steps if is_lane and stride == 1 else f"{steps} * {self.stride(strides, axis)}")
        return " + ".join(terms + [f"{self.name(n)} * {self.out.number(operand.pitch or 0)}" for n in index]) or "0"

    def stride(self, strides: Ints, axis: int) -> str:
        """Operands that lie alike share their strides, so that the compiler computes one offset for all."""
        if (strides, axis) not in self._strides:
            self._strides[strides, axis] = f"{self.index_type}({self.out.number(strides[axis])})"
        return self._strides[strides, axis]

    def pack_type(self, number: int, index: Sequence[int] = ()) -> str | None:
        """The type in which an access moves all lanes at once, if it can."""
        _, dtype, _, _, detail = self.body[number]
        packed = self.width > 1 and is_packed(self.launch.operands[detail], self.width)
        return f"Pack<{memory_type(dtype)}, WIDTH>" if packed and not any(map(self.is_vector, index)) else None

    def element(self, number: int, place: str) -> str:
        """What a load would give from this many elements past its first."""
        _, dtype, _, _, detail = self.body[number]
        return f"(({memory_type(dtype)}*){self._places[detail]})[{place}]"

    def address(self, number: int, index: Sequence[int] = ()) -> str:
        _, dtype, _, _, detail = self.body[number]
        offset = self.offset(number, index, self.pack_type(number, index) is not None)
        return f"(({memory_type(dtype)}*){self._places[detail]} + ({offset}))"

    def load(self, number: int) -> None:
        index = self.body[number].operands
        if pack := self.pack_type(number, index):
            self.out.define(pack, f"m{number}", f"*({pack}*){self.address(number, index)}")
        self.assign(number, f"decode(m{number}.at[lane])" if pack else f"decode(*{self.address(number, index)})")

    def store(self, number: int, value: str, index: Sequence[int], function: str = "") -> None:
        _, dtype, _, _, detail = self.body[number]
        out, address, pack = self.out, self.address(number, index), self.pack_type(number, index)
        atomic, target = self.atomic and bool(function), "staged.at[lane]" if pack else f"*{address}"
        merges = bool(function) and not atomic
        value = elements.compute(function, dtype, value, f"decode({target})") if merges else value
        with out.block(f"if ({self._intact})" if detail in self.guarded else ""):
            if pack:
                out.line(f"{pack} staged = *({pack}*){address};" if merges else f"{pack} staged;")
                self.each_lane(f"encode({target}, {value});")
                out.line(f"add_atomically({address}, staged);" if atomic else f"*({pack}*){address} = staged;")
            else:
                statement = f"add_atomically({address}, {value});" if atomic else f"encode({target}, {value});"
                self.each_lane(statement, self.is_vector(number))

    def store_partial(self, number: int, strip: str) -> None:
        """A finished total down the columns goes into its strip's row."""
        pitch = self.out.number(self.launch.operands[self.body[number].detail].pitch or 0)
        self._places[self.body[number].detail] += f" + {strip} * {pitch}"
        self.store(number, self.name(number), ())
