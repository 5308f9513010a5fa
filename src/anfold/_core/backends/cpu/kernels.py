"""The kernels that only a CPU has, beside those of `loops/kernels.py`."""

import enum
from dataclasses import dataclass

from anfold._core.ir.dtypes import DType
from anfold._core.loops.kernels import Kernel, Sort

FILTER_STEPS = 64  # whose bytes a filtered loop reads at once, so it may read this many past their end
SQUARE = 32  # the rows, columns and steps of depth that a product on a matrix unit takes at a time
FAR_STRIDE = 1024  # bytes; a product's operand whose steps are this far apart would evict itself, so it is packed
SHARED_BUCKETS = 2048  # at most, and so the counts that each share of a `SharedSort` has


@dataclass(frozen=True, slots=True)
class Multiply(Kernel):
    """out[batch, row, column] = sum over depth of left[batch, row, depth] * right[batch, depth, column]"""

    is_product = True

    dtype: DType


@dataclass(frozen=True, slots=True)
class Pack(Kernel):
    """Copies [batch, depth, column] as [batch, panel, depth, column of the panel]. The last panel is padded."""

    only_prepares = True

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
class Transpose(Kernel):
    """Copies [batch..., row, columns...], whose rows are adjacent, into row-major order.

    The details are the axis of the rows, and the count of axes.
    """

    itemsize: int


class SortStage(enum.IntEnum):
    COUNT, DEAL, ORDER = range(3)


@dataclass(frozen=True, slots=True)
class SharedSort(Kernel):
    """A stage in the sorting of one whole row, whose own rows are shares of that work.

    The first stage has the keys, and writes counts. Each later one writes another operand: records, and then the order.
    """

    sort: Sort
    stage: SortStage


@dataclass(frozen=True, slots=True)
class Exchange(Kernel):
    """Gathers a small first operand from all ranks into the second."""
