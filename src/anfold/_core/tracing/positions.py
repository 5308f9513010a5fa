"""Decides which starts of slices a program has built in, and which are its inputs."""

from collections.abc import Hashable
from typing import Any

from anfold._core.ir.extents import Shape, known

FEW_STARTS = 3  # a slice that fits in no more places than this, such as 1:-1, gets a graph for each


def moving_starts(reached: dict[Hashable, bool], site: Any, starts: Shape) -> list[bool]:
    """For each axis of a slice, whether its start is to be an input, so that one program serves wherever it lies.

    A start is built in instead if it is 0, has few possible values, or begins a slice to the end of the axis, whose
    length fixes it anyway. So is one that continues an earlier built-in slice of this call, as in a loop over an axis:
    `reached` collects those starts. Earlier calls have no say, since an index and a slice fuse differently, and the
    result's bits would then depend on those calls.
    """
    op, shape, lengths, strides = site
    moving = []
    for axis, start, length, stride in zip(op.axes, known(starts), lengths, strides):
        span = (length - 1) * stride + 1
        is_tail = length > 1 and start + span + stride > shape[axis]
        fixed = start == 0 or (shape, axis, start) in reached or is_tail or shape[axis] - span < FEW_STARTS
        for each in (start, start + 1, start + span) if fixed else ():
            reached[shape, axis, each] = True
        moving.append(not fixed)
    return moving
