"""Strided layouts: where each element of a tensor lies, counted in elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar, cast

Ints = tuple[int, ...]


F = TypeVar("F", bound=Callable[..., object])


def _remembered(function: F) -> F:
    """Passes ask the same questions of the same few layouts over and over."""
    return cast("F", functools.lru_cache(maxsize=4096)(function))


@_remembered
def dense_strides(shape: Ints) -> Ints:
    """Row-major strides."""
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= max(extent, 1)
    return tuple(reversed(strides))


def inverse_order(order: Sequence[int]) -> Ints:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def coalesce(shape: Sequence[int], strides: Sequence[Sequence[int]]) -> tuple[Ints, list[Ints]]:
    """Drop axes of extent one, and join neighbours that every set of `strides` walks as one axis."""
    extents: list[int] = []
    kept: list[int] = []
    for axis, extent in enumerate(shape):
        if extent == 1:
            continue
        if kept and all(each[kept[-1]] == each[axis] * extent for each in strides):
            extents[-1] *= extent
            kept[-1] = axis
        else:
            extents.append(extent)
            kept.append(axis)
    return tuple(extents), [tuple([each[axis] for axis in kept]) for each in strides]


class Layout(NamedTuple):
    shape: Ints
    strides: Ints
    offset: int = 0

    @staticmethod
    def dense(shape: Ints, order: Sequence[int] | None = None) -> Layout:
        """A layout without gaps whose axes lie in `order`, outermost first."""
        if order is None:
            return Layout(shape, dense_strides(shape))
        return Layout.dense(tuple([shape[axis] for axis in order])).permute(inverse_order(order))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @_remembered
    def is_row_major(self) -> bool:
        step = 1
        for extent, stride in zip(reversed(self.shape), reversed(self.strides)):
            if extent != 1 and stride != step:
                return 0 in self.shape
            step *= extent
        return True

    def is_dense(self) -> bool:
        """Whether the elements fill one range exactly, in some order of the axes."""
        return self.permute(self.order()).is_row_major()

    @_remembered
    def order(self) -> Ints:
        """The axes from outermost to innermost in memory. Repeated axes and those of extent one keep their place."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride and self.shape[axis] != 1]
        order = list(range(len(self.shape)))
        for place, axis in zip(moving, sorted(moving, key=lambda axis: -abs(self.strides[axis]))):
            order[place] = axis
        return tuple(order)

    @_remembered
    def span(self) -> tuple[int, int]:
        """The lowest offset touched, and one past the highest."""
        low = high = self.offset
        for extent, stride in zip(self.shape, self.strides):
            reach = (extent - 1) * stride
            if (stride < 0) != (extent < 1):  # as `reach < 0`, but it comes out the same for more sizes
                low += reach
            else:
                high += reach
        return low, high + 1

    @_remembered
    def coalesced(self) -> Layout:
        """The simplest layout that visits the same offsets in the same order."""
        shape, (strides,) = coalesce(self.shape, [self.strides])
        return Layout(shape, strides, self.offset)

    def same_places(self, other: Layout) -> bool:
        """Whether both visit the same offsets in the same order."""
        return self == other or self.coalesced() == other.coalesced()

    def permute(self, order: Sequence[int]) -> Layout:
        """The axes named in `order`; one that is left out stays at index zero."""
        shape, strides = self.shape, self.strides
        return Layout(tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order]), self.offset)

    def broadcast(self, shape: Ints) -> Layout:
        if shape == self.shape:
            return self
        added = len(shape) - len(self.shape)
        kept = [stride if old == new else 0 for old, new, stride in zip(self.shape, shape[added:], self.strides)]
        return Layout(shape, (0,) * added + tuple(kept), self.offset)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> Layout:
        stride = self.strides[axis]
        return self.replace_axis(axis, [(length, stride * step)], start * stride if length else 0)

    def replace_axis(self, axis: int, dims: Iterable[tuple[int, int]], shift: int = 0) -> Layout:
        """Put the (extent, stride) pairs of `dims` in the place of `axis`."""
        return self.replace_axes(range(axis, axis + 1), dims, shift)

    def replace_axes(self, axes: range, dims: Iterable[tuple[int, int]], shift: int = 0) -> Layout:
        pairs = list(zip(self.shape, self.strides))
        pairs[axes.start : axes.stop] = dims
        return Layout(tuple([pair[0] for pair in pairs]), tuple([pair[1] for pair in pairs]), self.offset + shift)

    def through(self, view: Layout) -> Layout | None:
        """Where the elements lie that `view` picks, if `view` counts them in this layout's row-major order.

        None if an axis of `view` would run from one axis of this layout into the next.
        """
        places = dense_strides(self.shape)

        def digits(number: int) -> list[int]:
            return [
                abs(number) // place % extent * (-1 if number < 0 else 1) for place, extent in zip(places, self.shape)
            ]

        def move(index: Sequence[int]) -> int:
            return sum([digit * stride for digit, stride in zip(index, self.strides)])

        start, steps = digits(view.offset), [digits(stride) for stride in view.strides]
        for axis, extent in enumerate(self.shape):
            low, high = Layout(view.shape, tuple([step[axis] for step in steps]), start[axis]).span()
            if low < 0 or high > extent:
                return None
        return Layout(view.shape, tuple(map(move, steps)), self.offset + move(start))

    @_remembered
    def reshape(self, shape: Ints) -> Layout | None:
        """The same elements in row-major order under another shape, unless that takes a copy."""
        if shape == self.shape:
            return self
        if 0 in shape:
            return Layout(shape, dense_strides(shape), self.offset)
        runs = self.coalesced()
        run, left, stride = len(runs.shape), 1, 1
        strides = []
        for extent in reversed(shape):
            if left == 1 and extent != 1:
                run -= 1
                left, stride = runs.shape[run], runs.strides[run]
            if left % extent:
                return None
            strides.append(stride)
            left //= extent
            stride *= extent
        return Layout(shape, tuple(reversed(strides)), self.offset)
