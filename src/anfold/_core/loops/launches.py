"""Launches: kernels with their sizes and memory, and the plan that orders them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from anfold._core.ir.dtypes import DType
from anfold._core.ir.layout import Ints, Layout
from anfold._core.ir.op import Op
from anfold._core.ir.types import TensorType
from anfold._core.loops.kernels import Kernel, Nest, Schedule
from anfold._core.loops.scalars import Check
from anfold._core.support.errors import Source

PAUSE_COST = 400_000_000  # cycles between two chances for Ctrl-C: about a tenth of a second of one core
OWNERS = "owners"  # names the launch that finds which share of a scatter takes each update


@dataclass(eq=False, slots=True)
class Allocation:
    """A range of memory: one of the buffers that each call is given, or a part of the arena."""

    dtype: DType
    size: int
    slot: int | None = None  # counts the inputs, and then the buffers made for the outputs
    offset: int = 0  # in the arena, in bytes
    slab: int = 0  # if not zero, only one task's share exists at a time, for each thread: this many bytes to a unit
    blank: bool = False  # an input that is only memory for a result, so that writing it changes no state

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_state(self) -> bool:
        """Until the outputs have their slots: whether a call that fails must leave it as it was."""
        return self.slot is not None and not self.blank


@dataclass(slots=True)
class Operand:
    """Where a launch reads or writes at each point of its domain. A position has no allocation."""

    allocation: Allocation | None
    layout: Layout
    writes: bool = False
    pitch: int | None = None  # if an index moves it, by how many elements for each step

    @property
    def type(self) -> TensorType:
        assert self.allocation is not None
        return TensorType(self.allocation.dtype, self.layout.shape)


class Origin(NamedTuple):
    """What a launch computes, for reports."""

    name: str
    ops: tuple[str, ...]
    lines: tuple[Source, ...]


class Fetch(NamedTuple):
    """Memory that a launch asks for while it computes: `nbytes` from `operand` on, for every `rows` of its own."""

    operand: Operand
    nbytes: int
    rows: int
    next_task: bool  # it is the part that follows this task's


@dataclass(eq=False, slots=True)
class Launch:
    """A kernel, or an op for the host or a library, over the points of `shape`.

    The first `parallel` axes, which every operand's layout begins with, make up independent rows. If `splits_columns`,
    the steps along the last axis are independent too.
    """

    kernel: Kernel | Op
    shape: Ints
    operands: list[Operand]
    origin: Origin
    cost: int  # a rough count of cycles
    parallel: int = 0
    splits_columns: bool = False
    details: Ints = ()  # what else the kernel is told: a nest's constants, how a product's axes are grouped
    checks: tuple[tuple[Check, Source | None], ...] = ()
    branches: tuple[Plan, ...] = ()  # what it runs: the two sides of a conditional, or the step of a loop
    fetches: tuple[Fetch, ...] = ()
    rows: int = field(init=False)
    is_flat: bool = field(init=False)  # one elementwise loop, which a band cuts along its columns instead of its rows
    units: int = field(init=False)
    may_fail: bool = field(init=False)

    def __post_init__(self) -> None:
        kernel, rows = self.kernel, math.prod(self.shape[: self.parallel])
        self.is_flat = isinstance(kernel, Nest) and kernel.schedule is Schedule.MAP and not kernel.inner and rows == 1
        self.rows, self.units = rows, self.shape[-1] if self.is_flat else rows
        self.may_fail = bool(self.checks) or (isinstance(kernel, Op) and kernel.may_fail)
        for plan in self.branches:
            self.may_fail |= plan.may_fail


@dataclass(eq=False, slots=True)
class Band:
    """Launches that run as one parallel job. Each is cut into `units` equal parts; a task runs `grain` of each in turn.

    A band of one launch may also be cut across its columns, `column_grain` at a time.
    """

    launches: list[Launch]
    units: int = 1
    grain: int = 1
    column_grain: int = 0
    column_tasks: int = 1
    threads: int = 1
    private_bytes: int = 0  # of each thread's allocation

    @property
    def tasks(self) -> int:
        return -(-self.units // self.grain) * self.column_tasks


class Result(NamedTuple):
    allocation: Allocation
    layout: Layout


def itself(number: int) -> int:
    return number


@dataclass(eq=False, slots=True)
class Plan:
    inputs: list[Allocation]
    launches: list[Launch]
    results: list[Result]
    threads: int = 1
    bands: list[Band] = field(default_factory=list)
    outputs: list[Allocation] = field(default_factory=list)  # the buffers that each call makes
    arena_bytes: int = 0
    typical: Callable[[int], int] = field(default=itself, compare=False)  # see `Compilation.typical`
    prologue: list[Launch] = field(default_factory=list)  # of a loop's step: runs once, and writes the last inputs

    @property
    def may_fail(self) -> bool:
        return any(launch.may_fail for launch in self.launches)
