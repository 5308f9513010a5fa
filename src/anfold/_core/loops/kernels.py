"""Kernels: what is compiled. None holds a size, a stride or a constant, so each serves every shape."""

import enum
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from anfold._core.ir.dtypes import DType
from anfold._core.loops.scalars import Statement

LEAST_LANES = 8  # that a backend gives a vector
LONG_ROW = 1024  # vectors of that many lanes; see `Nest.long`


class Kernel:
    """The kernels here are those that every backend has. A backend declares any others in its own folder."""

    __slots__ = ()
    # For reports, which count a product together with the launches that prepare its operands.
    is_product: ClassVar[bool] = False
    only_prepares: ClassVar[bool] = False


class Varies(enum.IntEnum):
    """The loops along which a scalar changes, as bits of a plain integer."""

    OUTER = 1
    INNER = 2
    LANE = 4


class Schedule(enum.Enum):
    """How a nest's outer loops, inner loops and lane loop are nested. Reductions run along all inside the colon."""

    MAP = "outer, inner, lane"  # no reduction; the inner loops are those that must be taken in order
    ROWS = "outer: inner, lane"
    COLUMNS = "outer, lane: inner"


class Access(NamedTuple):
    """How a load, store or position moves. Its strides come with the launch."""

    varies: int  # a combination of Varies
    contiguous: bool  # along the lanes


@dataclass(frozen=True, slots=True)
class Nest(Kernel):
    """Runs `body` at each point of `outer` independent loops, `inner` ordered loops and one loop over vector lanes."""

    schedule: Schedule
    outer: int
    inner: int
    vector: bool  # off if the lane loop has a single step
    long: bool  # a row has over LONG_ROW vectors: sums are kept in float64, and no value is kept between passes
    accesses: tuple[Access, ...]
    body: tuple[Statement, ...]
    # If set, this inner loop takes only the steps at which the last access, a byte, is the step of the last outer loop.
    filtered: int | None = None
    reordered: bool = False  # the inner loops take their steps in the order that the last statement loads
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_hash", hash((self.accesses, self.body)))

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True, slots=True)
class Sort(Kernel):
    """Writes some consecutive ranks of the stable order of each row. The details are the first, and their count.

    A third operand is scratch, with room for two records of a key and a place for each element.
    """

    dtype: DType
    descending: bool
    record_words: int  # of 64 bits: one if key and place each fit into half of it, and else two


@dataclass(frozen=True, slots=True)
class Branch(Kernel):
    """Runs one of two programs, by its first operand, on the operands after it."""


@dataclass(frozen=True, slots=True)
class Repeat(Kernel):
    """Runs a program at each step of [blocks, steps]. Its operands are an arena and the program's buffers."""


def variation(nest: Nest) -> list[int]:
    """For each statement, the loops along which it changes."""
    reduced = Varies.INNER | (Varies.LANE if nest.schedule is Schedule.ROWS else 0)
    masks: list[int] = []
    for action, _, operands, _, detail in nest.body:
        mask = nest.accesses[detail].varies if action in ("position", "load", "store", "partial") else 0
        for operand in operands:
            mask |= masks[operand]
        if action in ("reduce", "scan"):
            mask = Varies.OUTER | Varies.INNER | Varies.LANE
            mask &= ~reduced if action == "reduce" else mask
        masks.append(int(mask))
    return masks


def stages(nest: Nest) -> list[int]:
    """For each statement, how many passes along the reduced loops must end before it can run."""
    found: list[int] = []
    for statement in nest.body:
        found.append(
            max([found[operand] for operand in statement.operands], default=0) + (statement.action == "reduce")
        )
    return found
