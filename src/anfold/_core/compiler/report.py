"""Describes a compiled program: its kernels, its memory, and why it is not fused further."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from anfold._core.loops.kernels import Multiply, Nest, Pack
from anfold._core.loops.launches import Launch, Plan
from anfold._core.ops.primitives.control import Host
from anfold._core.passes.fusion.protect import PROTECTIVE_COPY
from anfold._core.passes.layout.placement import reach
from anfold._core.runtime.backend import Program


@dataclass(frozen=True)
class KernelReport:
    """A fused loop, or a matrix product together with the packing of its operand and its epilogue."""

    name: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]  # of the user's program, as file:line
    bytes: int  # read and written, not counting what stays in a thread's own scratch memory
    _launches: Sequence[Launch] = field(repr=False)
    _program: Program = field(repr=False)

    @property
    def source(self) -> str:
        """The generated code."""
        return "\n".join(map(self._program.source_of, self._launches))


@dataclass(frozen=True)
class Report:
    kernels: list[KernelReport]
    copies: int  # of whole tensors, made to protect the operand of a scatter
    collectives: int
    arena_bytes: int
    _notes: dict[str, list[str]] = field(repr=False)

    def __str__(self) -> str:
        lines = [
            f"{len(self.kernels)} kernels, {self.copies} protective copies, {self.collectives} collectives, "
            f"{self.arena_bytes:,} bytes of scratch memory"
        ]
        for number, kernel in enumerate(self.kernels):
            counts = collections.Counter(kernel.ops)
            lines.append(f"{number:4}  {kernel.name}  ({kernel.bytes:,} bytes)")
            lines.append("      ops: " + ", ".join(op if n == 1 else f"{op} x{n}" for op, n in counts.items()))
            lines += [f"      from: {', '.join(kernel.lines)}"] if kernel.lines else []
        for title, notes in self._notes.items():
            lines += [f"{title}:", *[f"  {note}" for note in notes]] if notes else []
        return "\n".join(lines)


def report_on(program: Program, retraces: Iterable[str]) -> Report:
    plan = program.plan
    refusals = [f"{a} into {b}{f' at {line}' if line else ''}: {reason}" for a, b, line, reason in program.refusals]
    return Report(
        [_describe(program, launches) for launches in group_launches(plan)],
        sum(launch.origin.name == PROTECTIVE_COPY for launch in plan.launches),
        sum(isinstance(launch.kernel, Host) and launch.kernel.communicates for launch in plan.launches),
        plan.arena_bytes,
        {"not fused": list(dict.fromkeys(refusals)), "traced again because": list(retraces)},
    )


def group_launches(plan: Plan) -> list[list[Launch]]:
    """The launches in order. A product is grouped with its packing and epilogue, and a gather with its index check."""
    groups: list[list[Launch]] = []
    packs = {}
    for band in plan.bands:
        products = {}  # of this band, by their result, until they have an epilogue
        previous = None
        for launch in band.launches:
            read = [operand.allocation for operand in launch.operands if not operand.writes]
            if isinstance(launch.kernel, Pack):
                packs[launch.operands[-1].allocation] = launch
            elif isinstance(launch.kernel, Multiply):
                groups.append([*[packs.pop(allocation) for allocation in read if allocation in packs], launch])
                products[launch.operands[-1].allocation] = groups[-1]
            elif isinstance(launch.kernel, Nest) and (
                fed := [allocation for allocation in read if allocation in products]
            ):
                products.pop(fed[-1]).append(launch)
            elif previous and previous.checks and previous.operands[-1].allocation in read and _gathers(launch):
                groups[-1].append(launch)
            else:
                groups.append([launch])
            previous = launch if groups and groups[-1] == [launch] else None
    return groups


def _gathers(launch: Launch) -> bool:
    return any(operand.pitch is not None for operand in launch.operands)


def kernel_name(launches: Sequence[Launch]) -> str:
    return "_".join(launch.origin.name for launch in launches if not isinstance(launch.kernel, Pack))


def _describe(program: Program, launches: Sequence[Launch]) -> KernelReport:
    moved = {
        (operand.allocation, operand.writes): operand.allocation.dtype.itemsize
        * min(operand.allocation.size, reach(operand.layout) if operand.pitch is None else operand.layout.size)
        for launch in launches
        for operand in launch.operands
        if operand.allocation is not None and not operand.allocation.slab
    }
    return KernelReport(
        kernel_name(launches),
        tuple(op for launch in launches if not isinstance(launch.kernel, Pack) for op in launch.origin.ops),
        tuple({str(line): None for launch in launches for line in launch.origin.lines}),
        sum(moved.values()),
        launches,
        program,
    )
