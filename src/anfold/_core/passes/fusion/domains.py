"""The iteration space of a kernel, and whether loops can share one: the legality of fusion."""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple

from anfold._core.ir.layout import Ints, Layout, dense_strides
from anfold._core.ops.lowered.physical import Fused, Loop
from anfold._core.ops.primitives.reductions import Reduction
from anfold._core.support.sizes import gcd

# A kernel that reduces both along the rows and down the columns needs a thread for each vector of a row.
WIDEST_VECTOR, MOST_VECTORS = 8, 1024


class Domain(NamedTuple):
    """`size` points in row-major order, with a loop boundary wherever some operand needs one.

    A boundary is given as the number of points inside it. `inner` has the (low, high) boundaries of the loops that are
    reduced, scanned or taken in order; without them, a "row" remains for each point of the other loops.
    If there are partial reductions down the columns, `columns` is the boundary between rows and columns.
    """

    size: int
    cuts: Ints  # in rising order
    inner: tuple[tuple[int, int], ...] = ()
    columns: int = 0

    @property
    def rows(self) -> int:
        return self.size // math.prod([high // low for low, high in self.inner])

    def loops(self) -> tuple[Ints, Ints]:
        """The extents of the loops, and which of them are inner ones."""
        if not self.size:
            return (0,), ()
        cuts = _ordered(1, *self.cuts, self.size)[::-1]
        spans = list(itertools.pairwise(cuts))
        axes = [axis for axis, span in enumerate(spans) if any(low <= span[1] < high for low, high in self.inner)]
        return tuple(high // low for high, low in spans), tuple(axes)


def _ordered(*cuts: int) -> Ints:
    return tuple([cut for cut, _ in itertools.groupby(sorted(cuts))])


def domain_of(op: Loop | Fused) -> Domain:
    if isinstance(op, Loop) and (columns := op.columns):
        return _domain(op.domain, ())._replace(columns=columns)
    return _domain(op.domain, op.axes)


@functools.lru_cache(maxsize=4096)
def _domain(shape: Ints, axes: Ints) -> Domain:
    cuts, inner = dense_strides(shape), []
    for _, group in itertools.groupby(enumerate(axes), lambda pair: pair[1] - pair[0]):
        run = [axis for _, axis in group]
        inner.append((cuts[run[-1]], cuts[run[0]] * shape[run[0]]))
    return Domain(math.prod(shape), _ordered(*cuts), tuple(inner))


@functools.lru_cache(maxsize=4096)
def join(first: Domain, second: Domain) -> Domain | None:
    """One domain for the loops of both: they have the same points, or one runs once for each row of the other."""
    large, small = (first, second) if first.inner else (second, first)
    if not (small.size and large.size):
        return None
    if small.size == large.size:
        if large.inner and small.inner and large.inner != small.inner:
            return None
        if large.columns and small.columns and large.columns != small.columns:
            return None
        cuts, inner = _ordered(*large.cuts, *small.cuts), large.inner or small.inner
    elif large.inner and not (small.inner or small.columns) and small.size == large.rows:
        cuts, inner = _ordered(*large.cuts, *[_widen_cut(cut, large) for cut in small.cuts]), large.inner
    else:
        return None
    chain, columns = _ordered(*cuts, large.size), large.columns or small.columns
    if any(high % low for low, high in itertools.pairwise(chain)):
        return None
    if columns and inner and (inner != ((1, columns),) or columns // gcd(cuts[1], WIDEST_VECTOR) > MOST_VECTORS):
        return None
    return Domain(large.size, cuts, inner, columns)


def _widen_cut(cut: int, domain: Domain) -> int:
    """A boundary among the rows as one among all points."""
    for low, high in reversed(domain.inner):
        if cut > low:
            cut *= high // low
    return cut


@functools.lru_cache(maxsize=4096)
def row_spread(domain: Domain) -> Layout:
    """How a loop over the whole domain reads a value that has one element for each row."""
    shape, axes = domain.loops()
    strides = dense_strides(tuple(1 if axis in axes else extent for axis, extent in enumerate(shape)))
    return Layout(shape, tuple(0 if axis in axes else stride for axis, stride in enumerate(strides))).coalesced()


def reads_in_step(reader: Loop, operand: int, writer: Loop | Fused, size: int, domain: Domain) -> bool:
    """Whether, within `domain`, `reader` needs just the element of the `size` that `writer` has at hand."""
    reduces = isinstance(writer, Loop) and isinstance(writer.op, Reduction)
    if operand < reader.stored_operands or not (writer.is_pointwise or reduces):
        return False
    if reader.in_order[operand] == size:
        return True
    return bool(domain.inner) and size == domain.rows and reader.views[operand].coalesced() == row_spread(domain)
