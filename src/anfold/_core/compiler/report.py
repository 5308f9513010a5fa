"""Describes a compiled program: its kernels, its memory, and why it is not fused further."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from anfold._core.loops.kernels import Kernel, Nest, Varies, variation
from anfold._core.loops.launches import OWNERS, Band, Launch, Plan
from anfold._core.ops.lowered.routines import Routine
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
    flops: int  # floating-point operations; a multiply-add counts two, and a function such as `exp` one
    tasks: int  # the pieces that a CPU's threads can run at once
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
            counts, tasks = collections.Counter(kernel.ops), f"{kernel.tasks} task{'s' * (kernel.tasks != 1)}"
            lines.append(f"{number:4}  {kernel.name}  ({kernel.bytes:,} bytes, {kernel.flops:,} flops, {tasks})")
            lines.append("      ops: " + ", ".join(op if n == 1 else f"{op} x{n}" for op, n in counts.items()))
            lines += [f"      from: {', '.join(kernel.lines)}"] if kernel.lines else []
        for title, notes in self._notes.items():
            lines += [f"{title}:", *[f"  {note}" for note in notes]] if notes else []
        return "\n".join(lines)


def report_on(programs: Sequence[Program], notes: dict[str, list[str]]) -> Report:
    """On programs that ran one after another. `notes` are lists of lines for people, by their titles."""
    launches = [launch for program in programs for launch in program.plan.launches]
    bands = {launch: band for program in programs for band in program.plan.bands for launch in band.launches}
    refusals = [refusal for program in programs for refusal in program.refusals]
    apart = [f"{a} into {b}{f' at {line}' if line else ''}: {reason}" for a, b, line, reason in refusals]
    return Report(
        [_describe(each, group, bands[group[-1]]) for each in programs for group in group_launches(each.plan)],
        sum(launch.origin.name == PROTECTIVE_COPY for launch in launches),
        sum(isinstance(launch.kernel, Host) and launch.kernel.communicates for launch in launches),
        max((program.plan.arena_bytes for program in programs), default=0),
        {"not fused": list(dict.fromkeys(apart)), **notes},
    )


def group_launches(plan: Plan) -> list[list[Launch]]:
    """The launches in order. A product is grouped with its packing and epilogue, and a gather with its index check.

    A scatter is grouped with the launch that finds the owner of each update, and a loop with its weights' packing.
    """
    groups: list[list[Launch]] = []
    packs = {}
    for band in plan.bands:
        products = {}  # of this band, by their result, until they have an epilogue
        previous = None
        for launch in band.launches:
            read = [operand.allocation for operand in launch.operands if not operand.writes]
            if _prepares(launch):
                packs[launch.operands[-1].allocation] = launch
            elif _is_product(launch) or not packs.keys().isdisjoint(read):
                groups.append([*[packs.pop(allocation) for allocation in read if allocation in packs], launch])
                if _is_product(launch):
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


def _prepares(launch: Launch) -> bool:
    """Whether `launch` only readies an operand for another, and does none of the user's ops."""
    return (isinstance(launch.kernel, Kernel) and launch.kernel.only_prepares) or launch.origin.name == OWNERS


def _is_product(launch: Launch) -> bool:
    return isinstance(launch.kernel, Kernel) and launch.kernel.is_product


def _gathers(launch: Launch) -> bool:
    return any(operand.pitch is not None for operand in launch.operands)


def kernel_name(launches: Sequence[Launch]) -> str:
    return "_".join(launch.origin.name for launch in launches if not _prepares(launch))


def bytes_moved(launches: Sequence[Launch]) -> int:
    """What the launches of one kernel read and write. Memory that it reads twice counts once."""
    moved = {
        (operand.allocation, operand.writes): operand.allocation.dtype.itemsize
        * min(operand.allocation.size, reach(operand.layout) if operand.pitch is None else operand.layout.size)
        for launch in launches
        for operand in launch.operands
        if operand.allocation is not None and not operand.allocation.slab
    }
    return sum(moved.values())


def _describe(program: Program, launches: Sequence[Launch], band: Band) -> KernelReport:
    return KernelReport(
        kernel_name(launches),
        tuple(op for launch in launches if not _prepares(launch) for op in launch.origin.ops),
        tuple({str(line): None for launch in launches for line in launch.origin.lines}),
        bytes_moved(launches),
        sum(map(_flops, launches)),
        band.tasks if band.threads > 1 else 1,
        launches,
        program,
    )


def _flops(launch: Launch) -> int:
    """A conditional counts as its costlier side, and a loop as all of its steps."""
    kernel, shape = launch.kernel, launch.shape
    if _is_product(launch):
        return 2 * math.prod(shape)
    if isinstance(kernel, Routine):
        return kernel.flops
    if not isinstance(kernel, Nest):
        return math.prod(shape) * max((sum(map(_flops, plan.launches)) for plan in launch.branches), default=0)
    rows = launch.rows if kernel.filtered is None else launch.rows // shape[kernel.outer - 1]  # shares repeat no step
    steps = {Varies.OUTER: rows, Varies.INNER: math.prod(shape[kernel.outer : -1]), Varies.LANE: shape[-1]}
    total = 0
    for (action, dtype, _, function, _), varies in zip(kernel.body, variation(kernel)):
        if dtype.is_floating_point and function not in ("", "cast", "select"):
            total += math.prod(count for loop, count in steps.items() if loop & varies or action != "apply")
    return total
