"""Which memory each unit of a launch touches."""

import functools
from typing import NamedTuple

from anfold._core.ir.layout import Layout
from anfold._core.loops.launches import Launch, Operand


class Slab(NamedTuple):
    """How an operand's memory falls into consecutive parts when its launch is cut into equal units."""

    parts: int  # any divisor of this is a possible number of units
    pitch: int  # elements from the first unit to one past the last
    low: int
    top: int  # how far a unit reaches beyond the start of the next, plus `low`


def slab_of(launch: Launch, operand: Operand) -> Slab | None:
    return _slab(operand.layout, launch.is_flat, launch.parallel) if operand.pitch is None else None


@functools.lru_cache(maxsize=4096)
def _slab(layout: Layout, is_flat: bool, parallel: int) -> Slab | None:
    lead = layout.permute([-1] if is_flat else range(parallel)).coalesced()
    if not lead.shape or lead.strides[0] <= 0:
        return None
    (low, high), pitch = layout.span(), lead.shape[0] * lead.strides[0]
    return Slab(lead.shape[0], pitch, low, high - pitch)


def bytes_cut(launch: Launch) -> int:
    """The memory that is shared out when `launch` is cut into units."""
    slabs = {o.allocation: slab_of(launch, o) for o in launch.operands}
    return sum(slab.pitch * allocation.dtype.itemsize for allocation, slab in slabs.items() if allocation and slab)
