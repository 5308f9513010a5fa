"""Which memory each unit of a launch touches."""

import functools
from typing import NamedTuple

from anfold._core.ir.layout import Layout
from anfold._core.loops.launches import Band, Launch, Operand


class Slab(NamedTuple):
    """How an operand's memory falls into consecutive parts when its launch is cut into equal units."""

    parts: int  # any divisor of this is a possible number of units
    pitch: int  # elements from the first unit to one past the last
    low: int  # the lowest offset that is touched
    top: int  # the offset one past the highest that is touched, less `pitch`


def slab_of(launch: Launch, operand: Operand) -> Slab | None:
    return _slab(operand.layout, launch.is_flat, launch.parallel) if operand.pitch is None else None


@functools.lru_cache(maxsize=4096)
def _slab(layout: Layout, is_flat: bool, parallel: int) -> Slab | None:
    parts = stride = 0  # of the outermost of the axes that are cut, joined with those that carry it on
    for extent, step in (
        zip(layout.shape[-1:], layout.strides[-1:]) if is_flat else zip(layout.shape[:parallel], layout.strides)
    ):
        if extent != 1:
            if parts and stride != step * extent:
                break
            parts, stride = (parts or 1) * extent, step
    if stride <= 0:
        return None
    (low, high), pitch = layout.span(), parts * stride
    return Slab(parts, pitch, low, high - pitch)


def keeps_to_its_part(band: Band, launch: Launch, operand: Operand) -> bool:
    """Whether each unit of `band` touches only its own one of the equal parts of the operand's allocation."""
    slab, allocation = slab_of(launch, operand), operand.allocation
    if slab is None or allocation is None:
        return False
    return slab.pitch == allocation.size and slab.parts % band.units == 0 and slab.low >= 0 >= slab.top


def bytes_cut(launch: Launch) -> int:
    """The memory that is shared out when `launch` is cut into units."""
    is_flat, parallel, cut = launch.is_flat, launch.parallel, {}
    for operand in launch.operands:
        if allocation := operand.allocation:
            slab = operand.pitch is None and _slab(operand.layout, is_flat, parallel)
            cut[allocation] = slab.pitch * allocation.dtype.itemsize if slab else 0
    return sum(cut.values())
