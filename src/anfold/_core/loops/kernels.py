"""Kernels: what is compiled. None holds a size, a stride or a constant, so each serves every shape."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from anfold._core.ir.dtypes import DType
from anfold._core.loops.scalars import Statement

LEAST_LANES = 8  # that a backend gives a vector
LONG_ROW = 1024  # vectors of that many lanes; see `Nest.long`
FILTER_STEPS = 64  # whose bytes a filtered loop reads at once, so it may read this many past their end
SQUARE = 32  # the rows, columns and steps of depth that a product on a matrix unit takes at a time
FAR_STRIDE = 1024  # bytes; a product's operand whose steps are this far apart would evict itself, so it is packed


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
class Nest:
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
class Multiply:
    """out[batch, row, column] = sum over depth of left[batch, row, depth] * right[batch, depth, column]"""

    dtype: DType


@dataclass(frozen=True, slots=True)
class Pack:
    """Copies [batch, depth, column] as [batch, panel, depth, column of the panel]. The last panel is padded."""

    dtype: DType


@dataclass(frozen=True, slots=True)
class TileMultiply(Multiply):
    """A product on a matrix unit, into float32. The left operand is of `dtype`, and the right one is packed."""

    along_depth: bool  # the left operand is read in runs along its depth, rather than along its rows


@dataclass(frozen=True, slots=True)
class TilePack(Pack):
    """Copies [batch, depth, column] as the squares of bfloat16 that `TileMultiply` reads."""

    along_depth: bool


@dataclass(frozen=True, slots=True)
class Transpose:
    """Copies [batch..., row, columns...], whose rows are adjacent, into row-major order.

    The details are the axis of the rows, and the count of axes.
    """

    itemsize: int


@dataclass(frozen=True, slots=True)
class Sort:
    """Writes some consecutive ranks of the stable order of each row. The details are the first, and their count.

    A third operand is scratch, with room for two records of a key and a place for each element.
    """

    dtype: DType
    descending: bool
    record_words: int  # of 64 bits: one if key and place each fit into half of it, and else two


SHARED_BUCKETS = 2048  # at most, and so the counts that each share of a `SharedSort` has


class SortStage(enum.IntEnum):
    COUNT, DEAL, ORDER = range(3)


@dataclass(frozen=True, slots=True)
class SharedSort:
    """A stage in the sorting of one whole row, whose own rows are shares of that work.

    The first stage has the keys, and writes counts. Each later one writes another operand: records, and then the order.
    """

    sort: Sort
    stage: SortStage


@dataclass(frozen=True, slots=True)
class Branch:
    """Runs one of two programs, by its first operand, on the operands after it."""


@dataclass(frozen=True, slots=True)
class Repeat:
    """Runs a program at each step of [blocks, steps]. Its operands are an arena and the program's buffers."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """Gathers a small first operand from all ranks into the second."""


Kernel: TypeAlias = Nest | Multiply | Pack | Transpose | Sort | SharedSort | Branch | Repeat | Exchange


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
