"""Generates the kernel of a loop nest, with its work shared out as `division.py` says.

A team whose members each take one step of a row holds that row in registers, and reads memory once. Any other team
makes one pass over its steps for each stage of reductions. Work that must be done in order has a team of one.
Sizes and strides are arguments, so a kernel serves all launches that are divided alike.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from anfold._core.backends.cuda import elements
from anfold._core.backends.cuda.builder import STATUS, Builder, Kernel, Place, place_of, register_type
from anfold._core.backends.cuda.division import STRIP_BLOCK, divide, partial_results
from anfold._core.backends.cuda.statements import Statements
from anfold._core.ir.layout import Ints
from anfold._core.loops.kernels import LONG_ROW, Nest, Schedule, Varies, stages
from anfold._core.loops.launches import Launch, Operand
from anfold._core.support.lru import LruCache

RUN = 32  # updates of a reordered scatter that one thread adds up
AT_ONCE = 8  # of them, whose loads wait for memory together


class Options(NamedTuple):
    deterministic: bool
    guarded: int = 0  # how many of the first buffers hold state, which is left alone once a check has failed


_generated: LruCache[Kernel] = LruCache(4096)  # without their places, constants and checks. Layers repeat


def generate_nest(launch: Launch, options: Options, checks: Sequence[int]) -> Kernel:
    """`checks` has the number that each of the launch's checks reports."""
    nest, operands = launch.kernel, launch.operands
    assert isinstance(nest, Nest)
    guarded = tuple([number for number, operand in enumerate(operands) if _is_guarded(operand, options)])
    given, strips = (*launch.details, *checks), _count_strips(launch, nest)
    key = (
        nest,
        launch.shape,
        options.deterministic,
        guarded,
        len(given),
        strips,
        *[(o.layout, o.pitch) for o in operands],
    )
    kernel = _generated.get(key) or _generated.put(key, _Generator(launch, nest, options, guarded).generate())
    places = [place_of(operand) for operand in operands if operand.allocation]
    places += [Place(STATUS)] if checks or guarded else []
    return kernel._replace(places=tuple(places), numbers=given + kernel.numbers[len(given) :])


def _is_guarded(operand: Operand, options: Options) -> bool:
    slot = operand.allocation.slot if operand.allocation and not operand.allocation.blank else None
    return operand.writes and slot is not None and slot < options.guarded


def _count_strips(launch: Launch, nest: Nest) -> int:
    partial = partial_results(launch, nest)
    return partial.allocation.size // partial.pitch if partial and partial.allocation and partial.pitch else 0


class _Generator:
    def __init__(self, launch: Launch, nest: Nest, options: Options, guarded: Ints) -> None:
        self.launch, self.nest, self.body, self.stages = launch, nest, nest.body, stages(nest)
        self.division = division = divide(launch, nest, options.deterministic)
        self.out = out = Builder()
        for _ in (*launch.details, *launch.checks):
            out.number(0)
        out.line(f"constexpr int WIDTH = {division.width}, THREADS = {division.threads};")
        self.code = Statements(out, launch, nest, division, guarded)
        self.counter = "u32" if self.code.index_type == "i32" else "u64"
        self.points, self.steps = self.count(division.free), self.count(division.along)
        self.slots = division.threads // division.team  # the teams of a block
        self.known: set[int] = set()
        effects = [number for number, each in enumerate(nest.body) if each.action in ("store", "check", "partial")]
        along = Varies.INNER | (Varies.LANE if nest.schedule is Schedule.ROWS else 0)
        self.moves = [bool(mask & along) for mask in self.code.varies]  # from one of a team's steps to the next
        self.at_steps = [n for n in effects if division.along and (self.moves[n] or self.body[n].function)]
        self.at_end = [number for number in effects if number not in self.at_steps]

    def extent(self, axis: int) -> int:
        return self.launch.shape[axis] // (self.code.width if axis == self.code.lane_axis else 1)

    def count(self, axes: Ints) -> int:
        return math.prod(map(self.extent, axes))

    def size(self, value: int) -> str:
        return f"{self.counter}({self.out.number(value)})"

    def generate(self) -> Kernel:
        out, counter, team, spacing = self.out, self.counter, self.division.team, self.division.spacing
        out.define(counter, "member", f"threadIdx.x / {spacing} % {team}")
        out.define(counter, "own", f"threadIdx.x / {spacing * team} * {spacing} + threadIdx.x % {spacing}")
        if strips := _count_strips(self.launch, self.nest):
            return self.in_strips(strips)
        if self.nest.reordered:
            return self.by_target()
        self.reach_point(f"{counter}(block) * {self.slots} + own")
        if self.division.held:
            self.reach_step("member")
            self.held_row()
        else:
            if team == 1:
                out.line("if (!live) return;")
            self.passes()
        return out.finish(-(-self.points // self.slots), self.division.threads)

    def reach_point(self, slot: str) -> None:
        """A team without a point must still reach each barrier, so it goes through the motions on the first."""
        self.out.define(self.counter, "slot", slot)
        self.out.define("bool", "live", f"slot < {self.size(self.points)}")
        self.indices("point", "live ? slot : 0", self.division.free)

    def reach_step(self, step: str) -> None:
        self.out.define("bool", "within", f"{step} < {self.size(self.steps)}")
        self.indices("rest", f"within ? {step} : 0", self.division.along)

    def indices(self, name: str, value: str, axes: Ints) -> None:
        """Define the index along each of `axes` of a point that is counted in row-major order."""
        out, type, moving = self.out, self.code.index_type, [axis for axis in axes if self.launch.shape[axis] > 1]
        out.line(f"{self.counter} {name} = {value};")
        for axis in reversed(moving):
            scale = " * WIDTH" if axis == self.code.lane_axis else ""
            if axis == moving[0]:
                out.define(type, f"i{axis}", f"{type}({name}){scale}")
            else:
                extent = self.size(self.extent(axis))
                out.define(type, f"i{axis}", f"{type}({name} % {extent}){scale}")
                out.line(f"{name} /= {extent};")

    def needed(self, sinks: Iterable[int]) -> list[int]:
        """The statements still to be computed for `sinks`, themselves included, in order."""
        wanted = set(sinks)
        for number in reversed(range(len(self.body))):
            if number in wanted and number not in self.known:
                wanted.update(self.body[number].operands)
        return sorted(wanted - self.known)

    def learn(self, numbers: list[int]) -> None:
        """Compute statements where all that follows can use them."""
        self.code.compute(numbers)
        self.known.update(numbers)

    def sums_after(self, stage: int) -> list[int]:
        return [n for n, each in enumerate(self.body) if each.action == "reduce" and self.stages[n] == stage + 1]

    def in_strips(self, strips: int) -> Kernel:
        """For reductions down the columns. A block walks every so many rows, and a thread stays with its columns.

        Without reductions along them, wide rows are also cut into tiles, each with its own blocks.
        """
        out, code, counter, (_, _, _, team, _, threads, *_) = self.out, self.code, self.counter, self.division
        partials = [number for number in self.at_steps if self.body[number].action == "partial"]
        tiles, stride = -(-self.steps // team), strips * self.slots
        code.is_long = self.points // stride > LONG_ROW
        out.define(counter, "strip", f"block / {self.size(tiles)}")
        out.define(counter, "step", f"(block - strip * {self.size(tiles)}) * {team} + member")
        self.reach_step("step")
        for number in partials:
            code.start_total(number)
        walk = f"first = strip * {self.slots}; first < {self.size(self.points)}; first += {self.size(stride)}"
        with out.block(f"for ({counter} {walk})"):
            self.reach_point("first + own")
            if self.nest.schedule is Schedule.ROWS:
                self.held_row()
            else:
                with out.block("if (live && within)"):
                    code.compute(self.needed(self.at_steps + self.at_end))
        for number in partials:
            code.finish_total(number, self.slots, team, for_all=False)
            with out.block("if (within && own == 0)"):
                code.store_partial(number, "strip")
        two_fit = self.nest.schedule is Schedule.ROWS and threads <= STRIP_BLOCK
        return out.finish(strips * tiles, threads, resident=1 + two_fit)

    def by_target(self) -> Kernel:
        """For a scatter whose order brings equal targets together. Each thread starts at its own place in that order.

        Without atomics there is one for each place, and the first of a target's takes all of that target's updates.
        """
        out, code, counter, order = self.out, self.code, self.counter, len(self.body) - 1
        store = next(n for n, each in enumerate(self.body) if each.action == "store" and each.operands[1:])
        run, index = RUN if self.division.atomic else 1, self.body[store].operands[1]
        points, steps = self.size(self.points), out.define(counter, "steps", self.size(self.steps))
        out.define(counter, "slot", f"{counter}(block) * THREADS + own")
        out.define(counter, "first", f"slot / {points} * {run}")
        out.line(f"if (first >= {steps}) return;")
        self.indices("point", f"slot % {points}", self.division.free)
        if self.division.atomic:
            self.add_runs(store, order)
        else:
            out.line(
                f"const auto target = [&]({counter} at) {{ return {code.element(index, code.element(order, 'at'))}; }};"
            )
            out.line("if (first > 0 && target(first - 1) == target(first)) return;")
            with out.block(f"for ({counter} step = first; step < steps && target(step) == target(first); step++)"):
                self.indices("rest", code.element(order, "step"), self.division.along)
                code.compute(self.needed(self.at_steps + self.at_end))
        return out.finish(-(-self.points * -(-self.steps // run) // self.division.threads))

    def add_runs(self, store: int, order: int) -> None:
        """Compute a few updates at once, add them up, and give the sum to its target whenever the target changes."""
        out, code, (_, dtype, (value, index), _, _) = self.out, self.code, self.body[store]
        type, total = register_type(dtype), code.name(store, "t")

        def flush(condition: str) -> None:
            with out.block(f"if ({condition})"):
                out.define("i64", code.name(index), "current")
                code.store(store, total, [index], "add")

        code.start_total(store)
        out.line("i64 current = -1;")
        with out.block(f"for ({self.counter} step = first; step < first + {RUN} && step < steps; step += {AT_ONCE})"):
            out.line(f"{type} updates[{AT_ONCE}][WIDTH]; i64 targets[{AT_ONCE}];")
            with out.block(f"EACH_OF({AT_ONCE})"):
                self.indices("rest", code.element(order, "lesser(step + turn, steps - 1)"), self.division.along)
                code.compute(self.needed([value, index]))
                out.line(f"targets[turn] = {code.name(index)}; EACH_LANE updates[turn][lane] = {code.name(value)};")
            with out.block(f"EACH_OF({AT_ONCE}) if (step + turn < steps)"):
                flush("current >= 0 && current != targets[turn]")
                added = elements.compute("add", dtype, total, "updates[turn][lane]")
                out.line(f"EACH_LANE {total} = current == targets[turn] ? {added} : updates[turn][lane];")
                out.line("current = targets[turn];")
        flush("true")

    def held_row(self) -> None:
        out, code = self.out, self.code
        wanted = self.needed(self.at_steps + self.at_end)
        self.learn([n for n in wanted if self.body[n].action == "load" and not self.body[n].operands])
        for stage in range(max(self.stages) + 1):
            sums = self.sums_after(stage)
            sinks = sums + [number for number in self.at_steps if self.stages[number] == stage]
            self.learn([number for number in self.needed(sinks) if number not in sinks])
            for number in sums:
                code.start_total(number)
            with out.block("if (live && within)"):
                code.compute(sinks)
            for number in sums:
                code.finish_total(number, self.division.team)
            self.known.update(sums)
        self.finish_point()

    def passes(self) -> None:
        code, last, (_, _, _, team, spacing, *_) = self.code, max(self.stages), self.division
        code.is_long = self.nest.long and (team == 1 or self.steps // team > LONG_ROW)
        work = [self.sums_after(n) + [m for m in self.at_steps if self.stages[m] == n] for n in range(last + 1)]
        for stage, sinks in enumerate(work):
            if sinks:
                needed = self.needed(sinks)
                self.learn([number for number in needed if not self.moves[number] and number not in sinks])
                for number in needed:
                    if self.body[number].action in ("reduce", "scan"):
                        code.start_total(number)
                self.walk(sinks)
                for number in self.sums_after(stage):
                    code.finish_total(number, team, spacing, for_all=any(work[stage + 1 :]))
                    self.known.add(number)
        if self.at_steps and self.at_end and team > 1:
            self.out.line("__syncthreads();")  # the team may still have to read what is about to be overwritten
        self.finish_point()

    def walk(self, sinks: list[int]) -> None:
        """One pass over the team's steps. Those that are left of a row after its last whole vector are taken singly."""
        out, code, counter, team = self.out, self.code, self.counter, self.division.team
        needed, steps = self.needed(sinks), self.size(self.steps)
        head = f"for ({counter} step = member; live && step < {steps}; step += {team})"
        only_reads = team > 1 and all(self.body[number].action == "reduce" for number in sinks)
        with out.block("SEVERAL_AT_ONCE " * only_reads + head):
            self.indices("rest", "step", self.division.along)
            code.compute(needed)
        if left := self.launch.shape[-1] % code.width:
            with out.block(f"if (live && member < {self.size(left)})"):
                out.line("constexpr int WIDTH = 1;")
                width, code.width = code.width, 1
                self.indices("rest", f"{self.size(self.steps * width)} + member", self.division.along)
                code.compute(needed)
                code.width = width

    def finish_point(self) -> None:
        if self.at_end:
            with self.out.block("if (live && member == 0)"):
                self.code.compute(self.needed(self.at_end))
